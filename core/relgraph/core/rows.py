"""A classifier's features, probabilities and labels, and the validation of each row."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

import numpy as np

from relgraph.core.classes import UNLABELLED, sum_tolerance
from relgraph.core.errors import InputError
from relgraph.core.runtime.arrays import map_blocks
from relgraph.core.runtime.jit import IntVector, Matrix, jit

MAX_FEATURE_MAGNITUDE = 1e12
"""Squared distances between larger features would overflow float32."""
MAX_INVALID_FRACTION = 0.05
MIN_INVALID_LIMIT = 3
"""A small data set may have this many invalid rows, even if they exceed the fraction."""


class Status(IntEnum):
    """The result of validating a row. From `NON_FINITE_FEATURES` on, the row is invalid and cannot be scored."""

    OK = 1
    LOW_SUPPORT = 2
    UNKNOWN_LABEL = 3
    NON_FINITE_FEATURES = 4
    ZERO_FEATURES = 5
    INVALID_PROBS = 6


FIRST_INVALID_STATUS = Status.NON_FINITE_FEATURES.value
STATUS_NAMES = np.array(["", *(status.name.lower() for status in Status)])
"""Indexed by status value."""


@dataclass(frozen=True)
class Rows:
    """All three arrays are C-contiguous, as compiled functions require."""

    features: np.ndarray
    """(n, d) float32."""
    probs: np.ndarray
    """(n, C) float32."""
    labels: np.ndarray
    """(n,) int64 class indices, or `UNLABELLED`."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return type(self)(*(np.ascontiguousarray(array[index]) for array in (self.features, self.probs, self.labels)))

    @property
    def class_count(self) -> int:
        return self.probs.shape[1]

    @property
    def is_labelled(self) -> np.ndarray:
        return self.labels != UNLABELLED


def get_invalid_row_limit(row_count: int) -> float:
    """More invalid rows than this indicate a systematic error in the data set, rather than isolated ones."""
    return min(max(MIN_INVALID_LIMIT, MAX_INVALID_FRACTION * row_count), row_count / 2)


def validate_rows(rows: Rows) -> np.ndarray:
    """Return (n,) the most severe `Status` that applies to each row."""
    return _validate_rows(rows.features, rows.probs, rows.labels, sum_tolerance(rows.class_count) + 1e-6)


@jit
def _validate_rows(features: Matrix, probs: Matrix, labels: IntVector, tolerance: float) -> np.ndarray:
    feature_count, class_count = features.shape[1], probs.shape[1]
    statuses = np.empty(len(labels), np.int64)
    for row in range(len(labels)):
        # Comparisons with NaN are false, so valid values are counted, and not invalid ones.
        in_range_count, nonzero_count = 0, 0
        for column in range(feature_count):
            in_range_count += abs(features[row, column]) <= np.float32(MAX_FEATURE_MAGNITUDE)
            nonzero_count += abs(features[row, column]) >= np.float32(1 / MAX_FEATURE_MAGNITUDE)
        nonnegative_count, probability_sum = 0, 0.0
        for column in range(class_count):
            nonnegative_count += probs[row, column] >= 0
            probability_sum += probs[row, column]

        if in_range_count < feature_count:
            statuses[row] = Status.NON_FINITE_FEATURES
        elif not nonzero_count:
            statuses[row] = Status.ZERO_FEATURES
        elif nonnegative_count < class_count or not abs(probability_sum - 1) <= tolerance:
            statuses[row] = Status.INVALID_PROBS
        elif not UNLABELLED <= labels[row] < class_count:
            statuses[row] = Status.UNKNOWN_LABEL
        else:
            statuses[row] = Status.OK
    return statuses


def parse_valid_rows(features: Any, probs: Any, labels: Any = None) -> Rows:
    """Convert arrays or tensors to rows. Any invalid row raises an `InputError` that names its array and value."""
    rows, _ = parse_rows(features, probs, labels, allow_invalid=False)
    return rows


def parse_rows(features: Any, probs: Any, labels: Any, *, allow_invalid: bool = True) -> tuple[Rows, np.ndarray]:
    """Return the rows and their (n,) statuses. Raises on an unknown label, or past `get_invalid_row_limit`."""
    features = _to_array(features, np.float32)
    probs = _to_array(probs, np.float32)
    for name, matrix in (("features", features), ("probs", probs)):
        if matrix.ndim != 2 or not matrix.size:
            raise InputError(f"{name} must be a matrix with a row for each sample, but has shape {matrix.shape}")
    raw_labels = np.full(len(features), UNLABELLED) if labels is None else _to_array(labels, np.float64)
    if raw_labels.ndim != 1 or not len(features) == len(probs) == len(raw_labels):
        shapes = ", ".join(str(array.shape) for array in (features, probs, raw_labels))
        raise InputError(f"features, probs and labels must have shapes (n, d), (n, C) and (n,), but have {shapes}")
    class_count = probs.shape[1]
    if class_count < 2:
        raise InputError("probs must have a column for each class, so at least two, but has one")

    raw_labels = np.nan_to_num(raw_labels, nan=UNLABELLED)
    is_known_label = np.isin(raw_labels, range(UNLABELLED, class_count))
    rows = Rows(features, probs, np.where(is_known_label, raw_labels, class_count).astype(np.int64))
    statuses = np.concatenate(map_blocks(lambda block: validate_rows(rows[block]), len(rows)))

    invalid_count = np.count_nonzero(statuses != Status.OK)
    exceeds_limit = invalid_count > (get_invalid_row_limit(len(rows)) if allow_invalid else 0)
    is_fatal = statuses != Status.OK if exceeds_limit else statuses == Status.UNKNOWN_LABEL
    if is_fatal.any():
        row = int(is_fatal.argmax())
        message = _describe_invalid_row(Status(statuses[row]), row, features[row], probs[row], raw_labels[row])
        raise InputError(message + (f" ({invalid_count:,} rows are invalid in total)" if invalid_count > 1 else ""))
    return rows, statuses


def _to_array(values: Any, dtype: type) -> np.ndarray:
    if hasattr(values, "detach"):  # A torch tensor, on any device.
        values = values.detach().cpu().float()
    with np.errstate(over="ignore"):
        return np.require(values, dtype, ["C", "A", "E"])


def _describe_invalid_row(status: Status, row: int, features: np.ndarray, probs: np.ndarray, label: float) -> str:
    if status == Status.NON_FINITE_FEATURES:
        column = np.argmin(abs(features) <= MAX_FEATURE_MAGNITUDE)
        location = f"features, row {row}, column {column}"
        return f"{location}: {features[column]:g} is not a number within ±{MAX_FEATURE_MAGNITUDE:g}"
    if status == Status.ZERO_FEATURES:
        return f"features, row {row}: every value is 0, so cosine similarity is undefined"
    if status == Status.UNKNOWN_LABEL:
        return f"labels, row {row}: {label:g} is not a class from 0 to {len(probs) - 1}"
    is_probability = (probs >= 0) & (probs <= 1)
    if not is_probability.all():
        column = is_probability.argmin()
        hint = "; if these are logits, give them as logits" if np.isfinite(probs).all() else ""
        return f"probs, row {row}, column {column}: {probs[column]:g} is not a probability{hint}"
    return f"probs, row {row}: sums to {probs.sum():g}, not 1; multi-label outputs are not supported"
