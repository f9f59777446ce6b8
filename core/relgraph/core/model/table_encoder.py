"""The encoding of a table's columns as features with a common scale. `fitting.table_encoder` fits it."""

import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np

from relgraph.common.inputs.cells import FLOAT_LITERALS, format_cell
from relgraph.common.inputs.dates import DateOrder, parse_dates
from relgraph.common.inputs.tables import Column, Features, FeatureTable, TextColumn, to_numbers
from relgraph.core.runtime.jit import DoubleVector, MutableMatrixView, jit

EXTRAPOLATION_SCALE = 3.0
"""Beyond the knots a value grows linearly for about this many standard deviations, and then logarithmically."""
MISSING_DIGEST = 0
"""The digest of the empty string."""


class ColumnType(StrEnum):
    NUMERIC = "numeric"
    CATEGORICAL = "categorical"
    DATE = "date"
    IGNORED = "ignored"


class TableKind(StrEnum):
    """It determines which rows are duplicates."""

    DISCRETE = "discrete table"
    """None are, because different samples are often equal by chance."""
    MIXED = "table"
    """Equal rows are."""
    CONTINUOUS = "continuous table"
    """Near-duplicates are too, as in an embedding, because repeated measurements of one sample differ by noise."""


@dataclass(frozen=True)
class NumberEncoder:
    """A monotonic, piecewise linear map to about zero mean and unit variance. It may add an indicator feature."""

    knots: np.ndarray
    knot_outputs: np.ndarray
    """Both are (k,) float64 and strictly ascending, with k >= 2."""
    sentinels: np.ndarray
    """The values that stand for a missing one, such as -999."""
    allows_missing: bool

    @property
    def width(self) -> int:
        return 2 if self.allows_missing or len(self.sentinels) else 1

    def write_features(self, values: np.ndarray, output: np.ndarray) -> None:
        _write_numbers(values, self.knots, self.knot_outputs, self.sentinels, self.allows_missing, output)


@jit
def _write_numbers(
    values: DoubleVector,
    knots: DoubleVector,
    knot_outputs: DoubleVector,
    sentinels: DoubleVector,
    allows_missing: bool,
    output: MutableMatrixView,
) -> None:
    """`output` starts as zeros. A missing value that is not allowed stays NaN, which makes its row invalid."""
    for row, value in enumerate(values):
        is_missing = allows_missing and np.isnan(value)
        for sentinel in sentinels:
            is_missing |= np.float32(value) == np.float32(sentinel)
        if is_missing:
            output[row, 1] = 1
            continue
        right = 1
        while right < len(knots) - 1 and knots[right] < value:
            right += 1
        slope = (knot_outputs[right] - knot_outputs[right - 1]) / (knots[right] - knots[right - 1])
        encoded = knot_outputs[right - 1] + slope * (value - knots[right - 1])
        if not knots[0] <= value <= knots[-1]:
            bound = knot_outputs[0] if value < knots[0] else knot_outputs[-1]
            encoded = bound + EXTRAPOLATION_SCALE * np.arcsinh((encoded - bound) / EXTRAPOLATION_SCALE)
        output[row, 0] = encoded


@dataclass(frozen=True)
class CategoryEncoder:
    """One-hot features for the frequent categories but the first, which is all zeros.

    All other categories share one indicator feature, and differ only in a second one that holds their hash. Categories
    are kept as digests, so that a store does not contain users' text.
    """

    frequent_digests: np.ndarray
    rare_digests: np.ndarray
    """Both are int64. A missing value is a category if the training data had one."""
    unseen_distance: float
    """How far a category that the training data lacks is moved from all those that it has."""

    @property
    def width(self) -> int:
        return max(1, len(self.frequent_digests) - 1 + 2 * bool(len(self.rare_digests)))

    def write_features(self, column: Column, output: np.ndarray) -> None:
        digests, codes = digest_categories(column)
        vectors = np.zeros((len(digests), self.width), np.float32)
        for vector, digest in zip(vectors, digests, strict=True):
            if digest in self._frequent_ranks:
                if rank := self._frequent_ranks[digest]:
                    vector[rank - 1] = 1
                continue
            if len(self.rare_digests):
                vector[-2:] = 1, digest / 2**31 - 1
            if digest not in self._rare_digest_set:
                vector -= np.nan if digest == MISSING_DIGEST else self.unseen_distance / self.width**0.5
        output[:] = vectors[codes]

    @cached_property
    def _frequent_ranks(self) -> dict[int, int]:
        return {digest: rank for rank, digest in enumerate(self.frequent_digests.tolist())}

    @cached_property
    def _rare_digest_set(self) -> set[int]:
        return set(self.rare_digests.tolist())


