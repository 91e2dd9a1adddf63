# Banking77 from the published kev-4b, with one worker on each GPU. It has not run on a GPU.
#   branchwise run pipelines/recipes/banking77-4b.yaml data_root=FOLDER
version: 1
name: banking77-4b
start_from: hub:jaredpalmer/kev-4b@v1.0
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

# LoRA with a whole backbone on each GPU, so only the adapter's gradients travel. Allow one 24 GB card
# and 32 GB of host memory.
train:
  zero: 2
  batch_size: 64
  epochs: 2
  lr: 1e-4
  head_lr: 1e-4
  patience: 3
