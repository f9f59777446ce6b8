"""Statistics that several models share: per-class sums and ranks, top-k classes, and logit offsets."""

import numpy as np
lazy from scipy.optimize import brentq
lazy from scipy.special import expit

from relgraph.core.runtime.arrays import map_blocks
from relgraph.core.runtime.jit import IntVector, Matrix, jit, jit_inline
from relgraph.core.runtime.vectors import insert_top_k

MAX_LOGIT_OFFSET = 60.0


def rank_within_class(values: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (n,) each row's 0-based rank by ascending value within its class, and (n,) the size of that class."""
    class_sizes = np.bincount(classes)
    class_starts = class_sizes.cumsum() - class_sizes
    sorted_indices = np.empty(len(values), np.int64)
    sorted_indices[np.lexsort((values, classes))] = np.arange(len(values))
    return sorted_indices - class_starts[classes], class_sizes[classes]


def sum_by_class(values: np.ndarray, classes: np.ndarray, class_count: int) -> np.ndarray:
    """Return (class_count, d) the float64 sum of each class's rows in `values` (n, d)."""
    values = np.ascontiguousarray(values, np.float32)
    return _sum_by_class(values, np.ascontiguousarray(classes, np.int64), class_count)


@jit
def _sum_by_class(values: Matrix, classes: IntVector, class_count: int) -> np.ndarray:
    sums = np.zeros((class_count, values.shape[1]))
    for row in range(len(values)):
        for column in range(values.shape[1]):
            sums[classes[row], column] += values[row, column]
    return sums


def predict_classes(probs: np.ndarray) -> np.ndarray:
    """Return (n,) the argmax of each row, computed in parallel."""
    return np.concatenate(map_blocks(lambda block: probs[block].argmax(1), len(probs)))


def find_top_classes(probs: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, k) each row's highest probabilities in descending order, and (n, k) their classes."""
    results = map_blocks(lambda block: _find_top_classes(probs[block], k), len(probs))
    top_probs, top_classes = zip(*results, strict=True)
    return np.concatenate(top_probs), np.concatenate(top_classes)


@jit_inline
def write_top_classes(probs: np.ndarray, top_probs: np.ndarray, top_classes: np.ndarray) -> None:
    """Merge one row's (C,) probabilities into the descending `top_probs` and the matching `top_classes`."""
    for class_index in range(len(probs)):
        if probs[class_index] > top_probs[len(top_probs) - 1]:
            insert_top_k(top_probs, top_classes, probs[class_index], class_index)


@jit
def _find_top_classes(probs: Matrix, k: int) -> tuple[np.ndarray, np.ndarray]:
    top_probs = np.full((len(probs), k), -1, np.float32)
    top_classes = np.zeros((len(probs), k), np.int64)
    for row in range(len(probs)):
        write_top_classes(probs[row], top_probs[row], top_classes[row])
    return top_probs, top_classes


def solve_logit_offset(logits: np.ndarray, target_mean: float, weights: np.ndarray | None = None) -> float:
    """Return the offset b at which the mean of sigmoid(logits + b) is `target_mean`, or the nearest limit of b."""

    def compute_residual(offset: float) -> float:
        return np.average(expit(logits + offset), weights=weights) - target_mean

    if not compute_residual(-MAX_LOGIT_OFFSET) < 0:
        return -MAX_LOGIT_OFFSET
    if not compute_residual(MAX_LOGIT_OFFSET) > 0:
        return MAX_LOGIT_OFFSET
    return brentq(compute_residual, -MAX_LOGIT_OFFSET, MAX_LOGIT_OFFSET, xtol=1e-4)
