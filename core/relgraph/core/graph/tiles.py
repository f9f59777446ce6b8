"""Tiles, and the tile plan that skips pairs of nodes which cannot have an edge.

Similarity is at most 1, so a pair with p_i . p_j <= cutoff has no edge. Stored nodes are split into tiles, and each
tile records u, the element-wise maximum of its probabilities. Since p_i . p_j <= p_i . u for every node j in the tile,
row i can skip the whole tile unless p_i . u > cutoff. This is exact for any order of the nodes, and most effective if
nodes with similar probabilities share a tile.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from relgraph.core.graph.nodes import Nodes
from relgraph.core.numerics import find_top_classes
from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import map_blocks
from relgraph.core.runtime.devices import Array, Device
from relgraph.core.runtime.jit import Matrix, jit, jit_inline

TILE_SIZES = (32, 64, 128)
"""Each divides `BLOCK_ROWS`, so no tile spans two blocks."""
MIN_TILES_PER_CLASS = 4
"""Larger tiles multiply faster, but a tile that spans several classes can rarely be skipped."""
CUTOFF_ROUNDING_FACTOR = 0.995
"""The upper bound is rounded too (to float16 on a GPU), so it is compared with the cutoff times this factor."""
MIN_SECOND_CLASS_PROBABILITY = 0.03
"""A less probable second class creates few edges, so it is ignored when sorting nodes."""
SMALL_PROBABILITY_FRACTION = 0.1
"""A row's probabilities below this fraction of the cutoff are bounded together, instead of class by class."""


@dataclass(frozen=True)
class Tiles:
    nodes: Nodes
    size: int
    """The number of nodes in each tile but the last."""
    max_probs: Array
    """(C, tiles) the element-wise maximum of each tile's probabilities."""

    @classmethod
    def from_nodes(cls, nodes: Nodes, max_probs: np.ndarray | None = None) -> Self:
        """Pass `max_probs` if it has already been computed for these nodes."""
        size = choose_tile_size(*nodes.probs.shape)
        if max_probs is None:
            blocks = map_blocks(lambda block: _compute_tile_max_probs(nodes.probs[block], size), len(nodes))
            max_probs = np.concatenate(blocks).T.copy()
        return cls(nodes, size, max_probs)

    def to_device(self, device: Device) -> Self:
        if device.is_cpu:
            return self
        max_probs = device.upload_float16([self.max_probs.T]).T
        return type(self)(self.nodes.to_device(device, float16=True), self.size, max_probs)


def choose_tile_size(node_count: int, class_count: int) -> int:
    sizes = (size for size in TILE_SIZES if size * MIN_TILES_PER_CLASS * class_count <= node_count)
    return max(sizes, default=TILE_SIZES[0])


def compute_tile_order(rows: Rows, *, shuffle_ties: bool = False) -> np.ndarray:
    """Return the (n,) permutation that puts labelled rows first, and sorts by top class, second class, confidence."""
    top_probs, top_classes = find_top_classes(rows.probs, 2)
    second_classes = np.where(top_probs[:, 1] > MIN_SECOND_CLASS_PROBABILITY, top_classes[:, 1], rows.class_count)
    keys = [top_probs[:, 0], second_classes, top_classes[:, 0], ~rows.is_labelled]
    if shuffle_ties:
        keys.insert(0, np.random.default_rng(0).permutation(len(rows)))
    return np.lexsort(keys)


@jit_inline
def plan_tiles(
    probs: np.ndarray, max_probs: np.ndarray, tile_size: int, threshold: float, row_offset: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return (tiles, n) the rows whose upper bound for each tile exceeds `threshold`, and (tiles,) their counts.

    `row_offset` is as in `EdgeSumTask`, with -1 for None. A node's probabilities sum to 1, so a row's small
    probabilities together contribute at most their maximum to any p_i . p_j.
    """
    tile_count = max_probs.shape[1]
    planned_rows = np.empty((tile_count, len(probs)), np.int32)
    row_counts = np.zeros(tile_count, np.int64)
    for row in range(len(probs)):
        upper_bounds = np.zeros(tile_count, np.float32)
        max_small_probability = np.float32(0)
        for class_index in range(probs.shape[1]):
            probability = probs[row, class_index]
            if probability > SMALL_PROBABILITY_FRACTION * threshold:
                for tile in range(tile_count):
                    upper_bounds[tile] += probability * max_probs[class_index, tile]
            else:
                max_small_probability = max(max_small_probability, probability)
        first_tile = (row_offset + row) // tile_size if row_offset >= 0 else 0
        for tile in range(first_tile, tile_count):
            if upper_bounds[tile] + max_small_probability > threshold:
                planned_rows[tile, row_counts[tile]] = row
                row_counts[tile] += 1
    return planned_rows, row_counts


@jit_inline
def compute_max_probs(probs: np.ndarray) -> np.ndarray:
    """Return (C,) the maximum probability of each class."""
    max_probs = np.zeros(probs.shape[1], np.float32)
    for row in range(len(probs)):
        for class_index in range(len(max_probs)):
            max_probs[class_index] = max(max_probs[class_index], probs[row, class_index])
    return max_probs


@jit
def _compute_tile_max_probs(probs: Matrix, tile_size: int) -> np.ndarray:
    """Return (tiles, C)."""
    tile_count = -(-len(probs) // tile_size)
    max_probs = np.empty((tile_count, probs.shape[1]), np.float32)
    for tile in range(tile_count):
        for class_index, value in enumerate(compute_max_probs(probs[tile * tile_size : (tile + 1) * tile_size])):
            max_probs[tile, class_index] = value
    return max_probs
