"""Conversion of containers (numpy, torch, pandas, Polars, Arrow, scipy, Spark, lists) to numpy arrays and columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from relgraph.common.errors import BadRequest

NULL_PRESERVING_ARROW_TYPES = ("float", "double", "halffloat", "string", "large_string")
"""Arrow's `to_numpy` preserves nulls in these. It casts nullable integers to float, and fills in null categories."""


class Table(NamedTuple):
    headers: list[str]
    """Empty if the columns are only numbered from 0, which is the default in pandas."""
    columns: list[Any]


def to_array(values: Any) -> np.ndarray:
    """Convert without copying where possible. A list or tuple becomes a 1-d object array of its elements."""
    if type(values) is np.ndarray:
        return values
    if isinstance(values, list | tuple):
        # np.array would convert a NaN in a list of strings to the string "nan".
        return np.fromiter(values, object, len(values))
    try:
        return _convert_container(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadRequest(f"a {type(values).__name__} cannot be converted to an array: {error}") from error


def to_table(values: Any) -> Table | None:
    """Split a data frame, Arrow table, dict or structured array into columns. Return None for any other type."""
    if isinstance(values, np.ndarray):
        named_columns = [(name, values[name]) for name in values.dtype.names or ()]
    elif hasattr(type(values), "itercolumns"):  # Arrow table
        named_columns = list(zip(values.column_names, values.itercolumns(), strict=True))
    elif isinstance(values, Mapping) or (is_pandas_object(values) and values.ndim == 2):
        named_columns = list(values.items())
    elif hasattr(type(values), "get_columns"):  # Polars data frame
        named_columns = [(column.name, column) for column in values.get_columns()]
    elif hasattr(getattr(values, "dtype", None), "to_schema"):  # Polars struct column
        return to_table(values.struct.unnest())
    else:
        return None
    if not named_columns:
        return None
    headers = to_headers([name for name, _ in named_columns])
    return Table(headers, [column for _, column in named_columns])


def to_headers(column_names: list[Any]) -> list[str]:
    """Return the names as strings, or an empty list if they are just the indices 0, 1, 2, ..."""
    if column_names == list(range(len(column_names))):
        return []
    return list(map(str, column_names))


def is_pandas_object(values: Any) -> bool:
    return hasattr(type(values), "iloc")


def is_arrow_array(values: Any) -> bool:
    return hasattr(type(values), "to_pylist") and hasattr(type(values), "type")


def _convert_container(values: Any) -> np.ndarray:
    if hasattr(type(values), "detach"):  # torch tensor, on any device
        tensor = values.detach().cpu().to_dense()
        if tensor.is_floating_point() and tensor.element_size() < 4:  # numpy has no bfloat16 or float8.
            tensor = tensor.float()
        return tensor.numpy()
    if hasattr(type(values), "toarray"):  # scipy sparse matrix
        return values.astype(np.float32).toarray()
    if hasattr(type(values), "toArray"):  # Spark vector
        return values.toArray()
    if hasattr(type(values), "filled"):  # numpy masked array
        missing_value = np.array(np.nan if values.dtype.kind == "f" else None)
        return np.where(values.mask, missing_value, values.data)
    if is_arrow_array(values):
        return _convert_arrow_array(values)
    return np.asarray(values)


def _convert_arrow_array(values: Any) -> np.ndarray:
    chunks = [_convert_arrow_chunk(chunk) for chunk in getattr(values, "chunks", [values])]
    if not chunks:
        return np.empty(0)
    if len(chunks) == 1:  # np.concatenate would copy it.
        return chunks[0]
    if len({chunk.dtype for chunk in chunks}) > 1:
        chunks = [chunk.astype(object) for chunk in chunks]
    return np.concatenate(chunks)


def _convert_arrow_chunk(chunk: Any) -> np.ndarray:
    if hasattr(chunk, "storage") and chunk.storage.type.num_fields:  # An extension type, such as a tensor column.
        chunk = chunk.storage
    type_name = str(chunk.type)
    is_integer_without_nulls = type_name.startswith(("int", "uint", "bool")) and not chunk.null_count
    is_nested = chunk.type.num_fields > 0
    if is_integer_without_nulls or is_nested or type_name.startswith(NULL_PRESERVING_ARROW_TYPES):
        return chunk.to_numpy(zero_copy_only=False)
    return to_array(chunk.to_pylist())
