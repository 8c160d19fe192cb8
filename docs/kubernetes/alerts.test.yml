# Run with: promtool test rules alerts.test.yml
# Each test has a replica that must raise the alert, and others that must not.
rule_files: [alerts.rules.yml]
evaluation_interval: 1m
tests:
  - name: a miss or an eager step fires for a quarter of an hour, and a restart does not
    interval: 1m
    input_series:
      - {series: 'bucketwarm_misses_total{instance="missed"}', values: 0x9 1x30}
      - {series: 'bucketwarm_misses_total{instance="eager"}', values: 0x40}
      - {series: 'bucketwarm_eager_steps_total{instance="eager"}', values: 0x9 5x30}
      - {series: 'bucketwarm_misses_total{instance="restarted"}', values: 3x9 0x30}
    alert_rule_test:
      - {alertname: BucketMisses, eval_time: 9m, exp_alerts: []}
      - alertname: BucketMisses
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: missed, severity: warning}
            exp_annotations:
              summary: Steps on missed found no warm graph.
              description: &misses >-
                Its log names each shape. Run bucketwarm check on the file with the engine's command line.
          - exp_labels: {instance: eager, severity: warning}
            exp_annotations:
              summary: Steps on eager found no warm graph.
              description: *misses
      - {alertname: BucketMisses, eval_time: 30m, exp_alerts: []}

  - name: drift fires after an hour, but not when it is slight, idle or unknown
    interval: 1m
    input_series:
      - {series: 'bucketwarm_padded_step_seconds_total{instance="drifted"}', values: 0+55x120}
      - {series: 'bucketwarm_default_step_seconds_total{instance="drifted"}', values: 0+50x120}
      - {series: 'bucketwarm_padded_step_seconds_total{instance="slight"}', values: 0+52x120}
      - {series: 'bucketwarm_default_step_seconds_total{instance="slight"}', values: 0+50x120}
      - {series: 'bucketwarm_padded_step_seconds_total{instance="idle"}', values: 900x120}
      - {series: 'bucketwarm_default_step_seconds_total{instance="idle"}', values: 100x120}
      - {series: 'bucketwarm_steps_total{instance="unknown"}', values: 0+1000x120}
    alert_rule_test:
      - {alertname: BucketPaddingDrift, eval_time: 50m, exp_alerts: []}
      - alertname: BucketPaddingDrift
        eval_time: 70m
        exp_alerts:
          - exp_labels: {instance: drifted, severity: warning}
            exp_annotations:
              summary: The traffic on drifted takes over 5% longer than on the engine's own list.
              description: The workload has moved away from the plan. Restart under --auto, or else plan again.

  - name: a lasting gain fires, but not a small or a passing one
    interval: 1m
    input_series:
      - {series: 'bucketwarm_restart_gain_ratio{instance="stale"}', values: 0.25x120}
      - {series: 'bucketwarm_restart_gain_ratio{instance="small"}', values: 0.04x120}
      - {series: 'bucketwarm_restart_gain_ratio{instance="passing"}', values: 0.3x40 0x80}
    alert_rule_test:
      - {alertname: BucketRestartWouldGain, eval_time: 35m, exp_alerts: []}
      - alertname: BucketRestartWouldGain
        eval_time: 70m
        exp_alerts:
          - exp_labels: {instance: stale, severity: info}
            exp_annotations:
              summary: A restart of stale would cut its mean latency by 25%.
              description: Its next start will plan from the new traffic. Restart it when that suits you.

  - name: a mismatch fires at once
    interval: 1m
    input_series:
      - {series: 'bucketwarm_mismatches{instance="other"}', values: 2x5}
      - {series: 'bucketwarm_mismatches{instance="same"}', values: 0x5}
    alert_rule_test:
      - alertname: BucketFileMismatch
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: other, severity: warning}
            exp_annotations:
              summary: The engine on other has other limits or buckets than its file.
              description: Its log says which.
