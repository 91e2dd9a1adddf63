# A chat model learns AG News, and keeps its answers to other questions. Each set's own recipe credits it.
#   branchwise run pipelines/recipes/ag_news-chat.yaml data_root=FOLDER
version: 1
name: ag_news-chat
start_from: chat:HuggingFaceTB/SmolLM2-360M-Instruct
data_root: data

sources:
  - task: ag_news
    share: 2
    files: {train: ag_news/train.csv}
    sample: 0.1
    state: "{title} {description}"
    questions:
      section:
        type: choice
        instructions: Which section does this article belong in?
        criteria: [world, sports, business, science and technology]
        label: label
        positions_from: 1

  # Between them, the anchors ask every type of question.
  - task: mnli
    anchor: true
    share: 1
    files: {train: mnli/train.tsv}
    sample: 0.05
    quotes: false
    state: [premise, hypothesis]
    group: premise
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

  - task: politeness
    anchor: true
    share: 1
    files: {train: politeness/*_train.csv}
    sample: 0.05
    state: Request
    questions:
      politeness:
        type: score
        instructions: How polite is this request?
        criteria: [very impolite, impolite, neutral, polite, very polite]
        raters: [Score1, Score2, Score3, Score4, Score5]
        bins: [6, 11, 16, 21]

splits: {validation: 0.08, calibration: 0.06, test: 0.06}

train:
  batch_size: 8
  steps: 60
  lr: 1e-4
  validation_records: 48
