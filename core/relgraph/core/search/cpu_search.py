"""Batched search of FAISS inverted lists on the CPU.

FAISS scans the lists for one query at a time, and keeps its top k in a heap. Here each list is multiplied with all the
queries that probe it, and the top k are then selected by a threshold. The neighbors are the same.
"""

from typing import NamedTuple

import numpy as np

from relgraph.core.runtime.arrays import concatenate_rows, split_into_blocks
from relgraph.core.runtime.jit import IntMatrix, IntVector, Matrix, jit, jit_inline, wrap_address
from relgraph.core.runtime.products import write_products
from relgraph.core.runtime.vectors import compute_norm, insert_top_k
from relgraph.core.search.inverted_lists import InvertedLists, SearchHits

MAX_CHUNK_ROWS = 512
MAX_CHUNK_ELEMENTS = 1 << 21
"""Queries are searched in chunks whose candidate products fit in the processor's cache."""
MAX_BISECTION_STEPS = 26
"""After this many, values that the threshold has not separated differ only by rounding."""
MAX_RANKED_FACTOR = 2
"""Ranking is quadratic in the values that pass the threshold, so at most about this multiple of k are kept."""


class _ListArrays(NamedTuple):
    """The attributes of `InvertedLists`."""

    centroids: Matrix
    addresses: IntMatrix
    run_offsets: IntVector
    entries: IntVector
    probe_count: int
    max_candidate_count: int


