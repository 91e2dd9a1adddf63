# ChaosNLI (Nie, Zhou and Bansal 2020, CC BY-NC 4.0): soft targets from 100 votes an item.
#   branchwise run pipelines/recipes/chaosnli.yaml data_root=FOLDER
version: 1
name: chaosnli
data_root: data

sources:
  - &pairs
    task: chaos_snli
    files: {train: chaosnli/snli_train.jsonl, test: chaosnli/snli_test.jsonl}
    state: {premise: example.premise, hypothesis: example.hypothesis}
    group: example.premise
    questions:
      relation:
        type: choice
        instructions: How does the hypothesis relate to the premise?
        criteria: [entailment, neutral, contradiction]
        votes: label_count
        label: majority_label
        label_map: {e: entailment, n: neutral, c: contradiction}

  - <<: *pairs
    task: chaos_mnli
    files: {train: chaosnli/mnli_m_train.jsonl, test: chaosnli/mnli_m_test.jsonl}

  - task: chaos_alphanli
    files: {train: chaosnli/alphanli_train.jsonl, test: chaosnli/alphanli_test.jsonl}
    state: {beginning: example.obs1, ending: example.obs2}
    group: example.obs1
    questions:
      middle:
        type: choice
        instructions: What happened in between?
        criteria_from: [example.hyp1, example.hyp2]
        votes: label_count
        label: majority_label
        positions_from: 1
