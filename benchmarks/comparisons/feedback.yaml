# Continues the cross-entropy model of intents.yaml on a log of its own decisions, which `make compare` writes.
name: feedback
sources:
  - files: logged.jsonl
splits: {validation: 0, calibration: 0, test: 0}
train: {stages: [{steps: 24}], batch_size: 64, lr: 3e-4, validation_records: 32}
