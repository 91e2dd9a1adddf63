# MultiNLI (Williams, Nangia and Bowman 2018; selection by Joshi et al. 2020, C-UDA 1.0).
#   branchwise run pipelines/recipes/mnli.yaml data_root=FOLDER
version: 1
name: mnli
data_root: data

sources:
  - files: {train: mnli/train.tsv, test: mnli/test.tsv}
    quotes: false
    state: [premise, hypothesis]
    group: premise
    slices: genre
    questions:
      relation:
        type: choice
        instructions: How does the hypothesis relate to the premise?
        criteria: [entailment, neutral, contradiction]
        label: label
      follows:
        type: noul
        instructions: Does the hypothesis follow from the premise?
        label: label
        positive: entailment
