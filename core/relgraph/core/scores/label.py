"""`label_score`: the probability that a row's label is wrong.

Each class c gets support from the classifier's probability and from the vote of the row's neighbors:

    L_c = 0.6 log(p_c + 0.001) + 1.4 log(vote_c + 0.05)

The odds against a label y are the sum of exp(L_c - L_y) M[c, y] over its competing classes c, where M is the confusion
matrix. `model.noise` fits M, and the logit offset that turns these odds into probabilities. In a table the neighbors
can be weak evidence, so the two weights are fitted there.
"""

from typing import Any

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.numerics import write_top_classes
from relgraph.core.runtime.jit import BoolVector, IntMatrix, IntVector, Matrix, jit, jit_inline
from relgraph.core.runtime.vectors import compute_sigmoid, insert_top_k
from relgraph.core.scores.confusion import ConfusionMatrix, get_confusion
from relgraph.core.scores.row_statistics import COMPETITOR_COUNT, NO_COMPETITOR, RowStatistics

PROBABILITY_WEIGHT, PROBABILITY_FLOOR = 0.6, 0.001
VOTE_WEIGHT, VOTE_FLOOR = 1.4, 0.05
"""The floors prevent either the classifier or the neighbors alone from ruling out a class."""
ODDS_EXPONENT = 0.7
"""The classifier and the neighbors see the same features, so their combined odds are overconfident."""
LABEL_ERROR_THRESHOLD = 0.5


@jit
def write_predictions(statistics: RowStatistics, probs: Matrix, labels: IntVector) -> None:
    """Write each row's top classes and label. An unlabelled row gets its predicted class as the label."""
    for i, row in enumerate(statistics):
        write_top_classes(probs[i], row.top_probs, row.top_classes)
        row.predicted_class = row.top_classes[0]
        row.is_labelled = labels[i] != UNLABELLED
        row.label = labels[i] if row.is_labelled else row.predicted_class


@jit_inline
def _compute_support(probability: float, vote: float) -> float:
    return PROBABILITY_WEIGHT * np.log(probability + PROBABILITY_FLOOR) + VOTE_WEIGHT * np.log(vote + VOTE_FLOOR)


