"""Protection against a spreadsheet's type inference, which saves the text 007 as 7 and 1-2 as a date.

The decisions file escapes such cells with an apostrophe. In any other table, conversions can only be detected.
"""

import re
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import NamedTuple

MONTH_REGEX = r"(?:jan|f[eé][bv]|m[aä][irsyz]|a[pv]r|ju[iln]|a[ou][guû]|sep|o[ck]t|nov|d[eé][cz])[a-zäéû]*"
"""The name of a month or its abbreviation, in English, French or German."""
CONVERTIBLE_REGEX = rf"'*(?:[0-9.,(#%$€£¥]|{MONTH_REGEX}[ ./-]*[0-9]|(?:true|false)$)"
"""The start of a cell that may be parsed as a number, a date or a boolean. It is case-insensitive, valid in JavaScript
too, and deliberately broad. Leading apostrophes are part of it, so that text that has them survives the round trip."""
STABLE_INTEGER_REGEX = r"(?:0|[1-9][0-9]{0,10})$"
"""An integer that a spreadsheet saves unchanged. From 12 digits on, it uses scientific notation."""
ESCAPE_PATTERN = re.compile(rf"'(?={CONVERTIBLE_REGEX})", re.IGNORECASE)

NUMBER_PATTERN = re.compile(r"[+-]?(\d{1,40}\.?\d{0,40}|\.\d{1,40})([eE][+-]?\d{1,2})?")
ROUNDED_NUMBER_PATTERN = re.compile(r"\d([.,]\d+)?E\+\d+")
"""The form in which a spreadsheet saves a long number."""
DATE_PATTERN = re.compile(
    rf"(\d{{1,4}}([./:-]\d{{1,4}}){{1,2}}|\d{{1,2}}[ ./-]+{MONTH_REGEX}([ ./-]+\d+)?|{MONTH_REGEX}[ ./-]*\d{{1,4}})"
    r"([ T]\d+:\d+(:\d+)?)?( [AP]M)?",
    re.IGNORECASE,
)
SERIAL_DATE_PATTERN = re.compile(r"[345]\d{4}")
"""A date between 1982 and 2064 in a cell that is formatted as a number."""
SIGNIFICANT_DIGIT_COUNT = 15
"""A spreadsheet replaces all further digits with zeros."""


class Conversion(NamedTuple):
    cell: str
    original: str
    """The text that `cell` probably was, or an example of such texts."""


def create_escape_regex(texts: Iterable[str]) -> str:
    """Return the regex of the cells to escape in a column whose possible values are `texts`.

    Plain integers are escaped only if another value could be converted to one, as with 7 and 007.
    """
    if any(map(_is_unstable_number, texts)):
        return f"^{CONVERTIBLE_REGEX}"
    return f"^(?!{STABLE_INTEGER_REGEX}){CONVERTIBLE_REGEX}"


def unescape_cell(cell: str) -> str:
    return cell[1:] if ESCAPE_PATTERN.match(cell) else cell


def find_conversion(cells: Collection[str], originals: Collection[str], *, is_escaped: bool) -> Conversion | None:
    """Return a cell that a spreadsheet has probably converted, or None.

    `cells` are the distinct values of a table's column, and `originals` the values that they should match.
    `is_escaped` means that the column still had its escapes, so that its exact matches are reliable.
    """
    cell_set = set(cells)
    original_set = set(originals)
    unknown_cells = sorted(cell_set - original_set)
    # An intact 007 shows that a 7 in the same column was not converted from anything.
    can_trust_matches = is_escaped or any(map(_is_unstable_number, cell_set & original_set))
    suspect_cells = unknown_cells if can_trust_matches else sorted(cell_set)
    cell_by_key = {_normalize_numbers(cell): cell for cell in suspect_cells}
    cell_by_key.pop(None, None)
    if not cell_by_key:
        return None

    unused_originals = original_set - cell_set
    conversions = []
    for original in unused_originals:
        key = _normalize_numbers(original)
        cell = cell_by_key.get(key)
        # A known cell can only have been converted from another value if it is in the spreadsheet's own format.
        if cell and (cell not in original_set or cell == key):
            conversions.append(Conversion(cell, original))
    if conversions:
        return min(conversions)
    for cell in unknown_cells:
        if unused_originals and ROUNDED_NUMBER_PATTERN.fullmatch(cell):
            return Conversion(cell, max(sorted(unused_originals), key=len))
    return _find_date_conversion(unknown_cells, unused_originals, original_set)


def _find_date_conversion(
    unknown_cells: list[str], unused_originals: set[str], originals: set[str]
) -> Conversion | None:
    """Find a date in a format that no original has, given an unused original that can be parsed as a date."""
    dates = [cell for cell in unknown_cells if DATE_PATTERN.fullmatch(cell) or SERIAL_DATE_PATTERN.fullmatch(cell)]
    example = min(filter(DATE_PATTERN.fullmatch, unused_originals), default=None) if dates else None
    if example is None:
        return None
    original_formats = set(map(_get_format, originals))
    return next((Conversion(cell, example) for cell in dates if _get_format(cell) not in original_formats), None)


def _normalize_numbers(text: str) -> str | None:
    """Return a key that a spreadsheet's conversion preserves, or None if `text` is not a number, date or boolean."""
    if text.isdecimal():
        digits = text.lstrip("0") or "0"
        return digits[:SIGNIFICANT_DIGIT_COUNT].ljust(len(digits), "0")
    if NUMBER_PATTERN.fullmatch(text):
        return f"{Decimal(text).normalize():f}"
    if DATE_PATTERN.fullmatch(text):
        return re.sub(r"(?<!\d)0+(?=\d)", "", text)
    return text.upper() if text.lower() in ("true", "false") else None


def _is_unstable_number(text: str) -> bool:
    return _normalize_numbers(text) not in (None, text)


def _get_format(text: str) -> str:
    """Replace each number with 0 and each word with a: 14-Mar becomes 0-a."""
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", text))
