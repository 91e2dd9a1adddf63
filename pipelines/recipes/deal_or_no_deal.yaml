# Deal or No Deal (Lewis et al. 2017, CC BY-NC 4.0): one side's view of a negotiation.
#   branchwise run pipelines/recipes/deal_or_no_deal.yaml data_root=FOLDER
version: 1
name: deal_or_no_deal
data_root: data

sources:
  - files: {train: deal_or_no_deal/train.txt, test: deal_or_no_deal/test.txt}
    columns: [line]
    quotes: false
    function: deal_or_no_deal.py:parse
    state: items
    turns: turns
    # Most dialogues are there twice, once from each side.
    group: dialogue
    questions:
      deal: {type: noul, instructions: "Will the two sides reach a deal?", label: deal}
      points:
        type: score
        instructions: How many of the 10 points will YOU get?
        criteria: [0 to 2, 3 to 4, 5 to 6, 7 to 8, 9 to 10]
        label: points
        bins: [3, 5, 7, 9]
