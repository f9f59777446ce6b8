"""The FAISS index for nearest-neighbor search by cosine similarity: flat if it is small, else an inverted file."""

import math
from collections.abc import Sequence

import faiss
import numpy as np

from relgraph.core.numerics import sum_by_class
from relgraph.core.runtime.arrays import map_blocks
from relgraph.core.runtime.devices import CPU, Device
from relgraph.core.runtime.threads import get_thread_count, run_in_parallel
from relgraph.core.runtime.vectors import normalize_rows
from relgraph.core.search.cpu_search import CpuSearcher
from relgraph.core.search.inverted_lists import InvertedLists, get_centroids
lazy from relgraph.core.search.triton_search import TritonSearcher

MAX_FLAT_INDEX_ROWS = 4096
"""Up to this size, exhaustive search is as fast as an inverted file."""
MIN_PROBE_COUNT = 8
MIN_CANDIDATES_PER_NEIGHBOR = 8
"""If the lists are short, more of them are probed, until they hold this many rows for each requested neighbor."""
KMEANS_ROWS_PER_LIST = 48
KMEANS_ITERATIONS = 5
"""Twice as many do not improve recall."""
ASSIGNMENT_BLOCK_ROWS = 1024

type Index = faiss.Index
type Searcher = CpuSearcher | TritonSearcher


def choose_neighbor_count(row_count: int, class_count: int) -> int:
    """Return the number of neighbors that vote on a label: about a third of a class, limited to 10 to 100."""
    neighbor_count = min(max(10, row_count // class_count // 3), 100)
    return max(1, min(neighbor_count, row_count - 1))


def create_searcher(indexes: Sequence[Index], device: Device) -> Searcher:
    """The indexes must have the same centroids. They are searched as one."""
    lists = InvertedLists(indexes)
    return CpuSearcher(lists) if device.is_cpu else TritonSearcher(lists, device)


def build_index(
    vectors: np.ndarray, neighbor_count: int, centroid_source: Index | None = None, device: Device = CPU
) -> Index:
    """Index (n, d) unit vectors for searches of `neighbor_count` neighbors.

    If `centroid_source` is given, its centroids are reused, so that the two indexes can be searched as one.
    """
    row_count, dimension = vectors.shape
    if centroid_source:
        centroids = get_centroids(centroid_source)
    elif row_count > MAX_FLAT_INDEX_ROWS:
        centroids = _run_kmeans(vectors, 2 * math.isqrt(row_count), device)
    else:
        centroids = vectors[:0]
    list_count = len(centroids)
    if list_count <= 1:
        index = faiss.IndexFlatIP(dimension)
        index.add(vectors)
        return index

    index = faiss.index_factory(dimension, f"IVF{list_count},Flat", faiss.METRIC_INNER_PRODUCT)
    index.nprobe = max(MIN_PROBE_COUNT, MIN_CANDIDATES_PER_NEIGHBOR * neighbor_count * list_count // row_count)
    index.quantizer.add(centroids)
    index.is_trained = True
    index.ntotal = row_count
    assignments = _assign_to_centroids(vectors, centroids, device)
    list_ends = np.bincount(assignments, minlength=list_count).cumsum()
    entries_by_list = np.split(assignments.argsort(kind="stable"), list_ends[:-1])

    def fill_list(list_index: int) -> None:
        entries = entries_by_list[list_index]
        if len(entries):
            codes = vectors[entries].view(np.uint8)
            index.invlists.add_entries(list_index, len(entries), faiss.swig_ptr(entries), faiss.swig_ptr(codes))

    run_in_parallel(fill_list, range(list_count), get_thread_count())
    return index


def can_reuse_centroids(index: Index, row_count: int) -> bool:
    """Whether `index` has about as many lists as `build_index` would choose for `row_count` rows."""
    nominal_row_count = (len(get_centroids(index)) / 2) ** 2
    return row_count > MAX_FLAT_INDEX_ROWS and 0.7 < row_count / nominal_row_count < 1.4


def _run_kmeans(vectors: np.ndarray, centroid_count: int, device: Device) -> np.ndarray:
    """Spherical k-means. FAISS's own k-means can only use a GPU in its much larger GPU build."""
    stride = max(1, len(vectors) // centroid_count // KMEANS_ROWS_PER_LIST)
    sample = np.ascontiguousarray(vectors[::stride])
    centroids = sample[np.random.default_rng(0).permutation(len(sample))[:centroid_count]]
    for _ in range(KMEANS_ITERATIONS):
        assignments = _assign_to_centroids(sample, centroids, device)
        sums = sum_by_class(sample, assignments, centroid_count).astype(np.float32)
        is_nonempty = normalize_rows(sums) > 1e-6
        centroids[is_nonempty] = sums[is_nonempty]
    return centroids


def _assign_to_centroids(vectors: np.ndarray, centroids: np.ndarray, device: Device) -> np.ndarray:
    """Return (n,) the centroid that has the largest inner product with each vector."""
    with device.activate():
        centroid_columns = device.upload(centroids).T

    def assign_block(block: slice) -> np.ndarray:
        with device.activate():
            return device.download((device.upload(vectors[block]) @ centroid_columns).argmax(1))

    return np.concatenate(map_blocks(assign_block, len(vectors), ASSIGNMENT_BLOCK_ROWS))
