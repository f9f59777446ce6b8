"""Greedy removal of the rows that reduce the global divergence most, and the rules for where to stop."""

import math
from dataclasses import dataclass

import numpy as np

from relgraph.core.pruning.densities import Densities
from relgraph.core.runtime.progress import track_progress

MAX_STEPS = 400
"""More rows than this are removed in batches, which keeps the cost linear in the number of rows."""


@dataclass(frozen=True)
class RemovalCurve:
    row_indices: np.ndarray
    """In the order of removal."""
    removed_counts: np.ndarray
    """(steps + 1,) the number of rows removed after each step, starting at 0."""
    divergences: np.ndarray
    """(steps + 1,) the global divergence after each step."""

    def find_change_point(self, noise_bound: float, max_removed_count: int) -> int:
        """Return the removed count at the curve's knee: the point farthest below its chord to `max_removed_count`.

        The divergence is about quadratic in the number of spurious rows that remain, so on a linear scale it looks flat
        well before they are gone. On a log scale it is steepest at that point. Adding `noise_bound` prevents the
        removal of mere sampling noise from looking steep too. A curve that ends early is extended as a constant.
        """
        log_divergences = np.log(self.divergences + noise_bound + np.finfo(float).tiny)
        chord_slope = (log_divergences[0] - log_divergences.min()) / max(max_removed_count, 1)
        return int(self.removed_counts[(log_divergences + chord_slope * self.removed_counts).argmin()])

    def find_divergence(self, target: float) -> int:
        """Return the first removed count with a divergence of at most `target`, or else that of the curve's minimum."""
        return int(self.removed_counts[np.maximum(self.divergences, target).argmin()])


def remove_greedily(densities: Densities, candidates: np.ndarray, max_removed_count: int) -> RemovalCurve:
    """Remove candidate rows from `densities` while any has a positive gain. Ties follow the order of `candidates`."""
    max_removed_count = min(max_removed_count, len(candidates))
    batch_size = max(1, math.ceil(max_removed_count / MAX_STEPS))
    batches = [candidates[:0]]
    divergences = [densities.global_divergence]
    for removed_count in track_progress(range(0, max_removed_count, batch_size), "Removing"):
        gains = densities.estimate_gains(candidates)
        selected = _select_top_gains(gains, min(batch_size, max_removed_count - removed_count))
        if not len(selected):
            break
        densities.remove_rows(candidates[selected])
        batches.append(candidates[selected])
        divergences.append(densities.global_divergence)
        candidates = np.delete(candidates, selected)
    removed_counts = np.cumsum([len(batch) for batch in batches])
    return RemovalCurve(np.concatenate(batches), removed_counts, np.array(divergences))


def _select_top_gains(gains: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of up to `count` positive gains, the largest first."""
    threshold = np.partition(gains, -count)[-count]
    indices = np.flatnonzero((gains >= threshold) & (gains > 0))
    return indices[np.argsort(-gains[indices], kind="stable")[:count]]
