"""`outlier_score`, its conformal p-value, and the paper's `relation_outlier`.

The score combines four distances from the training rows, each of which detects outliers that another misses:

1. One minus the row's affinity to its probable classes. This is the relation kernel sum with equal class weights.
2. One minus the whitened cosine to its three nearest neighbors.
3. One minus the cosine to its ten nearest neighbors, on features that are standardized but not whitened.
4. The Mahalanobis distance to the nearest class center, the only one that depends on the row's norm.

Their logarithms are standardized on the training rows and averaged. The fourth gets more weight the more it varies
within a class. If it hardly varies, the network outputs features of almost constant norm, and a large norm only
indicates confidence.

Two penalties detect gross errors that the average would dilute: an extreme Mahalanobis distance, and many features
outside their training range. Some classes are more dispersed than others, so the score is finally shifted by the
typical score of the row's predicted class.
"""

import math
from decimal import ROUND_UP, Context
from typing import NamedTuple, Self

import numpy as np

from relgraph.core.errors import InputError
from relgraph.core.numerics import rank_within_class
from relgraph.core.runtime.jit import Matrix, Vector, jit
from relgraph.core.scores.row_statistics import OUTLIER_SIGNAL_COUNT, RowStatistics

AFFINITY, WHITENED_KNN, STANDARDIZED_KNN, MAHALANOBIS, OUT_OF_RANGE = range(OUTLIER_SIGNAL_COUNT)
"""The columns of `outlier_signals`: the four log distances, and the fraction of features out of range."""
WHITENED_NEIGHBOR_COUNT = 3
STANDARDIZED_NEIGHBOR_COUNT = 10
MIN_DISTANCE, MAX_DISTANCE = 1e-4, 1e30
"""A smaller distance is rounding error, which the logarithm would magnify. A larger one has overflowed."""

MAHALANOBIS_GAIN = 14
MAHALANOBIS_WEIGHT_RANGE = (0.3, 4.5)
"""The other distances have weight 1. The Mahalanobis weight is the gain times its within-class std cubed, clipped."""
EXTREME_DISTANCE_STDS, EXTREME_DISTANCE_PENALTY = 3, 0.5
OUT_OF_RANGE_TOLERANCE, OUT_OF_RANGE_PENALTY = 0.03, 20

CLASS_QUANTILE = 0.9
CLASS_SHIFT_FRACTION = 0.75
"""How much of a class's excess score is subtracted. All of it would also hide OOD rows that fall into that class."""
CLASS_PRIOR_ROWS = 50
"""A class of this size gets half its shift."""

OOD_P_VALUE = 0.01
"""A row with an `outlier_p` up to this is treated as out of distribution, whatever alpha the caller requests."""
TIE_TOLERANCE = 1e-4
"""Equal rows must get equal p-values, although their scores differ by rounding errors that depend on the batch."""
KERNEL_SUM_FLOOR = 1e-6


class ClassGeometry(NamedTuple):
    """Where rows lie relative to the classes. Each array is (n,)."""

    affinities: Vector
    """The mean whitened cosine to the rows of each class, weighted by the row's probabilities."""
    center_distances: Vector
    """The squared Mahalanobis distance to the nearest class center, divided by d."""
    out_of_range_fractions: Vector
    """The fraction of features outside their training range."""


@jit
def write_outlier_signals(
    statistics: RowStatistics, geometry: ClassGeometry, whitened_cosines: Matrix, standardized_distances: Matrix
) -> None:
    """The two matrices have a column for each neighbor, nearest first."""
    for i, row in enumerate(statistics):
        signals = row.outlier_signals
        signals[AFFINITY] = 1 - geometry.affinities[i]
        signals[WHITENED_KNN] = 1 - whitened_cosines[i, :WHITENED_NEIGHBOR_COUNT].mean()
        signals[STANDARDIZED_KNN] = standardized_distances[i].mean()
        signals[MAHALANOBIS] = geometry.center_distances[i]
        signals[OUT_OF_RANGE] = geometry.out_of_range_fractions[i]
        for column in range(OUT_OF_RANGE):
            distance = signals[column]
            signals[column] = np.log(max(distance, MIN_DISTANCE) if distance < MAX_DISTANCE else MAX_DISTANCE)


