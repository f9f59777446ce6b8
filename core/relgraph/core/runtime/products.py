"""Matrix products for small operands, which dominate the time of edge sums, neighbor search and whitening."""

import numpy as np

from relgraph.core.runtime.devices import Array
from relgraph.core.runtime.jit import Matrix, jit, jit_inline

Float4 = tuple[np.float32, np.float32, np.float32, np.float32]

MAX_DIRECT_ROWS = 4
COLUMNS_PER_EXTRA_DIRECT_ROW = 6
"""BLAS packs its operands first. Direct loops are faster for a few rows, and for more rows as the dimension grows."""
MIN_BLAS_LEFT_ROWS, MIN_BLAS_RIGHT_ROWS = 32, 128
"""If both operands have this many rows, BLAS is faster at any dimension."""


def compute_products(left: Array, right: Array) -> Array:
    """Return `left @ right.T`, on any device."""
    if isinstance(left, np.ndarray) and len(left) <= MAX_DIRECT_ROWS:
        return _compute_products_directly(left, right)
    return left @ right.T


@jit_inline
def write_products(
    left: np.ndarray, row_indices: np.ndarray, right: np.ndarray, buffer: np.ndarray, output: np.ndarray
) -> None:
    """Write `left[row_indices] @ right.T` to `output`. `buffer` is scratch space for `left[row_indices]`."""
    row_count, dimension = len(row_indices), left.shape[1]
    is_large = row_count >= MIN_BLAS_LEFT_ROWS and len(right) >= MIN_BLAS_RIGHT_ROWS
    if not is_large and row_count <= MAX_DIRECT_ROWS + dimension // COLUMNS_PER_EXTRA_DIRECT_ROW:
        _write_products_directly(left, row_indices, right, output)
        return
    for row in range(row_count):
        for k in range(dimension):
            buffer[row, k] = left[row_indices[row], k]
    np.dot(buffer[:row_count], right.T, output)


@jit_inline
def _multiply_add(sums: Float4, factor: np.float32, values: Float4) -> Float4:
    return (
        sums[0] + factor * values[0],
        sums[1] + factor * values[1],
        sums[2] + factor * values[2],
        sums[3] + factor * values[3],
    )


@jit_inline
def _write_products_directly(left: np.ndarray, row_indices: np.ndarray, right: np.ndarray, output: np.ndarray) -> None:
    """A 3 x 4 register-blocked kernel, which keeps the processor's multipliers busy.

    Rows a, b, c and d come from the four quarters of `right`, so memory is read as four sequential streams.
    """
    quarter = (len(right) + 3) // 4
    last = len(right) - 1
    blocked_row_count = len(row_indices) // 3 * 3
    zeros = np.float32(0), np.float32(0), np.float32(0), np.float32(0)
    for a in range(quarter):
        b, c, d = min(a + quarter, last), min(a + 2 * quarter, last), min(a + 3 * quarter, last)
        for start in range(0, blocked_row_count, 3):
            first = second = third = zeros
            for k in range(left.shape[1]):
                values = right[a, k], right[b, k], right[c, k], right[d, k]
                first = _multiply_add(first, left[row_indices[start], k], values)
                second = _multiply_add(second, left[row_indices[start + 1], k], values)
                third = _multiply_add(third, left[row_indices[start + 2], k], values)
            for row, sums in ((start, first), (start + 1, second), (start + 2, third)):
                output[row, a], output[row, b], output[row, c], output[row, d] = sums
        for row in range(blocked_row_count, len(row_indices)):
            sums = zeros
            for k in range(left.shape[1]):
                values = right[a, k], right[b, k], right[c, k], right[d, k]
                sums = _multiply_add(sums, left[row_indices[row], k], values)
            output[row, a], output[row, b], output[row, c], output[row, d] = sums


@jit
def _compute_products_directly(left: Matrix, right: Matrix) -> np.ndarray:
    output = np.empty((len(left), len(right)), np.float32)
    _write_products_directly(left, np.arange(len(left)), right, output)
    return output
