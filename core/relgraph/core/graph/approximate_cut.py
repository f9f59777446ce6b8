"""The max-cut of a graph that is too large for exact sums, with scores within 0.01 of the exact ones.

With many classes the tile plan skips most pairs, and the remaining time goes to classes that are almost absent from a
tile; the CPU executor drops those classes. With few classes no pair is skipped, but each gain has so many terms that a
sample of the columns estimates it well. The sample is doubled until its two halves agree on every row.
"""

from functools import partial

import numpy as np

from relgraph.core.graph.graph import RelationGraph
from relgraph.core.graph.kernel import Kernel
from relgraph.core.graph.maxcut import Cut, SubsetEdgeSum, compute_gain_scale, compute_max_cut, iterate_cut
from relgraph.core.graph.nodes import Nodes
from relgraph.core.numerics import find_top_classes
from relgraph.core.runtime.devices import Device

MAX_EXACT_PAIRS = 2e10
"""The number of pairs among 200,000 labelled rows."""
RELATIVE_PROBABILITY_TOLERANCE = 0.01
"""`EdgeSumTask.probability_tolerance`, as a fraction of the kernel's cutoff."""
INITIAL_SAMPLE_SIZE = 4096
MAX_SCORE_ERROR = 0.007
"""The limit on any row's estimated sampling error. Iterating the cut adds a little more."""
MAX_SAMPLE_FRACTION = 0.25
"""The exact sums compute each pair only once, so a larger sample would save little."""


def should_approximate_cut(labelled_count: int) -> bool:
    return labelled_count**2 / 2 > MAX_EXACT_PAIRS


def compute_approximate_cut(nodes: Nodes, device: Device, kernel: Kernel, penalty: float) -> Cut:
    graph = RelationGraph(nodes, device, RELATIVE_PROBABILITY_TOLERANCE * kernel.cutoff)
    estimate = _estimate_gains(nodes, partial(graph.sum_subset_edges, kernel, stage="Sampling edge weights"))
    if estimate is None:
        return compute_max_cut(graph, kernel, penalty)
    sample_weights, gains = estimate

    def sum_sampled_edges(subset: np.ndarray, factors: np.ndarray) -> np.ndarray:
        is_sampled = sample_weights[subset] > 0
        weighted_factors = factors * sample_weights[subset]
        return graph.sum_subset_edges(kernel, subset[is_sampled], weighted_factors[is_sampled], "Iterating the max-cut")

    return iterate_cut(Cut(np.ones_like(gains), gains), sum_sampled_edges, penalty)


def _estimate_gains(nodes: Nodes, sum_subset_edges: SubsetEdgeSum) -> tuple[np.ndarray, np.ndarray] | None:
    """Return (n,) sample weights, 0 outside the sample, and (n,) gains; or None if the sample would be too large."""
    top_probs, top_classes = find_top_classes(nodes.probs, 1)
    # Systematic sampling along this order is stratified by label, predicted class and confidence.
    order = np.lexsort((top_probs[:, 0], top_classes[:, 0], nodes.labels))

    def estimate_from_sample(sample: np.ndarray) -> np.ndarray:
        return sum_subset_edges(np.sort(sample), np.full(len(sample), len(order) / len(sample), np.float32))

    stride = 1 << max(2, (len(order) // INITIAL_SAMPLE_SIZE).bit_length())
    gains = estimate_from_sample(order[::stride])
    while True:
        other_half_gains = estimate_from_sample(order[stride // 2 :: stride])
        errors = abs(gains - other_half_gains) / 2
        gains = (gains + other_half_gains) / 2
        stride //= 2
        error_ratio = errors.max() / compute_gain_scale(gains) / MAX_SCORE_ERROR
        if error_ratio <= 1:
            sample = order[::stride]
            sample_weights = np.zeros(len(order), np.float32)
            sample_weights[sample] = len(order) / len(sample)
            return sample_weights, gains
        # The error falls with the square root of the sample size.
        if max(2, error_ratio**2) / stride > MAX_SAMPLE_FRACTION:
            return None
