# Banking77 (Casanueva et al. 2020, CC BY 4.0) as in banking77.yaml, trained for twice as long.
#   branchwise run pipelines/recipes/banking77-full.yaml data_root=FOLDER
# On a processor with bf16 instructions, add train.precision=bf16. docs/results.md says what to expect.
version: 1
name: banking77-full
backbone: HuggingFaceTB/SmolLM2-135M-Instruct
data_root: data

sources:
  - files: {train: banking77/train.csv, test: banking77/test.csv}
    state: text
    questions:
      intent: {type: choice, instructions: "What does this bank customer's message ask about?", label: category}

splits: {validation: 0.04, calibration: 0.06}
schema_first_from: 20

train:
  batch_size: 64
  lr: 1e-3
  epochs: 2
  validation_records: 400
