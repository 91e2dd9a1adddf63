# BoolQ (Clark et al. 2019, CC BY-SA 3.0): each row has its own yes-or-no question on a passage.
#   branchwise run pipelines/recipes/boolq.yaml data_root=FOLDER
version: 1
name: boolq
data_root: data

sources:
  - files: {train: boolq/train.jsonl, test: boolq/test.jsonl}
    state: "{title}: {passage}"
    group: title
    questions:
      answer:
        type: noul
        instructions_from: "{question}?"
        label: answer
