"""Edge sums on the CPU, for any number of rows.

For each tile, two matrix products give the similarities and the probability products p_i . p_j between the planned rows
and the tile's nodes. While those are still in cache, one fused pass applies the cutoff, the power and the sign, and
accumulates the sums.
"""

from typing import Any, NamedTuple

import numpy as np

from relgraph.core.graph.edge_sums import EdgeSums, EdgeSumTask
from relgraph.core.graph.tiles import CUTOFF_ROUNDING_FACTOR, compute_max_probs, plan_tiles
from relgraph.core.runtime.jit import IntVector, Matrix, Vector, jit, jit_inline
from relgraph.core.runtime.products import write_products
from relgraph.core.runtime.vectors import insert_top_k

CHUNK_ROWS = 256
"""The number of rows multiplied with a tile at once, so that both products fit in the L2 cache."""

# Compiled code receives empty arrays instead of None.
NO_FACTORS = np.empty(0, np.float32)
NO_COLUMNS = np.empty(0, np.int64)


class _NodeArrays(NamedTuple):
    features: Matrix
    probs: Matrix
    labels: IntVector
    factors: Vector


class _Options(NamedTuple):
    """The scalars of an `EdgeSumTask`."""

    cutoff: float
    temperature: float
    rbf_gamma: float
    """0 selects cosine similarity."""
    use_probs: bool
    signed: bool
    tile_size: int
    row_offset: int
    """-1 for None."""
    top_k: int
    probability_tolerance: float


def sum_edge_weights(task: EdgeSumTask) -> EdgeSums:
    kernel, rows, columns = task.kernel, task.rows, task.columns.nodes
    options = _Options(
        cutoff=kernel.cutoff,
        temperature=kernel.temperature,
        rbf_gamma=kernel.gamma if kernel.similarity == "rbf" else 0,
        use_probs=kernel.use_probs,
        signed=task.signed,
        tile_size=task.columns.size,
        row_offset=-1 if task.row_offset is None else task.row_offset,
        top_k=task.top_k,
        probability_tolerance=task.probability_tolerance,
    )
    row_factors = NO_FACTORS if task.row_factors is None else task.row_factors
    sums = _sum_edge_weights(
        _NodeArrays(rows.features, rows.probs, rows.labels, row_factors),
        _NodeArrays(columns.features, columns.probs, columns.labels, task.column_factors),
        task.columns.max_probs,
        NO_COLUMNS if task.self_columns is None else task.self_columns,
        options,
    )
    return EdgeSums(*sums)


