"""The detector of a persistent rise in a quality metric, which is what pages.

Real traffic is not shuffled, and some classes are harder than others. Each metric is therefore measured as its excess
over the baseline mean of the row's class. An excess is a degradation if it is both large and beyond sampling noise: the
noise of these rows, and that of the baseline rows of their classes.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.drift.detector import (
    Attribution,
    BatchDetector,
    BatchTotals,
    ChiSquare,
    Finding,
    attribute_contributions,
)
from relgraph.core.drift.metrics import Metric, MetricValues
from relgraph.core.drift.observations import BLOCK_ROWS, Observations, RecentRows, Traffic
from relgraph.core.runtime.jit import Int32Vector, Vector, jit
from relgraph.core.scores.error import ErrorModel

SHORT_WINDOW_BLOCKS, MEDIUM_WINDOW_BLOCKS, LONG_WINDOW_BLOCKS = 3, 8, 32
"""A severe degradation is detected over the short window, and a slight one over the long window."""
SHORT_WINDOW_TOLERANCE_FACTOR = 3
MIN_AFFECTED_FRACTION = 0.7
"""This fraction of a window's blocks must exceed half the threshold, so that a short burst does not page."""
STANDARD_ERROR_COUNT = 3
MIN_THRESHOLD_TOLERANCES = 1.75
"""However many rows there are, the threshold is at least this multiple of the tolerance."""
CLEAR_FRACTION = 0.6
"""A degradation clears below this fraction of its threshold. Above it, it can explain another metric's excess."""
MIN_BETWEEN_CLASS_STD = 0.2
"""Class means are assumed to differ by at least this fraction of the per-row standard deviation."""
TOLERANCES = {
    Metric.OOD: 0.1,
    Metric.ESTIMATED_ERRORS: 0.03,
    Metric.DISAGREEMENT: 0.08,
    Metric.MEASURED_ERRORS: 0.03,
    Metric.WRONG_LABELS: 0.02,
}
"""The excess that is acceptable even if it is certain. For OOD it corresponds to about 2.5% of clearly OOD rows."""


@dataclass(frozen=True)
class MetricBaseline:
    """One metric under healthy traffic. The arrays are (C,)."""

    means: np.ndarray
    mean_variances: np.ndarray
    """The variance of each mean, which is large for a class with few baseline rows."""
    row_variances: np.ndarray
    class_fractions: np.ndarray
    tolerance: float

    @classmethod
    def fit(cls, metric: Metric, rows: MetricValues, class_count: int, default: Self | None) -> Self:
        """`rows` must be in arrival order. A source's own baseline is fitted as an offset from the `default` one."""
        _, values, classes = rows
        prior_means = default.means if default else np.zeros(class_count)
        offsets = values - prior_means[classes]
        overall_offset = offsets.mean()
        variance = offsets.var() + TOLERANCES[metric] / 2
        class_sizes = np.bincount(classes, minlength=class_count)
        class_offsets = np.bincount(classes, offsets - overall_offset, class_count) / class_sizes.clip(min=1)

        # Empirical Bayes: each class's mean is shrunk toward the overall mean, according to its uncertainty.
        is_observed = class_sizes > 1
        excess_variances = class_offsets[is_observed] ** 2 - variance / class_sizes[is_observed]
        between_variance = max(excess_variances.sum() / max(is_observed.sum(), 1), MIN_BETWEEN_CLASS_STD**2 * variance)
        mean_variances = 1 / (1 / between_variance + class_sizes / variance)
        means = prior_means + overall_offset + class_offsets * class_sizes / variance * mean_variances
        if default:
            mean_variances += default.mean_variances * mean_variances / between_variance
        excess = values - means[classes]
        row_variances = np.maximum(np.bincount(classes, excess**2, class_count) / class_sizes.clip(min=1), variance)

        # The baseline's worst moving average shows how far healthy traffic deviates beyond sampling noise.
        moving_averages = np.convolve(excess, np.full(BLOCK_ROWS, 1 / BLOCK_ROWS), "valid")
        natural_deviation = moving_averages.max() - (STANDARD_ERROR_COUNT + 1) * np.sqrt(variance / BLOCK_ROWS)
        arrays = np.array([means, mean_variances, row_variances, class_sizes / len(values)], np.float32)
        return cls(arrays[0], arrays[1], arrays[2], arrays[3], max(TOLERANCES[metric], float(natural_deviation)))

    @cached_property
    def mean_row_variance(self) -> float:
        return float(self.row_variances.mean())

    def compute_threshold(self, class_counts: np.ndarray, tolerance_factor: float = 1) -> float:
        """Return the mean excess above which rows with these (C,) class counts are degraded."""
        variances = self.row_variances, self.mean_variances
        tolerance = self.tolerance * tolerance_factor
        return _compute_threshold(class_counts.astype(np.float32), *variances, self.class_fractions, tolerance)


