# CaSiNo (Chawla et al. 2021, CC BY 4.0): how a negotiation over camping supplies ends for one side.
#   branchwise run pipelines/recipes/casino.yaml data_root=FOLDER
version: 1
name: casino
data_root: data

sources:
  - files: {train: casino/train.json, validation: casino/valid.json, test: casino/test.json}
    state: >-
      mturk_agent_1 needs {participant_info.mturk_agent_1.value2issue.High} most and
      {participant_info.mturk_agent_1.value2issue.Low} least.
    turns:
      column: chat_logs
      text: "{id}: {text}"
      # These turns are the outcome.
      where: {text: {none_of: [Submit-Deal, Accept-Deal, Reject-Deal, Walk-Away]}}
    questions:
      satisfaction:
        type: score
        instructions: How satisfied will mturk_agent_1 be?
        criteria: [extremely dissatisfied, slightly dissatisfied, undecided, slightly satisfied, extremely satisfied]
        label: participant_info.mturk_agent_1.outcomes.satisfaction
      wins:
        type: noul
        instructions: Will mturk_agent_1 get more than half of the points?
        label: participant_info.mturk_agent_1.outcomes.points_scored
        bins: [19]

train:
  batch_size: 8
