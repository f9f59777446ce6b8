"""Holding out rows for calibration, without leaving their near-duplicates among the training rows."""

import numpy as np

from relgraph.core.drift.baseline import MIN_BASELINE_ROWS
from relgraph.core.errors import InputError
from relgraph.core.model.whitening import Whitening
from relgraph.core.rows import Status, parse_rows
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.encoding import encode_training_data, impute_training_data

DEFAULT_HOLDOUT_FRACTION = 0.15
MIN_HOLDOUT_ROWS = MIN_BASELINE_ROWS + 10
"""The margin allows for near-duplicates that the final whitening finds and this split does not."""
MAX_HOLDOUT_ROWS = 20_000


def group_valid_rows(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows with valid features, and the near-duplicate group of each of those."""
    _, statuses = parse_rows(data.features, np.full((len(data), 2), 0.5), None)
    valid_indices = np.flatnonzero(statuses == Status.OK)
    classes = data.labels + 1 if data.probs is None else data.probs.argmax(1)
    _, _, groups = Whitening.fit_transform(data.features[valid_indices], classes[valid_indices], data.encoder)
    return valid_indices, groups


def split_holdout(data: Dataset, fraction: float | None, *, has_head: bool = False) -> tuple[Dataset, Dataset]:
    """Return training and calibration rows. `fraction` is of the near-duplicate groups, which are never split."""
    if fraction is not None and not 0 < fraction < 1:
        raise InputError(f"the fraction to hold out must be above 0 and below 1, not {fraction}")
    # This encoding is discarded. The store's encoder must not have seen the calibration rows' categories.
    encoded, _ = impute_training_data(encode_training_data(data, has_head=has_head))
    valid_indices, groups = group_valid_rows(encoded)
    shuffled_groups = np.random.default_rng(0).permutation(np.unique(groups))
    group_count = len(shuffled_groups)
    if fraction is None:
        min_count = max(MIN_BASELINE_ROWS, min(MIN_HOLDOUT_ROWS, group_count - MIN_BASELINE_ROWS))
        holdout_count = int(np.clip(DEFAULT_HOLDOUT_FRACTION * group_count, min_count, MAX_HOLDOUT_ROWS))
    else:
        holdout_count = round(fraction * group_count)
    if not MIN_BASELINE_ROWS <= holdout_count <= group_count - MIN_BASELINE_ROWS:
        raise InputError(
            f"holding out {holdout_count} of {group_count} distinct rows leaves one part with fewer than "
            f"{MIN_BASELINE_ROWS}"
        )
    is_held_out = np.zeros(len(data), bool)
    is_held_out[valid_indices] = np.isin(groups, shuffled_groups[:holdout_count])
    return data[~is_held_out], data[is_held_out]
