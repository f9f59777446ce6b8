"""Features that a float32 matrix cannot hold: tables with text, category or date columns, or with large integers.

This module only splits the input into columns of numbers and columns of text. The store's schema gives them a meaning.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.arrays import (
    FLOAT32,
    NUMERIC_DTYPE_KINDS,
    Matrix,
    parse_column,
    parse_matrix,
    split_records,
)
from relgraph.common.inputs.cells import (
    FLOAT_LITERALS,
    VECTOR_START_PATTERN,
    NotANumberError,
    NumberParser,
    format_cell,
    has_ambiguous_digits,
    is_number,
    is_placeholder,
)
from relgraph.common.inputs.containers import Table, is_arrow_array, is_pandas_object, to_array, to_headers, to_table
from relgraph.common.inputs.headers import match_feature_columns, match_names, parse_numeric_suffixes

MAX_EXACT_FLOAT32_INTEGER = 1 << 24
MAX_FLOAT64_COLUMN_COUNT = 256
"""A wider numeric matrix is taken for an embedding, which needs no more than float32."""
CATEGORY_DTYPE_PATTERN = re.compile(r"category|dictionary|Categorical|Enum")
"""The names of the categorical types of pandas, Arrow and Polars."""
FORMAT_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class TextColumn:
    """A dictionary-encoded column. A missing value is the empty string, and a date is in ISO 8601 form."""

    texts: Sequence[str]
    codes: np.ndarray
    """(n,) each row's index into `texts`."""

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        used_codes, codes = np.unique(self.codes[index], return_inverse=True)
        return type(self)([self.texts[code] for code in used_codes.tolist()], codes)


type Column = np.ndarray | TextColumn
"""An array is (n,) float64, with NaN for a missing value."""


@dataclass(frozen=True)
class FeatureTable:
    """Columns of equal length. There is at least one."""

    columns: Sequence[Column]

    @classmethod
    def from_features(cls, features: Features) -> FeatureTable:
        if isinstance(features, FeatureTable):
            return features
        return cls(list(np.ascontiguousarray(features.T, np.float64)))

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return type(self)([column[index] for column in self.columns])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.columns)

    @property
    def nbytes(self) -> int:
        return 8 * len(self) * len(self.columns) + sum(sum(map(len, column.texts)) for column in self._text_columns)

    @property
    def max_row_bytes(self) -> int:
        longest_texts = (max(column.texts, key=len, default="") for column in self._text_columns)
        return 8 * len(self.columns) + sum(len(text.encode()) for text in longest_texts)

    @property
    def _text_columns(self) -> list[TextColumn]:
        return [column for column in self.columns if isinstance(column, TextColumn)]

    @np.errstate(over="ignore")
    def to_matrix(self, names: Sequence[str] = ()) -> np.ndarray:
        """Return (n, k) float32. Text that is not a number raises an error, which refers to the columns' `names`."""
        columns = [to_numbers(column, names[index] if names else index) for index, column in enumerate(self.columns)]
        return np.stack(columns, axis=1, dtype=FLOAT32)


type Features = np.ndarray | FeatureTable
"""An array is (n, k) float32."""


def parse_features(values: Any, *, vector_is_row: bool = False) -> tuple[Features, Sequence[str]]:
    """Return the features and their headers. They are a matrix wherever that loses nothing."""
    if isinstance(values, NamedFeatures):
        return values.features, values.headers
    if _has_category_columns(values):
        return _parse_table(values, vector_is_row)
    try:
        matrix = parse_matrix(values, "features", vector_is_row=vector_is_row)
    except NotANumberError:
        table, headers = _parse_table(values, vector_is_row)
        if _is_embedding_with_typo(table, headers):
            raise
        return table, headers
    if _has_lost_digits(values, matrix):
        with suppress(BadRequest):  # Each row is a vector in a form that only a matrix can have.
            table, headers = _parse_table(values, vector_is_row)
            if table.shape == matrix.values.shape:
                return table, headers
    return matrix


