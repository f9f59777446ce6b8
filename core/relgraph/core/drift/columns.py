"""The detector that tests each feature column separately, at a constant cost per value.

A column is broken if it is stuck at one value, or if many values are outside its normal range; no class mix explains
those. It is only shifted if its mean has moved by more than its rows' classes explain, or its variance has collapsed.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from relgraph.core.drift.alerts import DriftKind
from relgraph.core.drift.detector import (
    MAX_REPORTED_ROWS,
    Attribution,
    BatchDetector,
    BatchTotals,
    ChiSquare,
    Finding,
)
from relgraph.core.drift.observations import BLOCK_ROWS, Observations, RecentRows, Traffic
from relgraph.core.numerics import sum_by_class
from relgraph.core.runtime.jit import Matrix, MutableMatrix, MutableVector, jit

RANGE_QUANTILES = (0.001, 0.999)
CLIP_QUANTILES = (0.02, 0.98)
"""Values are clipped to these quantiles and scaled to [0, 1], which limits the influence of extreme values."""
CLASS_PRIOR_ROWS = 3
MIN_SHIFT_STDS = 0.6
"""A mean has shifted if it moved by this many within-class standard deviations."""
COLLAPSED_VARIANCE_RATIO = 0.3
SHIFTED_OUT_OF_RANGE, BROKEN_OUT_OF_RANGE = 0.08, 0.2
"""The increase in the out-of-range fraction at which a column is shifted, and at which it is broken."""
MIN_EXPECTED_CHANGES = 10
"""A column is stuck if its value never changed, although this many changes were expected."""
STANDARD_ERROR_COUNT = 4
PERSISTENCE_BLOCKS = 3
MAX_REPORTED_COLUMNS = 5

COUNT, DEVIATION, VALUE, SQUARE, OUT_OF_RANGE, CHANGES, EXPECTED_CHANGES = range(7)
"""The rows of a (7, d) array of column sums."""


def create_column_sums(feature_count: int) -> np.ndarray:
    return np.zeros((7, feature_count), np.float32)


@dataclass(frozen=True)
class ColumnProfile:
    """The columns of the calibration rows. Arrays are (d,), or (C, d) by predicted class."""

    low: np.ndarray
    high: np.ndarray
    """The normal range."""
    clip_low: np.ndarray
    scale: np.ndarray
    """A scaled value is (x - clip_low) * scale, clipped to [0, 1]."""
    class_means: np.ndarray
    """Of the scaled values."""
    class_change_rates: np.ndarray
    """How often a value differs from that of the previous row of its class."""
    std: np.ndarray
    """Of the scaled values within a class."""

    @classmethod
    def fit(
        cls, features: np.ndarray, predicted: np.ndarray, class_count: int, low: np.ndarray, high: np.ndarray
    ) -> Self:
        """`low` and `high` are the training range, which these rows may widen. An infinite range is replaced."""
        sorted_features = np.sort(features, 0)
        minimum, maximum, clip_low, clip_high = (
            sorted_features[round(quantile * (len(features) - 1))] for quantile in (*RANGE_QUANTILES, *CLIP_QUANTILES)
        )
        is_bounded = np.isfinite(low)
        low = np.where(is_bounded, np.minimum(low, minimum), minimum)
        high = np.where(is_bounded, np.maximum(high, maximum), maximum)

        is_sparse = ~(clip_high > clip_low)
        clip_low, clip_high = np.where(is_sparse, minimum, clip_low), np.where(is_sparse, maximum, clip_high)
        scale = (clip_high > clip_low) / np.maximum(clip_high - clip_low, 1e-20)
        scaled = ((features - clip_low) * scale).clip(0, 1)
        class_sizes = np.bincount(predicted, minlength=class_count)[:, None]
        class_sums = sum_by_class(scaled, predicted, class_count)
        class_means = (class_sums + CLASS_PRIOR_ROWS * scaled.mean(0)) / (class_sizes + CLASS_PRIOR_ROWS)
        std = np.maximum((scaled - class_means[predicted]).std(0), scaled.std(0) / 3).clip(min=0.02)

        order = predicted.argsort(kind="stable")
        is_same_class = np.diff(predicted[order]) == 0
        current, previous = order[1:][is_same_class], order[:-1][is_same_class]
        change_counts = sum_by_class(features[current] != features[previous], predicted[current], class_count)
        arrays = low, high, clip_low, scale, class_means, change_counts / (class_sizes + 1), std
        return cls(*(np.ascontiguousarray(array, np.float32) for array in arrays))

    def sum_columns(
        self, features: np.ndarray, rows: Observations, last_values: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the (7, d) column sums of these rows."""
        sums = create_column_sums(len(self.low))
        self.accumulate_sums(
            sums, np.full_like(self.low, np.nan) if last_values is None else last_values, features, rows
        )
        return sums

    def accumulate_sums(
        self, sums: np.ndarray, last_values: np.ndarray, features: np.ndarray, rows: Observations
    ) -> None:
        """Add rows to `sums`. `last_values` (d,) holds the preceding row, or NaN, and is updated in place."""
        _accumulate_sums(sums, last_values, features, rows, self._ranges, self.class_means, self.class_change_rates)

    @cached_property
    def _ranges(self) -> np.ndarray:
        return np.stack([self.low, self.high, self.clip_low, self.scale])


