# SNLI (Bowman et al. 2015, CC BY-SA 4.0): does one sentence follow from another?
#   branchwise run pipelines/recipes/snli.yaml data_root=FOLDER
version: 1
name: snli
data_root: data

sources:
  - files: {train: snli/train.jsonl, test: snli/test.jsonl}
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
