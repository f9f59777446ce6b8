"""The quality metrics of a source: their per-row values, and the rates that are reported to users."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.drift.alerts import DriftKind
from relgraph.core.drift.observations import MIN_P_VALUE, NOT_CONFIDENT, Observations
from relgraph.core.runtime.jit import MutableMatrix, jit
from relgraph.core.scores.error import ErrorModel

ACCURACY_WINDOW_ROWS = 4096
MIN_ESTIMATE_ROWS = 100
MIN_CONFIDENT_ROWS = 30
"""A rate that is based on fewer rows is not reported."""
Z_95 = 1.96


class MetricValues(NamedTuple):
    indices: np.ndarray
    """The observations that the metric is defined for."""
    values: np.ndarray
    classes: np.ndarray
    """The class that each value is compared within: the label if the metric uses labels, and else the prediction."""


class Metric(StrEnum):
    """A per-row quantity whose mean rises when a source degrades."""

    OOD = "foreign"
    """-log `outlier_p`."""
    ESTIMATED_ERRORS = "estimated_errors"
    """The label-free estimate of the error rate."""
    DISAGREEMENT = "disagreement"
    """The neighbors' vote against the predicted class, which rises if the predictions do not belong to the features."""
    MEASURED_ERRORS = "measured_errors"
    """Whether the prediction differs from the label."""
    WRONG_LABELS = "wrong_labels"
    """Whether the label differs from the row's confident class."""

    @property
    def kind(self) -> DriftKind:
        return {Metric.OOD: DriftKind.OOD, Metric.WRONG_LABELS: DriftKind.LABELS}.get(self, DriftKind.ACCURACY)

    @property
    def uses_labels(self) -> bool:
        return self in (Metric.MEASURED_ERRORS, Metric.WRONG_LABELS)

    @property
    def max_value(self) -> float:
        return -math.log(MIN_P_VALUE) if self == Metric.OOD else 1

    def evaluate_rows(self, rows: Observations, error_model: ErrorModel | None) -> MetricValues:
        predicted, labels = rows["top_classes"][:, 0], rows["label"]
        if self == Metric.OOD:
            values = -np.log(np.maximum(rows["outlier_p"], MIN_P_VALUE, dtype=np.float64))
            return MetricValues(np.arange(len(rows)), values.astype(np.float32), predicted)
        if self == Metric.DISAGREEMENT:
            indices = np.flatnonzero(rows["predicted_class_vote"] >= 0)
            return MetricValues(indices, 1 - rows["predicted_class_vote"][indices], predicted[indices])
        if self == Metric.ESTIMATED_ERRORS:
            if error_model is None:
                return MetricValues(np.empty(0, np.int64), np.empty(0, np.float32), predicted[:0])
            indices = np.flatnonzero(rows["error_score"] >= 0)
            return MetricValues(indices, error_model.estimate_errors(rows["error_score"][indices]), predicted[indices])
        expected = predicted if self == Metric.MEASURED_ERRORS else rows["confident_class"]
        indices = np.flatnonzero((labels != UNLABELLED) & (expected != NOT_CONFIDENT))
        return MetricValues(indices, (expected != labels)[indices].astype(np.float32), labels[indices])


class Total(NamedTuple):
    value: float = 0
    row_count: int = 0

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        return cls(float(values.sum()), len(values))


class Rates(NamedTuple):
    """Each rate is None if there are too few rows to estimate it."""

    estimated_accuracy: float | None
    measured_accuracy: float | None
    wrong_label_rate: float | None
    wrong_label_interval: list[float]
    """The bounds of its 95% confidence interval, or empty."""

    @classmethod
    def from_totals(cls, estimated_errors: Total, correct_predictions: Total, wrong_labels: Total) -> Self:
        estimated_accuracy = measured_accuracy = None
        if estimated_errors.row_count >= MIN_ESTIMATE_ROWS:
            estimated_accuracy = 1 - estimated_errors.value / estimated_errors.row_count
        if correct_predictions.row_count:
            measured_accuracy = correct_predictions.value / correct_predictions.row_count
        if wrong_labels.row_count < MIN_CONFIDENT_ROWS:
            return cls(estimated_accuracy, measured_accuracy, None, [])
        wrong_label_rate = wrong_labels.value / wrong_labels.row_count
        return cls(estimated_accuracy, measured_accuracy, wrong_label_rate, _compute_wilson_interval(*wrong_labels))


def _compute_wilson_interval(success_count: float, trial_count: int) -> list[float]:
    """scipy.stats has this too, but importing it would block a server's first metrics scrape for half a second."""
    center = success_count + Z_95**2 / 2
    half_width = Z_95 * math.sqrt(success_count * (trial_count - success_count) / trial_count + Z_95**2 / 4)
    denominator = trial_count + Z_95**2
    return [max((center - half_width) / denominator, 0), min((center + half_width) / denominator, 1)]


@dataclass
class AccuracyWindow:
    """The classifier's results on the latest rows. Near-duplicates are included, since each got a prediction too."""

    count: int = 0
    """The number of rows ever appended."""
    outcomes: np.ndarray = field(default_factory=lambda: np.full((2, ACCURACY_WINDOW_ROWS), np.nan, np.float32))
    """Two ring buffers: `error_score`, and whether the prediction equals the label. Each is NaN where unknown."""

    def append_rows(self, rows: Observations) -> None:
        _write_outcomes(rows, self.outcomes, self.count)
        self.count += len(rows)

    def compute_totals(self, error_model: ErrorModel | None) -> tuple[Total, Total]:
        """Return the totals of the estimated errors and of the correct predictions."""
        error_scores, is_correct = (values[~np.isnan(values)] for values in self.outcomes)
        estimated_errors = Total.from_values(error_model.estimate_errors(error_scores)) if error_model else Total()
        return estimated_errors, Total.from_values(is_correct)


@jit
def _write_outcomes(rows: Observations, outcomes: MutableMatrix, count: int) -> None:
    for i, row in enumerate(rows):
        slot = (count + i) % ACCURACY_WINDOW_ROWS
        outcomes[0, slot] = row.error_score
        outcomes[1, slot] = np.nan if row.label == UNLABELLED else np.float32(row.label == row.top_classes[0])
