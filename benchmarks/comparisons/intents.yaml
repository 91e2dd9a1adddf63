# Banking77 on a small budget, for cross-entropy against the two kinds of RLCD.
name: intents
schema_first_from: 20
canonical_order: false
sources:
  - files: {train: banking77/train.csv, test: banking77/test.csv}
    state: text
    questions:
      intent: {type: choice, instructions: "What does this bank customer's message ask about?", label: category}
splits: {validation: 0.01, calibration: 0.03}
train: {steps: 24, batch_size: 64, validate_every: 24}
