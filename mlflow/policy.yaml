# What `branchwise models promote` asks of a version. docs/reference/policy.md explains each rule.
# A file given with --policy needs only the keys that it changes. `null` turns a limit off, and `off` a section.
version: 1

calibrated: true
keeps_costs: true
keeps_promises: true
checks: [isolation, packed, forgery]

at_least:
  questions: 30
  calibration_questions: 30
  real_labels: null
  accuracy: null
  accuracy_over_majority: null
  macro_f1: null
  automatable: null
  needle_recall: null

at_most:
  ece: null
  nll: null
  brier: null
  confident_errors: null
  escalated: null
  flip_rate: null
  raw_flip_rate: null
  subset_flip_rate: null
  irrelevant_shift: null

# What each question must reach by itself, with sampling error allowed for.
per_question:
  other_cases: 5
  skill: 0
  recall: 0.15
  ece: 0.05
  escalation_loss: 0
  confidence: 0.975

# How much worse than the champion a version may be.
overall:
  accuracy: 0.03
  nll: 0.1
  confidence: 0.9
  when_unsure: refuse

# Tasks are many and small, so one fails only when it is clearly worse.
per_task:
  accuracy: 0.05
  nll: 0.15
  confidence: 0.95
  when_unsure: pass

# How much worse than its start a version may be, on each task that its recipe anchored.
anchored:
  accuracy: 0.03
  nll: null
  confidence: 0.95
  when_unsure: pass
