"""How far a classifier's probabilities can be trusted to check labels. They may have memorized those very labels."""

from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import minimize

from relgraph.core.scores.label import PROBABILITY_WEIGHT, VOTE_WEIGHT, scale_classifier_weight, split_margins
from relgraph.core.scores.row_statistics import RowStatistics

UNDERCONFIDENCE_RANGE = (0.05, 0.2)
"""The relative shortfall of actual errors against those that the probabilities predict. The indicator rises over it."""
VOTE_WEIGHT_RATIO_RANGE = (0.2, 0.4)
"""The votes' weight in predicting the labels, relative to the classifier's. The indicator falls over this range."""
ERROR_RATIO_RANGE = (0.07, 0.15)
"""The classifier's errors relative to those of the votes. The indicator falls over this range."""
REGRESSION_ROWS = 20_000
PRIOR_WEIGHT = 0.5


class Memorization(NamedTuple):
    degree: float
    """From 0 to 1."""
    classifier_weight: float
    """The factor for the classifier's weight in `label_score`. The neighbors' vote never sees a row's own label."""


def estimate_memorization(statistics: RowStatistics) -> Memorization:
    """Estimate from the distinct labelled training rows.

    An overfitted classifier agrees with the labels more often than its probabilities predict, and leaves the votes no
    information to add. In the extreme, it reproduces the labels however often the votes disagree with them.
    """
    error_count = int((statistics["predicted_class"] != statistics["label"]).sum())
    vote_error_count = int((scale_classifier_weight(statistics, 0)["supported_class"] != statistics["label"]).sum())
    expected_error_count = max((1 - statistics["top_probs"][:, 0]).sum(), 1)
    probability_weight, vote_weight = _fit_label_regression(statistics)

    underconfidence = 1 - (error_count + 2 * np.sqrt(error_count + 1)) / expected_error_count
    vote_redundancy = np.interp(vote_weight / max(probability_weight, 0.01), VOTE_WEIGHT_RATIO_RANGE, (1, 0))
    overfitting = float(np.interp(underconfidence, UNDERCONFIDENCE_RANGE, (0, 1)) * vote_redundancy)
    label_copying = float(np.interp((error_count + 1) / max(vote_error_count, 1), ERROR_RATIO_RANGE, (1, 0)))
    classifier_weight = (1 - label_copying) / (1 + overfitting * max(probability_weight - 1, 0))
    return Memorization(max(overfitting, label_copying), classifier_weight)


def fit_vote_weight(statistics: RowStatistics) -> float:
    """Divide the total weight between the votes and the probabilities by how well each predicts these rows' labels."""
    probability_weight, vote_weight = _fit_label_regression(statistics).clip(min=1e-3)
    return float((PROBABILITY_WEIGHT + VOTE_WEIGHT) * vote_weight / (probability_weight + vote_weight))


def _fit_label_regression(statistics: RowStatistics) -> np.ndarray:
    """Return the weights of log probability and log vote in a conditional logistic regression on the labels."""
    sample = statistics[:: max(1, len(statistics) // REGRESSION_ROWS)]
    margins = np.stack(split_margins(sample), dtype=np.float64).mT.copy()  # (2, competitors, n), relative to the label.

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.tensordot(weights, margins, 1)
        max_logits = logits.max(0).clip(min=0)  # The label's own logit is 0.
        odds = np.exp(logits - max_logits)
        normalizers = odds.sum(0) + np.exp(-max_logits)
        prior_gradient = weights - PRIOR_WEIGHT
        loss = (np.log(normalizers) + max_logits).sum() + prior_gradient @ prior_gradient / 2
        gradient = np.tensordot(margins, odds / normalizers) + prior_gradient
        return loss / len(sample), gradient / len(sample)

    return minimize(compute_loss, [PRIOR_WEIGHT, PRIOR_WEIGHT], jac=True).x
