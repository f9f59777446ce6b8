"""A labels table overrides the labels of its rows, and relgraph's result tables survive a round trip."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import save_rows

from relgraph.core.classes import Classes
from relgraph.core.errors import InputError
from relgraph.indexer.audit import audit
from relgraph.indexer.files import read, write_table
from relgraph.indexer.files.text_formats import read_csv

CLASS_NAMES = ["dog", "cat", "eel"]
UNIFORM_PROBS = np.full((4, 3), 1 / 3)


def read_corrected(directory, table, arrays, **options):
    np.savez(directory / "data.npz", features=np.ones((4, 2)), **arrays)
    (directory / "fixes.csv").write_text("id,label\n" + table)
    return read(directory / "data.npz", labels_table=directory / "fixes.csv", **options)


@pytest.mark.parametrize(
    ("arrays", "table", "expected_indices", "changed_count"),
    [
        ({"labels": [0, 1, 2, 2]}, "3,0\n1,1\n", [0, 1, 2, 0], 1),
        ({"labels": [0, 1, 2, 2]}, "3,\n", [0, 1, 2, -1], 1),
        ({"labels": [0, 1, 2, -100]}, "3,1.0\n2,2.0\n", [0, 1, 2, 1], 1),
        ({"labels": [1, 2, 3, 3], "probs": UNIFORM_PROBS}, "0,2\n", [1, 1, 2, 2], 1),
        ({"labels": ["a", "b", "c", "c"], "probs": UNIFORM_PROBS}, "0,b\n", [1, 1, 2, 2], 1),
        ({"labels": ["a", "b", "B", "b"]}, "2,b\n", [0, 1, 1, 1], 1),
        ({"labels": ["a", "c", "c", "c"]}, "2,b\n", [0, 2, 1, 2], 1),
        ({"labels": [1, 2, 3, 3], "classes": CLASS_NAMES}, "3,dog\n0,dog\n", [0, 1, 2, 0], 1),
        ({"labels": np.eye(3)[[0, 1, 2, 2]], "classes": CLASS_NAMES}, "3,cat\n", [0, 1, 2, 1], 1),
        ({"labels": [9, 9, 9, 9]}, "0,a\n1,b\n2,a\n3,b\n", [0, 1, 0, 1], 4),
        ({"labels": UNIFORM_PROBS}, "0,a\n1,b\n2,a\n3,b\n", [0, 1, 0, 1], 4),
        ({}, "0,a\n1,b\n", [0, 1, -1, -1], 2),
        ({"labels": [0, 1, 0, 1], "ids": list("xxyy")}, "x,1\nx,0\ny,0\ny,1\n", [1, 0, 0, 1], 2),
    ],
)
def test_other_rows_keep_their_label(arrays, table, expected_indices, changed_count, tmp_path):
    data = read_corrected(tmp_path, table, arrays)
    assert (data.labels.tolist(), data.changed_label_count) == (expected_indices, changed_count)


def test_the_data_and_the_table_may_have_different_label_columns(tmp_path):
    data = read_corrected(tmp_path, "0,1\n", {"intent": [0, 0, 1, 1]}, columns={"labels": "intent"})
    assert data.labels.tolist() == [1, 0, 1, 1]


def test_an_unknown_label_is_rejected_in_training_data_and_marked_in_other_data(tmp_path):
    with pytest.raises(InputError, match=r"fixes\.csv: labels, row 0: 'cow' is not one of the 2 classes"):
        read_corrected(tmp_path, "2,cow\n", {"labels": [0, 1, 0, 1]})
    data = read_corrected(tmp_path, "2,cow\n", {"labels": [0, 1, 0, 1]}, classes=Classes(3, CLASS_NAMES))
    assert (data.labels.tolist(), data.raw_labels[2]) == ([0, 1, 3, 1], "cow")


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_an_audit_result_table_changes_nothing_until_it_is_edited(suffix, data_generator, tmp_path):
    names = ["=a", "-b", "+1x", "@d", "'-e", "None"]
    ids = [f"{'-+@='[row % 4]}r{row}" for row in range(200)]
    path = save_rows(tmp_path / "data.npz", data_generator.sample_rows(200), classes=names, ids=ids)
    first_audit = audit(read(path))
    table = tmp_path / f"scores{suffix}"
    write_table(first_audit.table(), table)
    second_audit = audit(read(path, labels_table=table))
    assert second_audit.table() == first_audit.table()
    assert "labels_changed" not in first_audit.to_summary()
    assert second_audit.to_summary()["labels_changed"] == 0
    relabelled_data = read(path, labels_table=table, columns={"labels": "suggested_label"})
    assert relabelled_data.labels.tolist() == first_audit.scores["suggested_label"].tolist()
    assert relabelled_data.changed_label_count == first_audit.is_label_error.sum()


@settings(max_examples=60)
@given(st.lists(st.text("'=+-@1a\",", min_size=1, max_size=4), min_size=1, max_size=9))
def test_any_text_survives_a_csv_round_trip(texts):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "out.csv")
        write_table(pa.table({"id": texts, "row": range(len(texts))}), path)
        assert read_csv(path)["id"].to_pylist() == texts
