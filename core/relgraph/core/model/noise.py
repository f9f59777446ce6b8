"""The label-noise model: the confusion matrix, the noise rate, and the offset that calibrates `label_score` to it.

The matrix and the rate are estimated on the confident rows, which have the largest class margins. A label that
disagrees there is wrong, while one that disagrees on an ambiguous row may be right. No clean labels are needed.

Per-class noise rates are deliberately not estimated. A classifier that has learned one class's wrong labels is no
longer confident on those rows, so that class would appear clean.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from relgraph.core.numerics import rank_within_class, solve_logit_offset
from relgraph.core.scores.confusion import ConfusionMatrix
from relgraph.core.scores.label import apply_vote_weight, compute_error_logits, scale_classifier_weight
from relgraph.core.scores.row_statistics import RowStatistics

CONFIDENT_FRACTION = 0.6
"""The fraction of each class's rows on which the noise rate is estimated."""
CONFUSION_FRACTION = 0.4
"""The fraction on which the confusion matrix is estimated."""
MARGIN_PRIOR_ROWS = 5
MIN_LABELLED_ROWS, MIN_ROWS_PER_CLASS = 30, 3
"""With fewer distinct labelled rows, the neighbors cannot support a label."""

HIDDEN_NOISE_FRACTION, MAX_HIDDEN_NOISE_FACTOR = 0.2, 1.3
"""Training hides some wrong labels even if the probabilities show no memorization. The rate is therefore raised by this
fraction of its gap to the votes' disagreement rate, but by no more than this factor."""
FEATURE_MEMORIZATION_RANGE = (0.2, 0.4)
"""As the confident rows' rate falls through this range of the disagreement rate, the features count as memorized."""


@dataclass(frozen=True)
class NoiseModel:
    confusion: ConfusionMatrix
    has_min_support: np.ndarray
    """(C,) bool: the classes with enough training rows for their labels to be checked."""
    rate: float
    """The estimated fraction of wrong labels."""
    logit_offset: float
    vote_weight: float

    @classmethod
    def fit(cls, statistics: RowStatistics, class_count: int, memorization: float, vote_weight: float) -> Self:
        """Fit on the distinct labelled training rows. `memorization` is from 0 to 1."""
        weighted = apply_vote_weight(statistics, vote_weight)
        confident = weighted[select_confident_rows(weighted, CONFUSION_FRACTION)]
        confusion = ConfusionMatrix.from_labels(confident["supported_class"], confident["label"], class_count)
        class_sizes = np.bincount(statistics["label"], minlength=class_count)
        has_min_support = (class_sizes >= MIN_ROWS_PER_CLASS) & (class_sizes.sum() >= MIN_LABELLED_ROWS)
        rate = _estimate_training_noise_rate(weighted, memorization)
        return cls(confusion, has_min_support, rate, logit_offset=0, vote_weight=vote_weight).fit_offset(statistics)

    def fit_offset(self, statistics: RowStatistics, sample_weights: np.ndarray | None = None) -> Self:
        """Return a copy whose offset makes the mean `label_score` of these rows equal to the rate."""
        logits = compute_error_logits(apply_vote_weight(statistics, self.vote_weight), self.confusion)
        return replace(self, logit_offset=solve_logit_offset(logits, self.rate, sample_weights))


def select_confident_rows(statistics: RowStatistics, fraction: float = CONFIDENT_FRACTION) -> np.ndarray:
    """Return an (n,) mask of the `fraction` of rows with the largest class margin in each supported class."""
    ranks, class_sizes = rank_within_class(-statistics["class_margin"], statistics["supported_class"])
    return ranks < fraction * class_sizes


def compute_confident_margins(statistics: RowStatistics, class_count: int) -> np.ndarray:
    """Return (C,) the minimum class margin of each class's confident rows, shrunk toward that of all rows."""
    margins = statistics["class_margin"]
    ranks, class_sizes = rank_within_class(-margins, statistics["supported_class"])
    is_boundary = ranks == (CONFIDENT_FRACTION * class_sizes).astype(int)
    classes, sizes = statistics["supported_class"][is_boundary], class_sizes[is_boundary]
    thresholds = np.full(class_count, np.quantile(margins, 1 - CONFIDENT_FRACTION))
    thresholds[classes] += (margins[is_boundary] - thresholds[classes]) * sizes / (sizes + MARGIN_PRIOR_ROWS)
    return thresholds.astype(np.float32)


def estimate_noise_rate(statistics: RowStatistics) -> tuple[float, float]:
    """Return the fraction of wrong labels among the confident rows, smoothed to be above 0, and its standard error."""
    is_wrong = (statistics["supported_class"] != statistics["label"])[select_confident_rows(statistics)]
    rate = float((is_wrong.sum() + 0.5) / (len(is_wrong) + 1))
    return rate, (rate * (1 - rate) / (len(is_wrong) + 1)) ** 0.5


def _estimate_training_noise_rate(statistics: RowStatistics, memorization: float) -> float:
    """Training pulls a mislabelled row toward its label, which lowers its class margin. The votes still disagree."""
    vote_statistics = scale_classifier_weight(statistics, 0)
    confident_vote_rate, _ = estimate_noise_rate(vote_statistics)
    disagreement_rate = max((vote_statistics["supported_class"] != statistics["label"]).mean(), 1e-6)
    confident_rate, _ = estimate_noise_rate(statistics)

    hidden_rate = HIDDEN_NOISE_FRACTION * max(disagreement_rate - confident_vote_rate, 0)
    rate_without_memorization = min(confident_vote_rate + hidden_rate, MAX_HIDDEN_NOISE_FACTOR * confident_rate)
    # If hardly any disagreeing row is confident, the features are memorized too. That hides hard rows, not wrong ones.
    rate_with_memorization = np.interp(
        confident_vote_rate / disagreement_rate, FEATURE_MEMORIZATION_RANGE, (disagreement_rate, confident_vote_rate)
    )
    return float((1 - memorization) * rate_without_memorization + memorization * rate_with_memorization)
