"""Operations on arrays with one element per row: in parallel blocks, and on all the arrays of a nested record."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from relgraph.core.runtime.jit import IntVector, MutableMatrix, jit
from relgraph.core.runtime.threads import get_thread_count, run_in_parallel

BLOCK_ROWS = 4096
"""Long arrays are processed in blocks of this many rows, which bounds the size of temporaries."""


def split_into_blocks(row_count: int, block_size: int = BLOCK_ROWS) -> list[slice]:
    return [slice(start, min(start + block_size, row_count)) for start in range(0, row_count, block_size)]


def map_blocks[R](function: Callable[[slice], R], row_count: int, block_size: int = BLOCK_ROWS) -> list[R]:
    """Call `function` on each block of rows, on all cores, and return the results in block order."""
    if row_count <= block_size:
        return [function(slice(0, row_count))]
    blocks = split_into_blocks(row_count, block_size)
    results: dict[int, R] = {}

    def run_block(block: slice) -> None:
        results[block.start] = function(block)

    run_in_parallel(run_block, blocks, min(get_thread_count(), len(blocks)))
    return [results[block.start] for block in blocks]


def allocate_records(row_count: int, dtype: np.dtype) -> np.ndarray:
    """Return a zeroed structured array. `np.zeros` initializes field by field, which takes three times as long."""
    return np.ndarray(row_count, dtype, bytearray(row_count * dtype.itemsize))


def gather_rows(matrix: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `matrix[indices]`, computed on all cores."""
    output = np.empty((len(indices), matrix.shape[1]), matrix.dtype)
    # With the default mode, `take` writes to a temporary buffer first.
    map_blocks(lambda block: matrix.take(indices[block], axis=0, out=output[block], mode="wrap"), len(indices))
    return output


@jit
def permute_rows_in_place(matrix: MutableMatrix, permutation: IntVector) -> np.ndarray:
    """Overwrite `matrix` with `matrix[permutation]` by following each cycle of the permutation, and return it."""
    is_done = np.zeros(len(permutation), np.bool_)
    for start in range(len(permutation)):
        row = start
        while not is_done[row]:
            is_done[row] = True
            source = permutation[row]
            if not is_done[source]:
                for column in range(matrix.shape[1]):
                    matrix[row, column], matrix[source, column] = matrix[source, column], matrix[row, column]
            row = source
    return matrix


def map_arrays(function: Callable[..., Any], record: Any, *other_records: Any) -> Any:
    """Call `function` on each array of a nested record, together with the corresponding arrays of `other_records`.

    Fields that are None or an integer are kept as they are.
    """
    if record is None or isinstance(record, int):
        return record
    if isinstance(record, np.ndarray):
        return function(record, *other_records)
    records = record, *other_records
    fields = [
        map_arrays(function, *(getattr(parent, name) for parent in records)) for name in type(record).__match_args__
    ]
    return type(record)(*fields)


def concatenate_rows[R](records: Sequence[R]) -> R:
    """Concatenate nested records of arrays along their rows."""
    return map_arrays(lambda *arrays: np.concatenate(arrays), *records)


def select_rows[R](record: R, index: np.ndarray | slice) -> R:
    """Index every array of a nested record with the same rows."""
    return map_arrays(lambda array: array[index], record)


def compute_in_blocks[R](
    function: Callable[[np.ndarray], R], order: np.ndarray, blocks: Iterable[slice], thread_count: int
) -> R:
    """Call `function(order[block])` in parallel, and scatter the nested records that it returns into one.

    Rows that no block covers are zero. Results are copied at once: small results that stayed allocated between the
    blocks' large temporaries would fragment the heap.
    """
    outputs: list[R] = []
    allocation_lock = threading.Lock()

    def allocate_output(array: np.ndarray) -> np.ndarray:
        return np.zeros((len(order), *array.shape[1:]), array.dtype)

    def run_block(block: slice) -> None:
        indices = order[block]
        result = function(indices)
        with allocation_lock:
            if not outputs:
                outputs.append(map_arrays(allocate_output, result))
        map_arrays(lambda output, array: output.__setitem__(indices, array), outputs[0], result)

    run_in_parallel(run_block, blocks, thread_count)
    if not outputs:  # There were no blocks, so an empty one provides the shapes.
        run_block(slice(0))
    return outputs[0]
