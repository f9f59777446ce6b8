"""Compiled primitives on single vectors, and L2 normalization."""

from typing import Any

import numpy as np

from relgraph.core.runtime.arrays import map_blocks
from relgraph.core.runtime.jit import MutableMatrix, jit, jit_inline


@jit_inline
def insert_top_k(values: np.ndarray, keys: np.ndarray, value: Any, key: int) -> None:
    """Insert `value`, which must exceed `values[-1]`, into the descending `values`. The smallest one is dropped."""
    index = len(values) - 1
    while index > 0 and values[index - 1] < value:
        values[index] = values[index - 1]
        keys[index] = keys[index - 1]
        index -= 1
    values[index] = value
    keys[index] = key


@jit_inline
def compute_norm(vector: np.ndarray) -> np.float32:
    """Return the L2 norm. It is never exactly 0, so it is safe to divide by."""
    squared_sum = 1e-60
    for k in range(len(vector)):
        squared_sum += np.float64(vector[k]) ** 2
    return np.float32(np.sqrt(squared_sum))


@jit_inline
def compute_squared_distance(left: np.ndarray, right: np.ndarray) -> np.float32:
    squared_sum = np.float32(0)
    for k in range(len(left)):
        squared_sum += (left[k] - right[k]) * (left[k] - right[k])
    return squared_sum


@jit_inline
def compute_sigmoid(logit: Any) -> np.float64:
    return 1 / (1 + np.exp(-np.float64(logit)))


@jit_inline
def normalize_vector(vector: np.ndarray) -> np.float32:
    """Scale a vector to unit L2 norm in place, and return its previous norm."""
    norm = compute_norm(vector)
    scale = np.float32(1) / norm
    for k in range(len(vector)):
        vector[k] *= scale
    return norm


@jit
def normalize_rows(matrix: MutableMatrix) -> np.ndarray:
    """Scale each row to unit L2 norm in place, and return the (n,) previous norms."""
    norms = np.empty(len(matrix), np.float32)
    for row in range(len(matrix)):
        norms[row] = normalize_vector(matrix[row])
    return norms


def normalize_rows_in_parallel(matrix: np.ndarray) -> np.ndarray:
    return np.concatenate(map_blocks(lambda block: normalize_rows(matrix[block]), len(matrix)))
