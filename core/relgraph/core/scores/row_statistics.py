"""The fixed-size record that summarizes a row's query results, before any calibration is applied."""

from typing import Annotated

import numpy as np

from relgraph.core.runtime.jit import create_record_array_type

TOP_CLASS_COUNT = 4
COMPETITOR_COUNT = 4
NO_COMPETITOR = -1
"""Pads `competitors` if there are too few classes."""
OUTLIER_SIGNAL_COUNT = 5
RESIDUAL_DIMENSION = 64
RESIDUAL_SCALE = 127
"""Residuals are between -1 and 1. They are multiplied by this, and stored as int8."""

ROW_STATISTICS_DTYPE = np.dtype(
    [
        ("is_labelled", bool),
        ("label", np.int64),  # The given label, or the predicted class if there is none.
        ("predicted_class", np.int64),
        ("top_classes", np.int32, TOP_CLASS_COUNT),
        ("top_probs", np.float32, TOP_CLASS_COUNT),  # In descending order.
        # From `scores.label`, which defines the support of a class.
        ("supported_class", np.int64),  # The class with the most support.
        ("class_margin", np.float32),  # Its support minus that of the runner-up. It does not depend on the label.
        ("competitors", np.int32, COMPETITOR_COUNT),  # The classes other than the label, by descending support.
        ("margins", np.float32, COMPETITOR_COUNT),  # Each competitor's support minus the label's.
        ("vote_margins", np.float32, COMPETITOR_COUNT),  # The same difference for the log vote alone.
        ("predicted_class_vote", np.float32),
        # From `scores.outlier` and `scores.ood_examples`.
        ("outlier_signals", np.float32, OUTLIER_SIGNAL_COUNT),
        ("ood_score_offset", np.float32),
        # From `model.projection`: the part of the whitened features that the probabilities do not explain.
        ("residuals", np.int8, RESIDUAL_DIMENSION),
        # From the corpus, whose rows are identified by position.
        ("nearest_neighbor", np.int64),
        ("duplicate_of", np.int64),
        ("kernel_sum", np.float32),  # Over the reference set.
        ("cut_score", np.float32),
    ],
    align=True,
)

RowStatistics = Annotated[np.ndarray, create_record_array_type(ROW_STATISTICS_DTYPE)]
"""(n,) records."""
