# Banking77 from the published kev-9b, with one worker on each GPU. It has not run on a GPU.
#   branchwise run pipelines/recipes/banking77-8b.yaml data_root=FOLDER
version: 1
name: banking77-8b
start_from: hub:jaredpalmer/kev-9b@v1.0
data_root: data

sources:
  - files: {train: banking77/train.csv, test: banking77/test.csv}
    state: text
    questions:
      intent: {type: choice, instructions: "What does this bank customer's message ask about?", label: category}

# kev has trained on Banking77, so these two splits may flatter it. Calibrate on new rows before you set a threshold.
splits: {validation: 0.04, calibration: 0.06}
# Read only if the command names a `backbone` to start from instead.
schema_first_from: 20

# The head first, which is cheap, and then every weight. That is split over the GPUs, with Adam's state in
# host memory: allow two 48 GB cards and 256 GB of it.
train:
  zero: 3
  offload: optimizer
  gradient_checkpointing: true
  pack_tokens: 4096
  batch_size: 128
  stages:
    - {tune: head, epochs: 3, lr: 1e-4}
    - {tune: full, epochs: 2, lr: 1e-5, head_lr: 1e-4, patience: 3}
