# An agent's runs: after each turn, will this run succeed?
#   branchwise run pipelines/recipes/agent_traces.yaml sources.0.files=/path/to/runs.jsonl
# Each line is a run: its `task`, its `messages` and whether it was a `success`. The example file is made up
# by a script, and only shows the shape.
version: 1
name: agent_traces

sources:
  - files: agent_traces.example.jsonl
    state: task
    turns:
      column: messages
      text: "{role}: {content}"
      # A grader's verdict would give the outcome away.
      where: {role: {none_of: [system, grader]}}
    conversation: true
    # Attempts at one task stay in one split.
    group: task
    questions:
      succeeds: {type: noul, instructions: "Will this run succeed?", label: success}

splits: {validation: 0.1, calibration: 0.15, test: 0.15}

train:
  batch_size: 8
  epochs: 2
  # 1 aims every turn at the run's outcome. docs/results.md compares lower values.
  td_lambda: 1