class OutlierModel(NamedTuple):
    """The first three arrays have an element for each outlier signal."""

    weights: Vector
    penalty_thresholds: Vector
    penalties: Vector
    """Per unit above the threshold."""
    class_shifts: Vector
    """(C,) subtracted from the score, by predicted class."""

    @classmethod
    def fit(cls, statistics: RowStatistics, class_count: int, feature_count: int) -> Self:
        """Fit on the leave-one-out statistics of the distinct training rows."""
        signals, predicted = statistics["outlier_signals"], statistics["predicted_class"]
        stds = signals.std(0, np.float64).clip(min=0.01)
        mahalanobis = signals[:, MAHALANOBIS]
        class_means = np.bincount(predicted, mahalanobis) / np.bincount(predicted).clip(min=1)
        within_class_std = (mahalanobis - class_means[predicted]).std()
        mahalanobis_weight = np.clip(MAHALANOBIS_GAIN * within_class_std**3, *MAHALANOBIS_WEIGHT_RANGE)

        weights, thresholds, penalties = np.zeros((3, OUTLIER_SIGNAL_COUNT), np.float32)
        relative_weights = np.array([1, 1, 1, mahalanobis_weight]) / (3 + mahalanobis_weight)
        weights[:OUT_OF_RANGE] = relative_weights / stds[:OUT_OF_RANGE]
        thresholds[MAHALANOBIS] = mahalanobis.mean() + EXTREME_DISTANCE_STDS * stds[MAHALANOBIS]
        penalties[MAHALANOBIS] = EXTREME_DISTANCE_PENALTY / stds[MAHALANOBIS]
        # One feature out of range is tolerated, and a small training set underestimates the true range.
        thresholds[OUT_OF_RANGE] = OUT_OF_RANGE_TOLERANCE + 1 / feature_count + 10 / len(signals)
        penalties[OUT_OF_RANGE] = OUT_OF_RANGE_PENALTY

        unshifted = cls(weights, thresholds, penalties, np.zeros(class_count, np.float32))
        scores = compute_outlier_scores(statistics, unshifted)
        return unshifted._replace(class_shifts=_fit_class_shifts(scores, predicted, class_count))


def _fit_class_shifts(scores: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    ranks, class_sizes = rank_within_class(scores, predicted)
    is_at_quantile = ranks == (CLASS_QUANTILE * class_sizes).astype(int)
    excess = scores - np.sort(scores)[int(CLASS_QUANTILE * len(scores))]
    shrunk_excess = CLASS_SHIFT_FRACTION * excess * class_sizes / (class_sizes + CLASS_PRIOR_ROWS)
    shifts = np.full(class_count, scores.mean(), np.float64)
    shifts[predicted[is_at_quantile]] += shrunk_excess[is_at_quantile]
    return shifts.astype(np.float32)


@jit
def compute_outlier_scores(statistics: RowStatistics, model: OutlierModel) -> np.ndarray:
    """Return (n,) scores: about 0 for a typical training row, and 1 for a row one standard deviation farther out."""
    scores = np.empty(len(statistics), np.float32)
    for i, row in enumerate(statistics):
        score = row.ood_score_offset - model.class_shifts[row.predicted_class]
        for column, signal in enumerate(row.outlier_signals):
            excess = max(signal - model.penalty_thresholds[column], np.float32(0))
            score += model.weights[column] * signal + model.penalties[column] * excess
        scores[i] = score
    return scores


def compute_p_values(scores: np.ndarray, calibration_scores: np.ndarray) -> np.ndarray:
    """Return conformal p-values (k + 1) / (m + 1), where k of the m sorted calibration scores are at least as high."""
    denominator = len(calibration_scores) + 1
    return (denominator - calibration_scores.searchsorted(scores - TIE_TOLERANCE)) / denominator


def validate_alpha(alpha: float, calibration_row_count: int) -> None:
    """Reject an alpha that is below the smallest possible p-value."""
    if not 0 < alpha < 1:
        raise InputError(f"alpha must be above 0 and below 1, not {alpha:g}")
    if alpha < 1 / (calibration_row_count + 1):
        required_count = math.ceil(min(1 / alpha, 1e18)) - 1
        min_alpha = Context(2, ROUND_UP).divide(1, calibration_row_count + 1)
        raise InputError(
            f"alpha {alpha:g} needs {required_count:,} calibration rows, but the store has {calibration_row_count:,}, "
            f"which support an alpha of {min_alpha} or more"
        )


def compute_relation_outlier(kernel_sums: np.ndarray) -> np.ndarray:
    """The outlier score of Kim, Yun and Song (2023): the reciprocal of the kernel sum over the reference set."""
    return 1 / (kernel_sums + KERNEL_SUM_FLOOR)
