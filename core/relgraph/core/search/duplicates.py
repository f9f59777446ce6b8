"""Near-duplicate detection: frames of one clip, crops of one image, a text that was embedded twice.

Two rows are near-duplicates if their whitened features are within one radius. Votes, distances, folds, hold-out splits,
calibration, drift and `duplicate_of` all use this definition. The radius is a fifth of the median distance to the tenth
distinct neighbor, or less if the intrinsic dimension is so low that unrelated rows come that close. In most tables the
radius is fixed instead, by `TableKind`.
"""

import math

import faiss
import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.runtime.arrays import map_blocks
from relgraph.core.runtime.jit import IntMatrix, IntVector, Matrix, jit
from relgraph.core.runtime.vectors import compute_squared_distance

RADIUS_FRACTION = 0.2
MAX_FALSE_DUPLICATE_RATE = 0.01
"""The expected fraction of unrelated rows that have another row within the radius."""
MIN_RADIUS = 0.005
"""In whitened units. Rows that differ only by rounding are duplicates in any data."""
NO_DUPLICATES_RADIUS = math.nan
"""No distance is within it, so even equal rows are distinct samples."""
RADIUS_SAMPLE_ROWS = 4096
RADIUS_QUERY_ROWS = 256
NEIGHBOR_RANKS = (5, 10, 20)
"""The distance at the middle rank sets the radius. Its growth from the first to the last gives the dimension."""
MAX_INTRINSIC_DIMENSION = 30
PREFIX_FRACTION = 1 / 8
MIN_PREFIX_FEATURES = 16
"""Rows are assigned to cells by this prefix of their whitened features, which alone rules out most pairs."""
PROBED_CELLS = 4
CELLS_PER_TASK = 16


def estimate_duplicate_radius(whitened: np.ndarray) -> float:
    """Estimate the radius from (n, d) whitened rows.

    Duplicates would shrink the distances that it is estimated from. It therefore starts large, where they all collapse
    to one row, and shrinks until it agrees with the estimate from the rows that are distinct at that radius.
    """
    sample = whitened[np.random.default_rng(0).permutation(len(whitened))[:RADIUS_SAMPLE_ROWS]]
    # After whitening, a class has a variance of at most 1 in each direction, which bounds the neighbor distance.
    radius = RADIUS_FRACTION * math.sqrt(2 * whitened.shape[1])
    while radius > MIN_RADIUS:
        distinct = sample[np.unique(group_duplicates(sample, radius))]
        estimate = 0.0
        if len(distinct) > NEIGHBOR_RANKS[-1]:
            estimate = _estimate_radius_from_distinct(distinct, len(whitened) / len(sample))
        if estimate > 0.8 * radius:
            return max(min(estimate, radius), MIN_RADIUS)
        radius = max(estimate, radius / 2)
    return MIN_RADIUS


def _estimate_radius_from_distinct(distinct: np.ndarray, subsampling_factor: float) -> float:
    near_rank, middle_rank, far_rank = NEIGHBOR_RANKS
    squared_distances, _ = faiss.knn(distinct[:RADIUS_QUERY_ROWS], distinct, far_rank + 1)
    near, middle, far = np.sqrt(squared_distances[:, NEIGHBOR_RANKS].T.clip(min=1e-12), dtype=np.float64)
    # In D dimensions, the number of rows within a distance grows with its D-th power.
    log_growth = np.median(np.log(far / near)) + 1e-9
    dimension = min(math.log(far_rank / near_rank) / log_growth, MAX_INTRINSIC_DIMENSION)
    median_distance, dense_distance = np.quantile(middle, [0.5, 0.2])
    max_radius = dense_distance * (MAX_FALSE_DUPLICATE_RATE / middle_rank / subsampling_factor) ** (1 / dimension)
    return float(min(RADIUS_FRACTION * median_distance, max_radius))


