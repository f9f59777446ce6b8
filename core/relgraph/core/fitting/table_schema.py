"""Inferring whether features are a table or an embedding, and the type of each of a table's columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs import cells, dates
from relgraph.common.inputs.headers import TOKEN_BOUNDARY_PATTERN, parse_numeric_suffixes
from relgraph.common.inputs.tables import (
    MAX_FLOAT64_COLUMN_COUNT,
    Column,
    Features,
    FeatureTable,
    TextColumn,
    mark_missing,
    to_numbers,
)
from relgraph.core.classes import UNLABELLED
from relgraph.core.errors import InputError
from relgraph.core.fitting.table_encoder import find_sentinels, has_heavy_tail
from relgraph.core.model.table_encoder import ColumnType, TableColumn, digest_categories
from relgraph.core.rows import MAX_FEATURE_MAGNITUDE, MAX_INVALID_FRACTION

SAMPLE_ROWS = 2000
MIN_INFERENCE_ROWS = 50
"""Fewer rows say too little about a column's distribution."""
MIN_EMBEDDING_WIDTH = 4
MAX_NARROW_WIDTH = 32
"""Up to this width, one column that no embedding would have makes the features a table."""
MAX_UNNAMED_TABLE_WIDTH = 1024
MAX_CODE_COUNT = 12
"""A column of integers with at most this many distinct values is categorical."""
MIN_ROWS_PER_CODE = 10
MIN_ID_DISTINCT_FRACTION = 0.9
MIN_NAMED_ID_COUNT = 100
"""A column that is named like an id is one if it has this many distinct values, even if they repeat."""
MIN_COUNTER_DENSITY = 0.3
MIN_COUNTER_CORRELATION = 0.995
"""Between sorted values and their ranks. It is 0.977 for a normal distribution."""
UNIX_TIME_RANGE = (1e9, 2.2e9)
"""In seconds: the years 2001 to 2039."""
MIN_DATE_SPAN_YEARS = 10
"""Dates of a shorter span record when rows were created, so those of later rows would all be out of range."""
MIN_TYPED_FRACTION = 0.8
"""If this fraction of a column's distinct texts are numbers or dates, the others are errors."""
MIN_LEAK_ERRORS = 10
MAX_LEAK_ERROR_RATIO = 0.01
"""A column leaks the label if it makes at most this fraction of the errors of always predicting the largest class."""

ID_WORDS = {"id", "uuid", "guid", "key", "idx", "row", "rowid", "serial"}
POSSIBLE_ID_WORD_PATTERN = re.compile(r"index|number|no|nr|[a-z]{4,}(?<!pa)id")
"""It ends the name of an id only if the values are distinct: `userid` and `card_no`, but not `price_index`."""
CODE_WORDS = ID_WORDS | {"code", "zip", "zipcode", "postcode", "type", "category"}
TIME_STAMP_WORDS = {"timestamp", "ts", "created", "updated", "modified"}
CALENDAR_WORDS = {"date", "datetime", "year", "quarter", "month", "week", "day", "period"}
TIME_WORDS = TIME_STAMP_WORDS | CALENDAR_WORDS | {"time", "step", "elapsed"}
QUANTITY_WORDS = TIME_WORDS | {"count", "num", "age", "tenure", "years", "months", "weeks", "days"}
"""A new value in such a column continues the scale, so it must not count as an unseen category."""


