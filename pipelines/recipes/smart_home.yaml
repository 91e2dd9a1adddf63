# Commands to a home assistant (Liu et al. 2019, CC BY 4.0), trained for a reward that has no gradient:
# 1 for a right answer, -4 for a wrong one, and 0 for leaving it to a person.
#   branchwise run pipelines/recipes/smart_home.yaml data_root=FOLDER
# FOLDER/smart_home/ holds train.csv and test.csv, with the columns command, scenario and action, from
# xliuhw/NLU-Evaluation-Data. docs/results.md compares it with cross-entropy and a threshold.
version: 1
name: smart_home
backbone: sentence-transformers/all-MiniLM-L6-v2
data_root: data

sources:
  - files: {train: smart_home/train.csv, test: smart_home/test.csv}
    state: command
    questions:
      scenario: {type: choice, instructions: "What is this command about?", label: scenario}
      action: {type: choice, instructions: "What does this command ask for?", label: action}

splits: {validation: 0.1, calibration: 0.1}

# The reward's prices, so that the endpoint's `x_action` follows them too.
costs:
  scenario: {error: 5, review: 1}
  action: {error: 5, review: 1}

train:
  workers: 1
  zero: 0
  stages:
    - {tune: head}
    - tune: head
      objective: reward
      reward: smart_home_reward.py:reward
      reward_arrays: true
      steps: 100
      batch_size: 128
      lr: 5e-4
      sigma_start: 1.5
      sigma_end: 1.5
      keep: last

# The first stage is that baseline already.
baseline: null
