"""Formatting and parsing of single table cells: missing-value markers, decimal commas and Python reprs."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relgraph.common.errors import BadRequest

MISSING_MARKERS = frozenset({"", "nan", "NaN", "<NA>", "#N/A"})
"""How numpy, pandas and spreadsheets write a missing value."""
AMBIGUOUS_MISSING_MARKERS = frozenset({"NA", "N/A", "n/a", "None", "NULL", "null", r"\N"})
"""These also denote a missing value, unless a class has the same name."""
BOOLEAN_VALUES = {"false": 0, "true": 1}
FLOAT_LITERALS = dict.fromkeys(MISSING_MARKERS | AMBIGUOUS_MISSING_MARKERS, "nan") | {
    change_case(text): str(value)
    for text, value in BOOLEAN_VALUES.items()
    for change_case in (str.lower, str.title, str.upper)
}
"""Maps each missing-value marker and boolean to the literal that `float` accepts for it."""
PLACEHOLDER_PATTERN = re.compile(
    r"[-\u2013\u2014?.]{0,3}|#[a-z][\w/]*[!?]?|<na>|\\n|n[/.]?a[.nt]?|null|none|unknown|missing|0000-00-00[ 0:]*",
    re.IGNORECASE,
)
"""A missing value among a table's numbers or dates, such as "?" or "#DIV/0!". Among text it may be a category."""

CURRENCY_REGEX = r"[$£¥\u20a0-\u20c0]"
DIGIT_GROUPS_REGEX = r"\d+([,.'\u2019\s]\d{2,3})*([.,]\d+)?"
FORMATTED_NUMBER_PATTERN = re.compile(
    rf"[-+(]?([A-Z]{{0,2}}{CURRENCY_REGEX}\s?|[A-Z]{{3}}\s(?=.*[.,]))?-?{DIGIT_GROUPS_REGEX}"
    rf"(\s?(%|{CURRENCY_REGEX})|\s[^\W\d]{{2,6}}\.?)?\)?"
)
"""A number that may have thousands separators, a currency, a percent sign or a unit."""
PERIOD_GROUPED_PATTERN = re.compile(r"-?(\d{1,3}|[1-9]\d{0,2}(\.\d{3})+)")
ZERO_PADDED_PATTERN = re.compile(r"0\d+")
DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?((0|\d{4,})?,\d+|\d+,(\d{1,2}|\d{4,})|\d+,\d+[eE][+-]?\d+)")
"""A number whose comma cannot be a thousands separator."""
CONSTRUCTOR_REGEX = r"(?:(?:np|numpy|tf)\.\w+|tensor|[aA]rray|Decimal|DenseVector)\("
"""The start of a repr, such as `tensor(` in `tensor([0.5], device='cuda:0')`."""
KEYWORD_ARGUMENT_REGEX = r",\s*[a-z_]+=(?:\([^)]*\)|<[^>]*>|[^,)]*)"
"""A keyword argument in a repr, such as `, device='cuda:0'`."""
REPR_SYNTAX_PATTERN = re.compile(f"{CONSTRUCTOR_REGEX}|{KEYWORD_ARGUMENT_REGEX}")
SCALAR_REPR_PATTERN = re.compile(
    rf"{CONSTRUCTOR_REGEX}\[?b?(['\"]?)(?P<argument>.*?)\1\]?(?:{KEYWORD_ARGUMENT_REGEX})*\)"  # np.int64(3)
    r"|(?:b|(\[))(['\"])(?P<string>[^'\"]*)\4(?(3)\])"  # b'cat', ['cat']
    r"|\[(?P<integer>-?\d+)\]"  # [3]
)
VECTOR_START_PATTERN = re.compile(rf"\s*((?:{CONSTRUCTOR_REGEX})?\[|[({{][^,]*,|[^.]*\.[^.]*[\s,][^.]*\.)")
"""The start of a vector's repr. Without brackets, only a second decimal point distinguishes it from a scalar."""
NESTED_VECTOR_PATTERN = re.compile(r"\][\s,)]*[\w.(]*\[")
SPARSE_VECTOR_PATTERN = re.compile(r"\s*\((?P<size>\d+),\s*(?P<indices>\[[^\]]*\]),\s*(?P<values>\[[^\]]*\])\)\s*")
"""The string form of a Spark sparse vector."""
VECTOR_TRANSLATION = str.maketrans("[](){},'\"\N{MINUS SIGN}", " " * 9 + "-")
"""Replaces a vector's punctuation with spaces, and the Unicode minus sign with the ASCII one."""
MAX_QUOTED_CELL_LENGTH = 40


class NotANumberError(BadRequest):
    """A cell has text where a number is expected."""


def is_number(text: str) -> bool:
    """Whether `NumberParser` takes `text` for a number or a missing value."""
    text = text.replace("\N{MINUS SIGN}", "-").replace(",", ".")
    try:
        float(FLOAT_LITERALS.get(text, text))
    except ValueError:
        return False
    return "_" not in text


def is_placeholder(text: str) -> bool:
    return PLACEHOLDER_PATTERN.fullmatch(text) is not None


