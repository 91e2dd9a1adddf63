# What `branchwise models promote` asks of a version. docs/reference/policy.md explains each rule.
# A file given with --policy needs only the keys that it changes. `null` turns a limit off, and `off` a section.
version: 1

calibrated: true
keeps_costs: true
checks: [isolation, packed, forgery]

at_least:
  questions: 30
  calibration_questions: 30
  real_labels: null
  accuracy: null
  accuracy_over_majority: 0
  macro_f1: null
  automatable: null
  needle_recall: null

at_most:
  ece: 0.15
  nll: null
  brier: null
  confident_errors: null
  escalated: null
  flip_rate: null
  raw_flip_rate: null
  subset_flip_rate: null
  irrelevant_shift: null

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
