# general.yaml from the published kev-4b, on all the rows, with one worker on each GPU. It has not run on a GPU.
#   branchwise run pipelines/recipes/general-4b.yaml data_root=FOLDER
version: 1
name: general-4b
start_from: hub:jaredpalmer/kev-4b@v1.0
data_root: data

sources:
  - task: ag_news
    files: {train: ag_news/train.csv, test: ag_news/test.csv}
    state: "{title} {description}"
    questions:
      section:
        type: choice
        instructions: Which section does this article belong in?
        rewordings: ["What is this story about?", "Where would an editor file this?"]
        criteria: [world, sports, business, science and technology]
        label: label
        positions_from: 1

  - task: mnli
    files: {train: mnli/train.tsv, test: mnli/test.tsv}
    quotes: false
    state: [premise, hypothesis]
    group: premise
    questions:
      relation: &relation
        type: choice
        instructions: How does the hypothesis relate to the premise?
        criteria: [entailment, neutral, contradiction]
        label: label

  - task: snli
    files: {train: snli/train.jsonl, test: snli/test.jsonl}
    state: {premise: sentence1, hypothesis: sentence2}
    group: sentence1
    questions:
      relation: {<<: *relation, label: gold_label}
      contradicts:
        type: noul
        instructions: Does the hypothesis contradict the premise?
        label: gold_label
        positive: contradiction

  - task: sst5
    files: {train: sst5/train.txt, test: sst5/test.txt}
    columns: [label, sentence]
    quotes: false
    state: sentence
    questions:
      sentiment:
        type: score
        instructions: How does the reviewer feel about the film?
        criteria: [very negative, negative, neutral, positive, very positive]
        label: label
        label_map:
          __label__1: very negative
          __label__2: negative
          __label__3: neutral
          __label__4: positive
          __label__5: very positive

  - task: sms_spam
    files: {train: sms_spam/train.tsv, test: sms_spam/test.tsv}
    columns: [label, message]
    quotes: false
    state: message
    questions:
      spam: {type: noul, instructions: "Is this message spam?", label: label, positive: spam}

  # The last three are held out, one of each question type. kev's card lists none of them as training data. It
  # does list AG News, MNLI and SST-5, so on those the held-out figures may flatter it.
  - task: strategyqa
    files: {test: strategyqa/test.json}
    state: "{term} ({description}). {question}"
    questions:
      answer: {type: noul, instructions: "Is the answer to this question yes?", label: answer}

  - task: cosmosqa
    files: {test: cosmosqa/test.csv}
    state: context
    questions:
      answer:
        type: choice
        instructions_from: question
        criteria_from: [answer0, answer1, answer2, answer3]
        label: label
        positions_from: 0

  - task: politeness
    files: {test: politeness/*_test.csv}
    state: Request
    questions:
      politeness:
        type: score
        instructions: How polite is this request?
        criteria: [very impolite, impolite, neutral, polite, very polite]
        raters: [Score1, Score2, Score3, Score4, Score5]
        bins: [6, 11, 16, 21]

splits:
  validation: 0.03
  calibration: 0.04
  held_out_tasks: [strategyqa, cosmosqa, politeness]

# Allow one 24 GB card and 32 GB of host memory.
train:
  batch_size: 32
  epochs: 2
  lr: 5e-5
  head_lr: 1e-4
  patience: 3
