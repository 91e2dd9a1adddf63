# AG News on a small budget, for the readouts on an ordinary task, and RLCD on a small menu.
name: news
canonical_order: false
sources:
  - files: {train: ag_news/train.csv, test: ag_news/test.csv}
    state: "{title} {description}"
    questions:
      section:
        type: choice
        instructions: Which section is this from?
        criteria: [world, sports, business, technology]
        label: label
        positions_from: 1
splits: {validation: 0.002, calibration: 0.008}
train: {steps: 24, batch_size: 8, validate_every: 24}
