"""A header identifies its column's class or feature, regardless of case and separators."""

import numpy as np
import pandas as pd
import pytest

from relgraph.core.classes import Classes
from relgraph.core.errors import InputError
from relgraph.indexer.files import dataset, read

PROBS = np.array([[0.75, 0.125, 0.125], [0.25, 0.5, 0.25], [0, 0.375, 0.625]])


def write_csv(directory, labels, headers, probs=PROBS):
    pd.DataFrame(probs, columns=headers).assign(label=labels, f0=1).to_csv(directory / "rows.csv", index=False)
    return directory / "rows.csv"


def get_label_probs(data):
    return data.probs[np.arange(len(data)), data.labels].tolist()


@pytest.mark.parametrize(
    ("labels", "headers"),
    [
        (["owl", "ant", "gnu"], ["PROB_OWL", "Prob Ant", "prob-gnu"]),
        (["sea owl", "Ant", "gnu"], ["prob_sea_owl", "prob_ant", "prob_gnu"]),
        (["b2", "b10", "b1"], ["prob_b2", "prob_b10", "prob_b1"]),
        (["grade_2", "grade_0", "grade_1"], ["prob_grade_2", "prob_grade_0", "prob_grade_1"]),
        (["Type 2", "Type 1", "Type 3"], ["prob_type2", "prob_type1", "prob_type3"]),
        (["-ve", "+ve", "ve"], ["prob_-ve", "prob_+ve", "prob_ve"]),
        (["c", "C", "c++"], ["prob_c", "prob_C", "prob_c++"]),
        (["owl", "ant", "gnu"], ["prob(owl)", "prob(ant)", "prob(gnu)"]),
        ([7, 3, 5], ["prob_7", "prob_3", "prob_5"]),
    ],
)
def test_a_header_names_its_class(labels, headers, tmp_path):
    path = write_csv(tmp_path, labels, headers)
    training_data = read(path)
    assert get_label_probs(training_data) == PROBS.diagonal().tolist()
    assert training_data.classes.labels[training_data.labels].tolist() == labels
    reordered_classes = Classes(3, sorted(labels)) if isinstance(labels[0], str) else Classes(3, numbers=[5, 7, 3])
    assert get_label_probs(read(path, classes=reordered_classes)) == PROBS.diagonal().tolist()
    in_memory = dataset(PROBS, pd.DataFrame(PROBS, columns=headers), labels, classes=reordered_classes.labels)
    assert get_label_probs(in_memory) == PROBS.diagonal().tolist()


@pytest.mark.parametrize(
    ("labels", "header"),
    [
        (["fraud", "legit"], "prob_fraud"),
        (["spam", "ham"], "PROB_SPAM"),
        (["is bad", "ok"], "probability is_bad"),
        (["fraud", "not_fraud"], "prob_is_fraud"),
        (["not_fraud", "fraud"], "prob_not_fraud"),
        (["legit", "fraud"], "prob_not_fraud"),
        (["y", "p"], "prob"),
        ([0, 1], "prob_0"),
        ([1, 0], "p1"),
        ([False, True], "prob_false"),
    ],
)
def test_the_class_that_a_single_column_names_becomes_the_second(labels, header, tmp_path):
    path = write_csv(tmp_path, labels, [header], [[0.75], [0.125]])
    data = read(path)
    assert (data.labels.tolist(), get_label_probs(data)) == ([1, 0], [0.75, 0.875])
    if "not" not in header and header != "prob":
        assert get_label_probs(dataset(PROBS[:2], pd.read_csv(path)[header], labels, classes=labels)) == [0.75, 0.875]


def test_booleans_name_classes_in_either_order(tmp_path):
    path = write_csv(tmp_path, [True, False], ["prob_True", "prob_False"], [[0.75, 0.25], [0.125, 0.875]])
    assert get_label_probs(read(path)) == [0.75, 0.875]


def test_one_hot_headers_name_their_classes():
    labels = pd.get_dummies(["owl", "ant", "owl"], prefix="label")
    assert dataset(PROBS, PROBS, labels, classes=["owl", "gnu", "ant"]).labels.tolist() == [0, 2, 0]


def test_a_header_of_another_class_is_rejected(tmp_path):
    path = write_csv(tmp_path, ["owl"] * 3, ["prob_owl", "prob_ant", "prob_yak"])
    with pytest.raises(InputError, match=r"prob_yak do not each name one of the classes \(ant, gnu, owl\)"):
        read(path, classes=Classes(3, ["ant", "gnu", "owl"]))


def get_feature_order(headers, names):
    return dataset(pd.DataFrame([range(len(headers))], columns=headers)).reorder_features(names).features[0].tolist()


@pytest.mark.parametrize(
    ("headers", "names", "expected_order"),
    [
        (["Petal Width", "AGE ", "dose_2"], ["age", "dose 2", "petal_width"], [1, 2, 0]),
        (["f10", "F01", "f_2"], ["f1", "f2", "f10"], [1, 2, 0]),
        (["a", "A", "b"], ["B", "A", "a"], [2, 1, 0]),
        (["x_1_1", "x_11"], ["X11", "X1_1"], [1, 0]),
        (["emb_1", "emb_0"], ["f0", "f1"], [1, 0]),
        ([0, 1], ["age", "dose"], [0, 1]),
    ],
)
def test_features_are_matched_by_name(headers, names, expected_order):
    assert get_feature_order(headers, names) == expected_order


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        (["dose", "years", "mass"], r"missing \(age\) and some are unknown \(years\)"),
        (["dose", "age"], r"missing \(mass\);"),
        (["dose", "age", "mass", "row"], r"unknown \(row\);"),
        (["dose", "Age", "AGE"], r"missing \(age, mass\)"),
        (["a", "b", "c"], r"missing \(age, dose, mass\)"),
    ],
)
def test_the_error_lists_unmatched_features(headers, message):
    with pytest.raises(InputError, match=message):
        get_feature_order(headers, ["age", "dose", "mass"])
