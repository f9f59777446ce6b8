"""Which features are a table, which type each column gets, and how saved files are read."""

import numpy as np
import pandas as pd
import pytest
from customers import sample_customers
from hypothesis import given, settings
from hypothesis import strategies as st

from relgraph.core.errors import InputError
from relgraph.indexer.audit import audit
from relgraph.indexer.encoding import describe_schema, encode_training_data
from relgraph.indexer.files import dataset, read

ROW_COUNT = 1000
CUSTOMERS = sample_customers(ROW_COUNT)
RNG = np.random.default_rng(0)


def infer_schema(features, **declarations):
    return describe_schema(encode_training_data(dataset(features, labels=CUSTOMERS.labels, **declarations)).encoder)


def encode_file(path, **columns):
    return encode_training_data(read(path, columns={"features": "*", **columns}))


def write_csv(table, path, **options):
    table.assign(label=CUSTOMERS.labels).to_csv(path, index=False, **options)
    return path


def test_the_summary_names_each_columns_type():
    assert infer_schema(CUSTOMERS.table) == {
        "feature_kind": "table",
        "numeric_columns": ["months", "charge", "traffic", "rating"],
        "categorical_columns": ["plan", "town", "region", "autopay"],
        "date_columns": ["born"],
        "ignored_columns": {"customer": "id or free text", "position": "id or counter", "seen": "time stamp"},
    }


def test_declarations_override_the_inference():
    schema = infer_schema(CUSTOMERS.table, categorical="months", ignore=["t*"], numeric=["position", "Region"])
    assert schema["numeric_columns"] == ["position", "region", "charge", "rating"]
    assert schema["categorical_columns"] == ["plan", "autopay", "months"]
    assert schema["ignored_columns"]["town"] == schema["ignored_columns"]["traffic"] == "declared"
    with pytest.raises(InputError, match="categorical: 'plna' is not one of the features"):
        infer_schema(CUSTOMERS.table, categorical="plna")
    with pytest.raises(InputError, match="'plan' is declared categorical and ignored"):
        infer_schema(CUSTOMERS.table, categorical="plan", ignore="plan")


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("label_id", CUSTOMERS.labels, "determines the label"),
        ("outcome", np.array(["stayed", "left"])[CUSTOMERS.labels], "determines the label"),
        ("x", CUSTOMERS.labels.argsort(kind="stable").argsort(), "id or counter"),
        ("accountId", RNG.integers(10**8, 10**9, 200).repeat(5), "id or counter"),
        ("x", 1.7e12 + RNG.integers(0, 10**9, ROW_COUNT), "time stamp"),
        ("Time", np.sort(RNG.integers(0, 500, ROW_COUNT)), "time stamp"),
        ("x", 20260100 + RNG.integers(1, 29, ROW_COUNT), "time stamp"),
        ("x", [f"{day}/03/26" for day in RNG.integers(1, 12, ROW_COUNT)], "time stamp"),
        ("x", np.full(ROW_COUNT, np.nan), "empty"),
        ("income", np.sort(RNG.normal(50_000, 15_000, ROW_COUNT).round()), None),
        ("days_late", RNG.integers(0, 90, ROW_COUNT), None),
        ("dependents", RNG.choice(["0", "1", "2", "3+"], ROW_COUNT), None),
    ],
)
def test_only_columns_that_describe_the_file_are_ignored(name, values, reason):
    assert infer_schema(CUSTOMERS.table[["charge"]].assign(**{name: values}))["ignored_columns"].get(name) == reason


@pytest.mark.parametrize(
    "values",
    [pd.Categorical(RNG.integers(0, 40, ROW_COUNT)), [f"{code:05}" for code in RNG.integers(0, 40, ROW_COUNT)]],
)
def test_numbers_that_are_typed_or_padded_as_codes_are_categorical(values):
    assert infer_schema(CUSTOMERS.table[["plan"]].assign(x=values))["categorical_columns"] == ["plan", "x"]


