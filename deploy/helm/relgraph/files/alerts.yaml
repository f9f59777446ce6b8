# A plain Prometheus rule file for the job "relgraph". The chart scopes that selector to its release.
# docs/monitoring.md has a runbook entry for each alert. Only the critical ones should page.
groups:
  - name: relgraph
    rules:
      # The thresholds.
      - {record: "relgraph:limit:failed_share", expr: "0.01", labels: {job: relgraph}}
      - {record: "relgraph:limit:overloaded_share", expr: "0.01", labels: {job: relgraph}}
      - {record: "relgraph:limit:rejected_share", expr: "0.05", labels: {job: relgraph}}
      - {record: "relgraph:limit:gate_seconds", expr: "0.1", labels: {job: relgraph}}
      - {record: "relgraph:limit:invalid_share", expr: "0.01", labels: {job: relgraph}}
      - {record: "relgraph:limit:outlier_share", expr: "0.1", labels: {job: relgraph}}
      - {record: "relgraph:limit:label_error_share", expr: "0.2", labels: {job: relgraph}}
      - {record: "relgraph:limit:certificate_days", expr: "14", labels: {job: relgraph}}
      # A source's rates are not evaluated if it sent fewer rows than this in 15 minutes.
      - {record: "relgraph:limit:fewest_rows", expr: "200", labels: {job: relgraph}}

      - record: relgraph:requests:share5m
        expr: |
          sum by (code) (rate(relgraph_requests_total{job="relgraph", method=~"Score|ScoreStream"}[5m]))
            / scalar(sum(rate(relgraph_requests_total{job="relgraph", method=~"Score|ScoreStream"}[5m])) > 0)
          > 0
        labels: {job: relgraph}

      # The service.
      - alert: RelgraphDown
        expr: absent(relgraph_store_info{job="relgraph", store_id!=""}) - 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica is serving a store.
          description: "{{ $value }} replicas can be scraped and have a store loaded."

      - alert: RelgraphReplicaDown
        expr: count(up{job="relgraph"} == 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot be scraped.
          description: "Replicas that do not respond on their metrics port: {{ $value }}."

      - alert: RelgraphRequestsFailing
        expr: |
          sum(relgraph:requests:share5m{job="relgraph", code=~"INTERNAL|UNAVAILABLE"})
            > scalar(relgraph:limit:failed_share{job="relgraph"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server is failing requests.
          description: "{{ $value | humanizePercentage }} of scoring requests fail in the server."

      - alert: RelgraphOverloaded
        expr: |
          sum(relgraph:requests:share5m{job="relgraph", code="RESOURCE_EXHAUSTED"})
            > scalar(relgraph:limit:overloaded_share{job="relgraph"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The server is shedding load.
          description: "{{ $value | humanizePercentage }} of scoring requests are rejected because a resource limit is reached."

      - alert: RelgraphRequestsRejected
        expr: |
          sum by (code) (
            relgraph:requests:share5m{job="relgraph", code=~"INVALID_ARGUMENT|FAILED_PRECONDITION|UNAUTHENTICATED"}
          ) > scalar(relgraph:limit:rejected_share{job="relgraph"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Callers send invalid or unauthenticated requests.
          description: "{{ $value | humanizePercentage }} of scoring requests end in {{ $labels.code }}."

      - alert: RelgraphGateSlow
        expr: |
          histogram_quantile(0.99, sum by (le) (rate(relgraph_request_seconds_bucket{job="relgraph", lane="express"}[5m])))
            > scalar(relgraph:limit:gate_seconds{job="relgraph"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Small requests are slow.
          description: "The 99th percentile latency of the low-latency queue is {{ $value | humanizeDuration }}."

      - alert: RelgraphStoreRefused
        expr: sum by (instance) (increase(relgraph_reloads_total{job="relgraph", result="refused"}[30m])) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A replica failed to reload its store.
          description: 'Failed reloads on {{ $labels.instance }} in 30 minutes: {{ $value | printf "%.0f" }}.'

      - alert: RelgraphStoresDiffer
        expr: count(count by (store_id) (relgraph_store_info{job="relgraph", store_id!=""})) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Replicas serve different stores.
          description: "{{ $value }} stores are being served, so a row's scores depend on the replica."

      - alert: RelgraphStateNotSaved
        expr: sum by (instance) (increase(relgraph_snapshot_failures_total{job="relgraph"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot save its drift state.
          description: 'Saves that failed on {{ $labels.instance }} in 5 minutes: {{ $value | printf "%.0f" }}.'

      - alert: RelgraphCertificateExpiring
        expr: |
          min by (instance) (relgraph_certificate_expiry_timestamp_seconds{job="relgraph"} - time()) / 86400
            < scalar(relgraph:limit:certificate_days{job="relgraph"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A replica's TLS certificate is about to expire.
          description: 'Days left on {{ $labels.instance }}: {{ $value | printf "%.0f" }}.'

      - alert: RelgraphTooManySources
        expr: sum(rate(relgraph_source_overflow_rows_total{job="relgraph"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Drift detection is skipping some sources.
          description: "{{ $value | humanize }} rows per second come from sources beyond --max-sources."

      # The traffic. Each replica tests its own part of a source's rows, and the rules use the worst result.
      - alert: RelgraphDriftSustained
        expr: |
          max by (source, kind) (
            relgraph_drift_divergence{job="relgraph"}
              and relgraph_drift_sustained{job="relgraph"} == 1
              unless ignoring (kind) relgraph_source_stale{job="relgraph"} == 1
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A source has a sustained degradation.
          description: '{{ $labels.source }} has {{ $labels.kind }} drift, at a divergence of {{ $value | printf "%.3g" }}.'

      - alert: RelgraphDrift
        expr: |
          max by (source, kind) (
            relgraph_drift_divergence{job="relgraph"}
              and relgraph_drift_firing{job="relgraph"} == 1
              unless ignoring (kind) relgraph_source_stale{job="relgraph"} == 1
          ) unless on (source, kind) relgraph_drift_sustained{job="relgraph"} == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: A source has drifted, with no sign of degradation.
          description: '{{ $labels.source }} has {{ $labels.kind }} drift, at a divergence of {{ $value | printf "%.3g" }}.'

      - alert: RelgraphManyOutliers
        expr: |
          sum by (source) (increase(relgraph_source_outliers_total{job="relgraph"}[15m]))
            / (
              sum by (source) (increase(relgraph_source_rows_total{job="relgraph"}[15m]))
                >= scalar(relgraph:limit:fewest_rows{job="relgraph"})
            ) > scalar(relgraph:limit:outlier_share{job="relgraph"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Many of a source's rows are outliers.
          description: "{{ $value | humanizePercentage }} of the rows of {{ $labels.source }} are outliers."

      - alert: RelgraphManyLabelErrors
        expr: |
          sum by (source) (increase(relgraph_source_label_errors_total{job="relgraph"}[15m]))
            / (
              sum by (source) (increase(relgraph_source_labelled_rows_total{job="relgraph"}[15m]))
                >= scalar(relgraph:limit:fewest_rows{job="relgraph"})
            ) > scalar(relgraph:limit:label_error_share{job="relgraph"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Many of a source's labels are probably wrong.
          description: "{{ $value | humanizePercentage }} of the labels of {{ $labels.source }} are flagged."

      - alert: RelgraphInvalidRows
        expr: |
          sum(rate(relgraph_rows_total{job="relgraph", status=~"non_finite_features|zero_features|invalid_probs"}[5m]))
            / sum(rate(relgraph_rows_total{job="relgraph"}[5m]))
            > scalar(relgraph:limit:invalid_share{job="relgraph"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Rows cannot be scored, and fail closed.
          description: "{{ $value | humanizePercentage }} of rows have invalid features or probabilities."

      - alert: RelgraphSourceSilent
        expr: |
          count by (source) (relgraph_source_stale{job="relgraph"} == 1)
            unless on (source) relgraph_source_stale{job="relgraph"} == 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: A source has stopped sending.
          description: "{{ $labels.source }} is stale on every replica that tracks it ({{ $value }})."
