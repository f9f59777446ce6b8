"""Parsing of labels in any form, and their resolution to class indices (columns of the probability matrix)."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.arrays import (
    NUMERIC_DTYPE_KINDS,
    MultipleValuesError,
    parse_column,
    parse_matrix,
    to_python_values,
)
from relgraph.common.inputs.cells import (
    AMBIGUOUS_MISSING_MARKERS,
    BOOLEAN_VALUES,
    CONSTRUCTOR_REGEX,
    MISSING_MARKERS,
    format_cell,
    unwrap_repr,
)
from relgraph.common.inputs.headers import format_names, match_class_columns

UNLABELLED = -1
"""The class index of a row without a label."""
MISSING_LABEL_NUMBERS = frozenset({-1, -100})
"""These denote a missing label, unless they are class numbers. -100 is the `ignore_index` of torch's losses."""
INTEGER_PATTERN = re.compile(r"([+-]?(?:0|[1-9][0-9]{0,17}))(?:\.|[.,]00?|\.0{4,})?")
"""Matches 3 and 3.0, but not 03, which is a name, nor 3.000, which may be three thousand."""
SCIENTIFIC_NOTATION_PATTERN = re.compile(r"[+-]?[0-9](\.[0-9]+)?[eE]\+0[0-9]")
"""The format in which `numpy.savetxt` writes every number."""
ONE_HOT_REPR_PATTERN = re.compile(
    rf"({CONSTRUCTOR_REGEX})?\[\s*(([01]\.?0*|True|False)[\s,]+)+([01]\.?0*|True|False)\s*\].*", re.DOTALL
)
MULTI_LABEL_ADVICE = "multi-label data is not supported, so give each row one class"
MIN_OFFSET_CHECK_ROW_COUNT = 20
"""In a smaller sample of labels, the first class is often absent without any offset in the numbering."""
MAX_QUOTED_LABEL_LENGTH = 80


