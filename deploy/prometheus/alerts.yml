# Example alerts for psd. They take one Prometheus `job` to be one set of shards. The label
# `psd_job` tells their training jobs apart, and the job called default has none.
# Fit the times to your steps and checkpoints. docs/monitoring.md lists the metrics.
groups:
  - name: psd
    rules:
      # A shard that has never answered is not known to be psd, so it raises nothing. Nor does
      # one whose set goes on without it.
      - alert: PsdShardDown
        expr: >
          up == 0 and on (job, instance) last_over_time(psd_job_state{state="running"}[1h]) == 1
          unless on (job) psd_set_members
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The shard at {{ $labels.instance }} went away while it ran a job."

      - alert: PsdSetBlocked
        expr: max by (job) (psd_set_blocked) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The set cannot go on without a silent member. psctl status says what to do."

      - alert: PsdPartVacant
        expr: max by (job, psd_job) (psd_set_vacant_parts) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A part of the job {{ or $labels.psd_job \"default\" }} has lost every copy. psctl status says what to do."

      - alert: PsdOneCopy
        expr: max by (job, psd_job) (psd_set_exposed_seconds and psd_set_single_parts > 0) > 600
        labels:
          severity: warning
        annotations:
          summary: "A part of the job {{ or $labels.psd_job \"default\" }} has had only one copy for {{ $value | humanizeDuration }}. Add a shard, or see in psctl status why none is built."

      - alert: PsdPartTakenOver
        expr: increase(psd_set_take_overs_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The shard at {{ $labels.instance }} has taken over from a member that was lost. Its log names that one."

      - alert: PsdJobStalled
        expr: >
          max by (job, psd_job) (
            changes(psd_job_step[5m]) and ignoring (state) psd_job_state{state="running"} == 1
          ) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The job {{ or $labels.psd_job \"default\" }} stands still. psctl status says whom it waits for."

      # Somebody is last in every step, so this compares a worker with the usual one.
      - record: worker:psd_waited_for:ratio_rate5m
        expr: max by (job, psd_job, worker, name) (rate(psd_worker_waited_for_seconds_total[5m]))
      - alert: PsdStraggler
        expr: >
          worker:psd_waited_for:ratio_rate5m
          > on (job, psd_job) group_left 0.2 + quantile by (job, psd_job) (0.25, worker:psd_waited_for:ratio_rate5m)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Worker {{ $labels.worker }} ({{ $labels.name }}) holds up the job {{ or $labels.psd_job \"default\" }} {{ $value | humanizePercentage }} of the time."

      - alert: PsdWorkersEvicted
        expr: max by (job, psd_job) (increase(psd_evictions_total[15m])) >= 3
        labels:
          severity: warning
        annotations:
          summary: "Workers of the job {{ or $labels.psd_job \"default\" }} keep dying or losing their connection. psd's log names them."

      - alert: PsdGradientsNotFinite
        expr: max by (job, psd_job) (increase(psd_dropped_gradients_total{reason="not_finite"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Gradients of the job {{ or $labels.psd_job \"default\" }} keep overflowing, and are dropped. Try a lower learning rate."

      - alert: PsdRowsRefused
        expr: increase(psd_table_refused_rows_total[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "The shard at {{ $labels.instance }} has no room for new rows of the table {{ $labels.table }}. Raise its --max-memory, give it a --table-dir, or add shards."

      - alert: PsdCheckpointFailed
        expr: increase(psd_checkpoint_failures_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The shard at {{ $labels.instance }} could not write a checkpoint of the job {{ or $labels.psd_job \"default\" }}. Its log says why."

      - alert: PsdCheckpointOld
        expr: >
          max by (job, psd_job) (time() - psd_checkpoint_timestamp_seconds and psd_workers > 0) > 1800
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The job {{ or $labels.psd_job \"default\" }} has had no whole checkpoint for over half an hour."
