# The common start of chaos.yaml's rows: ChaosNLI alone is too small to teach a small model the task.
name: snli
schema_first_from: 3
canonical_order: false
sources:
  - files: snli/train.jsonl
    state: "{sentence1} So: {sentence2}"
    group: sentence1
    questions:
      relation:
        type: choice
        instructions: Does the second sentence follow from the first?
        criteria: [entailment, neutral, contradiction]
        label: gold_label
splits: {validation: 0.02, calibration: 0, test: 0}
train: {steps: 96, batch_size: 32, lr: 1e-3, shuffle_options: false, validate_every: 96}
