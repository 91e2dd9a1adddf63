# Banking77 on a frozen encoder, for cross-entropy against the two kinds of RLCD.
name: head
backbone: sentence-transformers/all-MiniLM-L6-v2
sources:
  - files: {train: banking77/train.csv, test: banking77/test.csv}
    state: text
    questions:
      intent: {type: choice, instructions: "What does this bank customer's message ask about?", label: category}
splits: {validation: 0.01, calibration: 0.1}
train:
  validate_every: 96
  batch_size: 64
  # This changes no record. It makes cross-entropy take steps like the others, and not be fitted exactly.
  augment: {filler_tokens: 1}
  stages: [{tune: head, steps: 96}]
