# The demo: three questions about synthetic support tickets. Copy it to start a recipe of your own.
version: 1
name: demo
# For a causal model: branchwise demo backbone=HuggingFaceTB/SmolLM2-135M-Instruct
backbone: sentence-transformers/all-MiniLM-L12-v2

sources:
  - task: tickets
    files: {train: train.csv, validation: validation.csv, calibration: calibration.csv, test: test.csv}
    state: ticket
    questions:
      team:
        type: choice
        instructions: Which team should handle this?
        criteria: [billing, shipping, account, technical]
        label: team
      urgency:
        type: score
        instructions: How urgent is it?
        criteria: [no hurry, within days, immediately]
        label: urgency
      call:
        type: noul
        instructions: Does the customer want a phone call?
        label: call

train:
  tune: lora
  batch_size: 16
  lr: 2e-3
  head_lr: 5e-4
  stages:
    - objective: cross_entropy
      steps: 64
    - objective: rlcd
      steps: 8
      lr: 5e-5
      head_lr: 5e-5
