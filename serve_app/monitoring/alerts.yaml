# Prometheus rules for an endpoint that is scraped as the job `branchwise`. docs/serving.md says what to do.
groups:
  - name: branchwise
    rules:
      - alert: BranchwiseDown
        expr: up{job="branchwise"} == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: The endpoint does not answer scrapes.}
      - alert: BranchwiseErrors
        expr: >-
          sum by (model) (rate(branchwise_requests_total{status=~"500|503"}[5m]))
          / sum by (model) (rate(branchwise_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Over 1% of requests to {{ $labels.model }} fail."}
      - alert: BranchwiseOverloaded
        expr: sum(rate(branchwise_requests_total{status="529"}[5m])) / sum(rate(branchwise_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: page}
        annotations: {summary: Over 5% of requests find the queue full.}
      - alert: BranchwiseLosesProcesses
        expr: increase(branchwise_lost_processes_total[15m]) > 0
        labels: {severity: ticket}
        annotations: {summary: "The endpoint lost a process, and Serve replaces it: {{ $labels.role }}."}
      - alert: BranchwiseControllerDown
        expr: branchwise_alert{reason="controller_down"} == 1
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: The controller is down. Answers go on.}
      - alert: BranchwiseSlow
        expr: histogram_quantile(0.95, sum by (le, model) (rate(branchwise_latency_seconds_bucket{phase="total"}[5m]))) > 2.5
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "One answer in twenty from {{ $labels.model }} takes over 2.5 s."}
      - alert: BranchwiseRolloutBlocked
        expr: branchwise_alert{reason=~"load_failed|not_gated|alias_missing|canary_failed"} == 1
        for: 1m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.route }} cannot do as the registry says: {{ $labels.reason }}."}
      - alert: BranchwiseRegistryDown
        expr: branchwise_alert{reason="registry_down"} == 1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: The registry cannot be read. Answers go on.}
      - alert: BranchwiseKeysUnreadable
        expr: branchwise_alert{reason="keys_unreadable"} == 1
        for: 1m
        labels: {severity: ticket}
        annotations: {summary: "The key file has a broken line or cannot be read, so some or all keys are refused."}
      - alert: BranchwiseDecisionLogFailing
        expr: >-
          branchwise_alert{reason="decision_log_failing"} == 1
          or rate(branchwise_logged_decisions_total{fate="dropped"}[5m]) > 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: The decision log's store or journal is failing. Answers go on.}
      - alert: BranchwisePromiseBroken
        expr: branchwise_alert{reason="promise_broken"} == 1
        labels: {severity: page}
        annotations: {summary: "Outcomes show that {{ $labels.route }} breaks a promise. /status says which."}
      - alert: BranchwisePromisesUnchecked
        expr: branchwise_alert{reason="promises_unchecked"} == 1
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "The decision log cannot be read, so a broken promise would go unnoticed."}
      - alert: BranchwiseTakeoverWithdrawn
        expr: branchwise_alert{reason="takeover_withdrawn"} == 1
        labels: {severity: ticket}
        annotations: {summary: "A student broke its promise, so the teacher answers that question again."}
      - alert: BranchwiseLearningFails
        expr: branchwise_alert{reason=~"learning_failed|learning_stalled"} == 1
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: No student can be trained. Answers and audits go on.}
      - alert: BranchwiseNeverExplores
        expr: branchwise_alert{reason="never_explored"} == 1
        for: 1h
        labels: {severity: ticket}
        annotations: {summary: No request has had a question that is to be explored.}
      - alert: BranchwiseEscalationFails
        expr: >-
          sum by (model) (rate(branchwise_escalations_total{outcome!="answered"}[10m]))
          / sum by (model) (rate(branchwise_escalations_total[10m])) > 0.1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "The larger model leaves over 10% of the questions from {{ $labels.model }} unanswered."}
      - alert: BranchwiseUnfamiliarInput
        expr: >-
          sum by (model) (rate(branchwise_guard_warnings_total[30m]))
          / sum by (model) (rate(branchwise_states_total[30m])) > 0.1
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "The guard flags over 10% of the states sent to {{ $labels.model }}."}
      - alert: BranchwiseCanaryFails
        expr: sum by (model) (rate(branchwise_canary_errors_total[10m])) > 0
        labels: {severity: ticket}
        annotations: {summary: "The canary {{ $labels.model }} fails to answer."}
      - alert: BranchwiseCanaryDisagrees
        expr: >-
          sum by (model) (rate(branchwise_canary_questions_total{agreed="false"}[30m]))
          / sum by (model) (rate(branchwise_canary_questions_total[30m])) > 0.2
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.model }} answers over 20% of questions differently."}
