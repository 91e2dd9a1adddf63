# Banking77 (Casanueva et al. 2020, CC BY 4.0) on a larger encoder.
#   branchwise run pipelines/recipes/banking77-best.yaml data_root=FOLDER
# FOLDER/banking77/ holds the official train.csv and test.csv. docs/results.md says what to expect.
version: 1
name: banking77
backbone: sentence-transformers/all-mpnet-base-v2
data_root: data

sources:
  - files:
      train: banking77/train.csv
      test: banking77/test.csv
    state: text
    questions:
      intent:
        type: choice
        instructions: What does this bank customer's message ask about?
        label: category

splits: {validation: 0.02, calibration: 0.04, stratify: true}

train:
  workers: 1
  zero: 0
  shuffle_options: false
  pack_tokens: 4096  # a whole step, so that the options are encoded once
  stages:
    - {tune: head}
    - {tune: full, epochs: 3, lr: 5e-5, batch_size: 128, keep: last}
