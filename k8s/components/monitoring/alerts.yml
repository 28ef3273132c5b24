# docs/operating.md says what to do about each. With extra_models, each model alerts by itself.
groups:
  - name: warmroute
    rules:
      - alert: WarmrouteDown
        expr: up{job="warmroute"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No gateway answers a scrape.}
      - alert: WarmrouteReplicasMissing
        expr: >-
          warmroute_replicas < warmroute_min_replicas
          or (warmroute_replicas == 0 and warmroute_queued_requests > 0)
        for: 10m
        labels: {severity: critical}
        annotations: {summary: Replicas that are needed have not started.}
      - alert: WarmrouteErrors
        expr: >-
          sum by (model) (rate(warmroute_requests_total{status=~"5.."}[5m]))
          > 0.01 * sum by (model) (rate(warmroute_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests fail.}
      - alert: WarmrouteOverloaded
        expr: >-
          sum by (model) (rate(warmroute_requests_total{status="429"}[5m]))
          > 0.01 * sum by (model) (rate(warmroute_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over 1% of requests are turned away.}
      - alert: WarmrouteSlowFirstToken
        expr: >-
          histogram_quantile(0.9, rate(warmroute_time_to_first_token_seconds_bucket[5m]))
          > 2 * warmroute_target_ttft_seconds
        for: 15m
        labels: {severity: warning}
        annotations: {summary: A tenth of first tokens take over twice the target.}
      - alert: WarmrouteReplicasDying
        expr: increase(warmroute_resumed_streams_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: Replicas keep failing under answers.}
      - alert: WarmrouteCacheTooSmall
        expr: sum by (model) (rate(warmroute_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: Running sequences are paused for lack of KV blocks.}
      - alert: WarmrouteStoreFailing
        expr: >-
          sum by (model) (increase(warmroute_store_errors_total[5m])) > 0
          or max by (model) (warmroute_store_failing) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Reads or writes of the KV store keep failing.}
      - alert: WarmrouteModelFailing
        expr: warmroute_model_failing > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: An extra model cannot start.}
      - alert: WarmrouteTenantsFileRefused
        expr: warmroute_tenants_file_refused > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: An edit of the tenants file is not in force.}
