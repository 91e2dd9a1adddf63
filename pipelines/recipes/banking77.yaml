# Banking77 (Casanueva et al. 2020, CC BY 4.0): route a bank customer's message to one of 77 intents.
#   branchwise run pipelines/recipes/banking77.yaml data_root=FOLDER
# FOLDER/banking77/ holds the official train.csv and test.csv. docs/results.md says what to expect.
version: 1
name: banking77
backbone: HuggingFaceTB/SmolLM2-135M-Instruct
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

splits:
  validation: 0.04
  calibration: 0.06

# The menu comes first, so a pack computes its 360 tokens once and a record adds about 17.
schema_first_from: 20

train:
  batch_size: 64
  lr: 1e-3
  stages:
    - objective: cross_entropy
      epochs: 1
