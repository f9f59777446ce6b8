"""Computing a data set's probabilities with a head: the user's own, or one that is fitted here."""

from dataclasses import replace

import numpy as np

from relgraph.core.errors import InputError
from relgraph.core.model.model import Head
from relgraph.core.model.trees import TreeHead
from relgraph.core.search.duplicates import select_representatives
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.holdout import group_valid_rows
lazy from relgraph.core.fitting.head import fit_head
lazy from relgraph.core.fitting.trees import fit_table_head

SAMPLE_ROWS = 1000
MAX_PROBABILITY_DISTANCE = 0.05
"""The mean total variation distance between the head's probabilities and the data's that rounding can explain."""


def apply_head(data: Dataset, head: Head) -> Dataset:
    """Data that already has probabilities keeps them, provided that the head reproduces them."""
    expected_shape = data.classes.count, data.features.shape[1]
    if head.weight.shape != expected_shape:
        raise InputError(
            f"the head turns {head.weight.shape[1]} features into {head.weight.shape[0]} classes, "
            f"but the data has {expected_shape[1]} features and {expected_shape[0]} classes"
        )
    if data.probs is None:
        return replace(data, probs=head.predict_probs(data.features))
    sample = slice(None, None, max(1, len(data) // SAMPLE_ROWS))
    distance = np.nanmean(abs(head.predict_probs(data.features[sample]) - data.probs[sample]).sum(1)) / 2
    if distance > MAX_PROBABILITY_DISTANCE:
        raise InputError(f"the head is not this model's last layer: their probabilities differ by {distance:.0%}")
    return data


def fit_out_of_fold_head(data: Dataset) -> tuple[Head | TreeHead, np.ndarray]:
    """Return a fitted head, and (n, C) probabilities from folds that saw neither the row nor its near-duplicates."""
    valid_indices, groups = group_valid_rows(data)
    representatives = select_representatives(groups, data.labels[valid_indices])
    distinct, group_indices = np.unique(representatives, return_inverse=True)
    fitted_indices = valid_indices[distinct]
    fit = fit_table_head if data.encoder else fit_head
    head, distinct_probs = fit(data.features[fitted_indices], data.labels[fitted_indices], data.classes.count)
    probs = np.full((len(data), data.classes.count), 1 / data.classes.count, np.float32)
    probs[valid_indices] = distinct_probs[group_indices]
    return head, probs
