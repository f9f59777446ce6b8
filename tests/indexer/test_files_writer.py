import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from relgraph.core.errors import InputError
from relgraph.indexer.files import check_destination, write_table


def write_and_parse_csv(columns, path):
    write_table(pa.table(columns), path)
    with path.open(newline="", encoding="utf-8") as file:
        return {name: list(cells) for name, *cells in zip(*csv.reader(file), strict=True)}


def test_booleans_and_missing_numbers_can_be_parsed_again(tmp_path):
    columns = {"flag": [True, False, True], "score": [0.5, np.nan, None], "rank": [1, None, 2]}
    cells = write_and_parse_csv(columns, tmp_path / "out.csv")
    assert cells["flag"] == ["true", "false", "true"]
    np.testing.assert_array_equal(np.array(cells["score"]).astype(float), [0.5, np.nan, np.nan])
    np.testing.assert_array_equal(np.array(cells["rank"]).astype(float), [1, np.nan, 2])


@pytest.mark.parametrize("encode", [pa.array, lambda texts: pa.array(texts).dictionary_encode()])
def test_formulas_are_escaped_and_other_values_are_unchanged(encode, tmp_path):
    formulas = ["=1+1", "@SUM(A1)", "-1+2", " +A1", "\tx"]
    plain = ["-1", "+1", "-2.5e3", "007", 'a=b,"c"\né']
    cells = write_and_parse_csv({"text": encode(formulas + plain)}, tmp_path / "out.csv")
    assert cells["text"] == [f"'{formula}" for formula in formulas] + plain


def test_parquet_does_not_escape_values(tmp_path):
    table = pa.table({"id": ["=1+1"], "flag": [True]})
    write_table(table, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet") == table


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(pa.ArrowException):
        write_table(pa.table({"nested": [[1]]}), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


@pytest.mark.parametrize(("name", "message"), [("out.xlsx", ".csv or .parquet"), ("no/out.csv", "does not exist")])
def test_an_invalid_destination_is_rejected(name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        check_destination(tmp_path / name)
