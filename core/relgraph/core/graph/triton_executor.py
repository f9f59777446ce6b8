"""Edge sums on a GPU: one fused kernel with float16 operands and float32 accumulators.

A program processes one tile against blocks of its planned rows. It computes both inner products on the tensor cores and
reduces the weights in registers, so they are written to memory only if the top k are requested. No shape depends on
the data, so the host never has to synchronize.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# ruff: noqa: ANN001, ANN201, ANN202

import torch
import triton
import triton.language as tl
from torch import Tensor

from relgraph.core.graph.edge_sums import EdgeSums, EdgeSumTask
from relgraph.core.graph.tiles import CUTOFF_ROUNDING_FACTOR
from relgraph.core.runtime.arrays import split_into_blocks
from relgraph.core.runtime.devices import KERNEL_LAUNCH_LOCK, get_aligned_chunk_size, select_top_k

QUERY_BLOCK_ROWS, GRAPH_BLOCK_ROWS = 64, 128
"""The rows that a program multiplies at once. A query's blocks are smaller, since few of its rows share a tile."""
MAX_PROGRAMS_PER_TILE = 8
WARP_COUNT = 8
STAGE_COUNT = 3
MAX_CHUNK_ELEMENTS = 1 << 26
"""Rows are processed in chunks, so that neither the tile plan nor the stored weights exceed this many elements."""


@triton.jit(do_not_specialize=["row_count", "row_offset"])
def plan_kernel(
    upper_bounds, planned_rows, planned_counts, row_count, row_offset, threshold, TILE: tl.constexpr, STEP: tl.constexpr
):
    """The GPU version of `tiles.plan_tiles`, given the (tiles, n) upper bounds."""
    tile = tl.program_id(0).to(tl.int64)
    stop = tl.where(row_offset < 0, row_count, tl.minimum(row_count, (tile + 1) * TILE - row_offset))
    start = tile * 0
    count = tile * 0
    while start < stop:
        rows = start + tl.arange(0, STEP)
        is_planned = (rows < stop) & (tl.load(upper_bounds + tile * row_count + rows, rows < stop) > threshold)
        slots = count + tl.cumsum(is_planned.to(tl.int32), 0) - 1
        tl.store(planned_rows + tile * row_count + slots, rows, is_planned)
        count += tl.sum(is_planned.to(tl.int32))
        start += STEP
    tl.store(planned_counts + tile, count)


@triton.jit
def _compute_products(left, right, rows, columns, row_mask, column_mask, DIMENSION: tl.constexpr):
    STEP: tl.constexpr = 16 if DIMENSION <= 16 else 64
    products = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, DIMENSION, STEP):
        offsets = (start + tl.arange(0, STEP))[None, :]
        in_bounds = offsets < DIMENSION
        left_block = tl.load(left + rows[:, None] * DIMENSION + offsets, row_mask[:, None] & in_bounds, other=0.0)
        right_block = tl.load(
            right + columns[:, None] * DIMENSION + offsets, column_mask[:, None] & in_bounds, other=0.0
        )
        products = tl.dot(left_block.to(tl.float16), tl.trans(right_block.to(tl.float16)), products)
    return products


@triton.jit(do_not_specialize=["chunk_start", "chunk_size", "column_count", "row_offset"])
def edge_sum_kernel(
    row_arrays, column_arrays, plan, outputs, kernel_parameters,
    chunk_start, chunk_size, column_count, row_offset,
    FEATURES: tl.constexpr, CLASSES: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
    RBF: tl.constexpr, USE_PROBS: tl.constexpr, SIGNED: tl.constexpr,
    SKIP_SELF: tl.constexpr, SUM_COLUMNS: tl.constexpr, STORE_WEIGHTS: tl.constexpr,
):  # fmt: skip
    row_features, row_probs, row_labels, row_factors, self_columns = row_arrays
    column_features, column_probs, column_labels, column_factors = column_arrays
    planned_rows, planned_counts = plan
    row_sums, column_sums, weights = outputs
    cutoff, temperature, gamma = kernel_parameters

    tile = tl.program_id(0).to(tl.int64)
    columns = tile * TILE + tl.arange(0, TILE)
    column_mask = columns < column_count
    planned_count = tl.load(planned_counts + tile)
    row_sum_stop = tl.where(row_offset < 0, chunk_start + chunk_size, tile * TILE - row_offset)
    block_start = tl.program_id(1) * BLOCK
    while block_start < planned_count:
        slots = block_start + tl.arange(0, BLOCK)
        row_mask = slots < planned_count
        chunk_rows = tl.load(planned_rows + tile * chunk_size + slots, row_mask, other=0).to(tl.int64)
        rows = chunk_start + chunk_rows

        base = _compute_products(row_features, column_features, rows, columns, row_mask, column_mask, FEATURES)
        if RBF:
            base = tl.exp(2 * gamma * (base - 1))
        if USE_PROBS:
            base *= _compute_products(row_probs, column_probs, rows, columns, row_mask, column_mask, CLASSES)
        has_edge = (base > cutoff) & row_mask[:, None] & column_mask[None, :]
        if SKIP_SELF:
            has_edge &= tl.load(self_columns + rows)[:, None] != columns[None, :]
        edges = tl.where(has_edge, tl.exp2(temperature * tl.log2(tl.where(has_edge, base, 1.0))), 0.0)
        if SIGNED:
            labels_agree = tl.load(row_labels + rows)[:, None] == tl.load(column_labels + columns, column_mask)[None, :]
            edges = tl.where(labels_agree, -edges, edges)

        block_row_sums = tl.sum(edges * tl.load(column_factors + columns, column_mask, other=0.0)[None, :], 1)
        tl.atomic_add(row_sums + rows, block_row_sums, row_mask & (rows < row_sum_stop), sem="relaxed")
        if SUM_COLUMNS:
            block_column_sums = tl.sum(edges * tl.load(row_factors + rows)[:, None], 0)
            tl.atomic_add(column_sums + columns, block_column_sums, column_mask, sem="relaxed")
        if STORE_WEIGHTS:
            tl.store(weights + chunk_rows[:, None] * column_count + columns[None, :], edges, edges > 0)
        block_start += tl.num_programs(1) * BLOCK


