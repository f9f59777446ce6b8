"""From search hits to neighbors: their positions, labels and distances, with the query's near-duplicates set apart."""

from typing import Annotated, NamedTuple

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.runtime.jit import (
    IntMatrix,
    IntVector,
    Matrix,
    MutableMatrix,
    Vector,
    create_record_array_type,
    jit,
    jit_inline,
)
from relgraph.core.runtime.vectors import compute_norm, compute_squared_distance, normalize_vector

COSINE_ERROR = 2e-6
"""The rounding error of the search's cosines. It makes a distance uncertain by 0.2% of the rows' norms."""
MAX_RELATIVE_DISTANCE_ERROR = 0.1
"""If that error exceeds this fraction of the squared duplicate radius, a match is only a candidate."""
ENTRY_DTYPE = np.dtype([("position", np.int64), ("label", np.int32), ("whitened_norm", np.float32)])
"""What is looked up for each hit. Hits are scattered in memory, so one record per entry saves cache misses."""

EntryTable = Annotated[np.ndarray, create_record_array_type(ENTRY_DTYPE)]


class Neighbors(NamedTuple):
    """The first three arrays are (n, k), nearest first, and exclude the query's near-duplicates.

    Missing neighbors have the cosine -1, the position -1 and no label.
    """

    cosines: np.ndarray
    """Between the whitened features."""
    positions: np.ndarray
    labels: np.ndarray
    duplicate_of: np.ndarray
    """(n,) the position of a training row that the query is certainly a near-duplicate of, or -1."""
    duplicate_candidates: np.ndarray
    """(candidates, n) positions, padded with -1, that may be near-duplicates and must be compared feature by feature.

    A query can have so large a norm, as from a sentinel value in one column, that a cosine is too imprecise to tell.
    """


@jit
def resolve_hits(
    products: Matrix,
    hit_entries: IntMatrix,
    entry_table: EntryTable,
    queries: Matrix,
    self_entries: IntVector,
    k: int,
    duplicate_radius: float,
) -> tuple[np.ndarray, ...]:
    """Return the fields of `Neighbors`. `self_entries` is (n,) an entry to skip for each query, or is empty."""
    query_count = len(queries)
    cosines = np.full((query_count, k), -1, np.float32)
    positions = np.full((query_count, k), -1, np.int64)
    labels = np.full((query_count, k), UNLABELLED, np.int64)
    duplicate_of = np.full(query_count, -1, np.int64)
    candidates = np.full((hit_entries.shape[1], query_count), -1, np.int64)
    max_candidate_count = 0
    for query in range(query_count):
        self_entry = self_entries[query] if len(self_entries) else -1
        norm = compute_norm(queries[query])
        rank, candidate_count = 0, 0
        for hit, entry in enumerate(hit_entries[query]):
            if entry < 0 or entry == self_entry or rank == k:
                continue
            neighbor = entry_table[entry]
            cosine = products[query, hit] / norm
            cross_term = 2 * norm * neighbor.whitened_norm
            min_squared_distance = (norm - neighbor.whitened_norm) ** 2 + cross_term * (1 - cosine - COSINE_ERROR)
            if not min_squared_distance <= duplicate_radius**2:
                cosines[query, rank] = cosine
                positions[query, rank] = neighbor.position
                labels[query, rank] = neighbor.label
                rank += 1
            elif cross_term * COSINE_ERROR > MAX_RELATIVE_DISTANCE_ERROR * duplicate_radius**2:
                candidates[candidate_count, query] = neighbor.position
                candidate_count += 1
            elif duplicate_of[query] < 0:
                duplicate_of[query] = neighbor.position
        max_candidate_count = max(max_candidate_count, candidate_count)
    return cosines, positions, labels, duplicate_of, candidates[:max_candidate_count]


@jit_inline
def _write_standardized(
    values: np.ndarray, multiplier: np.float32, origin: np.ndarray, scales: np.ndarray, output: np.ndarray
) -> None:
    for k in range(len(output)):
        output[k] = (values[k] * multiplier - origin[k]) * scales[k]
    normalize_vector(output)


@jit
def write_cosine_distances(
    features: Matrix,
    positions: IntMatrix,
    origin: Vector,
    scales: Vector,
    segment_features: Matrix,
    segment_norms: Vector,
    segment_start: int,
    distances: MutableMatrix,
) -> None:
    """Write 1 - cos between standardized features, for those neighbors that belong to one segment.

    It is computed as half the squared distance between unit vectors, which stays precise for a cosine near 1.
    """
    query_vector = np.empty(len(origin), np.float32)
    neighbor_vector = np.empty(len(origin), np.float32)
    for query in range(len(features)):
        _write_standardized(features[query], np.float32(1), origin, scales, query_vector)
        for rank in range(distances.shape[1]):
            row = positions[query, rank] - segment_start
            if 0 <= row < len(segment_features):
                _write_standardized(segment_features[row], segment_norms[row], origin, scales, neighbor_vector)
                distances[query, rank] = compute_squared_distance(query_vector, neighbor_vector) / 2
