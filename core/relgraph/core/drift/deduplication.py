"""Removing near-duplicates from a stream. Consecutive frames are correlated, and would inflate the test statistics."""

from dataclasses import dataclass, field

import numpy as np

from relgraph.core.drift.observations import Observations, Traffic
from relgraph.core.runtime.jit import Matrix, MutableIntVector, MutableMatrix, jit

SKETCH_DIMENSION = 32
"""A sketch sums the whitened features into this many buckets, which preserves distances to within about 10%."""
WINDOW_ROWS = 256
"""A power of two. A longer cycle of distinct rows is a fair sample of the traffic, and shifts no statistic."""
NEARBY_ROWS = 32
"""A single match further back than this may be a coincidence, such as two users with one question, and is ignored."""


@jit
def compute_sketches(whitened: Matrix) -> np.ndarray:
    """Return (n, `SKETCH_DIMENSION`)."""
    sketches = np.zeros((len(whitened), SKETCH_DIMENSION), np.float32)
    for row in range(len(whitened)):
        for start in range(0, whitened.shape[1], SKETCH_DIMENSION):
            values = whitened[row, start : start + SKETCH_DIMENSION]
            for k in range(len(values)):
                sketches[row, k] += values[k]
    return sketches


@dataclass
class Deduplicator:
    """A ring buffer of the latest distinct rows."""

    sketches: np.ndarray = field(default_factory=lambda: np.full((SKETCH_DIMENSION, WINDOW_ROWS), np.nan, np.float32))
    """One row per column."""
    labels: np.ndarray = field(default_factory=lambda: np.zeros(WINDOW_ROWS, np.int64))
    count: int = 0
    """The number of rows ever inserted."""

    def mark_distinct(self, traffic: Traffic, radius: float) -> np.ndarray:
        """Return an (n,) mask of the rows that duplicate no recent row with the same label, and insert those."""
        is_distinct, self.count = _mark_distinct(
            traffic.sketches, traffic.observations, radius, self.sketches, self.labels, self.count
        )
        return is_distinct


@jit
def _mark_distinct(
    sketches: Matrix,
    observations: Observations,
    radius: float,
    window_sketches: MutableMatrix,
    window_labels: MutableIntVector,
    count: int,
) -> tuple[np.ndarray, int]:
    is_distinct = np.zeros(len(sketches), np.bool_)
    window_size = len(window_labels)
    squared_distances = np.empty(window_size, np.float32)
    for row in range(len(sketches)):
        label = observations[row].label
        squared_distances.fill(0)
        for k in range(len(window_sketches)):
            value = sketches[row, k]
            for slot in range(window_size):
                squared_distances[slot] += (window_sketches[k, slot] - value) * (window_sketches[k, slot] - value)
        match_score = 0
        for slot in range(window_size):
            is_match = (squared_distances[slot] <= radius * radius) & (window_labels[slot] == label)
            is_nearby = (count - 1 - slot) & (WINDOW_ROWS - 1) < NEARBY_ROWS
            match_score += is_match * (1 + is_nearby)
        if match_score < 2:
            is_distinct[row] = True
            window_labels[count % WINDOW_ROWS] = label
            for k in range(len(window_sketches)):
                window_sketches[k, count % WINDOW_ROWS] = sketches[row, k]
            count += 1
    return is_distinct, count