@jit
def _compute_threshold(
    class_counts: Vector, row_variances: Vector, mean_variances: Vector, baseline_fractions: Vector, tolerance: float
) -> float:
    row_count = class_counts.sum()
    variance, total_variation = 0.0, 0.0
    for c in range(len(class_counts)):
        fraction = class_counts[c] / row_count
        variance += fraction * row_variances[c] / row_count + fraction**2 * mean_variances[c]
        total_variation += abs(fraction - baseline_fractions[c]) / 2
    # Rows that are sorted by class concentrate the classifier's confusions, which no class mean accounts for.
    threshold = tolerance * (1 + total_variation) + STANDARD_ERROR_COUNT * np.sqrt(variance)
    return max(threshold, MIN_THRESHOLD_TOLERANCES * tolerance)


@jit
def _count_classes(classes: Int32Vector, class_count: int) -> np.ndarray:
    counts = np.zeros(class_count, np.int32)
    for class_index in classes:
        counts[np.uint32(class_index)] += 1
    return counts


@jit
def _summarize_blocks(block_means: Vector, min_affected_excess: float) -> tuple[float, int]:
    """Return the mean excess, and the number of affected blocks."""
    return block_means.mean(), int(np.count_nonzero(block_means > min_affected_excess))


class _WindowTest(NamedTuple):
    """Ordered by severity."""

    is_degraded: bool
    threshold_ratio: float
    excess: float
    threshold: float
    block_count: int


@dataclass
class MetricWindow:
    """One metric over the latest rows that it is defined for."""

    block_means: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    """The mean excess of each complete block, oldest first."""
    pending_excess: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    """The excess of each row since the last complete block."""
    classes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    """The class of each row in both."""
    is_degraded: bool = False
    excess: float = 0
    threshold: float = 1
    """These two are from the window length with the most severe result."""

    def append_rows(self, baseline: MetricBaseline, rows: MetricValues) -> None:
        """Takes at most `BLOCK_ROWS` rows."""
        excess = rows.values - baseline.means[rows.classes]
        self.pending_excess = np.concatenate([self.pending_excess, excess], dtype=np.float32)
        self.classes = np.concatenate([self.classes, rows.classes])
        if len(self.pending_excess) >= BLOCK_ROWS:
            block_mean = self.pending_excess[:BLOCK_ROWS].sum(keepdims=True) / np.float32(BLOCK_ROWS)
            self.block_means = np.concatenate([self.block_means, block_mean])
            self.pending_excess = self.pending_excess[BLOCK_ROWS:]
            self._truncate_window(LONG_WINDOW_BLOCKS)
            if len(self.block_means) >= SHORT_WINDOW_BLOCKS:
                self._evaluate_windows(baseline)

    def _truncate_window(self, block_count: int) -> None:
        self.block_means = self.block_means[-block_count:]
        self.classes = self.classes[-(len(self.block_means) * BLOCK_ROWS + len(self.pending_excess)) :]

    def _evaluate_windows(self, baseline: MetricBaseline) -> None:
        if self.is_degraded and self._has_recovered(baseline):
            self._truncate_window(SHORT_WINDOW_BLOCKS)  # A recovered source need not wait out the long window.
        block_count = len(self.block_means)
        window_lengths = {SHORT_WINDOW_BLOCKS, min(block_count, MEDIUM_WINDOW_BLOCKS), block_count}
        worst = max(self._evaluate_window(baseline, length) for length in window_lengths)
        if worst.is_degraded and not self.is_degraded:
            self._truncate_window(worst.block_count)  # Healthy blocks from before the onset would mask a recovery.
        self.is_degraded, self.excess, self.threshold = worst.is_degraded, worst.excess, worst.threshold

    def _has_recovered(self, baseline: MetricBaseline) -> bool:
        block_means = self.block_means.tolist()
        latest = fmean(block_means[-SHORT_WINDOW_BLOCKS:])
        earlier = fmean(block_means[: max(1, len(block_means) - SHORT_WINDOW_BLOCKS)])
        noise = STANDARD_ERROR_COUNT * math.sqrt(baseline.mean_row_variance / (SHORT_WINDOW_BLOCKS * BLOCK_ROWS))
        return latest < min(earlier - noise, CLEAR_FRACTION * self.threshold)

    def _evaluate_window(self, baseline: MetricBaseline, block_count: int) -> _WindowTest:
        stop = len(self.block_means) * BLOCK_ROWS
        class_counts = _count_classes(self.classes[stop - block_count * BLOCK_ROWS : stop], len(baseline.means))
        tolerance_factor = SHORT_WINDOW_TOLERANCE_FACTOR if block_count < MEDIUM_WINDOW_BLOCKS else 1
        threshold = baseline.compute_threshold(class_counts, tolerance_factor)

        hysteresis = CLEAR_FRACTION if self.is_degraded else 1
        excess, affected_count = _summarize_blocks(self.block_means[-block_count:], hysteresis * threshold / 2)
        is_persistent = affected_count / block_count >= hysteresis * MIN_AFFECTED_FRACTION
        is_degraded = is_persistent and excess > hysteresis * threshold
        return _WindowTest(is_degraded, excess / threshold, excess, threshold, block_count)