def is_table(features: Features, headers: Sequence[str]) -> bool:
    """Whether the columns are separate quantities, rather than the coordinates of an embedding."""
    if isinstance(features, FeatureTable) and any(isinstance(column, TextColumn) for column in features.columns):
        return True
    row_count, width = features.shape
    if headers and not parse_numeric_suffixes(headers) and width <= MAX_FLOAT64_COLUMN_COUNT:
        return True
    if row_count < MIN_INFERENCE_ROWS or width > MAX_UNNAMED_TABLE_WIDTH:
        return False
    sample = features[:: max(1, row_count // SAMPLE_ROWS)]
    matrix = sample.to_matrix() if isinstance(sample, FeatureTable) else sample
    if width < MIN_EMBEDDING_WIDTH or _has_extreme_magnitudes(matrix):
        return True

    sorted_rows = np.sort(matrix, axis=0)
    distinct_counts = 1 + (sorted_rows[1:] > sorted_rows[:-1]).sum(0)
    if distinct_counts.max() == 1:
        return False
    is_discrete = distinct_counts[distinct_counts > 1] <= min(MAX_CODE_COUNT, len(matrix) / MIN_ROWS_PER_CODE)
    if is_discrete.mean() >= 0.5:
        return True
    return width <= MAX_NARROW_WIDTH and (bool(is_discrete.any()) or any(map(_is_irregular, matrix.T)))


def _has_extreme_magnitudes(matrix: np.ndarray) -> bool:
    """Whether many rows are outside the range of magnitudes in which an embedding is valid."""
    magnitudes = np.where(np.isfinite(matrix), abs(matrix), 0).max(1)
    is_extreme = (magnitudes > MAX_FEATURE_MAGNITUDE) | ((magnitudes > 0) & (magnitudes < 1 / MAX_FEATURE_MAGNITUDE))
    return bool(is_extreme.mean() > MAX_INVALID_FRACTION)


def _is_irregular(values: np.ndarray) -> bool:
    values = values[np.isfinite(values)].astype(np.float64)
    if len(values) < MIN_INFERENCE_ROWS or values.min() == values.max():
        return False
    is_rectified = values.min() == 0  # A ReLU output that is mostly 0 would count as heavy-tailed.
    if has_heavy_tail(values[values > 0] if is_rectified else values):
        return True
    return _is_integral(values) or _is_unix_time(values) or len(find_sentinels(values)) > 0


def infer_schema(
    table: FeatureTable, headers: Sequence[str], labels: np.ndarray, declared_types: Mapping[int, ColumnType]
) -> list[TableColumn]:
    """`labels` (n,) reveal columns that leak them. `declared_types` overrides the inference, by column index."""
    schema = []
    for index, values in enumerate(table.columns):
        name = headers[index] if headers else index
        if index in declared_types:
            declared_type = declared_types[index]
            column = TableColumn(name, declared_type, "declared" if declared_type == ColumnType.IGNORED else "")
        else:
            column = _infer_type(name, values)
            if column.type != ColumnType.IGNORED and len(table.columns) > 1 and _leaks_labels(values, labels):
                column = _ignore_column(name, "determines the label")
        if column.type == ColumnType.DATE and isinstance(values, TextColumn):
            column = replace(column, date_order=dates.infer_date_order(values.texts))
        schema.append(column)
    if all(column.type == ColumnType.IGNORED for column in schema):
        reasons = ", ".join(f"{column.name!r} ({column.reason})" for column in schema[:MAX_CODE_COUNT])
        raise InputError(f"every feature is ignored: {reasons}. Declare one as numeric, categorical or date to keep it")
    return schema


def _ignore_column(name: str | int, reason: str) -> TableColumn:
    return TableColumn(name, ColumnType.IGNORED, reason)


def _split_words(name: str | int) -> list[str]:
    return [word.lower() for word in TOKEN_BOUNDARY_PATTERN.split(str(name)) if word.isalnum()] or [""]


def _infer_type(name: str | int, column: Column) -> TableColumn:
    return _infer_text_type(name, column) if isinstance(column, TextColumn) else _infer_number_type(name, column)


def _sample_evenly[T](values: Sequence[T]) -> Sequence[T]:
    return values[:: max(1, len(values) // SAMPLE_ROWS)]


def _infer_text_type(name: str | int, column: TextColumn) -> TableColumn:
    is_present = ~mark_missing(column)
    if not is_present.any():
        return _ignore_column(name, "empty")
    texts = [text for text in column.texts if not cells.is_placeholder(text)]
    if not texts:
        return TableColumn(name, ColumnType.CATEGORICAL)
    sample = _sample_evenly(texts)
    is_date = [bool(dates.DATE_PATTERN.fullmatch(text)) and not text.isdecimal() for text in sample]
    if np.mean(is_date) >= MIN_TYPED_FRACTION:
        return _infer_date_type(name, column, sample)

    words = _split_words(name)
    is_named_period = words[-1] in CALENDAR_WORDS and is_present.sum() >= MIN_INFERENCE_ROWS
    if _is_recent_period(sample) or (is_named_period and _is_grouped(column.codes[is_present])):
        return _ignore_column(name, "time stamp")
    has_many_values = len(texts) > MAX_CODE_COUNT
    if has_many_values and words[-1] not in CODE_WORDS and _is_mostly_numbers(sample):
        _check_plain_numbers(name, column, texts)
        if _has_only_placeholder_text(column) and not cells.has_ambiguous_digits(texts):
            return _infer_number_type(name, to_numbers(column, name))
    is_distinct = len(texts) >= MIN_ID_DISTINCT_FRACTION * is_present.sum()
    is_named_id = words[-1] in ID_WORDS and (is_distinct or len(texts) >= MIN_NAMED_ID_COUNT)
    if is_named_id or (has_many_values and is_distinct):
        return _ignore_column(name, "id or free text")
    return TableColumn(name, ColumnType.CATEGORICAL)


def _is_mostly_numbers(texts: Sequence[str]) -> bool:
    is_number = [cells.is_number(text) or bool(cells.FORMATTED_NUMBER_PATTERN.fullmatch(text)) for text in texts]
    return bool(np.mean(is_number) >= MIN_TYPED_FRACTION)


def _check_plain_numbers(name: str | int, column: TextColumn, texts: Sequence[str]) -> None:
    """A column of amounts with a typo, a currency or thousands separators must not be taken for categories."""
    invalid_texts = [text for text in texts if not cells.is_number(text)]
    if cells.has_thousands_periods(texts):
        invalid_texts += [text for text in texts if "." in text]
    elif not _has_only_placeholder_text(column):  # Otherwise `to_numbers` checks the commas.
        invalid_texts += [text for text in texts if "," in text]
    if invalid_texts:
        row = int(np.argmax(column.codes == column.texts.index(invalid_texts[0])))
        quoted_text = repr(invalid_texts[0][: cells.MAX_QUOTED_CELL_LENGTH])
        raise BadRequest(
            f"features, row {row}, column {name!r}: {quoted_text} is not a number in plain form; use one decimal "
            "separator and no unit or thousands separator, or declare the column as categorical or ignored"
        )


def _has_only_placeholder_text(column: TextColumn) -> bool:
    """Whether the column is text because of its placeholders, rather than a category type or other words."""
    other_texts = [text for text in column.texts if not cells.is_number(text)]
    return bool(other_texts) and all(map(cells.is_placeholder, other_texts))


def _is_recent_period(texts: Sequence[str]) -> bool:
    is_period = all(map(dates.CALENDAR_PERIOD_PATTERN.fullmatch, texts))
    return is_period and dates.estimate_year_span(texts) < MIN_DATE_SPAN_YEARS


def _is_grouped(codes: np.ndarray) -> bool:
    """Whether the rows of each value are consecutive, as the months are in a chronological file."""
    return bool(np.count_nonzero(np.diff(codes)) + 1 == len(np.unique(codes)))


def _infer_date_type(name: str | int, column: Column, sample: Sequence[str]) -> TableColumn:
    """Only a date such as that of birth is a feature. The time at which a row was created is not."""
    words = _split_words(name)
    is_named_time_stamp = words[-1] == "at" or bool(TIME_STAMP_WORDS.intersection(words))
    is_recent = dates.estimate_year_span(sample) < MIN_DATE_SPAN_YEARS
    if is_named_time_stamp or is_recent or any(map(dates.has_time_of_day, sample)):
        return _ignore_column(name, "time stamp")
    date_column = TableColumn(name, ColumnType.DATE)
    days = date_column.parse_numbers(column)
    return _ignore_column(name, "time stamp") if _is_monotonic(days[np.isfinite(days)]) else date_column


def _infer_number_type(name: str | int, column: np.ndarray) -> TableColumn:
    values = column[np.isfinite(column)]
    if not len(values):
        return _ignore_column(name, "empty")
    words = _split_words(name)
    distinct = np.unique(values)
    is_integral = _is_integral(distinct)
    sample = list(map(cells.format_cell, _sample_evenly(distinct.tolist())))
    if len(values) >= MIN_INFERENCE_ROWS:
        is_named_time = bool(TIME_WORDS.intersection(words)) and len(distinct) > 1
        is_chronological = is_named_time and (words[-1] == "timestamp" or _is_monotonic(values))
        if is_chronological or _is_unix_time(distinct) or (is_integral and _is_recent_period(sample)):
            return _ignore_column(name, "time stamp")
        if is_integral and _is_id(values, distinct, words[-1]):
            return _ignore_column(name, "id or counter")
    if all(map(dates.DATE_PATTERN.fullmatch, sample)):
        return _infer_date_type(name, column, sample)

    has_few_values = len(distinct) <= min(MAX_CODE_COUNT, len(values) / MIN_ROWS_PER_CODE)
    is_code = words[-1] in CODE_WORDS or (has_few_values and not QUANTITY_WORDS.intersection(words))
    is_categorical = is_integral and is_code and len(distinct) > 1
    return TableColumn(name, ColumnType.CATEGORICAL if is_categorical else ColumnType.NUMERIC)


def _is_id(values: np.ndarray, distinct: np.ndarray, last_word: str) -> bool:
    if len(distinct) < MIN_ID_DISTINCT_FRACTION * len(values):
        return last_word in ID_WORDS and len(distinct) >= MIN_NAMED_ID_COUNT
    if last_word in ID_WORDS or POSSIBLE_ID_WORD_PATTERN.fullmatch(last_word):
        return True
    is_dense = len(distinct) >= MIN_COUNTER_DENSITY * np.ptp(distinct)
    is_uniform = np.corrcoef(distinct, np.arange(len(distinct)))[0, 1] >= MIN_COUNTER_CORRELATION
    return is_uniform and (is_dense or _is_monotonic(values))


def _is_integral(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())


def _is_monotonic(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _is_unix_time(values: np.ndarray) -> bool:
    """In seconds, milliseconds, microseconds or nanoseconds."""
    low, high = UNIX_TIME_RANGE
    return any(low * unit <= values.min() and values.max() <= high * unit for unit in (1, 1e3, 1e6, 1e9))


def _leaks_labels(column: Column, labels: np.ndarray) -> bool:
    """Whether each of the column's few values has one label. Such a column agrees with the wrong labels too."""
    is_labelled = labels != UNLABELLED
    labels = labels[is_labelled]
    baseline_error_count = len(labels) - np.bincount(labels).max(initial=0)
    max_value_count = len(labels) / MIN_ROWS_PER_CODE
    distinct_count = len(column.texts if isinstance(column, TextColumn) else np.unique(column))
    if baseline_error_count < MIN_LEAK_ERRORS or distinct_count > max_value_count:
        return False
    _, codes = digest_categories(column)
    class_count = labels.max() + 1
    pairs, counts = np.unique(codes[is_labelled] * class_count + labels, return_counts=True)
    majority_counts = np.zeros(codes.max() + 1, np.int64)
    np.maximum.at(majority_counts, pairs // class_count, counts)
    return bool(len(labels) - majority_counts.sum() <= MAX_LEAK_ERROR_RATIO * baseline_error_count)
