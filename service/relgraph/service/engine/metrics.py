"""All Prometheus metrics. The only label that callers control is `source`, and the number of sources is bounded."""

import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from relgraph.common.reports import SourceStatus
from relgraph.core.drift.alerts import DriftKind
from relgraph.core.rows import FIRST_INVALID_STATUS, Status
from relgraph.core.scores.columns import SCORE_DTYPE, ScoreColumns
from relgraph.core.scoring import ScoredBatch
from relgraph.service.sources.registry import SourceRegistry
from relgraph.service.sources.source import TrackedSource
from relgraph.service.sources.status import create_drift_report

LATENCY_BUCKETS_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
BATCH_ROW_BUCKETS = tuple(4**power for power in range(8))
OUTLIER_P_BUCKETS = (0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75)
LABEL_SCORE_BUCKETS = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
MAX_BUFFERED_ROWS = 512

# The help texts of the metrics that have a series for each source, by the suffix of the metric's name.
SOURCE_COUNTER_HELP = {
    "rows": "Rows observed from a source",
    "labelled_rows": "Observed rows with a known label",
    "invalid_rows": "Observed rows that were invalid and failed closed",
    "outliers": "Observed rows with is_outlier",
    "label_errors": "Observed rows with is_label_error",
}
SOURCE_GAUGE_HELP = {
    "divergence": "Divergence of a source's inputs from the calibration rows",
    "divergence_from_others": "Median divergence of a source's inputs from those of the other sources",
    "estimated_accuracy": "The model's accuracy on a source's recent rows, estimated without labels",
    "measured_accuracy": "Fraction of a source's recent labelled rows whose prediction equals the label",
    "wrong_label_rate": "Estimated fraction of wrong labels among a source's recent labelled rows",
}
DRIFT_GAUGE_HELP = {
    "divergence": "Renyi divergence from the source's baseline, at the longest time scale",
    "threshold": "The divergence at which that time scale fires",
    "firing": "1 while an alert is firing",
    "sustained": "1 while the alert is sustained, which indicates a degradation",
}


class ServiceMetrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.registry = registry
        self.store_info = Info("relgraph_store", "The store that is being served", registry=registry)
        self.reloads = Counter("relgraph_reloads", "Attempts to reload the store", ["result"], registry=registry)
        for result in ("ok", "refused"):
            self.reloads.labels(result)  # Prometheus sees no increase in a series that starts at 1.
        self.requests = Counter(
            "relgraph_requests", "Calls, and messages of scoring streams", ["method", "code"], registry=registry
        )
        self.latency = Histogram(
            "relgraph_request_seconds",
            "Time from the admission of a request until its reply is ready",
            ["lane"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.open_streams = Gauge("relgraph_open_streams", "Open scoring and watch streams", registry=registry)
        self.queue_length = Gauge(
            "relgraph_queue_requests", "Requests waiting to be scored", ["lane"], registry=registry
        )
        self.queue_bytes = Gauge(
            "relgraph_queue_bytes", "Memory reserved for requests and unsent replies", ["lane"], registry=registry
        )
        self.queue_limit_bytes = Gauge(
            "relgraph_queue_limit_bytes", "Limit on the reserved memory of both queues together", registry=registry
        )
        self.snapshot_failures = Counter("relgraph_snapshot_failures", "Failed saves of drift state", registry=registry)
        score_collector = _ScoreCollector()
        registry.register(score_collector)
        self.record_batch = score_collector.record_batch

    def register_certificate_expiry(self, get_expiry_time: Callable[[], float]) -> None:
        name = "relgraph_certificate_expiry_timestamp_seconds"
        gauge = Gauge(name, "Expiry time of the server's TLS certificate", registry=self.registry)
        gauge.set_function(get_expiry_time)

    def register_drift_collector(self, get_sources: Callable[[], SourceRegistry]) -> None:
        self.registry.register(_DriftCollector(get_sources))


class _ArrayHistogram:
    """A histogram with a vectorized update. The library's observes one value at a time."""

    def __init__(self, name: str, help_text: str, upper_bounds: Sequence[float]) -> None:
        self._name = name
        self._help_text = help_text
        self._upper_bounds = np.array([*upper_bounds, np.inf])
        self._bucket_counts = np.zeros(len(self._upper_bounds), int)
        self._sum = 0.0

    def observe_values(self, values: np.ndarray) -> None:
        bucket_indices = self._upper_bounds.searchsorted(values)
        self._bucket_counts += np.bincount(bucket_indices, minlength=len(self._upper_bounds))
        self._sum += float(values.sum())

    def to_metric(self) -> Metric:
        bucket_labels = map(floatToGoString, self._upper_bounds)
        buckets = list(zip(bucket_labels, self._bucket_counts.cumsum().tolist(), strict=True))
        return HistogramMetricFamily(self._name, self._help_text, buckets, self._sum)


class _ScoreCollector(Collector):
    """The metrics of scored rows. Small batches are buffered, which amortizes the fixed cost of an update."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._buffered_scores: list[ScoreColumns] = []
        self._buffered_row_count = 0
        self._status_counts = np.zeros(max(Status) + 1, int)
        self._batch_rows = _ArrayHistogram("relgraph_batch_rows", "Rows scored in one batch", BATCH_ROW_BUCKETS)
        self._outlier_p = _ArrayHistogram("relgraph_outlier_p", "outlier_p of valid rows", OUTLIER_P_BUCKETS)
        self._label_score = _ArrayHistogram("relgraph_label_score", "label_score of labelled rows", LABEL_SCORE_BUCKETS)

    def record_batch(self, scored: ScoredBatch) -> None:
        with self._lock:
            self._buffered_scores.append(scored.scores)
            self._buffered_row_count += len(scored) + 1  # Empty batches must count towards the limit too.
            if self._buffered_row_count > MAX_BUFFERED_ROWS:
                self._flush_buffer()

    def collect(self) -> list[Metric]:
        row_counter = CounterMetricFamily("relgraph_rows", "Rows scored, by status", labels=["status"])
        with self._lock:
            self._flush_buffer()
            for status in Status:
                row_counter.add_metric([status.name.lower()], int(self._status_counts[status]))
            histograms = (self._batch_rows, self._outlier_p, self._label_score)
            return [row_counter, *(histogram.to_metric() for histogram in histograms)]

    def _flush_buffer(self) -> None:
        if not self._buffered_scores:
            return
        scores = np.concatenate(self._buffered_scores, dtype=SCORE_DTYPE)
        statuses, label_scores = scores["status"], scores["label_score"]
        self._status_counts += np.bincount(statuses, minlength=len(self._status_counts))
        self._batch_rows.observe_values(np.array([len(batch) for batch in self._buffered_scores]))
        self._outlier_p.observe_values(scores["outlier_p"][statuses < FIRST_INVALID_STATUS])
        self._label_score.observe_values(label_scores[~np.isnan(label_scores)])
        self._buffered_scores = []
        self._buffered_row_count = 0


class _DriftCollector(Collector):
    """Reads the sources at every scrape, so the series of a deleted source disappear with it."""

    def __init__(self, get_sources: Callable[[], SourceRegistry]) -> None:
        self._get_sources = get_sources

    def collect(self) -> Iterator[Metric]:
        sources = self._get_sources()
        report = create_drift_report(sources, refresh_attribution=False)
        yield GaugeMetricFamily("relgraph_sources", "Sources being tracked", len(report.sources))
        yield GaugeMetricFamily(
            "relgraph_global_divergence", "Divergence summed over all pairs of sources", report.global_divergence
        )
        yield CounterMetricFamily(
            "relgraph_source_overflow_rows",
            "Rows that drift detection skipped, because --max-sources was reached",
            sources.overflow_row_count,
        )
        yield from _create_source_counters(sources.list_sources())
        yield from _create_source_gauges(report.sources)


def _create_source_counters(sources: Sequence[TrackedSource]) -> Iterator[Metric]:
    for name, help_text in SOURCE_COUNTER_HELP.items():
        family = CounterMetricFamily(f"relgraph_source_{name}", help_text, labels=["source"])
        for source in sources:
            family.add_metric([source.name], getattr(source.counters, name))
        yield family

    family = CounterMetricFamily("relgraph_drift_alerts", "Alerts fired, however briefly", labels=["source", "kind"])
    for source in sources:
        for kind in DriftKind:
            family.add_metric([source.name, kind.public_name], source.fired_alert_counts[kind])
    yield family


def _create_source_gauges(statuses: Sequence[SourceStatus]) -> Iterator[Metric]:
    for name, help_text in DRIFT_GAUGE_HELP.items():
        family = GaugeMetricFamily(f"relgraph_drift_{name}", help_text, labels=["source", "kind"])
        for status in statuses:
            for reading in status.readings:
                family.add_metric([status.source, reading.kind], getattr(reading, name))
        yield family

    for name, help_text in SOURCE_GAUGE_HELP.items():
        family = GaugeMetricFamily(f"relgraph_source_{name}", help_text, labels=["source"])
        for status in statuses:
            value = getattr(status, name)
            if value is not None:
                family.add_metric([status.source], value)
        yield family

    family = GaugeMetricFamily("relgraph_source_stale", "1 for a source that has stopped sending", labels=["source"])
    for status in statuses:
        family.add_metric([status.source], status.state == "stale")
    yield family