def digest_categories(column: Column) -> tuple[list[int], np.ndarray]:
    """Return a list of digests, and (n,) each row's index into it."""
    if isinstance(column, TextColumn):
        return [zlib.crc32(_normalize_category(text).encode()) for text in column.texts], column.codes
    numbers, codes = _factorize_numbers(column)
    return [zlib.crc32(_format_number(number).encode()) for number in numbers], codes


def _factorize_numbers(values: np.ndarray) -> tuple[list[float], np.ndarray]:
    if len(values) == 1:
        return values.tolist(), np.zeros(1, np.int64)
    numbers, codes = np.unique(values, return_inverse=True)
    return numbers.tolist(), codes


def _normalize_category(text: str) -> str:
    """Remove the differences that saving or typing a file creates: letter case, spaces, and "3" against "3.0"."""
    text = text.strip()
    try:
        return _format_number(float(FLOAT_LITERALS.get(text, text)))
    except ValueError:
        return unicodedata.normalize("NFC", text).casefold()


def _format_number(number: float) -> str:
    """A fraction is rounded, because it may have been sent as a float32."""
    return format_cell(number) if number.is_integer() or np.isnan(number) else f"{number:.6g}"


@dataclass(frozen=True)
class TableColumn:
    name: str | int
    """Its header, or its index if the table has none."""
    type: ColumnType
    reason: str = ""
    """Why the column is ignored."""
    date_order: DateOrder | None = None
    number_encoder: NumberEncoder | None = None
    category_encoder: CategoryEncoder | None = None

    @property
    def width(self) -> int:
        encoder = self.number_encoder or self.category_encoder
        return encoder.width if encoder else 0

    def parse_numbers(self, column: Column) -> np.ndarray:
        """Return the (n,) values of a numeric column, or the day numbers of a date column."""
        if self.type != ColumnType.DATE:
            return to_numbers(column, self.name)
        if isinstance(column, np.ndarray):  # Such as 20200131.
            numbers, codes = _factorize_numbers(column)
            column = TextColumn(list(map(format_cell, numbers)), codes)
        return parse_dates(column.texts, self.date_order, f"features, column {self.name!r}")[column.codes]


@dataclass(frozen=True)
class TableEncoder:
    """The encoded features are those of each column in turn, followed by a constant 1.

    The constant gives a row of zeros a direction, so that cosines between rows also reflect their distance.
    """

    columns: Sequence[TableColumn]
    kind: TableKind

    @cached_property
    def column_indices(self) -> np.ndarray:
        """For each encoded feature but the constant, the index of its column."""
        return np.repeat(np.arange(len(self.columns)), [column.width for column in self.columns])

    def get_names(self, column_type: ColumnType) -> list[str]:
        return [str(column.name) for column in self.columns if column.type == column_type]

    def encode_features(self, features: Features) -> np.ndarray:
        """Return (n, d) float32. Raises `BadRequest` if a cell does not have its column's type."""
        table = FeatureTable.from_features(features)
        encoded = np.zeros((len(table), len(self.column_indices) + 1), np.float32)
        encoded[:, -1] = 1
        start = 0
        for column, values in zip(self.columns, table.columns, strict=True):
            output = encoded[:, start : start + column.width]
            start += output.shape[1]
            if column.category_encoder:
                column.category_encoder.write_features(values, output)
            elif column.number_encoder:
                column.number_encoder.write_features(column.parse_numbers(values), output)
        return encoded