@jit_inline
def _compute_votes(cosines: np.ndarray, neighbor_labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return (C,) each class's fraction of a row's neighbors, weighted by cosine^4."""
    votes = np.zeros(class_count)
    total = 0.0
    for rank, label in enumerate(neighbor_labels):
        if label != UNLABELLED and cosines[rank] > 0:
            votes[label] += cosines[rank] ** 4
            total += cosines[rank] ** 4
    for class_index in range(class_count):
        votes[class_index] /= max(total, 1e-12)
    return votes


@jit_inline
def _write_row_margins(row: Any, probs: np.ndarray, votes: np.ndarray) -> None:
    label, competitors, margins = row.label, row.competitors, row.margins
    for rank in range(COMPETITOR_COUNT):
        competitors[rank] = NO_COMPETITOR
        margins[rank] = -np.inf
    label_support = _compute_support(probs[label], votes[label])
    # A class without votes cannot beat a rejected class that is at least as probable. This skips most logarithms.
    max_rejected_probability = -1.0
    for class_index in range(len(probs)):
        if class_index != label and (votes[class_index] > 0 or probs[class_index] > max_rejected_probability):
            margin = np.float32(_compute_support(probs[class_index], votes[class_index]) - label_support)
            if margin > margins[-1]:
                insert_top_k(margins, competitors, margin, class_index)
            else:
                max_rejected_probability = max(max_rejected_probability, probs[class_index])
    for rank in range(min(COMPETITOR_COUNT, len(probs) - 1)):
        row.vote_margins[rank] = np.log((votes[competitors[rank]] + VOTE_FLOOR) / (votes[label] + VOTE_FLOOR))
    row.supported_class = competitors[0] if margins[0] > 0 else label
    row.class_margin = margins[0] - max(0, margins[1]) if margins[0] > 0 else -margins[0]
    row.predicted_class_vote = votes[row.predicted_class]


@jit
def write_margins(statistics: RowStatistics, probs: Matrix, cosines: Matrix, neighbor_labels: IntMatrix) -> None:
    """Write each row's competing classes and margins, given the (n, k) cosines and labels of its neighbors."""
    for i, row in enumerate(statistics):
        _write_row_margins(row, probs[i], _compute_votes(cosines[i], neighbor_labels[i], probs.shape[1]))


def split_margins(statistics: RowStatistics) -> tuple[np.ndarray, np.ndarray]:
    """Return the unweighted (n, competitors) margins of the log probabilities, and those of the log votes."""
    competitor_count = np.count_nonzero(statistics["competitors"][0] != NO_COMPETITOR)
    margins = statistics["margins"][:, :competitor_count]
    vote_margins = statistics["vote_margins"][:, :competitor_count]
    return (margins - VOTE_WEIGHT * vote_margins) / PROBABILITY_WEIGHT, vote_margins


def scale_classifier_weight(statistics: RowStatistics, factor: float) -> RowStatistics:
    """Return a copy of the statistics in which `PROBABILITY_WEIGHT` has been multiplied by `factor`."""
    return _add_weights(statistics, (factor - 1) * PROBABILITY_WEIGHT, 0)


def apply_vote_weight(statistics: RowStatistics, vote_weight: float) -> RowStatistics:
    """Return statistics in which the votes have this weight, and the probabilities the rest of the total."""
    if vote_weight == VOTE_WEIGHT or not len(statistics):
        return statistics
    return _add_weights(statistics, VOTE_WEIGHT - vote_weight, vote_weight - VOTE_WEIGHT)


def _add_weights(statistics: RowStatistics, probability_weight: float, vote_weight: float) -> RowStatistics:
    probability_margins, vote_margins = split_margins(statistics)
    scaled = statistics.copy()
    added_margins = np.float32(probability_weight) * probability_margins + np.float32(vote_weight) * vote_margins
    scaled["margins"][:, : added_margins.shape[1]] += added_margins
    classes = np.c_[scaled["label"], scaled["competitors"]]
    supports = np.pad(scaled["margins"], ((0, 0), (1, 0)))  # Relative to the label's support.
    second_support, top_support = np.sort(supports)[:, -2:].T
    scaled["supported_class"] = classes[np.arange(len(classes)), supports.argmax(1)]
    scaled["class_margin"] = top_support - second_support
    return scaled


@jit_inline
def _compute_error_logit(row: Any, confusion: ConfusionMatrix) -> tuple[float, int]:
    """Return the logit that a row's label is wrong, before the offset, and the most probable class if it is."""
    total_odds, max_odds = 0.0, 0.0
    best_competitor = row.competitors[0]
    for rank, competitor in enumerate(row.competitors):
        if competitor != NO_COMPETITOR:
            # In float32 the most certain errors would all round to a probability of 1, and lose their ranking.
            odds = np.exp(np.float64(row.margins[rank])) * get_confusion(confusion, competitor, row.label)
            total_odds += odds
            if odds > max_odds:
                max_odds, best_competitor = odds, competitor
    return ODDS_EXPONENT * np.log(total_odds), best_competitor


@jit
def compute_error_logits(statistics: RowStatistics, confusion: ConfusionMatrix) -> np.ndarray:
    """Return (n,) the logits that the labels are wrong, before the offset."""
    return np.array([_compute_error_logit(row, confusion)[0] for row in statistics])


@jit
def compute_label_scores(
    statistics: RowStatistics, is_checkable: BoolVector, confusion: ConfusionMatrix, logit_offset: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return (n,) `label_score` and (n,) `suggested_label`. The score of an uncheckable label is capped at 0.5."""
    scores = np.full(len(statistics), np.nan)
    suggestions = np.empty(len(statistics), np.int64)
    for i, row in enumerate(statistics):
        if row.is_labelled:
            logit, best_competitor = _compute_error_logit(row, confusion)
            probability = compute_sigmoid(logit + logit_offset)
            scores[i] = probability if is_checkable[i] else min(probability, LABEL_ERROR_THRESHOLD)
            suggestions[i] = best_competitor if scores[i] > LABEL_ERROR_THRESHOLD else row.label
        else:
            suggestions[i] = row.supported_class
    return scores, suggestions
