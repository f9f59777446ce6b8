"""A decisions file is applied as it was saved, and a table that a spreadsheet has converted is never misapplied."""

import numpy as np
import pytest

from relgraph.core.classes import Classes
from relgraph.core.errors import InputError
from relgraph.indexer.files import read
from relgraph.indexer.files.labels_table import resolve_table_labels
from relgraph.indexer.files.reader import read_labels_table, read_removal_table

HEADER = "id,label,confirmed,drop\n"
VERSION_0_2_HEADER = "id,label,confirmed\n"
NUMERIC_NAMES = ["0", "1", "10", "2"]


@pytest.fixture
def write_decisions(tmp_path):
    def write_text(text):
        (tmp_path / "decisions.csv").write_text(text, "utf-8-sig")
        return tmp_path / "decisions.csv"

    return write_text


@pytest.fixture
def read_with_decisions(write_decisions, tmp_path):
    def read_data(text, labels=("a", "b", "a", "b"), **arrays):
        features = np.arange(2 * len(labels)).reshape(-1, 2)
        np.savez(tmp_path / "data.npz", features=features, labels=labels, **arrays)
        return read(tmp_path / "data.npz", labels_table=write_decisions(text))

    return read_data


def get_label_names(data):
    return data.classes.labels_or_blank[data.labels].tolist()


def test_dropped_rows_are_removed_and_the_others_keep_their_row_numbers(read_with_decisions):
    data = read_with_decisions(HEADER + "1,ignored,yes,yes\n2,b,yes,no\n0,,yes,no\n")
    assert data.ids.tolist() == ["0", "2", "3"]
    assert data.features[:, 0].tolist() == [0, 4, 6]
    assert get_label_names(data) == ["", "b", "b"]
    assert data.is_confirmed.tolist() == [True, True, False]
    assert data.dropped_ids == ("1",)
    assert data.summarize_relabelling() == {"labels_changed": 2, "dropped_rows": 1}


def test_an_empty_label_in_a_file_of_version_0_2_only_removes_the_label(read_with_decisions):
    data = read_with_decisions(VERSION_0_2_HEADER + "1,,yes\n")
    assert get_label_names(data) == ["a", "", "a", "b"]
    assert data.dropped_ids == ()


def test_a_feature_may_be_called_drop(tmp_path):
    (tmp_path / "data.csv").write_text("label,rise,drop\na,1,2\n")
    assert read(tmp_path / "data.csv", columns={"features": "*"}).feature_names == ["rise", "drop"]


@pytest.mark.parametrize(
    ("text", "expected_ids"),
    [
        (HEADER + "'007,,yes,yes\nb,cat,yes,no\nc,,yes,no\n", ["007"]),
        (HEADER + "b,cat,yes,no\n", []),
        ("id,Drop\na,TRUE\nb,\n", ["a"]),
        (VERSION_0_2_HEADER + "a,,yes\nb,cat,yes\nc,None,yes\n", ["a"]),
        ("id,label\na,\nb,cat\n", ["a", "b"]),
        ("id\na\n'007\n", ["a", "'007"]),
    ],
)
def test_removal_takes_the_dropped_rows_of_a_decisions_file_and_all_rows_of_other_tables(
    text, expected_ids, write_decisions
):
    assert read_removal_table(write_decisions(text), {}).dropped_ids == expected_ids


@pytest.mark.parametrize(("header", "flags"), [(HEADER, "yes,no"), (VERSION_0_2_HEADER, "yes")])
def test_numeric_labels_in_a_decisions_file_are_class_names(header, flags, read_with_decisions, write_decisions):
    text = f"{header}0,2,{flags}\n"
    assert read_with_decisions(text, [0, 1, 2, 3], classes=NUMERIC_NAMES).labels.tolist() == [3, 1, 2, 3]
    table = read_labels_table(write_decisions(text), {})
    assert resolve_table_labels(table, Classes(4, NUMERIC_NAMES)).tolist() == [3]
    assert table.is_dropped.tolist() == [False]

    table = read_labels_table(write_decisions(f"{text}1,3,{flags}\n"), {})
    with pytest.raises(InputError, match=r"decisions\.csv: labels, row 1: '3' is not one of the 4 classes"):
        resolve_table_labels(table, Classes(4, NUMERIC_NAMES))


def test_a_confirmed_table_of_class_numbers_is_in_numeric_order(read_with_decisions):
    text = VERSION_0_2_HEADER + "".join(f"{row},{11 - row},yes\n" for row in range(12))
    data = read_with_decisions(text, list(range(12)), probs=np.eye(12))
    assert data.labels.tolist() == list(range(11, -1, -1))


