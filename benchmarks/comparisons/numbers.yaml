# "Pick the number nearest the mean", which `make compare` writes. No option can be judged alone.
name: numbers
sources:
  - files: {train: numbers-train.jsonl, validation: numbers-validation.jsonl, calibration: numbers-calibration.jsonl, test: numbers-test.jsonl}
train: {tune: head, stages: [{steps: 600}], batch_size: 32, keep: last}
