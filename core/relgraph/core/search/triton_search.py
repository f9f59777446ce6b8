"""Search of FAISS inverted lists on a GPU. A query probes the same lists as on the CPU, so it has the same candidates.

The vectors are stored in float16, where an inner product near 1 cannot distinguish a duplicate from a neighbor. Their
difference can, so cosines are computed as 1 - |u - v|^2 / 2.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# ruff: noqa: ANN001, ANN201

import torch
import triton
import triton.language as tl
from torch import Tensor

from relgraph.core.runtime.devices import KERNEL_LAUNCH_LOCK, Device, get_aligned_chunk_size
from relgraph.core.search.inverted_lists import InvertedLists, SearchHits

PROGRAMS_PER_LIST = 8
"""Each list is split among this many programs, so that even a single query occupies much of the GPU."""
BLOCK_VECTORS = 16
MAX_STEP_FEATURES = 256
MAX_CHUNK_ELEMENTS = 1 << 25
"""Queries are searched in chunks, so that their candidates do not exceed this many elements."""


@triton.jit
def search_kernel(
    queries, probed_lists, vectors, entries, list_offsets, products, candidate_entries, candidate_count,
    DIMENSION: tl.constexpr, STRIDE: tl.constexpr, PROBES: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    query = tl.program_id(0).to(tl.int64)
    probe = tl.program_id(1)
    squares = tl.zeros((STEP,), tl.float64)
    for start in range(0, DIMENSION, STEP):
        offsets = start + tl.arange(0, STEP)
        values = tl.load(queries + query * DIMENSION + offsets, offsets < DIMENSION, other=0.0).to(tl.float64)
        squares += values * values
    norm = tl.sqrt(tl.sum(squares)).to(tl.float32)
    scale = 1 / tl.maximum(norm, 1e-30)

    # In the query's row of candidates, this list follows the lists of the earlier probes.
    query_probes = probed_lists + query * tl.num_programs(1)
    is_earlier = tl.arange(0, PROBES) < probe
    earlier_lists = tl.load(query_probes + tl.arange(0, PROBES), is_earlier, other=0)
    earlier_sizes = tl.load(list_offsets + earlier_lists + 1) - tl.load(list_offsets + earlier_lists)
    list_index = tl.load(query_probes + probe)
    list_start = tl.load(list_offsets + list_index)
    list_stop = tl.load(list_offsets + list_index + 1)
    output_offset = query * candidate_count + tl.sum(tl.where(is_earlier, earlier_sizes, 0)) - list_start

    block_start = list_start + tl.program_id(2) * BLOCK
    while block_start < list_stop:
        slots = block_start + tl.arange(0, BLOCK)
        squared_differences = tl.zeros((BLOCK, STEP), tl.float32)
        for start in range(0, DIMENSION, STEP):
            offsets = start + tl.arange(0, STEP)
            unit_query = scale * tl.load(queries + query * DIMENSION + offsets, offsets < DIMENSION, other=0.0)
            mask = (slots < list_stop)[:, None] & (offsets < STRIDE)[None, :]
            stored = tl.load(vectors + slots[:, None] * STRIDE + offsets[None, :], mask, other=0.0)
            differences = stored.to(tl.float32) - unit_query[None, :]
            squared_differences += differences * differences
        block_products = norm * (1 - tl.sum(squared_differences, 1) / 2)
        is_valid = (slots < list_stop) & (block_products == block_products)  # A query that overflowed gives NaN.
        tl.store(products + output_offset + slots, block_products, is_valid)
        tl.store(candidate_entries + output_offset + slots, tl.load(entries + slots, is_valid), is_valid)
        block_start += tl.num_programs(2) * BLOCK


class TritonSearcher:
    def __init__(self, lists: InvertedLists, device: Device) -> None:
        self._probe_count = lists.probe_count
        self._max_candidate_count = lists.max_candidate_count
        self._centroid_columns = device.upload(lists.centroids.T)
        self._entries = device.upload(lists.entries)
        self._list_offsets = device.upload(lists.list_offsets)
        self._vectors = device.upload_float16(lists.get_vectors())

    def search_neighbors(self, queries: Tensor, k: int) -> SearchHits:
        query_count, dimension = queries.shape
        candidate_count = max(self._max_candidate_count, k)
        chunk_size = get_aligned_chunk_size(MAX_CHUNK_ELEMENTS // candidate_count)
        if query_count > chunk_size:
            chunks = [self.search_neighbors(chunk, k) for chunk in queries.split(chunk_size)]
            return SearchHits._make(map(torch.cat, zip(*chunks, strict=True)))

        probed_lists = (queries @ self._centroid_columns).topk(self._probe_count, sorted=False).indices
        products = queries.new_full((query_count, candidate_count), -torch.inf)
        candidate_entries = probed_lists.new_full((query_count, candidate_count), -1)
        with KERNEL_LAUNCH_LOCK:
            search_kernel[query_count, self._probe_count, PROGRAMS_PER_LIST](
                queries=queries,
                probed_lists=probed_lists,
                vectors=self._vectors,
                entries=self._entries,
                list_offsets=self._list_offsets,
                products=products,
                candidate_entries=candidate_entries,
                candidate_count=candidate_count,
                DIMENSION=dimension,
                STRIDE=self._vectors.shape[1],
                PROBES=triton.next_power_of_2(self._probe_count),
                STEP=min(triton.next_power_of_2(dimension), MAX_STEP_FEATURES),
                BLOCK=BLOCK_VECTORS,
            )
        top_products, indices = products.topk(k)
        return SearchHits(top_products, candidate_entries.gather(1, indices))
