"""The paper's label-noise score: a maximum cut that separates the rows which conflict most with the others.

Each row starts with the gain s_i = sum_j w(i, j). A round selects the noisy set N = {i : s_i / max|s| > penalty}, and
sets s_i to the sum of w(i, j) outside N minus the sum inside N. Only rows that changed partition alter s, so later
rounds are cheap.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from relgraph.core.graph.graph import RelationGraph
from relgraph.core.graph.kernel import DEFAULT_PENALTY, Kernel, validate_penalty

MAX_ROUNDS = 100

type SubsetEdgeSum = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes node indices and a factor for each. Returns (n,) every node's sum of factor * w over those nodes."""


@dataclass(frozen=True)
class Cut:
    signs: np.ndarray
    """(n,) float32: -1 in the noisy set and 1 elsewhere. As column factors, they give the gain of a new row."""
    gains: np.ndarray
    """(n,) float32: s under that partition."""

    @property
    def scale(self) -> float:
        return compute_gain_scale(self.gains)


def compute_gain_scale(gains: np.ndarray) -> float:
    """Return max|s|, which normalizes gains to scores, or 1 for a graph without edges."""
    return float(abs(gains).max(initial=0)) or 1.0


def compute_max_cut(
    graph: RelationGraph, kernel: Kernel, penalty: float = DEFAULT_PENALTY, rounds: int | None = None
) -> Cut:
    """Run the given number of `rounds`, or by default until the noisy set converges."""
    validate_penalty(penalty)
    gains = graph.sum_all_edges(kernel, "Computing edge weights")
    sum_subset_edges = partial(graph.sum_subset_edges, kernel, stage="Iterating the max-cut")
    return iterate_cut(Cut(np.ones_like(gains), gains), sum_subset_edges, penalty, rounds)


def iterate_cut(initial_cut: Cut, sum_subset_edges: SubsetEdgeSum, penalty: float, rounds: int | None = None) -> Cut:
    history = [initial_cut]
    for _ in range(MAX_ROUNDS if rounds is None else rounds):
        current = history[-1]
        signs = np.where(current.gains / current.scale > penalty, np.float32(-1), np.float32(1))
        for cycle_start, previous in enumerate(history):
            if np.array_equal(previous.signs, signs):
                # All rows move at once, so the partition can cycle; convergence is a cycle of length 1. The best cut
                # in the cycle has the least weight within its two partitions, which signs . gains measures.
                return min(history[cycle_start:], key=lambda cut: (cut.signs * cut.gains).sum(dtype=np.float64))
        moved = np.flatnonzero(signs != current.signs)
        history.append(Cut(signs, current.gains + sum_subset_edges(moved, 2 * signs[moved])))
    return history[-1]
