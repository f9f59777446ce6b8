"""`duplicate_of` among the training rows, and the label errors that near-duplicates reveal.

Near-duplicates do not support each other's labels, since the label was usually duplicated too. But if their labels
disagree, some must be wrong.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.special import logit

from relgraph.core.classes import UNLABELLED

NO_DUPLICATE = -1
COUNT_EXPONENT = 2
"""Within a group, a label's odds are proportional to this power of the number of rows that have it."""


class MinorityLabels(NamedTuple):
    """The rows whose near-duplicate group has a more probable label than theirs."""

    rows: np.ndarray
    error_probabilities: np.ndarray
    majority_labels: np.ndarray


def find_first_duplicates(groups: np.ndarray, row_numbers: np.ndarray) -> np.ndarray:
    """Return (n,) the position of the earliest row in each row's group, or `NO_DUPLICATE` for that row itself."""
    order = row_numbers.argsort()
    _, first_indices, group_indices = np.unique(groups[order], return_index=True, return_inverse=True)
    first_rows = np.empty(len(groups), np.int64)
    first_rows[order] = order[first_indices[group_indices]]
    return np.where(first_rows == np.arange(len(groups)), NO_DUPLICATE, first_rows)


def find_minority_labels(groups: np.ndarray, labels: np.ndarray, label_scores: np.ndarray) -> MinorityLabels:
    """Each subgroup of rows with the same label is weighted by its size, and by its mean `label_scores`."""
    rows = np.flatnonzero((labels != UNLABELLED) & (np.bincount(groups)[groups] > 1))
    keys = groups[rows] * (labels.max() + 1) + labels[rows]
    _, first_indices, subgroups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    first_rows = rows[first_indices]
    mean_scores = np.bincount(subgroups, label_scores[rows]) / sizes
    odds = sizes**COUNT_EXPONENT * np.exp(-logit(mean_scores.clip(0.01, 0.99)))

    order = np.lexsort((-odds, groups[first_rows]))  # By group, with the most probable subgroup first.
    is_winner = np.diff(groups[first_rows][order], prepend=-1) != 0
    winning_subgroups = np.empty_like(order)
    winning_subgroups[order] = order[is_winner][is_winner.cumsum() - 1]

    is_minority = winning_subgroups[subgroups] != subgroups
    losers = subgroups[is_minority]
    winners = winning_subgroups[losers]
    return MinorityLabels(
        rows[is_minority], odds[winners] / (odds[winners] + odds[losers]), labels[first_rows[winners]]
    )