@pytest.mark.parametrize(
    ("features", "expected_kind"),
    [
        (RNG.normal(size=(ROW_COUNT, 16)), "embedding"),
        (RNG.normal(size=(ROW_COUNT, 16)).clip(min=1) - 1, "embedding"),
        (RNG.normal(size=(ROW_COUNT, 10)) + 12 * np.eye(10)[RNG.integers(0, 10, ROW_COUNT)], "embedding"),
        (RNG.integers(-128, 128, (ROW_COUNT, 64)), "embedding"),
        (pd.DataFrame(RNG.normal(size=(ROW_COUNT, 16))).add_prefix("dim_"), "embedding"),
        (np.exp(2 * RNG.normal(size=(ROW_COUNT, 16))), "continuous table"),
        (1e-13 * RNG.normal(size=(ROW_COUNT, 64)), "continuous table"),
        ((1e15 * RNG.normal(size=(ROW_COUNT, 64))).round(), "table"),
        (RNG.random((ROW_COUNT, 100)) < 0.2, "table"),
        (RNG.integers(0, 4, (ROW_COUNT, 5)), "discrete table"),
        (RNG.normal(size=(ROW_COUNT, 1)), "discrete table"),
    ],
)
def test_the_kind_of_unnamed_features_follows_from_their_values(features, expected_kind):
    assert infer_schema(features)["feature_kind"] == expected_kind


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y"},
        {"sep": "\t", "date_format": "%d/%m/%Y %H:%M", "na_rep": "NA"},
        {"sep": "|", "date_format": "%m/%d/%Y", "encoding": "utf-8-sig"},
        {"date_format": "%d-%b-%Y", "na_rep": "#N/A"},
        {"date_format": "%B %d, %Y"},
        {"date_format": "%Y%m%d"},
        {"date_format": "%Y-%m-%dT%H:%M:%SZ"},
    ],
    ids=str,
)
def test_a_csv_in_any_common_form_is_encoded_like_its_data_frame(options, tmp_path):
    expected = encode_training_data(dataset(CUSTOMERS.table, labels=CUSTOMERS.labels))
    table = CUSTOMERS.table.copy()
    table.loc[::2, "plan"] = " " + table["plan"].str.upper()
    table["autopay"] = table["autopay"].astype(str).str.upper()

    actual = encode_file(write_csv(table, tmp_path / "customers.csv", **options))

    np.testing.assert_allclose(actual.features, expected.features, atol=1e-5)
    np.testing.assert_allclose(expected.encoder.encode_features(actual.table), expected.features, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("charge", CUSTOMERS.table["charge"].map("${:.2f}".format), r"row 0, column 'charge': '\$"),
        ("traffic", CUSTOMERS.table["traffic"].map("{:,.0f}".format), "column 'traffic': '.*' is not a number"),
        ("months", CUSTOMERS.table["months"].astype(str).mask(lambda months: months.index == 7, "1O"), "row 7, .*'1O'"),
        ("born", CUSTOMERS.table["born"].dt.strftime("%d/%m/%y"), "column 'born': .* four-digit year"),
        ("born", CUSTOMERS.table["born"].dt.strftime("01/%m/%Y"), "column 'born': .* not an unambiguous date"),
    ],
)
def test_a_column_that_could_be_misread_is_rejected_until_it_is_ignored(name, values, message, tmp_path):
    path = write_csv(CUSTOMERS.table.assign(**{name: values}), tmp_path / "customers.csv")
    with pytest.raises(InputError, match=message):
        encode_file(path)
    assert name in describe_schema(encode_file(path, ignore=name).encoder)["ignored_columns"]


def test_thousands_of_categories_add_few_features():
    customers = sample_customers(20_000)
    assert customers.table["town"].nunique() > 1500
    assert encode_training_data(dataset(customers.table[["town", "charge"]])).features.shape[1] < 20


def test_an_empty_row_is_invalid_and_permits_no_missing_values():
    table = CUSTOMERS.table.reindex(range(-4, ROW_COUNT - 4))
    result = audit(dataset(table, CUSTOMERS.probs, CUSTOMERS.labels), trust_class_order=True)
    assert result.valid_indices.tolist() == list(range(4, ROW_COUNT))


CELL_KINDS = [
    st.floats(),
    st.integers(-(2**70), 2**70),
    st.integers(0, 3),
    st.booleans(),
    st.text(max_size=4),
    st.dates(),
    st.sampled_from(["1,5", "1,234", "2.5", "007", "31/02/2020", "1.2.1999", "NA", "inf", "\0", "[1]", "1_0"]),
]
COLUMN_VALUES = st.one_of(
    [st.lists(st.none() | kind, min_size=1, max_size=20) for kind in (*CELL_KINDS, st.one_of(CELL_KINDS))]
)


@settings(max_examples=100)
@given(st.lists(COLUMN_VALUES, min_size=1, max_size=3), st.sampled_from([6, 120]))
def test_any_table_is_audited_or_rejected_with_an_input_error(value_lists, row_count):
    table = {name: (values * row_count)[:row_count] for name, values in zip("abc", value_lists, strict=False)}
    try:
        result = audit(dataset(table, CUSTOMERS.probs[:row_count], np.arange(row_count) % 2), trust_class_order=True)
    except InputError:
        return
    assert np.isfinite(result.scores["outlier_score"][result.valid_indices]).all()
    assert np.isfinite(result.scores["label_score"][result.valid_indices]).all()