class KnownClasses(Protocol):
    """The part of `relgraph.core`'s `Classes` that the parser uses, since this package cannot import `core`."""

    @property
    def count(self) -> int: ...
    @property
    def names(self) -> Sequence[str] | None: ...
    @property
    def numbers(self) -> Sequence[int] | None: ...
    def encode_labels(self, labels: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class EncodedLabels:
    """Labels of any type, dictionary-encoded as strings, so that parsing rules run once for each distinct label."""

    categories: list[str]
    """The distinct labels, as `format_cell` formats them."""
    codes: np.ndarray
    """(n,) each row's index into `categories`."""
    is_text: bool | None
    """Whether the labels had a string type, in which case "2" is a name. None for CSV, which has no types."""
    one_hot_column_count: int | None = None
    """Set if the labels were one-hot. `categories` then holds the column indices, and "" for a row of zeros."""
    headers: Sequence[str] = ()
    """The names of the one-hot columns, if any."""

    def __len__(self) -> int:
        return len(self.codes)

    def list_non_missing(self, class_names: Collection[str] = ()) -> list[str]:
        """Return the categories that are in `class_names` or are not missing-value markers. "-1" is not a marker."""
        return [
            category
            for category in self.categories
            if (category not in MISSING_MARKERS and category not in AMBIGUOUS_MISSING_MARKERS)
            or category in class_names
        ]

    def to_strings(self) -> np.ndarray:
        """Return (n,) each row's category."""
        return np.array(self.categories, object)[self.codes]

    def create_error(self, invalid_categories: Iterable[str], problem: str) -> BadRequest:
        """Return an error that cites the first row whose label is in `invalid_categories`."""
        invalid_set = set(invalid_categories)
        is_invalid = np.array([category in invalid_set for category in self.categories])
        row_index = int(is_invalid[self.codes].argmax())
        label = self.categories[self.codes[row_index]]
        return BadRequest(f"labels, row {row_index}: {label[:MAX_QUOTED_LABEL_LENGTH]!r} {problem}")


def parse_labels(values: Any, *, has_types: bool = True) -> EncodedLabels:
    """Parse names, numbers or one-hot rows. `has_types` is false for a format such as CSV, where all cells are text."""
    if isinstance(values, EncodedLabels):
        return values
    try:
        cells = parse_column(values, "labels")
    except MultipleValuesError:
        return _parse_one_hot(values)
    if cells.dtype.kind in NUMERIC_DTYPE_KINDS:
        unique_numbers, value_codes = np.unique(cells, return_inverse=True)
        unique_values = unique_numbers.tolist()
    else:
        unique_values, value_codes = factorize_values(to_python_values(cells))

    # Distinct values, such as 3 and "3 ", may have the same string form, so they are factorized again.
    strings = [unwrap_repr(format_cell(value)) for value in unique_values]
    categories, category_codes = factorize_labels(strings)
    present_values = [value for value, string in zip(unique_values, strings, strict=True) if string]
    is_text = bool(present_values) and all(isinstance(value, str | bytes) for value in present_values)
    labels = EncodedLabels(categories, category_codes[value_codes], is_text if has_types else None)

    present_categories = labels.list_non_missing()
    if is_text and present_categories and all(map(ONE_HOT_REPR_PATTERN.fullmatch, present_categories)):
        return _parse_one_hot(categories, labels.codes)
    return labels


def factorize_values(values: Sequence[Any]) -> tuple[list[Any], np.ndarray]:
    """Return the distinct values in order of first appearance, and (n,) each value's index among them."""
    code_by_value = {value: code for code, value in enumerate(dict.fromkeys(values))}
    codes = np.fromiter(map(code_by_value.__getitem__, values), np.int64, len(values))
    return list(code_by_value), codes


def factorize_labels(labels: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Like `factorize_values`, but canonically equivalent Unicode strings are one label.

    A label that occurs in several forms is returned in NFC. Any other keeps its form, and with it its sort order.
    """
    distinct_labels, codes = factorize_values(labels)
    if all(map(str.isascii, distinct_labels)):
        return distinct_labels, codes
    categories, merged_codes = factorize_values(list(map(normalize_label, distinct_labels)))
    form_counts = np.bincount(merged_codes)
    for label, code in zip(distinct_labels, merged_codes.tolist(), strict=True):
        if form_counts[code] == 1:
            categories[code] = label
    return categories, merged_codes[codes]


def normalize_label(label: str) -> str:
    """Return the NFC form, in which a precomposed letter equals the same letter with a combining accent."""
    return unicodedata.normalize("NFC", label)


def parse_integer(text: str) -> int | None:
    """Return the integer that a label denotes, with 0 and 1 for booleans, or None if it denotes none."""
    if match := INTEGER_PATTERN.fullmatch(text):
        return int(match[1])
    if SCIENTIFIC_NOTATION_PATTERN.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    return BOOLEAN_VALUES.get(text.lower())


def parse_integers(texts: Sequence[str]) -> list[int] | None:
    """Return None unless all of `texts` are integers."""
    numbers = [number for number in map(parse_integer, texts) if number is not None]
    return numbers if len(numbers) == len(texts) else None


def resolve_class_indices(labels: EncodedLabels, classes: KnownClasses, *, strict: bool = False) -> np.ndarray:
    """Return (n,) int64 class indices, with `UNLABELLED` for a missing label.

    An unknown label raises if `strict`, and otherwise gets the index `classes.count`.
    """
    if labels.one_hot_column_count:
        header_indices = match_class_headers(labels.headers, classes)
        if header_indices is None and labels.one_hot_column_count != classes.count:
            raise BadRequest(
                f"labels are one-hot over {labels.one_hot_column_count} classes, but there are {classes.count}"
            )
        column_indices = header_indices or range(classes.count)
        return np.array([*column_indices, UNLABELLED], np.int64)[labels.codes]

    categories = labels.list_non_missing(classes.names or ())
    index_by_category = dict(zip(categories, _resolve_categories(categories, labels, classes).tolist(), strict=True))
    category_indices = [index_by_category.get(category, UNLABELLED) for category in labels.categories]
    class_indices = np.array(category_indices, np.int64)[labels.codes]

    unknown_categories = [category for category in categories if index_by_category[category] == classes.count]
    if not unknown_categories:
        return class_indices
    if strict:
        known_labels = classes.names or list(map(str, classes.numbers or range(classes.count)))
        raise labels.create_error(
            unknown_categories, f"is not one of the {classes.count} classes ({format_names(known_labels)})"
        )
    training_base = min(classes.numbers or [0])
    label_base = _infer_label_base(categories, class_indices, classes.count)
    if label_base not in (None, training_base):  # Every label would be resolved to the adjacent class.
        raise labels.create_error(
            unknown_categories,
            f"is not a class. The labels seem to be numbered from {label_base}, but the training data's from "
            f"{training_base}; use the same numbering, or leave the unknown labels empty",
        )
    return class_indices


def match_class_headers(headers: Sequence[str], classes: KnownClasses) -> list[int] | None:
    """Return the class index of each column of a table, or None if `headers` do not identify classes."""
    if not headers:
        return None
    class_numbers = tuple(classes.numbers or range(classes.count))
    return match_class_columns(tuple(headers), tuple(classes.names or ()), class_numbers)


def _resolve_categories(categories: list[str], labels: EncodedLabels, classes: KnownClasses) -> np.ndarray:
    """Return the class index of each category.

    If one is both the name of a class and the number of another, the interpretation that matches more categories
    applies to all of them. A tie is broken by the type of the labels.
    """
    numbers = [parse_integer(category) for category in categories]
    indices_by_name = classes.encode_labels(np.array(_match_unicode_forms(categories, classes.names or ()), object))
    indices_by_number = classes.encode_labels(np.array(numbers, object))
    is_name = indices_by_name != classes.count
    is_number = indices_by_number != classes.count
    is_missing_number = np.array([number in MISSING_LABEL_NUMBERS for number in numbers], bool)
    is_missing = is_missing_number & ~is_name & ~is_number
    is_ambiguous = is_name & is_number & (indices_by_name != indices_by_number)

    if not is_ambiguous.any():
        class_indices = np.where(is_name, indices_by_name, indices_by_number)
    elif is_name.sum() != is_number.sum():
        class_indices = indices_by_name if is_name.sum() > is_number.sum() else indices_by_number
    elif labels.is_text is not None:
        class_indices = indices_by_name if labels.is_text else indices_by_number
    else:
        index = is_ambiguous.argmax()
        raise labels.create_error(
            [categories[index]],
            f"may be the name of class {indices_by_name[index]} or the number of class {indices_by_number[index]}, and "
            "CSV has no types to distinguish them; use a format such as Parquet, with strings for names and integers "
            "for numbers",
        )
    return np.where(is_missing, UNLABELLED, class_indices)


def _match_unicode_forms(categories: list[str], class_names: Sequence[str]) -> list[str]:
    """Replace each category that is another Unicode form of a class name with that name."""
    if all(map(str.isascii, categories)):
        return categories
    name_by_form = {normalize_label(name): name for name in class_names} | {name: name for name in class_names}
    return [name_by_form.get(label) or name_by_form.get(normalize_label(label), label) for label in categories]


def _infer_label_base(categories: list[str], class_indices: np.ndarray, class_count: int) -> int | None:
    """Return 0 or 1 if the labels look like `class_count` classes numbered from that base, and otherwise None."""
    numbers = set(parse_integers(categories) or ()) - MISSING_LABEL_NUMBERS
    labelled_count = np.count_nonzero(class_indices != UNLABELLED)
    if not numbers or labelled_count < MIN_OFFSET_CHECK_ROW_COUNT:
        return None
    base = min(numbers)
    if base not in (0, 1) or max(numbers) >= base + class_count:
        return None
    unknown_count = np.count_nonzero(class_indices == class_count)
    if unknown_count == 1 and labelled_count > MIN_OFFSET_CHECK_ROW_COUNT * class_count:
        return None  # One unknown label among so many is an isolated error, which its row's status reports.
    return base


def _parse_one_hot(values: Any, row_codes: np.ndarray | slice = slice(None)) -> EncodedLabels:
    """Parse one-hot rows. If `values` holds only the distinct rows, `row_codes` (n,) indexes into them."""
    try:
        matrix = parse_matrix(values, "labels")
    except BadRequest as error:
        raise BadRequest(f"labels have several values in a row and are not one-hot; {MULTI_LABEL_ADVICE}") from error
    indicators = np.nan_to_num(matrix.values)
    column_count = indicators.shape[1]
    if column_count == 0:
        raise BadRequest("labels are empty vectors or records; give each row one class")
    nonzero_counts = np.count_nonzero(indicators, axis=1)
    is_invalid = (nonzero_counts > 1) | (indicators.sum(1) != nonzero_counts)
    invalid_rows = np.flatnonzero(is_invalid[row_codes])
    if len(invalid_rows):
        raise BadRequest(f"labels, row {invalid_rows[0]}: has several values and is not one-hot; {MULTI_LABEL_ADVICE}")
    codes = np.where(nonzero_counts, indicators.argmax(1), column_count)[row_codes]
    categories = [*map(str, range(column_count)), ""]
    return EncodedLabels(categories, codes, is_text=False, one_hot_column_count=column_count, headers=matrix.headers)