def has_thousands_periods(texts: Sequence[str]) -> bool:
    """Whether `texts` are integers such as "950" and "1.200".

    A format for fractions would write either "950.000" or "1.2", so it cannot produce both.
    """
    return (
        all(PERIOD_GROUPED_PATTERN.fullmatch(text) for text in texts if not is_placeholder(text))
        and any(text.isdecimal() and len(text) == 3 for text in texts)
        and any("." in text and text.endswith("0") for text in texts)
    )


def has_ambiguous_digits(texts: Sequence[str]) -> bool:
    """Whether `float` would misread `texts`: they have thousands separators, or are codes such as "007"."""
    return any(map(ZERO_PADDED_PATTERN.fullmatch, texts)) or has_thousands_periods(texts)


def format_cell(value: Any) -> str:
    """Return the canonical string form of a value, which is "" for a missing value.

    3.0 becomes "3", because a missing value turns an integer column into a float column.
    """
    if isinstance(value, str):
        return str.__str__(value)  # Returns the plain string for np.str_ and for enum members too.
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating) and abs(float(value)) < 2**63 and float(value).is_integer():
        return str(int(value))
    text = str(value)
    return "" if text in ("None", "nan", "<NA>", "NaT") else text


def unwrap_repr(text: str) -> str:
    """Strip whitespace and the repr syntax around a scalar: "np.int64(3)" becomes "3"."""
    text = text.strip()
    match = SCALAR_REPR_PATTERN.fullmatch(text)
    if match is None:
        return text
    return (match["argument"] or match["string"] or match["integer"] or "").strip()


def parse_vector_repr(text: str, location: str) -> np.ndarray:
    """Return (k,) float64 from text such as "[0.1, 0.2]", "[0.1 0.2]" or "[np.float32(0.1), np.float32(0.2)]"."""
    if "..." in text:
        raise BadRequest(
            f"{location}: the vector was truncated with '...' when it was printed; save it as Parquet or .npz"
        )
    if text.count("[") > 1 and NESTED_VECTOR_PATTERN.search(text):
        raise BadRequest(f"{location}: has several vectors; pool or flatten them")
    if "(" in text:
        text = REPR_SYNTAX_PATTERN.sub(" ", text)
    tokens = text.translate(VECTOR_TRANSLATION).split()
    return _parse_floats(tokens, tokens, lambda _: location)


class NumberParser:
    """Parses the text columns of one matrix, which must all use the same decimal separator."""

    def __init__(self) -> None:
        self._first_comma_error: BadRequest | None = None
        self._has_decimal_comma = False

    def parse_column(self, cells: Sequence[str], format_location: Callable[[int], str]) -> np.ndarray:
        """Return (n,) float64. `format_location` turns a cell's index into the prefix of an error message."""
        # Searching and replacing in one joined string avoids a Python loop over the cells.
        joined_text = "\0".join(cells).replace("\N{MINUS SIGN}", "-")
        can_split = joined_text.count("\0") < len(cells)
        tokens = joined_text.split("\0") if can_split else list(cells)
        if "(" in joined_text:
            tokens = list(map(unwrap_repr, tokens))
        if "," in joined_text:
            if self._first_comma_error is None:
                comma_index = next((index for index, token in enumerate(tokens) if "," in token), 0)
                self._first_comma_error = _create_number_error(cells[comma_index], format_location(comma_index))
            if not self._has_decimal_comma:
                self._has_decimal_comma = any(DECIMAL_COMMA_PATTERN.fullmatch(token.strip()) for token in tokens)
            tokens = [token.replace(",", ".") for token in tokens]
        return _parse_floats(tokens, cells, format_location)

    def check_decimal_separator(self, has_decimal_point: Callable[[], bool]) -> None:
        """Raise if the commas that were parsed as decimal separators could be thousands separators.

        They are accepted only if at least one cannot be a thousands separator, and no cell has a decimal point.
        """
        if self._first_comma_error and (not self._has_decimal_comma or has_decimal_point()):
            raise self._first_comma_error


def _parse_floats(tokens: Sequence[str], cells: Sequence[str], format_location: Callable[[int], str]) -> np.ndarray:
    """Return (n,) float64. `cells` holds the original text of each token, for the error message."""
    tokens = list(map(str.strip, tokens))
    literals = map(FLOAT_LITERALS.get, tokens, tokens, strict=True)
    try:
        return np.fromiter(map(float, literals), np.float64, len(tokens))
    except ValueError:
        unparsed_count = len(list(literals))
        invalid_index = len(tokens) - unparsed_count - 1
        raise _create_number_error(cells[invalid_index], format_location(invalid_index)) from None


def _create_number_error(cell: str, location: str) -> BadRequest:
    subject = f"{location}: {cell[:MAX_QUOTED_CELL_LENGTH]!r}"
    if "," in cell and re.fullmatch(r"[\d\s.,+-]+", cell):
        return NotANumberError(
            f"{subject} is not a plain number; use one decimal separator throughout and no thousands separator"
        )
    return NotANumberError(f"{subject} is not a number; correct it, or convert it to a number")
