"""Drift reports, batch summaries and store metadata. Fields have the names of the proto's, which documents them."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class DriftAlert:
    """An alert transition: it fired, became or ceased to be sustained, or resolved."""

    source: str
    firing: bool
    kind: str
    """foreign (out-of-distribution rows), features, class_mix, labels, accuracy, invalid, unknown_labels or repeats."""
    divergence: float
    threshold: float
    sustained: bool
    rows_seen: int
    time: float
    onset_row: int
    onset_time: float
    classes: list[int] | list[str]
    columns: list[int] | list[str]
    ids: list[str]
    ended_by: str
    replica: str


def deduplicate_alerts(alerts: Iterable[DriftAlert]) -> list[DriftAlert]:
    """Return the distinct alerts, oldest first. Replicas that share a state directory report some of the same ones."""
    alert_by_key = {(alert.replica, alert.time, alert.source, alert.kind, alert.rows_seen): alert for alert in alerts}
    return sorted(alert_by_key.values(), key=lambda alert: alert.time)


@dataclass(frozen=True)
class SourceRates:
    """A source's accuracy and label noise. A field is None, or empty, if it cannot be estimated."""

    estimated_accuracy: float | None
    measured_accuracy: float | None
    wrong_label_rate: float | None
    wrong_label_interval: list[float]


@dataclass(frozen=True)
class Reading:
    """The test statistic and threshold for one kind of drift in one source: the proto's `DriftReading`."""

    kind: str
    divergence: float
    threshold: float
    firing: bool
    sustained: bool


@dataclass(frozen=True)
class SourceStatus(SourceRates):
    """The drift status of one source on one replica."""

    source: str
    state: str
    """warming_up, ok, drifting or stale."""
    rows_seen: int
    invalid_rows: int
    last_seen: float
    own_baseline: bool
    divergence: float | None
    divergence_from_others: float | None
    readings: list[Reading]
    alerts: list[DriftAlert]


@dataclass(frozen=True)
class SourceSummary(SourceRates):
    """The result of `assess` for one source."""

    source: str
    harms: list[str]
    """The degradations detected, if any: kinds of `DriftAlert`, and training_copies."""
    rows: int
    invalid_rows: int
    outliers: int
    expected_outliers: float
    labelled_rows: int
    label_errors: int
    training_copies: int
    repeats: int
    columns: list[int] | list[str]


@dataclass(frozen=True)
class DriftReport:
    """The status of all sources on one replica."""

    replica: str
    global_divergence: float
    sources: list[SourceStatus]


@dataclass(frozen=True)
class StoreInfo:
    """The metadata of the store that one replica serves."""

    store_id: str
    revision: int
    model_id: str
    training_rows: int
    calibration_rows: int
    features: int
    class_numbers: list[int]
    class_names: list[str] | None
    feature_names: list[str]
    ignored_features: list[str]
    has_head: bool
    device: str
    replica: str