@dataclass(frozen=True)
class NamedFeatures:
    """Features that have been parsed already, which `parse_features` passes through."""

    features: Features
    headers: Sequence[str]


def reorder_columns(
    features: Features, headers: Sequence[str], names: Sequence[str], optional_names: Collection[str] = ()
) -> Features:
    """Put the columns in the order of the training data's `names`. An absent optional column gets missing values."""
    if headers and optional_names and tuple(headers) != tuple(names):
        header_indices = match_names(names, headers)
        absent_names = [
            name for name, index in zip(names, header_indices, strict=True) if index is None and name in optional_names
        ]
        if absent_names and len(headers) < len(names):
            missing_values = [np.full(len(features), np.nan)] * len(absent_names)
            features = FeatureTable([*FeatureTable.from_features(features).columns, *missing_values])
            headers = [*headers, *absent_names]
    column_indices = match_feature_columns(tuple(headers), tuple(names))
    if not column_indices:
        return features
    if isinstance(features, FeatureTable):
        return FeatureTable([features.columns[index] for index in column_indices])
    return features.take(column_indices, 1)


def to_numbers(column: Column, name: str | int) -> np.ndarray:
    """Return (n,) float64. Text that is not a number raises an error."""
    if isinstance(column, np.ndarray):
        return column
    parser = NumberParser()
    texts = ["" if is_placeholder(text) else text for text in column.texts]
    numbers = parser.parse_column(texts, lambda _: f"features, column {name!r}")
    parser.check_decimal_separator(lambda: any("." in text for text in texts))
    return numbers[column.codes]


def mark_missing(column: Column) -> np.ndarray:
    """Return an (n,) mask."""
    if isinstance(column, np.ndarray):
        return np.isnan(column)
    return np.array([FLOAT_LITERALS.get(text) == "nan" for text in column.texts], bool)[column.codes]


def _has_category_columns(values: Any) -> bool:
    if type(values) is np.ndarray:
        return False
    if is_pandas_object(values) and values.ndim == 2:  # Splitting a wide data frame into columns is slow.
        return any(map(_is_category_dtype, set(values.dtypes)))
    table = to_table(values)
    return table is not None and any(map(_is_category_column, table.columns))


def _is_category_column(column: Any) -> bool:
    return _is_category_dtype(column.type if is_arrow_array(column) else getattr(column, "dtype", None))


def _is_category_dtype(dtype: object) -> bool:
    return CATEGORY_DTYPE_PATTERN.match(str(dtype)) is not None


def _has_lost_digits(values: Any, matrix: Matrix) -> bool:
    if matrix.values is values or matrix.values.shape[1] > MAX_FLOAT64_COLUMN_COUNT:
        return False
    is_float32 = str(getattr(values, "dtype", "")).endswith("float32")
    return not is_float32 and bool((abs(matrix.values) > MAX_EXACT_FLOAT32_INTEGER).any())


def _is_embedding_with_typo(table: FeatureTable, headers: Sequence[str]) -> bool:
    """Whether the columns have no meaningful names, and each one holds vectors or mostly numbers."""
    text_columns = [column for column in table.columns if isinstance(column, TextColumn)]
    if len(table.columns) == 1 and any(map(VECTOR_START_PATTERN.match, text_columns[0].texts if text_columns else ())):
        return True
    if headers and not parse_numeric_suffixes(headers):
        return False
    numeric_fractions = (np.array(list(map(is_number, column.texts)))[column.codes].mean() for column in text_columns)
    return all(fraction >= 0.5 for fraction in numeric_fractions)