@jit
def _accumulate_sums(
    sums: MutableMatrix,
    last_values: MutableVector,
    features: Matrix,
    rows: Observations,
    ranges: Matrix,
    class_means: Matrix,
    class_change_rates: Matrix,
) -> None:
    low, high, clip_low, scale = ranges[0], ranges[1], ranges[2], ranges[3]
    zero, one = np.float32(0), np.float32(1)
    for i, row in enumerate(rows):
        values = features[i]
        means, change_rates = class_means[row.top_classes[0]], class_change_rates[row.top_classes[0]]
        # Each loop writes only a few arrays, so that the compiler can vectorize it.
        for k in range(len(last_values)):
            scaled = (values[k] - clip_low[k]) * scale[k]
            scaled = zero if scaled < zero else one if scaled > one else scaled
            sums[DEVIATION, k] += scaled - means[k]
            sums[VALUE, k] += scaled
            sums[SQUARE, k] += scaled * scaled
        for k in range(len(last_values)):
            sums[COUNT, k] += one
            sums[OUT_OF_RANGE, k] += one if (values[k] < low[k]) | (values[k] > high[k]) else zero
            sums[EXPECTED_CHANGES, k] += change_rates[k]
        for k in range(len(last_values)):
            sums[CHANGES, k] += one if abs(values[k] - last_values[k]) > zero else zero
            last_values[k] = values[k]


class ColumnComparison(NamedTuple):
    severity: np.ndarray
    """(d,) above 1 for a shifted column."""
    is_broken: np.ndarray

    @property
    def worst_columns(self) -> list[int]:
        """The most severely shifted columns, with the broken ones first."""
        columns = np.lexsort((-self.severity, ~self.is_broken))[:MAX_REPORTED_COLUMNS]
        return columns[self.severity[columns] > 1].tolist()


@dataclass(frozen=True)
class ColumnBaseline:
    """A source's healthy traffic, relative to the profile. Each array is (d,)."""

    mean_deviation: np.ndarray
    variance: np.ndarray
    out_of_range_fraction: np.ndarray
    change_ratio: np.ndarray

    @classmethod
    def from_sums(cls, sums: np.ndarray) -> Self:
        means = sums / sums[COUNT].clip(min=1)
        variance = (means[SQUARE] - means[VALUE] ** 2).clip(min=0)
        change_ratio = np.minimum(sums[CHANGES] / sums[EXPECTED_CHANGES].clip(min=1), 1)
        return cls(means[DEVIATION], variance, means[OUT_OF_RANGE], change_ratio)

    def compare_sums(self, profile: ColumnProfile, sums: np.ndarray, distinct_fraction: float = 1) -> ColumnComparison:
        """`distinct_fraction` of the rows in `sums` are distinct, which determines the effective sample size."""
        current = self.from_sums(sums)
        row_count = max(sums[COUNT, 0] * distinct_fraction, 1)
        noise = STANDARD_ERROR_COUNT / np.sqrt(row_count)

        expected_changes = sums[EXPECTED_CHANGES] * self.change_ratio * distinct_fraction
        is_stuck = (sums[CHANGES] == 0) & (expected_changes >= max(MIN_EXPECTED_CHANGES, 0.05 * row_count))
        out_of_range_noise = noise * np.sqrt(self.out_of_range_fraction + 1 / row_count)
        out_of_range_increase = current.out_of_range_fraction - self.out_of_range_fraction - out_of_range_noise
        shift_stds = abs(current.mean_deviation - self.mean_deviation) / profile.std
        mean_shift = shift_stds / max(MIN_SHIFT_STDS, noise + MIN_SHIFT_STDS / 3)
        # A discrete column is often constant for a while, so only a continuous one can collapse.
        is_continuous = expected_changes > max(0.8 * row_count, 50)
        expected_variance = np.minimum(self.variance, profile.std**2) * is_continuous
        collapse = np.minimum(COLLAPSED_VARIANCE_RATIO * expected_variance / (current.variance + 1e-6), 3)

        severity = np.max([mean_shift, collapse, out_of_range_increase / SHIFTED_OUT_OF_RANGE, 10 * is_stuck], 0)
        return ColumnComparison(severity, is_stuck | (out_of_range_increase > BROKEN_OUT_OF_RANGE))


