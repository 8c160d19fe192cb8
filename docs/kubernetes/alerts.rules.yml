# Prometheus rules. With the Prometheus Operator, this is the spec of a PrometheusRule.
groups:
  - name: bucketwarm
    rules:
      - alert: BucketMisses
        expr: increase(bucketwarm_misses_total[15m]) > 0 or increase(bucketwarm_eager_steps_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Steps on {{ $labels.instance }} found no warm graph.
          description: Its log names each shape. Run bucketwarm check on the file with the engine's command line.
      - alert: BucketPaddingDrift
        expr: rate(bucketwarm_padded_step_seconds_total[1h]) > 1.05 * rate(bucketwarm_default_step_seconds_total[1h])
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The traffic on {{ $labels.instance }} takes over 5% longer than on the engine's own list.
          description: The workload has moved away from the plan. Restart under --auto, or else plan again.
      - alert: BucketRestartWouldGain
        expr: bucketwarm_restart_gain_ratio > 0.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: A restart of {{ $labels.instance }} would cut its mean latency by {{ $value | humanizePercentage }}.
          description: Its next start will plan from the new traffic. Restart it when that suits you.
      - alert: BucketFileMismatch
        expr: bucketwarm_mismatches > 0
        labels: {severity: warning}
        annotations:
          summary: The engine on {{ $labels.instance }} has other limits or buckets than its file.
          description: Its log says which.