class CpuSearcher:
    def __init__(self, lists: InvertedLists) -> None:
        self._lists = lists
        self._arrays = _ListArrays._make(getattr(lists, name) for name in _ListArrays._fields)
        self._chunk_size = max(1, min(MAX_CHUNK_ROWS, MAX_CHUNK_ELEMENTS // max(1, lists.max_candidate_count)))

    def search_neighbors(self, queries: np.ndarray, k: int) -> SearchHits:
        if len(queries) <= self._chunk_size:
            return SearchHits(*_search_lists(queries, k, self._arrays))
        chunks = split_into_blocks(len(queries), self._chunk_size)
        return concatenate_rows([self.search_neighbors(queries[chunk], k) for chunk in chunks])


@jit_inline
def _find_threshold(values: np.ndarray, bound: np.float32, k: int) -> np.float32:
    """Return a threshold that at least `k` values reach, and few more. `bound` limits their magnitude."""
    low, high = np.float32(-2 * bound), bound
    count_at_low = np.int32(len(values))
    for _ in range(MAX_BISECTION_STEPS):
        if count_at_low <= k + k // 8 + 4:
            break
        middle = (low + high) / np.float32(2)
        count_at_middle = np.int32(0)
        for index in range(len(values)):
            count_at_middle = np.int32(count_at_middle + (values[index] >= middle))
        if count_at_middle < k:
            high = middle
        else:
            low, count_at_low = middle, count_at_middle
    return low


@jit_inline
def _drop_excess_ties(values: np.ndarray, keys: np.ndarray, k: int) -> np.uint64:
    """Move the `k` largest values to the front and return `k`. A discrete table has thousands of equal ones."""
    top_values = np.full(k, -np.inf, np.float32)
    top_keys = np.zeros(k, keys.dtype)
    for index, value in enumerate(values):
        if value > top_values[-1]:
            insert_top_k(top_values, top_keys, value, keys[index])
    _copy_values(top_values, values)
    _copy_values(top_keys, keys)
    return np.uint64(k)


@jit_inline
def _write_top_k(
    values: np.ndarray, keys: np.ndarray, bound: np.float32, top_values: np.ndarray, top_keys: np.ndarray
) -> None:
    """Fill `top_values` in descending order, ignoring NaN. `values` and `keys` are overwritten.

    The loops over all values are branch-free, because branches on them would be mispredicted.
    """
    threshold = _find_threshold(values, bound, len(top_values))
    kept_count = np.uint64(0)
    for index in range(len(values)):
        value = values[index]
        values[kept_count] = value
        keys[kept_count] = keys[index]
        kept_count += np.uint64(value >= threshold)
    if kept_count > MAX_RANKED_FACTOR * len(top_values) + 8:
        kept_count = _drop_excess_ties(values[:kept_count], keys, len(top_values))
    tie_counts = np.zeros(kept_count, np.int32)
    for index in range(kept_count):
        larger_count = np.int32(0)
        for other in range(kept_count):
            larger_count = np.int32(larger_count + (values[other] > values[index]))
        rank = larger_count + tie_counts[larger_count]
        tie_counts[larger_count] += 1
        if rank < len(top_values):
            top_values[rank] = values[index]
            top_keys[rank] = keys[index]


@jit_inline
def _copy_values(values: np.ndarray, output: np.ndarray) -> None:
    for index in range(len(values)):
        output[index] = values[index]


@jit
def _search_lists(queries: Matrix, k: int, lists: _ListArrays) -> tuple[np.ndarray, np.ndarray]:
    query_count, dimension = queries.shape
    list_count, runs_per_list = lists.addresses.shape
    run_offsets = lists.run_offsets
    max_length = max(lists.max_candidate_count, list_count)
    indices = np.arange(max(query_count, max_length))
    keys = np.empty(max_length, np.int32)
    product_buffer = np.empty(query_count * max_length, np.float32)
    query_buffer = np.empty((query_count, dimension), np.float32)

    # 1. Select each query's nearest lists, and give each of them an offset in the query's row of candidates.
    centroid_products = product_buffer[: query_count * list_count].reshape(query_count, list_count)
    write_products(queries, indices[:query_count], lists.centroids, query_buffer, centroid_products)
    probed_lists = np.full((query_count, lists.probe_count), -1, np.int64)
    probed_products = np.empty(lists.probe_count, np.float32)
    queries_by_list = np.empty((list_count, query_count), np.int64)
    candidate_offsets = np.empty((list_count, query_count), np.int64)
    query_counts = np.zeros(list_count, np.int64)
    for query in range(query_count):
        _copy_values(indices[:list_count], keys)
        _write_top_k(centroid_products[query], keys, compute_norm(queries[query]), probed_products, probed_lists[query])
        offset = 0
        for list_index in probed_lists[query]:
            if list_index >= 0:
                queries_by_list[list_index, query_counts[list_index]] = query
                candidate_offsets[list_index, query_counts[list_index]] = offset
                query_counts[list_index] += 1
                offset += run_offsets[(list_index + 1) * runs_per_list] - run_offsets[list_index * runs_per_list]

    # 2. Multiply each list with all the queries that probe it.
    candidates = np.empty((query_count, lists.max_candidate_count), np.float32)
    for list_index in range(list_count):
        if not query_counts[list_index]:
            continue
        list_queries = queries_by_list[list_index, : query_counts[list_index]]
        first_run = list_index * runs_per_list
        for run in range(runs_per_list):
            run_size = run_offsets[first_run + run + 1] - run_offsets[first_run + run]
            if run_size:
                vectors = wrap_address(np.uint64(lists.addresses[list_index, run]), run_size, dimension)
                products = product_buffer[: len(list_queries) * run_size].reshape(len(list_queries), run_size)
                write_products(queries, list_queries, vectors, query_buffer, products)
                offset_in_list = run_offsets[first_run + run] - run_offsets[first_run]
                for slot, query in enumerate(list_queries):
                    offset = candidate_offsets[list_index, slot] + offset_in_list
                    _copy_values(products[slot], candidates[query, offset:])

    # 3. Select each query's top k candidates.
    top_products = np.full((query_count, k), -np.inf, np.float32)
    top_entries = np.full((query_count, k), -1, np.int64)
    for query in range(query_count):
        candidate_count = 0
        for list_index in probed_lists[query]:
            if list_index >= 0:
                start, stop = run_offsets[list_index * runs_per_list], run_offsets[(list_index + 1) * runs_per_list]
                _copy_values(lists.entries[start:stop], keys[candidate_count:])
                candidate_count += stop - start
        bound = compute_norm(queries[query])
        _write_top_k(candidates[query, :candidate_count], keys, bound, top_products[query], top_entries[query])
    return top_products, top_entries
