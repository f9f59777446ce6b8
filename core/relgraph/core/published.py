"""The label-noise score of the Neural Relation Graph paper, computed from arrays without a store."""

from typing import Any

import numpy as np

from relgraph.core.device_check import select_verified_device
from relgraph.core.graph.graph import RelationGraph
from relgraph.core.graph.kernel import DEFAULT_PENALTY, Kernel
from relgraph.core.graph.maxcut import compute_max_cut
from relgraph.core.graph.nodes import Nodes
from relgraph.core.graph.tiles import compute_tile_order
from relgraph.core.rows import parse_valid_rows


def cut_scores(
    features: Any,
    probs: Any,
    labels: Any,
    *,
    rounds: int | None = None,
    device: object = "auto",
    kernel: Kernel = Kernel(),
    penalty: float = DEFAULT_PENALTY,
) -> np.ndarray:
    """Return (n,) label-noise scores from -1 (the label is well supported) to 1 (it is contradicted).

    `features` (n, d), `probs` (n, C) and `labels` (n,) are arrays or tensors. Rows labelled -1 are excluded from the
    graph and score NaN. `rounds=1` is the paper's algorithm; by default the cut is iterated until it converges.
    """
    rows = parse_valid_rows(features, probs, labels)
    scores = np.full(len(rows), np.nan, np.float32)
    labelled_indices = compute_tile_order(rows)[: rows.is_labelled.sum()]
    if len(labelled_indices):
        graph = RelationGraph(Nodes.from_reordered_rows(rows, labelled_indices), select_verified_device(device))
        cut = compute_max_cut(graph, kernel, penalty, rounds)
        scores[labelled_indices] = cut.gains / cut.scale
    return scores
