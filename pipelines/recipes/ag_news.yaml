# AG News (Zhang, Zhao and LeCun 2015, from A. Gulli's corpus; non-commercial): an article's section.
#   branchwise run pipelines/recipes/ag_news.yaml data_root=FOLDER
version: 1
name: ag_news
data_root: data

sources:
  - files: {train: ag_news/train.csv, test: ag_news/test.csv}
    # The training file has no titles of its own, so as two fields the splits would look different.
    state: "{title} {description}"
    questions:
      section:
        type: choice
        instructions: Which section does this article belong in?
        rewordings: ["What is this story about?", "Where would an editor file this?"]
        criteria: [world, sports, business, science and technology]
        label: label
        positions_from: 1

train:
  augment: {irrelevant_option: 0.1, none_right: 0.05, none_wrong: 0.1}
