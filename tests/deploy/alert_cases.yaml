# For `promtool test rules`. Samples are a minute apart; "0+60x30" is a counter that increases by 1 per second.
rule_files: [../../deploy/helm/relgraph/files/alerts.yaml]

tests:
  - name: a healthy service raises no alert
    interval: 1m
    input_series:
      - {series: 'up{job="relgraph"}', values: 1x30}
      - {series: 'relgraph_store_info{job="relgraph", store_id="s1"}', values: 1x30}
      - {series: 'relgraph_requests_total{job="relgraph", method="Score", code="OK"}', values: 0+1000x30}
      - {series: 'relgraph_requests_total{job="relgraph", method="Score", code="INTERNAL"}', values: 0+1x30}
      - {series: 'relgraph_requests_total{job="relgraph", method="Score", code="CANCELLED"}', values: 0+500x30}
      - {series: 'relgraph_rows_total{job="relgraph", status="ok"}', values: 0+600x30}
      - {series: 'relgraph_rows_total{job="relgraph", status="zero_features"}', values: 0+1x30}
      - {series: 'relgraph_source_rows_total{job="relgraph", source="shop"}', values: 0+600x30}
      - {series: 'relgraph_source_outliers_total{job="relgraph", source="shop"}', values: 0+6x30}
      - {series: 'relgraph_source_labelled_rows_total{job="relgraph", source="shop"}', values: 0+600x30}
      - {series: 'relgraph_source_label_errors_total{job="relgraph", source="shop"}', values: 0+30x30}
      - series: 'relgraph_drift_divergence{job="relgraph", instance="a", source="shop", kind="labels"}'
        values: 0.01x30
      - {series: 'relgraph_drift_firing{job="relgraph", instance="a", source="shop", kind="labels"}', values: 0x30}
      - {series: 'relgraph_drift_sustained{job="relgraph", instance="a", source="shop", kind="labels"}', values: 0x30}
      - {series: 'relgraph_source_stale{job="relgraph", instance="a", source="shop"}', values: 0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: an idle service raises no alert
    interval: 1m
    input_series:
      - {series: 'relgraph_store_info{job="relgraph", store_id="s1"}', values: 1x30}
      - {series: 'relgraph_requests_total{job="relgraph", method="Score", code="OK"}', values: 0+0x30}
      - {series: 'relgraph_requests_total{job="relgraph", method="Score", code="INTERNAL"}', values: 0+0x30}
      - {series: 'relgraph_source_rows_total{job="relgraph", source="shop"}', values: 0+0x30}
      - {series: 'relgraph_source_outliers_total{job="relgraph", source="shop"}', values: 0+0x30}
      - {series: 'relgraph_source_labelled_rows_total{job="relgraph", source="shop"}', values: 0+0x30}
      - {series: 'relgraph_source_label_errors_total{job="relgraph", source="shop"}', values: 0+0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: one replica crashes, and the other never loads its store
    interval: 1m
    input_series:
      - {series: 'up{job="relgraph", instance="a"}', values: 1x4 0x30}
      - {series: 'relgraph_store_info{job="relgraph", instance="a", store_id="s1"}', values: 1x4 stale}
      - {series: 'relgraph_store_info{job="relgraph", instance="b"}', values: 1x30}
    alert_rule_test:
      - {alertname: RelgraphDown, eval_time: 6m}
      - alertname: RelgraphDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: relgraph}
            exp_annotations:
              summary: No replica is serving a store.
              description: "0 replicas can be scraped and have a store loaded."
      - {alertname: RelgraphReplicaDown, eval_time: 14m}
      - alertname: RelgraphReplicaDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A replica cannot be scraped.
              description: "Replicas that do not respond on their metrics port: 1."

  - name: requests fail in three ways
    interval: 1m
    input_series:
      - {series: 'relgraph_requests_total{job="relgraph", method="Score", code="OK"}', values: 0+80x30}
      - {series: 'relgraph_requests_total{job="relgraph", method="Score", code="INTERNAL"}', values: 0+3x30}
      - {series: 'relgraph_requests_total{job="relgraph", method="Score", code="UNAVAILABLE"}', values: 0+2x30}
      - {series: 'relgraph_requests_total{job="relgraph", method="Score", code="RESOURCE_EXHAUSTED"}', values: 0+5x30}
      - {series: 'relgraph_requests_total{job="relgraph", method="Score", code="FAILED_PRECONDITION"}', values: 0+10x30}
    alert_rule_test:
      - {alertname: RelgraphRequestsFailing, eval_time: 5m}
      - alertname: RelgraphRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The server is failing requests.
              description: "5% of scoring requests fail in the server."
      - alertname: RelgraphOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The server is shedding load.
              description: "5% of scoring requests are rejected because a resource limit is reached."
      - alertname: RelgraphRequestsRejected
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, code: FAILED_PRECONDITION}
            exp_annotations:
              summary: Callers send invalid or unauthenticated requests.
              description: "10% of scoring requests end in FAILED_PRECONDITION."

  - name: the low-latency queue is slow
    interval: 1m
    input_series:
      - {series: 'relgraph_request_seconds_bucket{job="relgraph", lane="express", le="0.1"}', values: 0+0x30}
      - {series: 'relgraph_request_seconds_bucket{job="relgraph", lane="express", le="0.2"}', values: 0+60x30}
      - {series: 'relgraph_request_seconds_bucket{job="relgraph", lane="express", le="+Inf"}', values: 0+60x30}
    alert_rule_test:
      - alertname: RelgraphGateSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Small requests are slow.
              description: "The 99th percentile latency of the low-latency queue is 199ms."

  - name: one replica rejects a reload
    interval: 1m
    input_series:
      - {series: 'relgraph_store_info{job="relgraph", instance="a", store_id="s1"}', values: 1x70}
      - {series: 'relgraph_store_info{job="relgraph", instance="b", store_id="s2"}', values: 1x70}
      - {series: 'relgraph_reloads_total{job="relgraph", instance="a", result="refused"}', values: 0x9 1x60}
    alert_rule_test:
      - alertname: RelgraphStoreRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A replica failed to reload its store.
              description: "Failed reloads on a in 30 minutes: 1."
      - {alertname: RelgraphStoreRefused, eval_time: 45m}
      - {alertname: RelgraphStoresDiffer, eval_time: 20m}
      - alertname: RelgraphStoresDiffer
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Replicas serve different stores.
              description: "2 stores are being served, so a row's scores depend on the replica."

  - name: the disk and the table of sources are full
    interval: 1m
    input_series:
      - {series: 'relgraph_snapshot_failures_total{job="relgraph", instance="a"}', values: 0+6x30}
      - {series: 'relgraph_source_overflow_rows_total{job="relgraph"}', values: 0+120x30}
    alert_rule_test:
      - alertname: RelgraphStateNotSaved
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A replica cannot save its drift state.
              description: "Saves that failed on a in 5 minutes: 30."
      - alertname: RelgraphTooManySources
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Drift detection is skipping some sources.
              description: "2 rows per second come from sources beyond --max-sources."

  - name: a certificate with five days left warns, and one with ninety does not
    interval: 1m
    input_series:
      - {series: 'relgraph_certificate_expiry_timestamp_seconds{job="relgraph", instance="a"}', values: 433000x30}
      - {series: 'relgraph_certificate_expiry_timestamp_seconds{job="relgraph", instance="b"}', values: 7776000x30}
    alert_rule_test:
      - alertname: RelgraphCertificateExpiring
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A replica's TLS certificate is about to expire.
              description: "Days left on a: 5."

  - name: drift that is sustained on one replica pages once, and raises no informational alert
    interval: 1m
    input_series:
      - series: 'relgraph_drift_divergence{job="relgraph", instance="a", source="vendor", kind="labels"}'
        values: 0.75x30
      - {series: 'relgraph_drift_firing{job="relgraph", instance="a", source="vendor", kind="labels"}', values: 1x30}
      - {series: 'relgraph_drift_sustained{job="relgraph", instance="a", source="vendor", kind="labels"}', values: 1x30}
      - {series: 'relgraph_source_stale{job="relgraph", instance="a", source="vendor"}', values: 0x30}
      - series: 'relgraph_drift_divergence{job="relgraph", instance="b", source="vendor", kind="labels"}'
        values: 0.5x30
      - {series: 'relgraph_drift_firing{job="relgraph", instance="b", source="vendor", kind="labels"}', values: 1x30}
      - {series: 'relgraph_drift_sustained{job="relgraph", instance="b", source="vendor", kind="labels"}', values: 0x30}
      - {series: 'relgraph_source_stale{job="relgraph", instance="b", source="vendor"}', values: 0x30}
    alert_rule_test:
      - {alertname: RelgraphDriftSustained, eval_time: 4m}
      - alertname: RelgraphDriftSustained
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, source: vendor, kind: labels}
            exp_annotations:
              summary: A source has a sustained degradation.
              description: "vendor has labels drift, at a divergence of 0.75."
      - {alertname: RelgraphDrift, eval_time: 30m}

  - name: drift without degradation is informational, and a brief degradation does not page
    interval: 1m
    input_series:
      - series: 'relgraph_drift_divergence{job="relgraph", instance="a", source="vendor", kind="labels"}'
        values: 0.05x30
      - {series: 'relgraph_drift_firing{job="relgraph", instance="a", source="vendor", kind="labels"}', values: 1x30}
      - series: 'relgraph_drift_sustained{job="relgraph", instance="a", source="vendor", kind="labels"}'
        values: 0x19 1x2 0x10
      - {series: 'relgraph_source_stale{job="relgraph", instance="a", source="vendor"}', values: 0x30}
    alert_rule_test:
      - {alertname: RelgraphDrift, eval_time: 14m}
      - alertname: RelgraphDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: info, source: vendor, kind: labels}
            exp_annotations:
              summary: A source has drifted, with no sign of degradation.
              description: "vendor has labels drift, at a divergence of 0.05."
      - {alertname: RelgraphDriftSustained, eval_time: 22m}
      - {alertname: RelgraphDriftSustained, eval_time: 26m}

  - name: a stale source stops paging, and one that moved to another replica is not stale
    interval: 1m
    input_series:
      - series: 'relgraph_drift_divergence{job="relgraph", instance="a", source="vendor", kind="labels"}'
        values: 0.75x30
      - {series: 'relgraph_drift_firing{job="relgraph", instance="a", source="vendor", kind="labels"}', values: 1x30}
      - {series: 'relgraph_drift_sustained{job="relgraph", instance="a", source="vendor", kind="labels"}', values: 1x30}
      - {series: 'relgraph_source_stale{job="relgraph", instance="a", source="vendor"}', values: 1x30}
      - {series: 'relgraph_source_stale{job="relgraph", instance="a", source="shop"}', values: 1x30}
      - {series: 'relgraph_source_stale{job="relgraph", instance="b", source="shop"}', values: 0x30}
    alert_rule_test:
      - {alertname: RelgraphDriftSustained, eval_time: 20m}
      - alertname: RelgraphSourceSilent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info, source: vendor}
            exp_annotations:
              summary: A source has stopped sending.
              description: "vendor is stale on every replica that tracks it (1)."

  - name: high flag rates raise alerts, except for a source with few rows
    interval: 1m
    input_series:
      - {series: 'relgraph_source_rows_total{job="relgraph", source="camera"}', values: 0+100x30}
      - {series: 'relgraph_source_outliers_total{job="relgraph", source="camera"}', values: 0+25x30}
      - {series: 'relgraph_source_labelled_rows_total{job="relgraph", source="camera"}', values: 0+50x30}
      - {series: 'relgraph_source_label_errors_total{job="relgraph", source="camera"}', values: 0+20x30}
      - {series: 'relgraph_source_rows_total{job="relgraph", source="low-volume"}', values: 0+2x30}
      - {series: 'relgraph_source_outliers_total{job="relgraph", source="low-volume"}', values: 0+2x30}
      - {series: 'relgraph_source_labelled_rows_total{job="relgraph", source="low-volume"}', values: 0+2x30}
      - {series: 'relgraph_source_label_errors_total{job="relgraph", source="low-volume"}', values: 0+2x30}
      - {series: 'relgraph_rows_total{job="relgraph", status="ok"}', values: 0+90x30}
      - {series: 'relgraph_rows_total{job="relgraph", status="invalid_probs"}', values: 0+10x30}
    alert_rule_test:
      - alertname: RelgraphManyOutliers
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, source: camera}
            exp_annotations:
              summary: Many of a source's rows are outliers.
              description: "25% of the rows of camera are outliers."
      - alertname: RelgraphManyLabelErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, source: camera}
            exp_annotations:
              summary: Many of a source's labels are probably wrong.
              description: "40% of the labels of camera are flagged."
      - alertname: RelgraphInvalidRows
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Rows cannot be scored, and fail closed.
              description: "10% of rows have invalid features or probabilities."
