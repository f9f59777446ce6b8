"""Readers of CSV and JSON, as programs and spreadsheets write them. Arrow decompresses a file by its suffix."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from relgraph.common.inputs.cells import format_cell
from relgraph.core.errors import InputError

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINE_COUNT = 200
"""Enough lines for the table's rows to outnumber any title lines above them."""
BLOCK_SIZE_BYTES = 1 << 24
"""Arrow creates a chunk per column and block, which makes wide tables slow at its default of 1 MB."""
SUMMARY_ROW_REGEX = r"(?i)^((grand |sub)?totals?|sum|average)\s*:?$"
FORMULA_REGEX = r"('*(?:\s*[=+@-]|[\t\r]))"
"""The start of a cell that a spreadsheet may evaluate. Writers escape it with an apostrophe, which `read_csv` removes.

Leading apostrophes are part of the pattern, so that text that already has them survives the round trip.
"""
NON_FINITE_PATTERN = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*)*")|NaN|Infinity')
"""Literals that Python's json module writes, although JSON lacks them. Group 1 matches strings, to skip them."""
NON_FINITE_REPLACEMENTS = {b"NaN": b"null", b"Infinity": b"1e300"}
"""Conversion to float32 turns these back into NaN and infinity."""
JSON_WHITESPACE_PATTERN = re.compile(r"[ \t\r\n]*")
MIN_INEXACT_INTEGER = 2.0**53
"""From here on, a float64 cannot represent every integer."""


@dataclass(frozen=True)
class CsvRow:
    last_line_number: int
    """Counted from 1. A row with quoted newlines spans several lines."""
    delimiter: str
    cells: list[str]

    @property
    def filled_count(self) -> int:
        return sum(map(bool, self.cells))


def read_csv(path: Path) -> pa.Table:
    """Read every cell as trimmed text, since only its role determines whether "007" is a number. Skip empty rows."""
    header = _detect_header(path)

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        is_empty = not row.text.strip(f" \t{header.delimiter}")
        return "skip" if is_empty else "error"

    # An Arrow thread that still references a Python object, such as the handler, aborts the process at exit.
    table = pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(
            use_threads=False, skip_rows=header.last_line_number, column_names=header.cells, block_size=BLOCK_SIZE_BYTES
        ),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter, newlines_in_values=True, invalid_row_handler=handle_invalid_row
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(header.cells, pa.string())),
    )
    columns = [_unescape_formulas(pc.utf8_trim_whitespace(column)) for column in table.columns]
    table = pa.table(columns, header.cells)
    is_filled = reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
    if not pc.all(is_filled).as_py():
        table = table.filter(is_filled)
    _check_no_summary_row(table, path)
    return table


def read_json(path: Path) -> pa.Table:
    """Read JSON Lines, or one JSON array of objects."""
    with pa.input_stream(path) as file:
        text = file.read().decode("utf-8-sig").encode()
    if b"NaN" in text or b"Infinity" in text:
        text = NON_FINITE_PATTERN.sub(lambda match: match[1] or NON_FINITE_REPLACEMENTS[match[0]], text)
    try:
        table = _parse_json_with_arrow(text)
    except (pa.ArrowInvalid, msgspec.DecodeError) as error:
        if "changed from" in str(error):  # A key has two types, which `wrap_read_errors` explains.
            raise
        table = _parse_json_with_python(text.decode())
    if ".json" in path.suffixes and len(table) == 1 and all(field.type.num_fields for field in table.schema):
        raise InputError(f"{path} holds one object; save one for each row, as pandas does with orient='records'")
    return table


def _parse_json_with_arrow(text: bytes) -> pa.Table:
    if re.match(rb"\s*\[", text):  # Arrow reads only a sequence of objects, each of at most 1 MB.
        text = b"\n".join(msgspec.json.decode(text, type=list[msgspec.Raw]))
    with pa.BufferOutputStream() as stream:  # Arrow must own the bytes, for the same reason as in `read_csv`.
        stream.write(text)
        buffer = stream.getvalue()

    def parse_table(schema: pa.Schema | None = None) -> pa.Table:
        read_options = pyarrow.json.ReadOptions(block_size=BLOCK_SIZE_BYTES)
        parse_options = pyarrow.json.ParseOptions(schema, newlines_in_values=True)
        return pyarrow.json.read_json(pa.BufferReader(buffer), read_options, parse_options)

    table = parse_table()
    # Arrow parses text that looks like a date as a timestamp, which would change the string form of an id or a source.
    date_fields = {field.name: pa.string() for field in table.schema if pa.types.is_timestamp(field.type)}
    if date_fields:
        table = parse_table(pa.schema(date_fields)).select(table.column_names)
    return _restore_large_integers(table, text)


