# "Pick the number nearest the mean", which `make compare` writes. No option can be judged alone.
name: numbers
canonical_order: false  # sorted, the answer would mostly be the middle option
sources:
  - files: {train: numbers-train.jsonl, validation: numbers-validation.jsonl, calibration: numbers-calibration.jsonl, test: numbers-test.jsonl}
train: {tune: head, stages: [{steps: 600}], batch_size: 32, keep: last}
