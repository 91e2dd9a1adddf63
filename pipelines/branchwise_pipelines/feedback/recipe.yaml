# Continues a champion on its own outcomes. `branchwise feedback records` puts it beside them, with the name.
version: 1
name: NAME
start_from: models:/NAME@champion

# The result takes the alias if the default policy passes it. For a policy of your own, or to look first,
# remove this line and use `branchwise models promote`.
promote_to: champion

# This share of each batch is what the champion trained on, so that it is not forgotten.
replay: 0.2

sources:
  - files:
      train: train.jsonl
      validation: validation.jsonl
      calibration: calibration.jsonl
      test: test.jsonl

# Cross-entropy learns from labels and from right-or-wrong outcomes alike.
train:
  batch_size: 16
  epochs: 2
  lr: 5e-4
