"""The detector of a shift in a signal's mean. It tests every row, and fires alerts that are informational.

| kind | a row's signal |
| --- | --- |
| OOD | -log `outlier_p` |
| FEATURES | the residuals of the leading whitened features |
| CLASS_MIX | the top probabilities, by class |
| LABELS | `label_score`, by label |
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.drift.alerts import DriftKind
from relgraph.core.drift.detector import Attribution, ChiSquare, Detector, Finding, attribute_contributions
from relgraph.core.drift.ewma import (
    TIME_SCALES,
    NullDistribution,
    SignalMoments,
    compute_chi_square,
    update_ewma,
    write_standardized,
)
from relgraph.core.drift.observations import MIN_P_VALUE, Observations, RecentRows, Traffic
from relgraph.core.runtime.jit import Matrix, MutableIntVector, MutableMatrixView, jit, jit_inline
from relgraph.core.scores.row_statistics import RESIDUAL_DIMENSION, RESIDUAL_SCALE, TOP_CLASS_COUNT

FALSE_ALARM_FRACTIONS = {
    DriftKind.OOD: 0.4,
    DriftKind.FEATURES: 0.1,
    DriftKind.CLASS_MIX: 0.45,
    DriftKind.LABELS: 0.05,
}
"""How the false-alarm budget is split. Most of it goes where a lower threshold shortens the delay most."""
SHIFT_KINDS = tuple(FALSE_ALARM_FRACTIONS)
CLEAR_AFTER_ROWS = 128
"""A shift clears after this many consecutive rows below the clearing threshold. The hysteresis prevents flapping."""
PSEUDO_ROWS = 3
"""A class or label error that the baseline lacks could occur this often in another sample of the same size."""


def get_signal_dimension(kind: DriftKind, feature_count: int, class_count: int) -> int:
    return {DriftKind.OOD: 1, DriftKind.FEATURES: min(feature_count, RESIDUAL_DIMENSION)}.get(kind, class_count)


def find_applicable_rows(kind: DriftKind, rows: Observations) -> np.ndarray:
    """Return the indices of the rows that have this kind's signal."""
    return np.flatnonzero(rows["label"] != UNLABELLED) if kind == DriftKind.LABELS else np.arange(len(rows))


def is_one_sided(kind: DriftKind) -> bool:
    """Fewer outliers or label errors are no reason to alert, and a shrinking class shows in those that grow."""
    return kind != DriftKind.FEATURES


@jit_inline
def _write_signal(kind: int, row: Any, signal: np.ndarray) -> None:
    signal.fill(0)
    if kind == DriftKind.OOD:
        signal[0] = -np.log(max(row.outlier_p, MIN_P_VALUE))
    elif kind == DriftKind.FEATURES:
        for k in range(len(signal)):
            signal[k] = row.residuals[k] / np.float32(RESIDUAL_SCALE)
    elif kind == DriftKind.CLASS_MIX:
        for rank in range(TOP_CLASS_COUNT):
            signal[row.top_classes[rank]] += row.top_probs[rank]
    else:
        signal[row.label] = row.label_score


@jit
def compute_signal(kind: int, rows: Observations, dimension: int) -> np.ndarray:
    """Return the (n, dimension) signal of applicable rows."""
    signal = np.empty((len(rows), dimension), np.float32)
    for i in range(len(rows)):
        _write_signal(kind, rows[i], signal[i])
    return signal


@dataclass(frozen=True)
class ShiftBaseline:
    """One kind's signal under healthy traffic."""

    kind: DriftKind
    mean: np.ndarray
    std: np.ndarray
    """Both are (m,) float32."""
    thresholds: np.ndarray
    """(scales,) the chi-square above which an alert fires."""
    clear_thresholds: np.ndarray
    """(scales,) the chi-square below which it can clear."""

    @classmethod
    def fit(cls, kind: DriftKind, signal: np.ndarray, false_alarm_rows: int, rng: np.random.Generator) -> Self:
        if kind in (DriftKind.CLASS_MIX, DriftKind.LABELS):
            pseudo_rows = np.zeros((PSEUDO_ROWS, signal.shape[1]), np.float32)
            pseudo_rows[np.arange(PSEUDO_ROWS), np.resize(rng.permutation(signal.shape[1]), PSEUDO_ROWS)] = 1
            signal = np.concatenate([signal, pseudo_rows])
        moments = SignalMoments.fit(signal)
        null = NullDistribution.from_bootstrap(signal, moments, rng, one_sided=is_one_sided(kind))
        alarm_levels = null.compute_alarm_levels(false_alarm_rows / FALSE_ALARM_FRACTIONS[kind])
        clear_levels = np.minimum((np.median(null.peaks, (0, 1)) + alarm_levels) / 2, alarm_levels)
        return cls(kind, moments.mean, moments.std, *np.square([alarm_levels, clear_levels], dtype=np.float32))


