# Stanford Politeness (Danescu-Niculescu-Mizil et al. 2013): five raters, each from 1 to 25.
#   branchwise run pipelines/recipes/politeness.yaml data_root=FOLDER
version: 1
name: politeness
data_root: data

sources:
  - files: {train: politeness/*_train.csv, test: politeness/*_test.csv}
    state: Request
    slices: Community
    questions:
      politeness:
        type: score
        instructions: How polite is this request?
        criteria: [very impolite, impolite, neutral, polite, very polite]
        raters: [Score1, Score2, Score3, Score4, Score5]
        bins: [6, 11, 16, 21]
