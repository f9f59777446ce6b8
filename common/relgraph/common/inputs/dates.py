"""Parsing of the dates in a text column, in the forms that programs and spreadsheets write."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Literal

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.cells import MAX_QUOTED_CELL_LENGTH, is_placeholder

type DateOrder = Literal["day_first", "month_first"]

MONTH_REGEX = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
YEAR_REGEX = r"(?:19|20)\d\d"
DATE_FORM_REGEXES = (
    r"\d{4}[-/.年] ?\d\d?[-/.月] ?\d\d?[.日]?",  # 2020-01-31
    r"(?P<first>\d\d?)(?P<separator>[-/]|\. ?)(?P<second>\d\d?)(?P=separator)(?:\d\d){1,2}",  # 31/01/2020
    rf"\d\d?[-/. ]*{MONTH_REGEX}[-/., ]*(?:\d\d){{1,2}}",  # 31-Jan-2020
    rf"{MONTH_REGEX}[-/. ]+\d\d?[-/., ]+(?:\d\d){{1,2}}",  # January 31, 2020
    rf"\d\d?[-. ]+[^\W\d]{{3,10}}[-. ]+{YEAR_REGEX}",  # 31. März 2020, which is recognised but cannot be parsed
    rf"{YEAR_REGEX}[01]\d[0-3]\d",  # 20200131
)
DATE_PATTERN = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
    rf"(?P<date>{'|'.join(DATE_FORM_REGEXES)})"
    r"(?:(?:T|,? )(?P<time>\d\d?(?::\d\d){0,2}(?: AM)?)[\w.:+ -]{0,20})?",
    re.IGNORECASE,
)
MIDNIGHT_PATTERN = re.compile(r"[0:]*|12[0:]* AM", re.IGNORECASE)
CALENDAR_PERIOD_PATTERN = re.compile(
    rf"{YEAR_REGEX}(?:[-/.]?(?:0[1-9]|1[0-2])|[- ]?(?:Q[1-4]|W\d\d?))"
    rf"|(?:\d\d?[-/]|Q[1-4][- ]){YEAR_REGEX}|{MONTH_REGEX}[-. ]+(?:\d\d){{1,2}}",
    re.IGNORECASE,
)
"""A month, a quarter or a week, such as 2020-01, 202001, Jan-20, 2020Q1 or 2020-W05."""
UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%d %b %Y", "%b %d %Y")
FORMAT_BY_ORDER = {"day_first": "%d %m %Y", "month_first": "%m %d %Y"}
ISO_ADVICE = "write dates as YYYY-MM-DD, or ignore the column"


def has_time_of_day(text: str) -> bool:
    match = DATE_PATTERN.fullmatch(text)
    return match is not None and not MIDNIGHT_PATTERN.fullmatch(match["time"] or "")


def estimate_year_span(texts: Sequence[str]) -> float:
    """Return how many years the dates or calendar periods span, without the outer 1% on either side."""
    years = [int(year[0]) for text in texts if (year := re.search(r"^\d{4}|\d{4}(?!\d)", text))]
    two_digit_years = {text[-2:] for text in texts if not re.search(r"\d{4}", text)}
    span = float(np.ptp(np.quantile(years, [0.01, 0.99]))) if years else 0
    return max(span, len(two_digit_years) - 1)


def infer_date_order(texts: Sequence[str]) -> DateOrder | None:
    """Return the order of the day and the month that a date such as 31/01/2020 proves, if there is one."""
    for match in filter(None, map(DATE_PATTERN.fullmatch, texts)):
        if match["first"]:
            if int(match["first"]) > 12 or "." in match["separator"]:  # No locale writes month.day.year.
                return "day_first"
            if int(match["second"]) > 12:
                return "month_first"
    return None


def parse_dates(texts: Sequence[str], order: DateOrder | None, location: str) -> np.ndarray:
    """Return (n,) day numbers, with NaN for a missing value. Without an `order`, the texts must prove one.

    An ambiguous date raises an error, as does one that contradicts `order` or has a two-digit year.
    """
    order = order or infer_date_order(texts)
    formats = (*UNAMBIGUOUS_FORMATS, FORMAT_BY_ORDER[order]) if order else UNAMBIGUOUS_FORMATS
    days = np.full(len(texts), np.nan)
    for index, text in enumerate(texts):
        if is_placeholder(text):
            continue
        parsed = _parse_date(text, formats)
        if parsed is None:
            expected = f"a date with the {order.removesuffix('_first')} first" if order else "an unambiguous date"
            raise BadRequest(
                f"{location}: {text[:MAX_QUOTED_CELL_LENGTH]!r} is not {expected} and a four-digit year; {ISO_ADVICE}"
            )
        days[index] = parsed.toordinal()
    return days


def _parse_date(text: str, formats: Sequence[str]) -> date | None:
    match = DATE_PATTERN.fullmatch(text)
    if match is None:
        return None
    with suppress(ValueError):
        return date.fromisoformat(match["date"])
    # A month's name is truncated to the three letters of %b, which also covers "Sept".
    fields = " ".join(digits or month for digits, month in re.findall(r"(\d+)|([A-Za-z]{3})[A-Za-z]*", match["date"]))
    for date_format in formats:
        with suppress(ValueError):
            return datetime.strptime(fields, date_format).date()
    return None
