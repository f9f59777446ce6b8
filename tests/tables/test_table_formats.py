"""The spellings of numbers, dates and ids that exported files have."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from relgraph.core.errors import InputError
from relgraph.core.fitting.table_schema import is_table
from relgraph.indexer.encoding import encode_training_data
from relgraph.indexer.files import dataset

ROW_COUNT = 600
RNG = np.random.default_rng(0)
PLANS = RNG.choice(["basic", "plus"], ROW_COUNT)
AMOUNTS = pd.Series(RNG.lognormal(6, 1, ROW_COUNT).round(2))
BIRTH_DATES = pd.Series(pd.Timestamp("1950-01-01") + pd.to_timedelta(RNG.integers(18_000, size=ROW_COUNT), "D"))
RECENT_DATES = pd.Timestamp("2025-01-01") + pd.to_timedelta(RNG.integers(200, size=ROW_COUNT), "D")
IS_MISSING = np.arange(ROW_COUNT) % 20 == 3


def encode_column(values, name="x"):
    return encode_training_data(dataset(pd.DataFrame({"plan": PLANS, name: values})))


@pytest.mark.parametrize("placeholder", ["?", "-", ".", "na", "Unknown", "#DIV/0!", "#NV", "0000-00-00"])
@pytest.mark.parametrize("values", [AMOUNTS, BIRTH_DATES], ids=["numbers", "dates"])
def test_a_placeholder_among_numbers_or_dates_is_a_missing_value(values, placeholder):
    expected = encode_column(values.mask(IS_MISSING))
    actual = encode_column(values.astype(str).mask(IS_MISSING, placeholder))
    np.testing.assert_allclose(actual.features, expected.features, atol=1e-5)


def test_a_placeholder_among_text_is_a_category():
    assert encode_column(RNG.choice(["+", "-", "?", "unknown"], ROW_COUNT)).encoder.columns[1].width == 3


@pytest.mark.parametrize(
    "date_format",
    ["%d. %m. %Y", "%Y. %m. %d.", "%Y年%m月%d日", "%A, %B %d, %Y", "%d%b%Y", "%d %b %Y", "%m/%d/%Y 12:00:00 AM"],
)
def test_a_date_is_encoded_alike_in_each_spelling(date_format):
    texts = BIRTH_DATES.dt.strftime(date_format).str.replace("Sep ", "Sept ")
    np.testing.assert_allclose(encode_column(texts).features, encode_column(BIRTH_DATES).features, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("x", RECENT_DATES.strftime("%Y-%m"), "time stamp"),
        ("x", RECENT_DATES.strftime("%Y%m").astype(int), "time stamp"),
        ("x", RECENT_DATES.strftime("%b-%y"), "time stamp"),
        ("x", RECENT_DATES.to_period("Q"), "time stamp"),
        ("x", RECENT_DATES.strftime("%d. März %Y"), "time stamp"),
        ("month", RECENT_DATES.sort_values().strftime("%b"), "time stamp"),
        ("month", RECENT_DATES.strftime("%b"), "categorical"),
        ("elapsed", RNG.exponential(size=ROW_COUNT).cumsum(), "time stamp"),
        ("timestamp", RNG.integers(10**5, size=ROW_COUNT), "time stamp"),
        ("userid", RNG.integers(10**8, size=ROW_COUNT), "id or counter"),
        ("account_number", RNG.integers(10**8, size=ROW_COUNT), "id or counter"),
        ("unpaid", RNG.integers(10**8, size=ROW_COUNT), "numeric"),
        ("price_index", RNG.integers(80, 300, ROW_COUNT), "numeric"),
        ("tenure", RNG.integers(11, size=ROW_COUNT), "numeric"),
        ("x", AMOUNTS.map("{:.3f}".format), "numeric"),
        ("x", np.where(IS_MISSING, "?", [f"{code:03}" for code in RNG.integers(40, size=ROW_COUNT)]), "categorical"),
        ("x", [f"SKU {number}" for number in RNG.integers(40, size=ROW_COUNT)], "categorical"),
    ],
)
def test_a_column_gets_the_type_that_suits_later_rows(name, values, expected):
    column = encode_column(values, name).encoder.columns[1]
    assert (column.reason or column.type) == expected


def test_a_named_id_is_ignored_in_a_tiny_table():
    encoder = encode_training_data(dataset({"plan": PLANS[:6], "customerID": list("abcdef")})).encoder
    assert encoder.columns[1].reason == "id or free text"


@pytest.mark.parametrize("number_format", ["CHF {:.2f}", "R$ {:.2f}", "₹{:.0f}", "{:.2f} kr", "{:.0f} km"])
def test_numbers_with_a_currency_or_a_unit_are_rejected(number_format):
    with pytest.raises(InputError, match=r"row 0, column 'x': .* no unit"):
        encode_column(AMOUNTS.map(number_format.format))


@pytest.mark.parametrize("create_table", [pd.DataFrame, pa.table])
def test_periods_as_thousands_separators_are_rejected(create_table):
    texts = [f"{amount:,.0f}".replace(",", ".") for amount in AMOUNTS]
    with pytest.raises(InputError, match=r"column 'x': '\d+\.\d{3}' .* thousands separator"):
        encode_training_data(dataset(create_table({"plan": PLANS, "x": texts})))


def test_infinite_values_cause_no_warning():
    features = RNG.normal(size=(ROW_COUNT, 16)).astype(np.float32)
    features[:3, 0] = np.inf
    with warnings.catch_warnings(action="error"):
        assert not is_table(features, [])
