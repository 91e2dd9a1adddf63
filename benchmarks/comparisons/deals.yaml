# Deal or No Deal, asked after every turn, for TD.
name: deals
sources:
  - files: {train: deal_or_no_deal/train.txt, test: deal_or_no_deal/test.txt}
    columns: [line]
    quotes: false
    function: ../../pipelines/recipes/deal_or_no_deal.py:parse
    turns: turns
    conversation: true
    group: dialogue
    questions:
      deal: {type: noul, instructions: "Deal?", label: deal}
splits: {validation: 0.002, calibration: 0.008}
train: {steps: 48, batch_size: 8, validate_every: 48}
