"""Writes result tables as CSV or Parquet."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from relgraph.core.errors import InputError
from relgraph.indexer.files.text_formats import FORMULA_REGEX

NUMBER_REGEX = r"(?i)^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"


def check_destination(path: Path) -> None:
    """Raise if `write_table` would reject `path`, so that a long computation can fail before it starts."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"cannot write {path}: its name must end in .csv or .parquet")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the directory {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the directory {path.parent} is read-only")


def write_table(table: pa.Table, path: Path) -> None:
    """Replace the file atomically, so that a failure leaves the previous file intact."""
    check_destination(path)
    with TemporaryDirectory(prefix=".relgraph-", dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        if path.suffix.lower() == ".parquet":
            pyarrow.parquet.write_table(table, temporary_path)
        else:
            columns = [_format_csv_column(column) for column in table.columns]
            pyarrow.csv.write_csv(pa.table(columns, table.column_names), temporary_path)
        temporary_path.replace(path)


def _format_csv_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type in (pa.string(), pa.large_string()):
        return _escape_formulas(column)
    if column.null_count and (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        return column.cast(pa.string()).fill_null("nan")  # An empty cell does not parse as a float.
    return column


def _escape_formulas(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Prefix each formula with an apostrophe, which is how spreadsheets themselves mark a cell as text."""
    is_number = pc.match_substring_regex(cells, NUMBER_REGEX)
    is_formula = pc.and_not(pc.match_substring_regex(cells, f"^{FORMULA_REGEX}"), is_number)
    if not pc.any(is_formula).as_py():
        return cells
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)
