"""Conversion of a model's outputs (probabilities, logits, top-k or sigmoids) to one class distribution for each row."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.arrays import Matrix, parse_matrix
from relgraph.common.inputs.labels import KnownClasses, match_class_headers

OutputKind = Literal["softmax", "top_k", "sigmoids"]

LOGIT_CHECK_ROW_COUNT = 1000
"""The size of the sample on which `logits` are checked for being probabilities."""
MIN_LOGIT_CHECK_VALUE_COUNT = 30
"""A smaller sample of real logits may happen to look like probabilities."""
MAX_ROUNDED_SUM_ERROR = 0.25
"""How far from 1 the sum of coarsely rounded probabilities can be."""
MIN_INFERENCE_ROW_COUNT = 20
"""Fewer rows cannot show whether sums other than 1 are systematic or isolated errors."""
MIN_SYSTEMATIC_FRACTION = 0.9
"""A property of this fraction of the rows is attributed to the model. The remaining rows may be invalid."""
MAX_FLOAT16_SUM_ERROR = 1e-3
"""A sum that is further than this from 1 is not explained by float16 rounding."""


def parse_probs(probs: Any, logits: Any, row_count: int) -> Matrix | None:
    """Return (n, C) probabilities from `probs` or `logits`, or None if both are None.

    A binary model's single column becomes the second column, and the added first column gets an empty header.
    """
    if probs is None and logits is None:
        return None
    if probs is not None and logits is not None:
        raise BadRequest("pass probs or logits, not both")
    role = "probs" if logits is None else "logits"
    values, headers = parse_matrix(probs if logits is None else logits, role, vector_is_row=row_count == 1)
    if len(values) != row_count or values.shape[1] == 0:
        raise BadRequest(f"{role} has the shape {values.shape}, but there are {row_count} rows of features")
    is_single_column = values.shape[1] == 1
    if is_single_column and headers:
        headers = ["", *headers]

    if logits is not None:
        sample = values[:: 1 + row_count // LOGIT_CHECK_ROW_COUNT]
        if values.size >= MIN_LOGIT_CHECK_VALUE_COUNT and _is_probability_matrix(sample):
            raise BadRequest("logits look like probabilities; if they are, pass them as probs")
        values = compute_softmax(values)
    elif is_single_column:
        values = np.concatenate([1 - values, values], 1)
    return Matrix(values, headers)


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return (n, C), or (n, 2) for a binary model's single logit. Scoring reports a non-finite row as invalid."""
    if logits.shape[1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], 1)
    with np.errstate(invalid="ignore", over="ignore"):
        probs = logits - logits.max(1, keepdims=True)
        np.exp(probs, out=probs)
        probs /= probs.sum(1, keepdims=True)
    return probs


def reorder_class_columns(probs: np.ndarray, headers: Sequence[str], classes: KnownClasses) -> np.ndarray:
    """Sort the columns of `probs` (n, C) by class index, if `headers` identify their classes."""
    class_indices = match_class_headers(headers, classes)
    if not class_indices or class_indices == sorted(class_indices):
        return probs
    return probs.take(np.argsort(class_indices), 1)


def infer_output_kind(probs: np.ndarray, tolerance: float) -> OutputKind:
    """Infer from the row sums how training `probs` (n, C) were produced. `tolerance` is a sum's rounding error."""
    is_nan = np.isnan(probs)
    if _is_systematic(is_nan.any(1) & ~is_nan.all(1)):  # A top-k table leaves the other classes' cells empty.
        probs = np.nan_to_num(probs)
    is_valid = ((probs >= 0) & (probs <= 1)).all(1) & probs.any(1)
    probs = probs[is_valid]
    if len(probs) < MIN_INFERENCE_ROW_COUNT:
        return "softmax"
    missing_mass = 1 - probs.sum(1)
    is_unnormalized = abs(missing_mass) > tolerance

    # In top-k outputs, no omitted class has a higher probability than a retained one, which bounds the missing mass.
    zero_counts = (probs == 0).sum(1)
    max_missing_mass = zero_counts * np.where(probs > 0, probs, 1).min(1)
    is_truncated = (zero_counts > 0) & (missing_mass >= -tolerance) & (missing_mass <= max_missing_mass + tolerance)
    has_constant_k = _is_systematic(zero_counts == np.median(zero_counts))
    has_only_deficits = missing_mass.min() > -MAX_FLOAT16_SUM_ERROR and missing_mass.max() > MAX_FLOAT16_SUM_ERROR
    explains_sums = _is_systematic(is_truncated[is_unnormalized]) or (has_constant_k and has_only_deficits)
    if _is_systematic(is_truncated) and explains_sums:
        return "top_k"

    # Confident sigmoids also sum to about 1 in most rows. Unlike invalid rows, the others often miss 1 only narrowly.
    near_miss_count = np.count_nonzero(is_unnormalized & (abs(missing_mass) < 2 * tolerance))
    if is_unnormalized.mean() > 1 / 2 or near_miss_count >= max(3, is_unnormalized.sum() / 10):
        return "sigmoids"
    return "softmax"


def normalize_probs(probs: np.ndarray, output_kind: OutputKind) -> np.ndarray:
    """Make each row of `probs` (n, C) sum to 1: rescale sigmoids, or divide top-k's missing mass among the zeros.

    A row that is not valid for `output_kind` is not normalised, so that scoring reports it as invalid.
    """
    if output_kind == "softmax":
        return probs
    if output_kind == "top_k":
        probs = np.where(np.isnan(probs), np.float32(0), probs)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        sums = probs.sum(1, keepdims=True)
        is_valid = (probs.min(1, keepdims=True) >= 0) & (probs.max(1, keepdims=True) <= 1) & (sums > 0)
        if output_kind == "sigmoids":
            return np.where(is_valid, probs / sums, probs)
        is_omitted = probs == 0
        fill_values = np.maximum(1 - sums, 0) / is_omitted.sum(1, keepdims=True, dtype=np.float32)
        return np.where(is_valid & is_omitted, fill_values, probs)


def _is_systematic(row_flags: np.ndarray) -> bool:
    return bool(len(row_flags) and row_flags.mean() >= MIN_SYSTEMATIC_FRACTION)


def _is_probability_matrix(values: np.ndarray) -> bool:
    if (values < 0).any() or (values > 1).any():
        return False
    finite_rows = values[np.isfinite(values).all(1)]
    if not finite_rows.any():
        return False
    return bool(finite_rows.shape[1] == 1 or abs(finite_rows.sum(1) - 1).mean() <= MAX_ROUNDED_SUM_ERROR)
