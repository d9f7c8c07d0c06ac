# For `promtool test rules`. Each check lists every alert that is firing, so a stray one fails it too.
rule_files: [../../deploy/helm/leaveout/files/alerts.yaml]
tests:
  - name: A healthy server, with callers' mistakes, raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="leaveout"}', values: 1x60}
      - {series: 'grpc_server_handled_total{job="leaveout", grpc_code="OK"}', values: 0+1000x60}
      - {series: 'grpc_server_handled_total{job="leaveout", grpc_code="INVALID_ARGUMENT"}', values: 0+1000x60}
      - {series: 'grpc_server_handled_total{job="leaveout", grpc_code="INTERNAL"}', values: 0+10x60}
      - {series: 'grpc_server_handled_total{job="leaveout", grpc_code="RESOURCE_EXHAUSTED"}', values: 0+50x60}
      - {series: 'grpc_server_handling_seconds_bucket{job="leaveout", grpc_method="ScoreInfluence", le="10.0"}', values: 0+90x60}
      - {series: 'grpc_server_handling_seconds_bucket{job="leaveout", grpc_method="ScoreInfluence", le="30.0"}', values: 0+100x60}
      - {series: 'grpc_server_handling_seconds_bucket{job="leaveout", grpc_method="ScoreInfluence", le="+Inf"}', values: 0+100x60}
      - {series: 'leaveout_redis_up{job="leaveout"}', values: 1x60}
      - {series: 'leaveout_redis_faults_total{job="leaveout", kind="incomplete"}', values: 0x19 3x40}
      - {series: 'leaveout_build_failures_total{job="leaveout"}', values: 2x60}
      - {series: 'leaveout_store_bytes{job="leaveout", state="free"}', values: 11x60}
      - {series: 'leaveout_store_bytes{job="leaveout", state="total"}', values: 100x60}
    promql_expr_test:
      - {expr: &firing 'group by (alertname) (ALERTS{alertstate="firing"})', eval_time: 25m, exp_samples: []}
      - {expr: *firing, eval_time: 45m, exp_samples: []}
      - {expr: *firing, eval_time: 55m, exp_samples: []}

  - name: No target at all
    interval: 1m
    input_series: []
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="LeaveoutDown"}', value: 1}]}

  - name: Every replica is down
    interval: 1m
    input_series:
      - {series: 'up{job="leaveout", instance="a"}', values: 0x60}
      - {series: 'up{job="leaveout", instance="b"}', values: 0x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="LeaveoutDown"}', value: 1}]}

  - name: One of two replicas is down
    interval: 1m
    input_series:
      - {series: 'up{job="leaveout", instance="a"}', values: 1x60}
      - {series: 'up{job="leaveout", instance="b"}', values: 0x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="LeaveoutReplicaDown"}', value: 1}]}

  - name: A tenth of calls fail
    interval: 1m
    input_series:
      - {series: 'up{job="leaveout"}', values: 1x60}
      - {series: 'grpc_server_handled_total{job="leaveout", grpc_code="OK"}', values: 0+90x60}
      - {series: 'grpc_server_handled_total{job="leaveout", grpc_code="INTERNAL"}', values: 0+10x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="LeaveoutCallsFailing"}', value: 1}]}

  - name: A tenth of calls are shed
    interval: 1m
    input_series:
      - {series: 'up{job="leaveout"}', values: 1x60}
      - {series: 'grpc_server_handled_total{job="leaveout", grpc_code="OK"}', values: 0+90x60}
      - {series: 'grpc_server_handled_total{job="leaveout", grpc_code="RESOURCE_EXHAUSTED"}', values: 0+10x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="LeaveoutOverloaded"}', value: 1}]}

  - name: Most queries are slow
    interval: 1m
    input_series:
      - {series: 'up{job="leaveout"}', values: 1x60}
      - {series: 'grpc_server_handling_seconds_bucket{job="leaveout", grpc_method="ScoreInfluence", le="10.0"}', values: 0+10x60}
      - {series: 'grpc_server_handling_seconds_bucket{job="leaveout", grpc_method="ScoreInfluence", le="30.0"}', values: 0+100x60}
      - {series: 'grpc_server_handling_seconds_bucket{job="leaveout", grpc_method="ScoreInfluence", le="+Inf"}', values: 0+100x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - {expr: *firing, eval_time: 17m, exp_samples: [{labels: '{alertname="LeaveoutQueriesSlow"}', value: 1}]}

  - name: Redis goes away, and comes back
    interval: 1m
    input_series:
      - {series: 'up{job="leaveout"}', values: 1x60}
      - {series: 'leaveout_redis_up{job="leaveout"}', values: 1x9 0x9 1x9}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="LeaveoutRedisDown"}', value: 1}]}
      - {expr: *firing, eval_time: 21m, exp_samples: []}

  - name: Redis keeps refusing
    interval: 1m
    input_series:
      - {series: 'up{job="leaveout"}', values: 1x60}
      - {series: 'leaveout_redis_faults_total{job="leaveout", kind="refused"}', values: 0+1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 29m, exp_samples: []}
      - {expr: *firing, eval_time: 32m, exp_samples: [{labels: '{alertname="LeaveoutRedisFaults"}', value: 1}]}

  - name: One build fails
    interval: 1m
    input_series:
      - {series: 'up{job="leaveout"}', values: 1x60}
      - {series: 'leaveout_build_failures_total{job="leaveout"}', values: 0x9 1x50}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 11m, exp_samples: [{labels: '{alertname="LeaveoutBuildFailed"}', value: 1}]}
      - {expr: *firing, eval_time: 27m, exp_samples: []}

  - name: The disk fills
    interval: 1m
    input_series:
      - {series: 'up{job="leaveout"}', values: 1x60}
      - {series: 'leaveout_store_bytes{job="leaveout", state="free"}', values: 50x9 9x50}
      - {series: 'leaveout_store_bytes{job="leaveout", state="total"}', values: 100x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 19m, exp_samples: []}
      - {expr: *firing, eval_time: 21m, exp_samples: [{labels: '{alertname="LeaveoutStoreFilling"}', value: 1}]}
