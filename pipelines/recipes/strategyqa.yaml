# StrategyQA (Geva et al. 2021, MIT): yes-or-no questions that take several steps.
#   branchwise run pipelines/recipes/strategyqa.yaml data_root=FOLDER
version: 1
name: strategyqa
data_root: data

sources:
  - files: {train: strategyqa/train.json, test: strategyqa/test.json}
    # Not `facts`, which give the answer away.
    state: "{term} ({description}). {question}"
    questions:
      answer: {type: noul, instructions: "Is the answer to this question yes?", label: answer}