class DegradationDetector(BatchDetector):
    def __init__(
        self,
        metric: Metric,
        baseline: MetricBaseline,
        error_model: ErrorModel | None,
        windows: dict[Metric, MetricWindow],
    ) -> None:
        """The detector adds its window to `windows` with the first block that has data for it."""
        self.metric = metric
        self.kind = metric.kind
        self.uses_labels = metric.uses_labels
        self._baseline = baseline
        self._error_model = error_model
        self._windows = windows

    def update_state(self, rows: Traffic, recent: RecentRows) -> bool:
        if recent.rows_in_block:
            return False
        block = recent.get_current_block()
        if not self.uses_labels or (block["label"] != UNLABELLED).any():
            if self.metric not in self._windows:
                self._windows[self.metric] = MetricWindow()
            self._windows[self.metric].append_rows(self._baseline, self.metric.evaluate_rows(block, self._error_model))
        return True

    def reset_state(self) -> None:
        self._windows.pop(self.metric, None)

    def get_finding(self) -> Finding:
        window = self._windows.get(self.metric)
        return (
            self._create_finding(window.is_degraded, window.excess / window.threshold) if window else Finding(self.kind)
        )

    def evaluate_batch(self, totals: BatchTotals) -> Finding:
        class_counts = totals.class_counts.get(self.metric)
        if class_counts is None or not class_counts.any():
            return Finding(self.kind)
        # One worst-case row is discounted, since in a small batch it would look like a trend.
        total_excess = totals.metric_sums[self.metric] - self.metric.max_value - class_counts @ self._baseline.means
        threshold_ratio = total_excess / class_counts.sum() / self._baseline.compute_threshold(class_counts)
        return self._create_finding(threshold_ratio > 1, threshold_ratio)

    @property
    def threshold_ratio(self) -> float | None:
        """The excess divided by its threshold, or None if the detector has no data yet."""
        window = self._windows.get(self.metric)
        return window.excess / window.threshold if window else None

    def compute_statistic(self) -> ChiSquare | None:
        window = self._windows.get(self.metric)
        if window is None:
            return None
        variance = self._baseline.mean_row_variance
        return ChiSquare(max(window.excess, 0) ** 2 / variance, window.threshold**2 / variance)

    def attribute_change(self, rows: Observations) -> Attribution | None:
        indices, values, classes = self.metric.evaluate_rows(rows, self._error_model)
        return (
            attribute_contributions(indices, values - self._baseline.means[classes], classes) if len(indices) else None
        )

    def _create_finding(self, is_degraded: bool, threshold_ratio: float) -> Finding:
        indicates_input_shift = not self.uses_labels and (is_degraded or threshold_ratio > CLEAR_FRACTION)
        return Finding(self.kind, self.uses_labels, False, is_degraded, indicates_input_shift)
