# Prometheus alert rules for `specrl serve` and for specrl in vLLM. docs/monitoring.md explains them.
groups:
  - name: specrl
    rules:
      - alert: SpecrlFallback
        # The guard retries a controller now and then, so the gauge of a bad one need not stay at 1.
        expr: avg_over_time(specrl_policy_fallback_active[5m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The guard has taken over on {{ $labels.instance }}. Its log says why. Run
            `specrl rollout rollback`, or train on present traffic. If the log says that specrl
            cannot follow vLLM's scheduler, restart vLLM.

      - alert: SpecrlControlProblems
        expr: specrl_control_problems > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot follow its control folder, so a rollback may not reach it.
            Read its log or `specrl rollout status`, and check the folder's mount, space and permissions.

      - alert: SpecrlCandidateStopped
        expr: max by (job) (specrl_candidate_stopped) == 1
        labels: {severity: info}
        annotations:
          summary: >-
            The candidate of {{ $labels.job }} lost or failed, and the baseline has all traffic.
            See `specrl rollout status`, and end the trial with `specrl rollout rollback`.

      - alert: SpecrlBaselinesDiffer
        expr: count by (job) (count by (job, controller) (specrl_controller_info{role="baseline"} == 1)) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The replicas of {{ $labels.job }} run {{ $value }} different baselines. Give them one
            control folder, and name one baseline with `specrl rollout set`.

      - alert: SpecrlRecordingsLost
        expr: increase(specrl_recordings_total{result="lost"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} has lost recordings. Free space in its recordings folder, and check
            its permissions.

      - alert: SpecrlStepsFail
        expr: increase(specrl_failed_steps_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            Steps of {{ $labels.instance }} failed, and their requests with them. Its log has the error.
            If memory ran out, lower the batch size.

      - alert: SpecrlEngineUnhealthy
        # A server whose engine fails shuts down, often before the next scrape.
        expr: >-
          max by (job, instance) (specrl_engine_healthy) == 0
          or (max by (job, instance) (up) == 0 and on (job, instance) max_over_time(specrl_controller_info[60m]))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            The engine of {{ $labels.instance }} has failed, or its metrics cannot be read. Read its log,
            and restart it. If it runs, check the scrape's API key.
