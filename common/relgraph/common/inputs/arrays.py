"""Parsing of numeric matrices and of scalar columns, from any container that `containers` can convert.

The parameter `role` is the name of the input in error messages, such as "features" or "ids".
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.cells import (
    FLOAT_LITERALS,
    SPARSE_VECTOR_PATTERN,
    VECTOR_START_PATTERN,
    NumberParser,
    format_cell,
    parse_vector_repr,
)
from relgraph.common.inputs.containers import Table, is_arrow_array, is_pandas_object, to_array, to_headers, to_table

FLOAT32 = np.dtype("<f4")
NUMERIC_DTYPE_KINDS = "biuf"
TEXT_OR_OBJECT_DTYPE_KINDS = "OUST"
SCALAR_TYPES = frozenset({str, int, float, bool, bytes, type(None)})
SPARK_VECTOR_FIELDS = frozenset({"type", "values"})
CONVERSION_ERRORS = (TypeError, ValueError, RuntimeError, OverflowError)
TRANSPOSE_BLOCK_ROW_COUNT = 4096
"""Columns are transposed into rows block by block, which is fast while a block fits in the CPU cache."""
POOLING_ADVICE = "pool or flatten them, or concatenate them if they are batches"

max_value_count: ContextVar[float] = ContextVar("max_value_count", default=inf)
"""The size limit of one matrix. A server sets it, because sparse or missing rows expand from very little text."""


class MultipleValuesError(BadRequest):
    """A row has several values where one is expected."""


class Matrix(NamedTuple):
    values: np.ndarray
    """(n, k) float32. A missing value is NaN."""
    headers: Sequence[str] = ()
    """The column names, or empty if the input has none."""


def parse_matrix(values: Any, role: str, *, vector_is_row: bool = False) -> Matrix:
    """Parse a matrix, dropping extra axes of length 1, as in the shape (n, d, 1, 1).

    A 1-d input becomes one column, or one row if `vector_is_row`.
    """
    if isinstance(values, Matrix):
        return values
    with np.errstate(over="ignore"):
        numbers, headers = _parse_numbers(values, role)
        numbers = numbers.astype(FLOAT32, copy=False)
    if numbers.ndim < 2:
        headers = _get_series_headers(values, numbers, vector_is_row) or headers
        return Matrix(numbers.reshape(1, -1) if vector_is_row else numbers.reshape(-1, 1), headers)
    if sum(size > 1 for size in numbers.shape[1:]) > 1:
        raise BadRequest(f"{role} must have one vector for each row, but have shape {numbers.shape}; {POOLING_ADVICE}")
    return Matrix(numbers.reshape(len(numbers), prod(numbers.shape[1:])), headers)


def parse_column(values: Any, role: str) -> np.ndarray:
    """Return (n,) scalars of any type. A one-element list counts as its element, and an empty list as missing."""
    table = to_table(values)
    if table is not None:
        if len(table.columns) > 1:
            raise MultipleValuesError(f"{role} must have one value for each row, but have {len(table.columns)} columns")
        return parse_column(table.columns[0], role)
    if hasattr(type(values), "to_list") and "Int" in str(getattr(values, "dtype", "")):
        values = values.to_list()  # As an array, nullable integers would become floats and lose digits.
    cells = to_array(values)
    if cells.ndim > 1:
        if cells.size == 0:
            return np.full(len(cells), None)
        if cells.size != len(cells):
            raise MultipleValuesError(f"{role} must have one value for each row, but have shape {cells.shape}")
    cells = cells.reshape(-1)
    if cells.dtype != object or SCALAR_TYPES.issuperset(map(type, cells)):
        return cells
    return to_array([_extract_scalar(cell, role) for cell in cells])


def parse_strings(values: Any, role: str) -> list[str]:
    """Parse a column, and format each value with `format_cell`."""
    cells = parse_column(values, role)
    format_value = str if cells.dtype.kind in "iuU" else format_cell
    return list(map(format_value, to_python_values(cells)))


def to_python_values(values: np.ndarray) -> list[Any]:
    """Like `tolist`, except that nanosecond timestamps become datetimes rather than integers."""
    if values.dtype.kind == "M":
        values = values.astype("M8[us]")
    return values.tolist()


def _get_series_headers(series: Any, numbers: np.ndarray, is_row: bool) -> list[str]:
    """Return the index of a pandas Series that is one row, or the name of any series that is one column."""
    if is_row and is_pandas_object(series) and len(numbers) > 1:
        return to_headers(list(series.index))
    name = getattr(series, "name", None)
    if isinstance(name, str) and name and (len(numbers) == 1 or not is_row):
        return [name]
    return []


def _extract_scalar(cell: Any, role: str) -> Any:
    if isinstance(cell, str | bytes) or not hasattr(cell, "__len__"):
        return cell
    if not isinstance(cell, Mapping | set):
        elements = to_array(cell)
        if elements.size == 0:
            return None
        if elements.size == 1:
            return _extract_scalar(elements.item(), role)
    raise MultipleValuesError(
        f"{role} must have one value for each row, but a row has a {type(cell).__name__} of several values"
    )


def _parse_numbers(values: Any, role: str, axis_name: str = "row") -> Matrix:
    """Return an array of any shape and numeric dtype. `axis_name` is what error messages call the first axis."""
    if type(values) is np.ndarray and values.dtype.kind in NUMERIC_DTYPE_KINDS:
        return Matrix(values)
    if _is_numeric_data_frame(values):
        return Matrix(values.to_numpy(FLOAT32, na_value=np.nan), to_headers(list(values)))
    table = to_table(values)
    if table is not None:
        return _parse_table(table, role)
    numbers = _try_native_conversion(values)
    if numbers is not None:
        return Matrix(numbers)
    cells = to_array(values)
    if cells.dtype.kind not in TEXT_OR_OBJECT_DTYPE_KINDS or cells.ndim == 0:
        type_name = cells.dtype if cells.ndim else type(values).__name__
        raise BadRequest(f"{role} must be an array, a table or a list of numbers, but are of type {type_name}")
    if cells.ndim > 1:
        columns = list(cells.reshape(len(cells), -1).T)
        return _parse_table(Table([], columns), role)
    first_value = next((cell for cell in cells if not _is_missing(cell)), None)
    if isinstance(first_value, Mapping) and not _is_spark_vector(first_value):
        return _parse_numbers(split_records(cells, role), role)
    if _is_vector(first_value):
        return Matrix(_stack_vectors(cells, role))
    single_column = _stack_columns(Table([], [cells]), [None], role, axis_name)
    return Matrix(single_column[:, 0])


def _try_native_conversion(values: Any) -> np.ndarray | None:
    """Let numpy or Arrow convert the values to numbers, which is far faster than parsing. Return None if they fail."""
    with suppress(*CONVERSION_ERRORS):
        if is_arrow_array(values) and str(values.type).endswith("string"):
            return to_array(values.cast("float32"))
    cells = to_array(values)
    if cells.dtype.kind in NUMERIC_DTYPE_KINDS:
        return cells
    with suppress(*CONVERSION_ERRORS):
        if cells.dtype.kind == "V":  # The bfloat16 of JAX and TensorFlow.
            return cells.astype(FLOAT32)
        if cells.dtype.kind in TEXT_OR_OBJECT_DTYPE_KINDS and cells.ndim > 0:
            has_tensors = any(hasattr(cell, "detach") for cell in cells.flat[:1])
            return None if has_tensors else np.array(cells.tolist(), FLOAT32)
    return None


def split_records(cells: np.ndarray, role: str) -> dict[Any, list[Any]]:
    """Convert one dict for each row to a list for each column. An absent key is a missing value."""
    records = [cell if isinstance(cell, Mapping) else {} for cell in cells]
    names = dict.fromkeys(name for record in records for name in record)
    _check_value_count(len(records) * len(names), role)
    return {name: [record.get(name) for record in records] for name in names}


def _parse_table(table: Table, role: str) -> Matrix:
    if len(table.columns) != 1:
        numeric_columns = list(map(_try_native_conversion, table.columns))
        return Matrix(_stack_columns(table, numeric_columns, role), table.headers)
    matrix = _parse_numbers(table.columns[0], role)
    if matrix.values.ndim > 1:  # The column holds a vector in each row, so its header names no feature.
        return matrix
    return Matrix(matrix.values.reshape(-1, 1), table.headers)


def _stack_columns(
    table: Table, numeric_columns: Sequence[np.ndarray | None], role: str, axis_name: str = "row"
) -> np.ndarray:
    """Return (n, k) float32. A column whose entry in `numeric_columns` is None is parsed as text."""

    def format_location(column_suffix: str, index: int) -> str:
        return f"{role}, {axis_name} {index}{column_suffix}"

    parser = NumberParser()
    columns: list[np.ndarray] = []
    for column_index, (values, numbers) in enumerate(zip(table.columns, numeric_columns, strict=True)):
        header = table.headers[column_index] if table.headers else column_index
        column_suffix = f", column {header!r}" if len(table.columns) > 1 else ""
        column_role = role + column_suffix
        if numbers is None:
            numbers = parser.parse_column(parse_strings(values, column_role), partial(format_location, column_suffix))
        column = parse_column(numbers, column_role)
        if columns and len(column) != len(columns[0]):
            raise BadRequest(f"{column_role}: has {len(column)} rows, but the first column has {len(columns[0])}")
        columns.append(column)
    parser.check_decimal_separator(lambda: any(map(_has_decimal_point, table.columns)))

    matrix = np.empty((len(columns[0]), len(columns)), FLOAT32)
    for start in range(0, len(matrix), TRANSPOSE_BLOCK_ROW_COUNT):
        block = slice(start, start + TRANSPOSE_BLOCK_ROW_COUNT)
        matrix[block] = np.array([column[block] for column in columns]).T
    return matrix


def _stack_vectors(cells: np.ndarray, role: str) -> np.ndarray:
    """Return (n, k) float32. A missing or empty vector becomes a row of NaN, which scoring reports as invalid."""
    matrix = None
    for row_index, cell in enumerate(cells):
        if _is_missing(cell):
            continue
        location = f"{role}, row {row_index}"
        vector = _parse_vector(cell, location)
        if len(vector) == 0:
            continue
        if matrix is None:
            _check_value_count(len(cells) * len(vector), role)
            matrix = np.full((len(cells), len(vector)), np.nan, FLOAT32)
        if len(vector) != matrix.shape[1]:
            raise BadRequest(
                f"{location}: has {len(vector)} values, but earlier rows have {matrix.shape[1]}; "
                "all rows must have the same length"
            )
        matrix[row_index] = vector
    return np.empty((len(cells), 0), FLOAT32) if matrix is None else matrix


def _parse_vector(cell: Any, location: str) -> np.ndarray:
    if isinstance(cell, str):
        sparse_match = SPARSE_VECTOR_PATTERN.fullmatch(cell)
        if sparse_match is None:
            return parse_vector_repr(cell, location)
        indices = parse_vector_repr(sparse_match["indices"], location)
        values = parse_vector_repr(sparse_match["values"], location)
        return _to_dense_vector(int(sparse_match["size"]), indices, values, location)
    if _is_spark_vector(cell):
        values = _parse_vector(cell["values"], location)
        if not isinstance(cell["type"], int | float | np.number | None):
            raise BadRequest(f"{location}: a Spark vector's type must be 0 (sparse) or 1 (dense)")
        is_dense = bool(cell["type"])
        return values if is_dense else _to_dense_vector(cell.get("size"), cell.get("indices"), values, location)
    numbers = _parse_numbers(cell, location, "column").values
    if sum(size > 1 for size in numbers.shape) > 1:
        raise BadRequest(f"{location}: has several vectors, of shape {numbers.shape}; {POOLING_ADVICE}")
    return numbers.reshape(-1)


def _to_dense_vector(size: Any, indices: Any, values: np.ndarray, location: str) -> np.ndarray:
    try:
        _check_value_count(int(size), location)
        vector = np.zeros(int(size), FLOAT32)
        vector[np.array(indices, np.int64)] = values
    except BadRequest:  # It is a ValueError too, and already has the right message.
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise BadRequest(f"{location}: the sparse vector's size, indices and values are inconsistent") from error
    return vector


def _check_value_count(value_count: int, location: str) -> None:
    limit = max_value_count.get()
    if value_count > limit:
        raise BadRequest(f"{location}: {value_count:,} values are more than the limit of {limit:,} for one request")


def _has_decimal_point(values: Any) -> bool:
    cells = to_array(values)
    return cells.dtype.kind in "OUT" and any(isinstance(cell, str) and "." in cell for cell in cells.flat)


def _is_numeric_data_frame(values: Any) -> bool:
    return is_pandas_object(values) and values.ndim == 2 and all(dtype.kind in "iuf" for dtype in set(values.dtypes))


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return FLOAT_LITERALS.get(cell.strip()) == "nan"
    return not hasattr(cell, "__len__") and not hasattr(cell, "shape") and not format_cell(cell)


def _is_vector(cell: Any) -> bool:
    if isinstance(cell, str | bytes):
        return isinstance(cell, str) and bool(VECTOR_START_PATTERN.match(cell))
    return getattr(cell, "ndim", hasattr(cell, "__len__")) > 0


def _is_spark_vector(cell: Any) -> bool:
    return isinstance(cell, Mapping) and cell.keys() >= SPARK_VECTOR_FIELDS