def group_duplicates(whitened: np.ndarray, radius: float) -> np.ndarray:
    """Return (n,) group ids by leader clustering: each row's id is the index of its group's first row, the leader.

    A row joins a group if it is within `radius` of the leader. A slowly changing clip therefore does not chain into one
    group, and comparing with a group of thousands costs as much as comparing with one row.
    """
    row_count, dimension = whitened.shape
    if not row_count or math.isnan(radius):
        return np.arange(row_count)
    prefixes = np.ascontiguousarray(whitened[:, : max(MIN_PREFIX_FEATURES, int(PREFIX_FRACTION * dimension))])
    centers = prefixes[np.random.default_rng(0).permutation(row_count)[: 2 * math.isqrt(row_count)]]
    # Duplicate centers would split a large group among many cells, and its rows would miss their leader.
    is_repeated_center = np.tril(faiss.pairwise_distances(centers, centers) <= radius**2, -1).any(1)
    centers = centers[~is_repeated_center]
    _, probed_cells = faiss.knn(prefixes, centers, min(PROBED_CELLS, len(centers)))
    probed_cells = probed_cells.clip(min=0)

    leaders = np.arange(row_count)
    rows = _find_rows_with_duplicates(whitened, prefixes, probed_cells, radius)
    leaders[rows] = _assign_leaders(whitened, prefixes, rows, probed_cells[rows, 0], probed_cells[rows], radius)
    return leaders


def _find_rows_with_duplicates(
    whitened: np.ndarray, prefixes: np.ndarray, probed_cells: np.ndarray, radius: float
) -> np.ndarray:
    """Leader clustering is sequential, so this parallel pass first discards the rows that have no duplicate.

    It processes each cell independently, with the rows that probe it.
    """
    has_duplicate = np.zeros(len(probed_cells), bool)
    cell_ends = np.bincount(probed_cells.ravel()).cumsum()
    probes_by_cell = np.split(probed_cells.argsort(None, kind="stable"), cell_ends[:-1])

    def scan_cells(block: slice) -> None:
        for probes in probes_by_cell[block]:
            rows, probe_ranks = np.divmod(probes, probed_cells.shape[1])
            # The cell is numbered 0 here, so exactly the rows that probe it first are assigned to it.
            leaders = _assign_leaders(whitened, prefixes, rows, probe_ranks, np.zeros((len(rows), 1), np.int64), radius)
            is_follower = leaders != rows
            has_duplicate[rows[is_follower]] = True
            has_duplicate[leaders[is_follower]] = True

    map_blocks(scan_cells, len(probes_by_cell), CELLS_PER_TASK)
    return np.flatnonzero(has_duplicate)


@jit
def _assign_leaders(
    whitened: Matrix,
    prefixes: Matrix,
    rows: IntVector,
    assigned_cells: IntVector,
    probed_cells: IntMatrix,
    radius: float,
) -> np.ndarray:
    """Each of `rows` joins the first leader in range in its probed cells, or becomes a leader in its assigned cell."""
    # Each cell's leaders are contiguous for fast scanning, with capacity for all the rows assigned to it.
    capacities = np.bincount(assigned_cells, None, probed_cells.max() + 1) if len(rows) else np.zeros(0, np.int64)
    cell_starts = capacities.cumsum() - capacities
    cell_ends = cell_starts.copy()
    leader_rows = rows.copy()
    leader_prefixes = np.empty((len(rows), prefixes.shape[1]), np.float32)
    leaders = rows.copy()
    for index, row in enumerate(rows):
        for cell in probed_cells[index]:
            for slot in range(cell_starts[cell], cell_ends[cell]):
                if compute_squared_distance(prefixes[row], leader_prefixes[slot]) <= radius**2:
                    leader = leader_rows[slot]
                    if compute_squared_distance(whitened[row], whitened[leader]) <= radius**2:
                        leaders[index] = leader
                        break
            if leaders[index] != row:
                break
        if leaders[index] == row:
            slot = cell_ends[assigned_cells[index]]
            cell_ends[assigned_cells[index]] += 1
            leader_rows[slot] = row
            for k in range(prefixes.shape[1]):
                leader_prefixes[slot, k] = prefixes[row, k]
    return leaders


def select_representatives(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return (n,) the row that represents each row's group: the first one with the group's most frequent label."""
    group_label_keys = groups * (labels.max(initial=0) + 2) + labels + 1
    _, first_rows, counts = np.unique(group_label_keys, return_index=True, return_counts=True)
    votes = np.where(labels[first_rows] == UNLABELLED, 0, counts)
    candidates = first_rows[np.lexsort((-first_rows, votes, groups[first_rows]))]
    winners = candidates[np.diff(groups[candidates], append=-1) != 0]  # The last candidate of each group.
    representatives = np.empty(len(groups), np.int64)
    representatives[groups[winners]] = winners
    return representatives[groups]
