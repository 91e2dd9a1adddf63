# The SNLI part of ChaosNLI, with 100 votes an item. Without `votes` the majority label is the target.
name: chaos
sources:
  - files: {train: chaosnli/snli_train.jsonl, test: chaosnli/snli_test.jsonl}
    state: "{example.premise} So: {example.hypothesis}"
    group: example.premise
    questions:
      relation:
        type: choice
        instructions: Does the second sentence follow from the first?
        criteria: [entailment, neutral, contradiction]
        votes: label_count
        label: majority_label
        label_map: {e: entailment, n: neutral, c: contradiction}
splits: {validation: 0.06, calibration: 0.12}
train: {epochs: 1, batch_size: 24, lr: 5e-4, shuffle_options: false, validate_every: 100}
