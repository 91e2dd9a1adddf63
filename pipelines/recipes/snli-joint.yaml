# SNLI (Bowman et al. 2015, CC BY-SA 4.0) on an encoder, which reads both sentences with each question.
#   branchwise run pipelines/recipes/snli-joint.yaml data_root=FOLDER
version: 1
name: snli
backbone: answerdotai/ModernBERT-base
layout: joint
data_root: data

sources:
  - files: {train: snli/train.jsonl, test: snli/test.jsonl}
    sample: {test: 0.1}
    state: {premise: sentence1, hypothesis: sentence2}
    group: sentence1
    questions:
      relation:
        type: choice
        instructions: How does the hypothesis relate to the premise?
        criteria: [entailment, neutral, contradiction]
        label: gold_label
      contradicts:
        type: noul
        instructions: Does the hypothesis contradict the premise?
        label: gold_label
        positive: contradiction

splits: {validation: 0.02, calibration: 0.03}

train:
  workers: 1
  zero: 0
  tune: full
  shuffle_options: false
  batch_size: 16
  pack_tokens: 4096
  lr: 5e-5
  head_lr: 2e-4
  steps: 240
  validate_every: 80
  validation_records: 96

baseline: null