def _parse_table(values: Any, vector_is_row: bool) -> tuple[FeatureTable, Sequence[str]]:
    headers, raw_columns = _split_columns(values, vector_is_row)
    columns: list[Column] = []
    for index, raw_column in enumerate(raw_columns):
        role = f"features, column {headers[index] if headers else index!r}"
        columns.append(_parse_table_column(raw_column, role))
        if len(columns[-1]) != len(columns[0]):
            raise BadRequest(f"{role}: has {len(columns[-1])} rows, but the first column has {len(columns[0])}")
    untyped_columns = {
        index: column
        for index, column in enumerate(columns)
        if isinstance(column, TextColumn) and not _is_category_column(raw_columns[index])
    }
    for index, numbers in _convert_numeric_text(untyped_columns).items():
        columns[index] = numbers
    return FeatureTable(columns), headers


def _split_columns(values: Any, vector_is_row: bool) -> Table:
    table = to_table(values)
    if table is not None:
        return table
    cells = to_array(values)
    if cells.ndim == 1 and any(isinstance(cell, Mapping) for cell in cells):
        return _split_columns(split_records(cells, "features"), vector_is_row)
    if cells.ndim == 1 and any(isinstance(cell, list | tuple | np.ndarray) for cell in cells):
        rows = list(map(to_array, cells))
        if len({row.shape for row in rows}) > 1:
            raise BadRequest("features: all rows must have the same length")
        cells = np.stack(rows)
    if cells.ndim > 1:
        return Table([], list(cells.reshape(len(cells), -1).T))
    if not vector_is_row:
        return Table([], [cells])
    headers = to_headers(list(values.index)) if is_pandas_object(values) else []
    return Table(headers, list(cells.reshape(-1, 1)))


def _parse_table_column(values: Any, role: str) -> Column:
    if is_arrow_array(values) and str(values.type).endswith("string"):
        with suppress(ValueError):  # Arrow converts plain numbers far faster than Python.
            numbers = values.cast("float64")
            if not has_ambiguous_digits(values[:FORMAT_SAMPLE_ROWS].drop_null().to_pylist()):
                values = numbers
    cells = parse_column(values, role)
    if cells.dtype.kind == "m":
        return cells / np.timedelta64(1, "s")
    if cells.dtype.kind == "M":
        dates, codes = np.unique(cells, return_inverse=True)
        texts = np.where(np.isnat(dates), "", np.datetime_as_string(dates, "auto"))
        return TextColumn(texts.tolist(), codes)
    if cells.dtype.kind in NUMERIC_DTYPE_KINDS and not _is_category_column(values):
        return np.ascontiguousarray(cells, np.float64)
    return _encode_text_column(cells.tolist())


def _encode_text_column(cell_list: list[Any]) -> TextColumn:
    code_by_cell = {cell: code for code, cell in enumerate(dict.fromkeys(cell_list))}
    cell_codes = np.fromiter(map(code_by_cell.__getitem__, cell_list), np.int64, len(cell_list))
    # Cells that are not equal, such as two NaN objects, can have the same text.
    code_by_text: dict[str, int] = {}
    text_codes = [code_by_text.setdefault(format_cell(cell).strip(), len(code_by_text)) for cell in code_by_cell]
    return TextColumn(list(code_by_text), np.array(text_codes, np.int64)[cell_codes])


def _convert_numeric_text(columns: Mapping[int, TextColumn]) -> dict[int, np.ndarray]:
    """Return the numbers of the columns that hold nothing else."""
    numeric_columns = {
        index: column
        for index, column in columns.items()
        if all(map(is_number, column.texts)) and not has_ambiguous_digits(column.texts)
    }
    parser = NumberParser()
    numbers = {index: parser.parse_column(column.texts, str)[column.codes] for index, column in numeric_columns.items()}
    try:
        parser.check_decimal_separator(lambda: any("." in "".join(column.texts) for column in numeric_columns.values()))
    except NotANumberError:  # The commas may be thousands separators, so their columns remain text.
        return {index: values for index, values in numbers.items() if "," not in "".join(columns[index].texts)}
    return numbers