def _restore_large_integers(table: pa.Table, text: bytes) -> pa.Table:
    """Replace each column whose integers Arrow has rounded to float64, such as uint64 ids, with exact strings."""
    rounded_names = [name for name in table.column_names if _may_be_rounded(table[name])]
    if not rounded_names:
        return table
    records = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode_lines(text)
    for name in rounded_names:
        values = [msgspec.json.decode(record.get(name, b"null")) for record in records]
        table = table.set_column(table.schema.get_field_index(name), name, _to_string_array(values))
    return table


def _may_be_rounded(column: pa.ChunkedArray) -> bool:
    if column.type != pa.float64():
        return False
    magnitudes = pc.abs(column)
    is_in_range = pc.and_(pc.greater_equal(magnitudes, MIN_INEXACT_INTEGER), pc.less_equal(magnitudes, 2.0**64))
    return bool(pc.any(is_in_range).as_py())


def _parse_json_with_python(text: str) -> pa.Table:
    """Far slower than Arrow, but it reads rows over 1 MB and integers over 64 bits, and locates syntax errors."""
    records = list(_iter_json_records(text))
    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        values = [record.get(name) for record in records]
        has_large_integers = any(type(value) is int and abs(value) >= MIN_INEXACT_INTEGER for value in values)
        columns[name] = _to_string_array(values) if has_large_integers else pa.array(values)
    return pa.table(columns)


def _iter_json_records(text: str) -> Iterator[dict[str, Any]]:
    """Yield the objects of a sequence of objects, or of one array. A `JSONDecodeError` names the line and column."""
    decoder = json.JSONDecoder()
    start = _skip_whitespace(text, 0)
    while start < len(text):
        value, end = decoder.raw_decode(text, start)
        records = value if isinstance(value, list) else [value]
        if not all(isinstance(record, dict) for record in records):
            raise json.JSONDecodeError("Expecting an object for each row", text, start)
        yield from records
        start = _skip_whitespace(text, end)


def _skip_whitespace(text: str, start: int) -> int:
    whitespace = JSON_WHITESPACE_PATTERN.match(text, start)
    return whitespace.end() if whitespace else start


def _to_string_array(values: list[Any]) -> pa.Array:
    return pa.array([None if value is None else format_cell(value) for value in values], pa.string())


def _unescape_formulas(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pc.any(pc.starts_with(cells, "'")).as_py():
        return cells
    return pc.replace_substring_regex(cells, f"^'{FORMULA_REGEX}", r"\1", max_replacements=1)


def _detect_header(path: Path) -> CsvRow:
    csv.field_size_limit(max(csv.field_size_limit(), BLOCK_SIZE_BYTES))  # One cell may hold a long vector.
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig", newline="") as file:
        lines = list(islice(file, HEADER_SEARCH_LINE_COUNT))
    candidates = list(filter(None, (_find_header_row(lines, delimiter) for delimiter in DELIMITERS)))
    if candidates:
        # Decimal commas can make the data rows look comma-separated, but never the header above them.
        return min(candidates, key=lambda header: (header.last_line_number, -len(header.cells)))
    first_line = lines[0].strip() if lines else ""
    if re.fullmatch(r'"?\w+"?', first_line):  # The table has a single column.
        return CsvRow(1, ",", [first_line.strip('"')])
    raise InputError(f"{path} has no header row with names separated by commas, semicolons, tabs or bars")


def _find_header_row(lines: list[str], delimiter: str) -> CsvRow | None:
    """Return the first row that has the most common number of cells and is mostly filled, unlike a title."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [CsvRow(reader.line_num, delimiter, [cell.strip() for cell in cells]) for cells in reader if any(cells)]
    if not rows:
        return None
    [(column_count, _)] = Counter(len(row.cells) for row in rows).most_common(1)
    table_rows = [row for row in rows if len(row.cells) == column_count]
    max_filled_count = max(row.filled_count for row in table_rows)
    return next((row for row in table_rows if row.filled_count > max(1, max_filled_count / 2)), None)


def _check_no_summary_row(table: pa.Table, path: Path) -> None:
    """A spreadsheet's totals would be read as a sample. They are recognized by a keyword that only the last row has."""
    if len(table) < 2:
        return
    first_column = table.column(0)
    first_match_index = pc.index(pc.match_substring_regex(first_column, SUMMARY_ROW_REGEX), True).as_py()
    if first_match_index == len(table) - 1:
        raise InputError(f"{path} ends with a summary row, {first_column[-1].as_py()!r}; delete it")
