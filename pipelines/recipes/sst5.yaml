# SST-5 (Socher et al. 2013): the sentiment of a sentence from a film review.
#   branchwise run pipelines/recipes/sst5.yaml data_root=FOLDER
version: 1
name: sst5
data_root: data

sources:
  - files: {train: sst5/train.txt, validation: sst5/dev.txt, test: sst5/test.txt}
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