@dataclass
class ColumnState:
    last_values: np.ndarray
    block_sums: np.ndarray
    """Of the unfinished block."""
    previous_block_sums: np.ndarray
    streaks: np.ndarray
    """(2, d) counters of the consecutive blocks in which each column was shifted, and broken."""
    is_shifted: bool = False
    is_broken: bool = False

    @classmethod
    def from_feature_count(cls, feature_count: int) -> Self:
        return cls(
            last_values=np.full(feature_count, np.nan, np.float32),
            block_sums=create_column_sums(feature_count),
            previous_block_sums=create_column_sums(feature_count),
            streaks=np.zeros((2, feature_count), np.int8),
        )

    @property
    def recent_sums(self) -> np.ndarray:
        return self.block_sums + self.previous_block_sums


class ColumnDetector(BatchDetector):
    kind = DriftKind.FEATURES

    def __init__(self, profile: ColumnProfile, baseline: ColumnBaseline | None, state: ColumnState) -> None:
        """Without a `baseline` it finds nothing, but still keeps the sums from which one can be accepted."""
        self._profile = profile
        self._baseline = baseline
        self._state = state

    def update_state(self, rows: Traffic, recent: RecentRows) -> bool:
        state = self._state
        self._profile.accumulate_sums(state.block_sums, state.last_values, rows.features, rows.observations)
        if recent.rows_in_block:
            return False
        comparison = self.compare_sums(state.block_sums)
        # A column that has triggered needs as many healthy blocks to clear as it needed affected blocks to trigger.
        rising = np.where(state.streaks + 1 >= PERSISTENCE_BLOCKS, 2 * PERSISTENCE_BLOCKS - 1, state.streaks + 1)
        falling = np.where(state.streaks > PERSISTENCE_BLOCKS, state.streaks - 1, 0)
        state.streaks = np.where([comparison.severity > 1, comparison.is_broken], rising, falling).astype(np.int8)
        state.is_shifted, state.is_broken = (state.streaks.max(1) >= PERSISTENCE_BLOCKS).tolist()
        state.previous_block_sums = state.block_sums
        state.block_sums = np.zeros_like(state.block_sums)
        return True

    def reset_state(self) -> None:
        self._state.streaks.fill(0)
        self._state.is_shifted = self._state.is_broken = False

    def get_finding(self) -> Finding:
        return self._create_finding(self._state.is_shifted, self._state.is_broken)

    def evaluate_batch(self, totals: BatchTotals) -> Finding:
        comparison = self.compare_batch(totals)
        return self._create_finding(bool(comparison.worst_columns), bool(comparison.is_broken.any()))

    def compute_statistic(self) -> ChiSquare:
        return ChiSquare(float(self.compare_sums(self._state.recent_sums).severity.max()) ** 2, 1)

    def attribute_change(self, rows: Observations) -> Attribution:
        """Every row of the latest blocks shows a column's change equally."""
        indices = np.arange(len(rows))[-PERSISTENCE_BLOCKS * BLOCK_ROWS :]
        return Attribution(int(indices[0]), [], indices[-MAX_REPORTED_ROWS:])

    def compare_batch(self, totals: BatchTotals) -> ColumnComparison:
        return self.compare_sums(totals.column_sums, totals.distinct_row_count / max(totals.row_count, 1))

    def compare_sums(self, sums: np.ndarray, distinct_fraction: float = 1) -> ColumnComparison:
        if self._baseline is None or not distinct_fraction:
            return ColumnComparison(np.zeros(sums.shape[1]), np.zeros(sums.shape[1], bool))
        return self._baseline.compare_sums(self._profile, sums, distinct_fraction)

    def _create_finding(self, is_shifted: bool, is_broken: bool) -> Finding:
        return Finding(self.kind, is_shifted=is_shifted, is_degraded=is_broken, indicates_input_shift=is_broken)
