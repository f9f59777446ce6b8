"""Labels in any form are resolved to class indices, or raise an error that says why not."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from relgraph.core.classes import Classes
from relgraph.core.errors import InputError
from relgraph.indexer.files import dataset, read

CLASS_NAMES = ["dog", "cat", "eel"]


def build_labelled_data(labels, class_count, classes=None):
    probs = np.full((len(labels), class_count), 1 / class_count) if class_count else None
    return dataset(np.ones((len(labels), 2)), probs, labels, classes=classes)


@pytest.mark.parametrize("class_count", [3, None])
@pytest.mark.parametrize(
    "labels",
    [
        [2, 0, -1, 1],
        [2, 0, None, 1],
        [2, 0, -100, 1],
        np.ma.masked_equal([2, 0, 9, 1], 9),
        pa.chunked_array([pa.array(["eel", "cat", None, "dog"]).dictionary_encode()]),
        ["eel", "cat", "-100", "dog"],
        np.array([2, 0, np.nan, 1], np.float16),
        torch.tensor([[2], [0], [-1], [1]]),
        pd.Series([2, 0, pd.NA, 1], dtype="Int64"),
        pd.DataFrame({"label": [3, 1, -1, 2]}),
        pa.array([[2], [0], [], [1]]),
        [[0, 0, 1], [1, 0, 0], [0, 0, 0], [0, 1, 0]],
        pd.get_dummies(["c", "a", None, "b"]),
        [70, 5, -1, 30],
        ["2.0", "0", "N/A", " 1"],
        ["eel", "cat", "", "dog "],
        np.array(["eel", "cat", np.nan, "dog"], object),
        ["eel", "cat", -1, "dog"],
        pd.Categorical(["eel", "cat", None, "dog"], CLASS_NAMES),
        ["10", "01", "", "02"],
    ],
)
def test_every_form_gives_the_same_class_indices(labels, class_count):
    data = build_labelled_data(labels, class_count)
    assert (data.labels.tolist(), data.classes.count) == ([2, 0, -1, 1], 3)


@pytest.mark.parametrize(
    ("labels", "class_count", "names", "expected_indices", "classes"),
    [
        ([1, -1, None], 2, None, [1, 0, -1], Classes(2, numbers=[-1, 1])),
        ([1, -1, -100], 2, None, [1, 0, -1], Classes(2, numbers=[-1, 1])),
        ([-100, 5], 2, [-100, 5], [0, 1], Classes(2, numbers=[-100, 5])),
        ([1, -1], 3, None, [1, -1], Classes(3)),
        ([1, -1, 0], 2, None, [1, -1, 0], Classes(2)),
        ([1, -1, 0], 3, [-1, 0, 1], [2, 0, 1], Classes(3, numbers=[-1, 0, 1])),
        ([True, False], 2, None, [1, 0], Classes(2)),
        ([1, 4], 4, None, [0, 3], Classes(4, numbers=[1, 2, 3, 4])),
        ([0, 2], 4, None, [0, 2], Classes(4)),
        ([1, 3], 3, CLASS_NAMES, [0, 2], Classes(3, CLASS_NAMES, [1, 2, 3])),
        (["cat", "dog"], 3, CLASS_NAMES, [1, 0], Classes(3, CLASS_NAMES)),
        (["None", "mild"], 2, None, [0, 1], Classes(2, ["None", "mild"])),
        (["NA", "EU", ""], 3, ["NA", "EU", "AS"], [0, 1, -1], Classes(3, ["NA", "EU", "AS"])),
        (["2", "10"], 3, ["10", "2", "7"], [1, 0], Classes(3, ["10", "2", "7"], [10, 2, 7])),
        ([2, 10], 3, ["10", "2", "7"], [1, 0], Classes(3, ["10", "2", "7"], [10, 2, 7])),
        ([2, 0], 3, ["10", "2", "7"], [2, 0], Classes(3, ["10", "2", "7"])),
        ([2, 0, 1], 3, ["2", "0", "1"], [2, 0, 1], Classes(3, ["2", "0", "1"])),
        (["2", "0", "1"], 3, ["2", "0", "1"], [0, 1, 2], Classes(3, ["2", "0", "1"], [2, 0, 1])),
        ([[0, 1], [1, 0]], 2, [1, 2], [1, 0], Classes(2, numbers=[1, 2])),
        ([None, None], 3, None, [-1, -1], Classes(3)),
    ],
)
def test_classes_are_inferred_and_resolve_the_same_labels_again(labels, class_count, names, expected_indices, classes):
    data = build_labelled_data(labels, class_count, names)
    assert (data.labels.tolist(), data.classes) == (expected_indices, classes)
    assert build_labelled_data(labels, class_count, classes).labels.tolist() == expected_indices


@pytest.mark.parametrize(
    ("labels", "class_count", "names", "message"),
    [
        ([0, 1, 1, 7], 4, None, "labels, row 3: '7' is not one of the 4 classes"),
        (["dog", "cow"], 3, CLASS_NAMES, r"row 1: 'cow' is not one of the 3 classes \(dog, cat, eel\)"),
        (["a", "b", "a", "b", "v"], 2, None, "row 4: 'v' is the rarest label"),
        (["a", "b"], 3, None, "2 different names .* the model has 3 classes; give `classes`"),
        (["0", "1", "?"], 2, None, r"row 2: '\?' is not a class number"),
        (["cat", "Cat", "dog"], None, None, "only in case"),
        ([0, 1.5], None, None, "row 1: '1.5' is not a whole number.* give `classes`"),
        (["10", "2"], 2, None, "text order"),
        ([-1, 0, 1], 3, None, "-1 may be one of the 3 classes or a missing label"),
        ([{"a": []}], None, None, "empty vectors or records"),
        ([[0, 1], [1, 1]], 2, None, "row 1: .* multi-label"),
        ([[0.5, 0.5], [1, 0]], 2, None, "row 0: .* not one-hot"),
        ([["a"], ["a", "b"]], 2, None, "multi-label"),
        (["a", "b", "a|b"], None, None, "row 2: .* multi-label"),
        ([[0, 1], [1, 0]], 3, None, "one-hot over 2 classes, but there are 3"),
        ([0, 1], 2, CLASS_NAMES, "`classes` names 3 classes, but the model's outputs have 2 columns"),
        ([0, 1], 2, ["a", "a"], "'a' appears more than once"),
        ([0, 1], 2, Classes(3), "the training data has 3 classes"),
    ],
)
def test_invalid_labels_raise_a_specific_error(labels, class_count, names, message):
    with pytest.raises(InputError, match=message):
        build_labelled_data(labels, class_count, names)


@pytest.mark.parametrize(
    ("labels", "ambiguous_label"),
    [(["mild", "None", "severe"], "None"), (["AS", "NA", "EU"], "NA"), ([0, -1, 1], -1), ([-2, -1, 2], -1)],
)
def test_without_probabilities_a_possible_class_is_not_made_unlabelled(labels, ambiguous_label):
    with pytest.raises(InputError, match=f"row 1: '{ambiguous_label}' may be a class or a missing label"):
        build_labelled_data(labels, None)
    assert build_labelled_data(labels, None, labels).labels.tolist() == [0, 1, 2]
    assert build_labelled_data(labels, None, labels[::2]).labels.tolist() == [0, -1, 1]


@pytest.mark.parametrize("class_count", [2, None])
def test_unicode_forms_of_a_name_are_one_class(class_count):
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    data = build_labelled_data([decomposed, "bar", composed], class_count)
    assert (data.labels.tolist(), data.classes.names) == ([1, 0, 1], ["bar", composed])
    assert build_labelled_data([decomposed, "bar"], class_count).classes.names == ["bar", decomposed]
    for label, name in ((composed, decomposed), (decomposed, composed)):
        assert build_labelled_data([label], class_count, ["bar", name]).labels.tolist() == [1]
        assert build_labelled_data([label], class_count, Classes(2, ["bar", name])).labels.tolist() == [1]


def test_labels_unknown_to_the_training_data_are_marked():
    assert build_labelled_data(["eel", "cow", "", "1", "2.5"], 3, Classes(3, CLASS_NAMES)).labels.tolist() == [
        2,
        3,
        -1,
        1,
        3,
    ]


def test_class_count_applies_without_probabilities():
    assert dataset(np.ones((2, 2)), labels=[0, 2], class_count=4).labels.tolist() == [0, 2]


def test_declared_classes_must_equal_those_of_the_training_data(tmp_path):
    np.savez(tmp_path / "data.npz", features=np.ones((1, 2)), labels=["eel"], classes=CLASS_NAMES)
    for training_classes in (Classes(3, CLASS_NAMES), Classes(3)):
        data = read(tmp_path / "data.npz", classes=training_classes)
        assert (data.labels.tolist(), data.classes) == ([2], training_classes)
    with pytest.raises(InputError, match="class 0 is 'dog' here and 'cat' there"):
        read(tmp_path / "data.npz", classes=Classes(3, sorted(CLASS_NAMES)))


def test_numeric_class_names_must_be_in_the_training_order(tmp_path):
    np.savez(tmp_path / "data.npz", features=np.ones((1, 2)), classes=["0", "1"])
    with pytest.raises(InputError, match="class 0 is '0' here and '1' there"):
        read(tmp_path / "data.npz", classes=Classes(2, ["1", "0"]))


def test_csv_cannot_distinguish_class_indices_from_numeric_names(tmp_path):
    (tmp_path / "data.csv").write_text("label,f0\n0,1\n1,1\n")
    with pytest.raises(InputError, match="CSV has no types to distinguish them"):
        read(tmp_path / "data.csv", columns={"classes": "1,0"})


def read_joined(directory, table, ids=("007", "8", "9", "8")):
    np.savez(directory / "data.npz", features=np.ones((4, 2)), **({"ids": ids} if ids else {}))
    (directory / "labels.csv").write_text("id,answer\n" + table)
    return read(directory / "data.npz", labels_table=directory / "labels.csv", columns={"labels": "answer"})


def test_labels_are_joined_by_id(tmp_path):
    data = read_joined(tmp_path, "8,dog\n99,eel\n007,cat\n8,dog\n")
    assert (data.labels.tolist(), data.classes.names) == ([0, 1, -1, 1], ["cat", "dog"])
    assert read_joined(tmp_path, "3,dog\n0,cat\n", ids=None).labels.tolist() == [0, -1, -1, 1]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("7,cat\n8,dog\n", "row 0: '7' may be an id such as '007'"),
        ("1.2E+15,cat\n8,dog\n", r"row 0: '1.2E\+15' may be an id"),
        ("8,cat\n8,dog\n", "id '8' both 'cat' and 'dog'"),
        ("a,cat\n", "no id is in the labels table"),
        ("", "no rows"),
    ],
)
def test_a_join_that_would_lose_labels_is_rejected(table, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_joined(tmp_path, table)


def test_row_numbers_counted_from_one_are_rejected(tmp_path):
    with pytest.raises(InputError, match="row numbers from 0, but '4' is not"):
        read_joined(tmp_path, "1,a\n2,b\n3,a\n4,b\n", ids=None)
