# GoEmotions (Demszky et al. 2020, Apache 2.0): one row per rater. It contains offensive language.
#   branchwise run pipelines/recipes/goemotions.yaml data_root=FOLDER
version: 1
name: goemotions
data_root: data

sources:
  - files: {train: goemotions/train.csv, test: goemotions/test.csv}
    one_row_per_rater: true
    where: {example_very_unclear: false}
    state: text
    questions:
      emotion:
        type: choice
        instructions: Which emotion does this comment express?
        votes: [
          admiration, amusement, anger, annoyance, approval, caring, confusion, curiosity, desire,
          disappointment, disapproval, disgust, embarrassment, excitement, fear, gratitude, grief, joy, love,
          nervousness, optimism, pride, realization, relief, remorse, sadness, surprise, neutral,
        ]
      annoyed: {type: noul, instructions: "Is the writer annoyed?", label: annoyance}
      grateful: {type: noul, instructions: "Is the writer grateful?", label: gratitude}

schema_first_from: 20
