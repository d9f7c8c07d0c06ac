# A Prometheus rule file for a scrape job named leaveout. The chart puts in its release's own job and namespace.
groups:
  - name: leaveout
    rules:
      - alert: LeaveoutDown
        expr: absent(up{job="leaveout"}) or max by (job, namespace) (up{job="leaveout"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No server answers scrapes.

      - alert: LeaveoutReplicaDown
        expr: up{job="leaveout"} == 0 and on (job, namespace) up{job="leaveout"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One replica does not answer scrapes, while others do.

      - alert: LeaveoutCallsFailing
        expr: |
          sum by (job, namespace) (rate(grpc_server_handled_total{job="leaveout", grpc_code=~"INTERNAL|DATA_LOSS|UNAVAILABLE"}[5m]))
            / sum by (job, namespace) (rate(grpc_server_handled_total{job="leaveout"}[5m])) > 0.02
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of calls fail through no fault of the caller. The log has their request ids.

      - alert: LeaveoutOverloaded
        expr: |
          sum by (job, namespace) (rate(grpc_server_handled_total{job="leaveout", grpc_code="RESOURCE_EXHAUSTED"}[5m]))
            / sum by (job, namespace) (rate(grpc_server_handled_total{job="leaveout"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of calls are turned away. Add replicas, memory or disk.

      - alert: LeaveoutQueriesSlow
        expr: |
          histogram_quantile(0.5, sum by (job, namespace, le) (
            rate(grpc_server_handling_seconds_bucket{job="leaveout", grpc_method="ScoreInfluence"}[5m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most ScoreInfluence calls take over 10 seconds. The dashboard shows in which stage.

      - alert: LeaveoutRedisDown
        expr: leaveout_redis_up{job="leaveout"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis does not answer. Answers are still right, but each replica builds for itself, on its own disk.

      - alert: LeaveoutRedisFaults
        expr: rate(leaveout_redis_faults_total{job="leaveout", kind=~"refused|incomplete"}[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Redis keeps refusing or losing values. Check its memory and password.

      - alert: LeaveoutBuildFailed
        expr: increase(leaveout_build_failures_total{job="leaveout"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A build failed, so callers may still be on an older version.

      - alert: LeaveoutStoreFilling
        expr: |
          leaveout_store_bytes{job="leaveout", state="free"}
            / ignoring (state) leaveout_store_bytes{job="leaveout", state="total"} < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The store's disk is over 90% full. Enlarge it, delete models, or set --keep-versions.