@jit_inline
def _select_active_classes(row_max_probs: np.ndarray, tile_max_probs: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the classes that contribute to p_i . p_j. Each of the two filters lowers it by at most `tolerance`."""
    classes = np.flatnonzero(tile_max_probs > tolerance)
    return classes[row_max_probs[classes] * tile_max_probs[classes] * len(classes) > tolerance]


@jit_inline
def _gather_probs(probs: np.ndarray, row_indices: np.ndarray, classes: np.ndarray) -> np.ndarray:
    output = np.empty((len(row_indices), len(classes)), np.float32)
    for index, row in enumerate(row_indices):
        for column in range(len(classes)):
            output[index, column] = probs[row, np.uint64(classes[column])]  # An unsigned index needs no sign check.
    return output


@jit_inline
def _accumulate_row(
    edges: np.ndarray, prob_products: np.ndarray, tile: Any, row: Any, temperature: float
) -> tuple[np.float32, np.int32]:
    """Overwrite one row's similarities in `edges` with its edge weights, and add them to the tile's column sums.

    Returns the row's sum, and the number of weights that exceed the row's current k-th largest.
    """
    labels, factors, column_sums, cutoff, agreement_sign = tile
    label, factor, min_top_weight = row
    row_sum = np.float32(0)
    candidate_count = np.int32(0)
    for column in range(len(edges)):
        base = edges[column] * prob_products[column]
        kernel_value = base ** np.float32(temperature) if base > cutoff else np.float32(0)
        weight = agreement_sign * kernel_value if labels[column] == label else kernel_value
        edges[column] = weight
        row_sum += weight * factors[column]
        column_sums[column] += weight * factor
        candidate_count = np.int32(candidate_count + (weight > min_top_weight))
    return row_sum, candidate_count


@jit_inline
def _dispatch_on_temperature(
    edges: np.ndarray, prob_products: np.ndarray, tile: Any, row: Any, temperature: float
) -> tuple[np.float32, np.int32]:
    """A constant exponent compiles to multiplications, so the paper's two temperatures get specialized loops."""
    if temperature == 4:
        return _accumulate_row(edges, prob_products, tile, row, 4.0)
    if temperature == 1:
        return _accumulate_row(edges, prob_products, tile, row, 1.0)
    return _accumulate_row(edges, prob_products, tile, row, temperature)


@jit_inline
def _update_top_k(weights: np.ndarray, first_column: int, top_weights: np.ndarray, top_columns: np.ndarray) -> None:
    min_top_weight = top_weights[-1]
    for index, weight in enumerate(weights):
        if weight > min_top_weight:
            insert_top_k(top_weights, top_columns, weight, first_column + index)
            min_top_weight = top_weights[-1]


@jit
def _sum_edge_weights(
    rows: _NodeArrays, columns: _NodeArrays, max_probs: Matrix, self_columns: IntVector, options: _Options
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    row_count, column_count, tile_size = len(rows.labels), len(columns.labels), options.tile_size
    has_row_factors = len(rows.factors) > 0
    row_sums = np.zeros(row_count, np.float32)
    column_sums = np.zeros(column_count if has_row_factors else 0, np.float32)
    top_weights = np.zeros((row_count, options.top_k), np.float32)
    top_columns = np.zeros((row_count, options.top_k), np.int64)

    chunk_size = min(row_count, CHUNK_ROWS)
    feature_buffer = np.empty((chunk_size, rows.features.shape[1]), np.float32)
    prob_buffer = np.empty((chunk_size, rows.probs.shape[1]), np.float32)
    edge_buffer = np.empty(chunk_size * tile_size, np.float32)
    prob_product_buffer = np.empty(chunk_size * tile_size, np.float32)
    discarded_sums = np.zeros(tile_size, np.float32)
    tile_indices = np.arange(tile_size)

    row_max_probs = compute_max_probs(rows.probs[: row_count if options.probability_tolerance else 0])
    threshold = options.cutoff * CUTOFF_ROUNDING_FACTOR if options.use_probs else -1.0
    planned_rows, planned_counts = plan_tiles(rows.probs, max_probs, tile_size, threshold, options.row_offset)
    for tile_index, planned_count in enumerate(planned_counts):
        if not planned_count:
            continue
        start = tile_index * tile_size
        stop = min(start + tile_size, column_count)
        tile_features, tile_probs = columns.features[start:stop], columns.probs[start:stop]
        tile = (
            columns.labels[start:stop],
            columns.factors[start:stop],
            column_sums[start:stop] if has_row_factors else discarded_sums,
            np.float32(options.cutoff),
            np.float32(-1 if options.signed else 1),
        )
        active_classes = tile_indices[:0]  # Empty means all classes.
        if options.probability_tolerance:
            classes = _select_active_classes(row_max_probs, max_probs[:, tile_index], options.probability_tolerance)
            if len(classes) < len(max_probs) / 2:  # Gathering more classes costs more than it saves.
                active_classes = classes
        active_tile_probs = _gather_probs(tile_probs, tile_indices[: stop - start], active_classes)

        for chunk_start in range(0, planned_count, CHUNK_ROWS):
            chunk = planned_rows[tile_index, chunk_start : min(chunk_start + CHUNK_ROWS, planned_count)]
            edge_count = len(chunk) * (stop - start)
            edges = edge_buffer[:edge_count].reshape(len(chunk), stop - start)
            prob_products = prob_product_buffer[:edge_count].reshape(len(chunk), stop - start)
            if not options.use_probs:
                prob_products.fill(1)
            elif len(active_classes):
                np.dot(_gather_probs(rows.probs, chunk, active_classes), active_tile_probs.T, prob_products)
            else:
                write_products(rows.probs, chunk, tile_probs, prob_buffer, prob_products)
            write_products(rows.features, chunk, tile_features, feature_buffer, edges)
            if options.rbf_gamma:
                for edge in range(edge_count):
                    edge_buffer[edge] = np.exp(2 * options.rbf_gamma * (edge_buffer[edge] - 1))

            for index, i in enumerate(chunk):
                if len(self_columns) and start <= self_columns[i] < stop:
                    prob_products[index, self_columns[i] - start] = 0
                row = (
                    rows.labels[i],
                    rows.factors[i] if has_row_factors else np.float32(0),
                    top_weights[i, -1] if options.top_k else np.float32(np.inf),
                )
                row_sum, candidate_count = _dispatch_on_temperature(
                    edges[index], prob_products[index], tile, row, options.temperature
                )
                if options.row_offset < 0 or options.row_offset + i < start:
                    row_sums[i] += row_sum
                if candidate_count:
                    _update_top_k(edges[index], start, top_weights[i], top_columns[i])
    return row_sums, column_sums, top_weights, top_columns