class MeanShiftDetector(Detector):
    def __init__(self, baseline: ShiftBaseline, means: np.ndarray, rows_below_threshold: np.ndarray) -> None:
        """The two arrays are views of the monitor's state, and are updated in place.

        `means` (scales, m) is the EWMA of the standardized signal. `rows_below_threshold` (1,) counts consecutive rows
        up to `CLEAR_AFTER_ROWS`; any lower count means that a shift is in progress.
        """
        self.baseline = baseline
        self.means = means
        self.kind = baseline.kind
        self.uses_labels = self.kind == DriftKind.LABELS
        self._rows_below_threshold = rows_below_threshold
        moments = np.stack([baseline.mean, baseline.std])
        limits = np.stack([baseline.thresholds, baseline.clear_thresholds])
        self._chart = int(self.kind), moments, limits, means, rows_below_threshold

    @property
    def is_shifted(self) -> bool:
        return self._rows_below_threshold.item() < CLEAR_AFTER_ROWS

    def count_rows_until_transition(self, rows: Traffic) -> int:
        return _run_chart(rows.observations, *self._chart, False)

    def update_state(self, rows: Traffic, recent: RecentRows) -> bool:
        was_shifted = self.is_shifted
        _run_chart(rows.observations, *self._chart, True)
        return self.is_shifted != was_shifted

    def reset_state(self) -> None:
        self.means.fill(0)
        self._rows_below_threshold.fill(CLEAR_AFTER_ROWS)

    def get_finding(self) -> Finding:
        indicates_input_shift = self.is_shifted and self.kind == DriftKind.FEATURES
        return Finding(self.kind, self.uses_labels, self.is_shifted, indicates_input_shift=indicates_input_shift)

    def compute_statistic(self, scale: int | None = None) -> ChiSquare:
        """`scale` indexes `TIME_SCALES`. The default is the scale that is highest relative to its threshold."""
        scale = self._find_worst_scale() if scale is None else scale
        return ChiSquare(self._compute_chi_squares()[scale], self.baseline.thresholds[scale])

    def attribute_change(self, rows: Observations, scale: int | None = None) -> Attribution | None:
        """With chi-square = |m|^2, a row z contributes m . z, to first order."""
        indices = find_applicable_rows(self.kind, rows)
        if not len(indices):
            return None
        rows = rows[indices]
        means = self.means[self._find_worst_scale() if scale is None else scale]
        # In float32, rounding would decide the order of rows that are nearly equal.
        direction = (means.clip(min=0) if is_one_sided(self.kind) else means).astype(np.float64) / self.baseline.std
        deviations = compute_signal(self.kind.value, rows, len(means)) - self.baseline.mean
        classes = rows["label"] if self.uses_labels else rows["top_classes"][:, 0]
        return attribute_contributions(indices, np.einsum("nm,m->n", deviations, direction), classes)

    def _compute_chi_squares(self) -> np.ndarray:
        return compute_chi_square(self.means, one_sided=is_one_sided(self.kind))

    def _find_worst_scale(self) -> int:
        return int((self._compute_chi_squares() / self.baseline.thresholds).argmax())


@jit
def _run_chart(
    rows: Observations,
    kind: int,
    moments: Matrix,
    limits: Matrix,
    stored_means: MutableMatrixView,
    stored_counter: MutableIntVector,
    should_store: bool,
) -> int:
    """Process rows until a shift begins or clears, and return their number. Without `should_store` it is a dry run."""
    means = stored_means.copy()
    rows_below_threshold = stored_counter[0]
    was_shifted = rows_below_threshold < CLEAR_AFTER_ROWS
    thresholds = limits[1] if was_shifted else limits[0]
    mean, std = moments[0], moments[1]
    signal = np.empty(len(mean), np.float32)
    processed_count = 0
    for row in rows:
        processed_count += 1
        if kind == DriftKind.LABELS and row.label == UNLABELLED:
            continue
        _write_signal(kind, row, signal)
        write_standardized(signal, mean, std, signal)
        exceeds_threshold = False
        for scale in range(len(TIME_SCALES)):
            chi_square = update_ewma(signal, kind != DriftKind.FEATURES, means[scale], TIME_SCALES[scale])
            exceeds_threshold |= chi_square > thresholds[scale]
        rows_below_threshold = 0 if exceeds_threshold else min(rows_below_threshold + 1, CLEAR_AFTER_ROWS)
        if was_shifted != (rows_below_threshold < CLEAR_AFTER_ROWS):
            break
    if should_store:
        stored_counter[0] = rows_below_threshold
        for scale in range(len(means)):
            for k in range(len(mean)):
                stored_means[scale, k] = means[scale, k]
    return processed_count