def sum_edge_weights(task: EdgeSumTask) -> EdgeSums:
    row_count, column_count = len(task.rows), len(task.columns.nodes)
    create_zeros = task.column_factors.new_zeros
    sums = EdgeSums(
        row_sums=create_zeros(row_count),
        column_sums=create_zeros(0 if task.row_factors is None else column_count),
        top_weights=create_zeros(row_count, task.top_k),
        top_columns=create_zeros(row_count, task.top_k, dtype=torch.int64),
    )
    if not column_count:
        return sums
    elements_per_row = column_count if task.top_k else task.columns.max_probs.shape[1]
    for chunk in split_into_blocks(row_count, get_aligned_chunk_size(MAX_CHUNK_ELEMENTS // elements_per_row)):
        weights = create_zeros(chunk.stop - chunk.start, column_count) if task.top_k else None
        _launch_kernel(task, chunk, sums, weights)
        if weights is not None:
            k = min(task.top_k, column_count)
            sums.top_weights[chunk, :k], sums.top_columns[chunk, :k] = select_top_k(weights, k)
        del weights  # Otherwise the weights of two chunks would be allocated at once.
    return sums


def _plan_tiles(task: EdgeSumTask, chunk: slice) -> tuple[Tensor, Tensor]:
    """Return (tiles, n) the rows of the chunk that are planned for each tile, and (tiles,) their counts."""
    upper_bounds = task.columns.max_probs.T @ task.rows.probs[chunk].half().T
    tile_count, row_count = upper_bounds.shape
    planned_rows = upper_bounds.new_empty((tile_count, row_count), dtype=torch.int32)
    planned_counts = upper_bounds.new_empty(tile_count, dtype=torch.int32)
    row_offset = -1 if task.row_offset is None else task.row_offset + chunk.start
    threshold = task.kernel.cutoff * CUTOFF_ROUNDING_FACTOR if task.kernel.use_probs else -1.0
    with KERNEL_LAUNCH_LOCK:
        plan_kernel[(tile_count,)](
            upper_bounds, planned_rows, planned_counts, row_count, row_offset, threshold, task.columns.size, STEP=1024
        )
    return planned_rows, planned_counts


def _launch_kernel(task: EdgeSumTask, chunk: slice, sums: EdgeSums, weights: Tensor | None) -> None:
    kernel, rows, columns = task.kernel, task.rows, task.columns.nodes
    plan = _plan_tiles(task, chunk)
    tile_count, chunk_size = plan[0].shape
    block_size = QUERY_BLOCK_ROWS if task.row_factors is None else GRAPH_BLOCK_ROWS
    grid = tile_count, min(triton.cdiv(chunk_size, block_size), MAX_PROGRAMS_PER_TILE)
    # A disabled feature's pointer is never dereferenced, so any tensor can be its placeholder.
    row_factors, self_columns, weight_output = (
        sums.row_sums if tensor is None else tensor for tensor in (task.row_factors, task.self_columns, weights)
    )
    with KERNEL_LAUNCH_LOCK:
        edge_sum_kernel[grid](
            row_arrays=(rows.features, rows.probs, rows.labels, row_factors, self_columns),
            column_arrays=(columns.features, columns.probs, columns.labels, task.column_factors),
            plan=plan,
            outputs=(sums.row_sums, sums.column_sums, weight_output),
            kernel_parameters=(float(kernel.cutoff), float(kernel.temperature), float(kernel.gamma)),
            chunk_start=chunk.start,
            chunk_size=chunk_size,
            column_count=len(columns),
            row_offset=-1 if task.row_offset is None else task.row_offset,
            FEATURES=rows.features.shape[1],
            CLASSES=rows.probs.shape[1],
            TILE=task.columns.size,
            BLOCK=block_size,
            RBF=kernel.similarity == "rbf",
            USE_PROBS=kernel.use_probs,
            SIGNED=task.signed,
            SKIP_SELF=task.self_columns is not None,
            SUM_COLUMNS=task.row_factors is not None,
            STORE_WEIGHTS=weights is not None,
            num_warps=WARP_COUNT,
            num_stages=STAGE_COUNT,
        )
