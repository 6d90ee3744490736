# For `promtool test rules`: each example alert fires on its fault, and none on a sound job.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - name: a sound job whose two workers take turns to be last, and a shard that exited when done
    interval: 1m
    input_series:
      - { series: 'up{job="a",instance="0"}', values: 1x60 }
      - { series: 'psd_job_state{job="a",instance="0",state="running"}', values: 1x60 }
      - { series: 'psd_job_step{job="a",instance="0"}', values: 0+100x60 }
      - { series: 'psd_workers{job="a",instance="0"}', values: 2x60 }
      - { series: 'psd_worker_waited_for_seconds_total{job="a",worker="1",name="x"}', values: 0+15x60 }
      - { series: 'psd_worker_waited_for_seconds_total{job="a",worker="2",name="y"}', values: 0+18x60 }
      - { series: 'psd_evictions_total{job="a",instance="0"}', values: 0x45 1x14 }
      - { series: 'psd_dropped_gradients_total{job="a",instance="0",reason="not_finite"}', values: 0x48 1x11 }
      - { series: 'psd_checkpoint_failures_total{job="a",instance="0"}', values: 1x60 }
      - { series: 'psd_checkpoint_timestamp_seconds{job="a",instance="0"}', values: 0+60x60 }
      - { series: 'psd_table_refused_rows_total{job="a",instance="0",table="user"}', values: 5x60 }
      - { series: 'up{job="b",instance="0"}', values: 1x10 0x49 }
      - { series: 'psd_job_state{job="b",instance="0",state="running"}', values: 1x8 0 0 stale }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 50m, exp_samples: [] }

  - name: a set that has drained a member, and has mended a loss long ago
    interval: 1m
    input_series:
      - { series: 'up{job="a",instance="0"}', values: 1x30 0x29 }
      - { series: 'psd_job_state{job="a",instance="0",state="running"}', values: 1x30 stale }
      - { series: 'psd_job_step{job="a",instance="0"}', values: 0+9x30 stale }
      - { series: 'psd_job_state{job="a",instance="1",state="running"}', values: 1x60 }
      - { series: 'psd_job_step{job="a",instance="1"}', values: 0+9x60 }
      - { series: 'psd_set_members{job="a",instance="1",state="up"}', values: 3x30 2x29 }
      - { series: 'psd_set_blocked{job="a",instance="1"}', values: 0x60 }
      - { series: 'psd_set_vacant_parts{job="a",instance="1"}', values: 0x60 }
      - { series: 'psd_set_single_parts{job="a",instance="1"}', values: 0x47 1x12 }
      - { series: 'psd_set_exposed_seconds{job="a",instance="1"}', values: 0x47 0+60x12 }
      - { series: 'psd_set_take_overs_total{job="a",instance="1"}', values: 0x10 1x49 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 50m, exp_samples: [] }

  - name: every fault of a set, whose stalled job is on a part that was taken over
    interval: 1m
    input_series:
      - { series: 'psd_job_state{job="a",instance="1",taken_over="0",state="running"}', values: 1x60 }
      - { series: 'psd_job_step{job="a",instance="1",taken_over="0"}', values: 7x60 }
      - { series: 'psd_set_blocked{job="a",instance="1"}', values: 0x45 1x14 }
      - { series: 'psd_set_vacant_parts{job="a",instance="1",psd_job="x"}', values: 0x45 1x14 }
      - { series: 'psd_set_single_parts{job="a",instance="1",psd_job="y"}', values: 0x30 1x29 }
      - { series: 'psd_set_exposed_seconds{job="a",instance="1",psd_job="y"}', values: 0x30 0+60x29 }
      - { series: 'psd_set_take_overs_total{job="a",instance="1"}', values: 0x45 1x14 }
    promql_expr_test:
      - expr: count by (alertname, psd_job) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - { labels: '{alertname="PsdJobStalled"}', value: 1 }
          - { labels: '{alertname="PsdSetBlocked"}', value: 1 }
          - { labels: '{alertname="PsdPartVacant",psd_job="x"}', value: 1 }
          - { labels: '{alertname="PsdOneCopy",psd_job="y"}', value: 1 }
          - { labels: '{alertname="PsdPartTakenOver"}', value: 1 }

  - name: every fault at once
    interval: 1m
    input_series:
      - { series: 'up{job="a",instance="1"}', values: 1x10 0x49 }
      - { series: 'psd_job_state{job="a",instance="1",state="running"}', values: 1x10 stale }
      - { series: 'psd_job_state{job="a",instance="0",state="running"}', values: 1x60 }
      - { series: 'psd_job_step{job="a",instance="0"}', values: 7x60 }
      - { series: 'psd_workers{job="a",instance="0"}', values: 2x60 }
      - { series: 'psd_worker_waited_for_seconds_total{job="a",worker="1",name="x"}', values: 0+1x60 }
      - { series: 'psd_worker_waited_for_seconds_total{job="a",worker="2",name="y"}', values: 0+30x60 }
      - { series: 'psd_evictions_total{job="a",instance="0"}', values: 0+1x60 }
      - { series: 'psd_dropped_gradients_total{job="a",instance="0",reason="not_finite"}', values: 0+1x60 }
      - { series: 'psd_checkpoint_failures_total{job="a",instance="0"}', values: 0x45 1x14 }
      - { series: 'psd_checkpoint_timestamp_seconds{job="a",instance="0"}', values: 0x60 }
      - { series: 'psd_table_refused_rows_total{job="a",instance="0",table="user"}', values: 0x45 9x14 }
    promql_expr_test:
      - expr: count by (alertname, worker) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - { labels: '{alertname="PsdShardDown"}', value: 1 }
          - { labels: '{alertname="PsdJobStalled"}', value: 1 }
          - { labels: '{alertname="PsdStraggler",worker="2"}', value: 1 }
          - { labels: '{alertname="PsdWorkersEvicted"}', value: 1 }
          - { labels: '{alertname="PsdGradientsNotFinite"}', value: 1 }
          - { labels: '{alertname="PsdRowsRefused"}', value: 1 }
          - { labels: '{alertname="PsdCheckpointFailed"}', value: 1 }
          - { labels: '{alertname="PsdCheckpointOld"}', value: 1 }

  - name: every fault in a named job, beside a sound default one
    interval: 1m
    input_series:
      - { series: 'up{job="a",instance="1"}', values: 1x10 0x49 }
      - { series: 'psd_job_state{job="a",psd_job="g",instance="1",state="running"}', values: 1x10 stale }
      - { series: 'psd_job_state{job="a",psd_job="g",instance="0",state="running"}', values: 1x60 }
      - { series: 'psd_job_step{job="a",psd_job="g",instance="0"}', values: 7x60 }
      - { series: 'psd_workers{job="a",psd_job="g",instance="0"}', values: 2x60 }
      - { series: 'psd_worker_waited_for_seconds_total{job="a",psd_job="g",worker="1",name="x"}', values: 0+1x60 }
      - { series: 'psd_worker_waited_for_seconds_total{job="a",psd_job="g",worker="2",name="y"}', values: 0+30x60 }
      - { series: 'psd_evictions_total{job="a",psd_job="g",instance="0"}', values: 0+1x60 }
      - { series: 'psd_dropped_gradients_total{job="a",psd_job="g",instance="0",reason="not_finite"}', values: 0+1x60 }
      - { series: 'psd_checkpoint_failures_total{job="a",psd_job="g",instance="0"}', values: 0x45 1x14 }
      - { series: 'psd_checkpoint_timestamp_seconds{job="a",psd_job="g",instance="0"}', values: 0x60 }
      - { series: 'psd_job_state{job="a",instance="0",state="running"}', values: 1x60 }
      - { series: 'psd_job_step{job="a",instance="0"}', values: 0+100x60 }
      - { series: 'psd_workers{job="a",instance="0"}', values: 2x60 }
      - { series: 'psd_worker_waited_for_seconds_total{job="a",worker="1",name="x"}', values: 0+15x60 }
      - { series: 'psd_worker_waited_for_seconds_total{job="a",worker="2",name="y"}', values: 0+18x60 }
      - { series: 'psd_evictions_total{job="a",instance="0"}', values: 0x45 1x14 }
      - { series: 'psd_dropped_gradients_total{job="a",instance="0",reason="not_finite"}', values: 0x48 1x11 }
      - { series: 'psd_checkpoint_failures_total{job="a",instance="0"}', values: 1x60 }
      - { series: 'psd_checkpoint_timestamp_seconds{job="a",instance="0"}', values: 0+60x60 }
    promql_expr_test:
      - expr: count by (alertname, psd_job, worker) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - { labels: '{alertname="PsdShardDown"}', value: 1 }
          - { labels: '{alertname="PsdJobStalled",psd_job="g"}', value: 1 }
          - { labels: '{alertname="PsdStraggler",psd_job="g",worker="2"}', value: 1 }
          - { labels: '{alertname="PsdWorkersEvicted",psd_job="g"}', value: 1 }
          - { labels: '{alertname="PsdGradientsNotFinite",psd_job="g"}', value: 1 }
          - { labels: '{alertname="PsdCheckpointFailed",psd_job="g"}', value: 1 }
          - { labels: '{alertname="PsdCheckpointOld",psd_job="g"}', value: 1 }
    alert_rule_test:
      - eval_time: 50m
        alertname: PsdWorkersEvicted
        exp_alerts:
          - exp_labels: { job: a, psd_job: g, severity: warning }
            exp_annotations:
              summary: "Workers of the job g keep dying or losing their connection. psd's log names them."