def test_escaped_cells_match_exactly(read_with_decisions):
    text = HEADER + "'7,'1.1,yes,no\n''7,'1-2,yes,no\n"
    names = ["1.10", "1.1", "1-2", "1.10"]
    data = read_with_decisions(text, names, ids=["7", "007", "x", "'7"], classes=names[:3])
    assert get_label_names(data) == ["1.1", "1.1", "1-2", "1-2"]


@pytest.mark.parametrize("has_probs", [False, True])
@pytest.mark.parametrize(
    ("names", "converted_label"),
    [
        (["01", "02", "10"], "1"),
        (["1-2", "3-4", "5+"], "2-Jan"),
        (["1-2", "3-4", "5+"], "01/02/2027"),
        (["1-2", "3-4", "5+"], "46389"),
        (["MARCH1", "SEPT2", "TP53"], "1-Mar"),
        (["2031-05-01", "2031-06-01", "other"], "5/1/2031"),
        (["1.10", "1.1", "other"], "1.1"),
        (["True", "False", "other"], "TRUE"),
    ],
)
def test_a_converted_label_is_rejected(names, converted_label, has_probs, read_with_decisions, write_decisions):
    text = f"id,label\n0,\n1,{converted_label}\n"
    message = f"decisions.csv: labels, row 1: '{converted_label}' may be a class .* a spreadsheet has converted"
    with pytest.raises(InputError, match=message):
        read_with_decisions(text, names * 2, **({"probs": np.full((6, 3), 1 / 3)} if has_probs else {}))
    with pytest.raises(InputError, match=message):
        resolve_table_labels(read_labels_table(write_decisions(text), {}), Classes(3, names))


@pytest.mark.parametrize(
    ("labels", "arrays", "cell", "expected_label"),
    [
        (["1-2", "3-4"] * 2, {}, "5-6", "5-6"),
        (["0", "1"] * 2, {"classes": ["0", "1"]}, "1.0", "1"),
        ([False, True] * 2, {}, "TRUE", 1),
    ],
)
def test_an_unambiguous_label_is_not_mistaken_for_a_conversion(
    labels, arrays, cell, expected_label, read_with_decisions
):
    assert get_label_names(read_with_decisions(f"id,label\n0,{cell}\n", labels, **arrays))[0] == expected_label


@pytest.mark.parametrize(
    ("original_id", "converted_id"),
    [("3-14", "14-Mar"), ("007", "7"), ("08", "8"), ("1234567890123456789", "1234567890123450000"), ("2.50", "2.5")],
)
def test_a_converted_id_is_rejected(original_id, converted_id, read_with_decisions):
    with pytest.raises(InputError, match=f"decisions.csv: ids, row 1: '{converted_id}' may be .* '{original_id}'"):
        read_with_decisions(f"id,label\nx,b\n{converted_id},a\n", ids=["x", original_id, "8", "y"])


def test_every_unmatched_row_is_counted_and_its_decision_is_kept(read_with_decisions):
    text = HEADER + "w,b,yes,no\np,zebra,yes,no\nq,,yes,yes\nr,a,no,no\n,a,yes,no\n"
    data = read_with_decisions(text, ids=list("wxyz"))
    assert data.summarize_relabelling() == {
        "labels_changed": 1,
        "unmatched_label_rows": 4,
        "unmatched_label_ids": ["p", "q", "r", ""],
    }
    assert data.other_decisions == {"p": "zebra", "q": None}
    assert data.classes.names == ["a", "b"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("0,a,yes,no\n3,typo,yes,no\n", "labels, row 1: 'typo' is not one of the 2 classes"),
        ("0,a,yes,no\n3,a,maybe,no\n", "confirmed, row 1: 'maybe'"),
        ("0,a,yes,no\n3,a,yes,x\n", "drop, row 1: 'x'"),
        ("0,a,yes,no\n9,a,yes,no\n", "ids, row 1: the data has no ids"),
        ("3,a,yes,no\n3,b,yes,no\n", "rows 0 and 1 give id '3' both"),
        ("3,,yes,yes\n3,,yes,no\n", "row 1: keeps id '3', which another row drops"),
        ("".join(f"{row},,yes,yes\n" for row in range(4)), "it drops all 4 rows"),
    ],
)
def test_an_error_names_the_table_and_its_row(lines, message, read_with_decisions, tmp_path):
    with pytest.raises(InputError) as error:
        read_with_decisions(HEADER + lines, probs=np.full((4, 2), 0.5))
    assert str(error.value).startswith(f"{tmp_path / 'decisions.csv'}: {message}")
