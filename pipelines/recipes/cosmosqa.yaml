# Cosmos QA (Huang et al. 2019): each row has its own question and its own four options.
#   branchwise run pipelines/recipes/cosmosqa.yaml data_root=FOLDER
version: 1
name: cosmosqa
data_root: data

sources:
  - files: {train: cosmosqa/train.csv, test: cosmosqa/test.csv}
    state: context
    questions:
      answer:
        type: choice
        instructions_from: question
        criteria_from: [answer0, answer1, answer2, answer3]
        label: label
        positions_from: 0
