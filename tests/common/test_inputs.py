"""The input parser, through its callers: the client and `dataset` must accept and reject the same inputs."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from servers import run_server
from synthetic import CLASS_NAMES, SyntheticClassifier, as_dataset, to_arrays

from relgraph.client import BadRequest, Client
from relgraph.common import requests
from relgraph.core.errors import InputError
from relgraph.indexer.files import dataset
from relgraph.indexer.index import index
from relgraph.service import Scorer

FEATURE_NAMES = [f"Gauge {letter}" for letter in "abcdefghijklmnopqrstuvwx"]
INPUT_CONVERTERS = {
    "torch": lambda rows: {
        "features": torch.tensor(rows.features).requires_grad_(),
        "labels": torch.tensor(rows.labels),
    },
    "float64": lambda rows: {"features": rows.features.astype(float), "labels": rows.labels.astype(float)},
    "lists": lambda rows: {name: values.tolist() for name, values in to_arrays(rows).items()},
    "not contiguous": lambda rows: {"features": np.asfortranarray(rows.features)},
    "logits": lambda rows: {"probs": None, "logits": np.log(rows.probs) + 30},
    "names": lambda rows: {"labels": [CLASS_NAMES[label] for label in rows.labels]},
    "padded names": lambda rows: {"labels": [f"{CLASS_NAMES[label]} " for label in rows.labels]},
    "one-hot": lambda rows: {"labels": torch.eye(6)[rows.labels]},
    "column vector": lambda rows: {"labels": rows.labels[:, None]},
    "pandas": lambda rows: {
        "features": pd.Series(list(rows.features)),
        "probs": pd.DataFrame(rows.probs),
        "labels": pd.Categorical.from_codes(rows.labels, CLASS_NAMES),
    },
    "arrow": lambda rows: {name: pa.array(values.tolist()) for name, values in to_arrays(rows).items()},
}


def to_feature_frame(rows):
    return pd.DataFrame(rows.features, columns=FEATURE_NAMES)


def build_store(store_directory, data_generator, get_overrides):
    """`get_overrides` maps the training or calibration rows to the arguments of `dataset` that replace their arrays."""
    training_rows = data_generator.sample_rows(600)
    calibration_rows = data_generator.sample_rows(200, seed=1)
    training_data = as_dataset(training_rows, **get_overrides(training_rows))
    calibration_overrides = get_overrides(calibration_rows) | {"classes": training_data.classes}
    index(training_data, store_directory, as_dataset(calibration_rows, **calibration_overrides))
    return store_directory


@pytest.fixture(scope="module")
def named_store(data_generator, tmp_path_factory):
    """A store with feature names and class names."""
    return build_store(
        tmp_path_factory.mktemp("named"),
        data_generator,
        lambda rows: {"features": to_feature_frame(rows), "classes": CLASS_NAMES},
    )


@pytest.fixture
def named_store_client(named_store, tmp_path):
    with run_server(named_store, tmp_path / "state") as server, Client(server.target) as client:
        yield client


def test_all_input_types_give_the_same_scores(client, data_generator):
    rows = data_generator.sample_rows(50)
    expected = client.score(**to_arrays(rows)).label_score
    for name, convert_rows in INPUT_CONVERTERS.items():
        actual = client.score(**to_arrays(rows) | convert_rows(rows)).label_score
        np.testing.assert_allclose(actual, expected, 1e-3, err_msg=name)


def test_missing_label_is_never_parsed_as_class_zero(client, data_generator):
    rows = data_generator.sample_rows(3)
    label_columns = [
        [None, 0, -1],
        [np.nan, 0.0, np.nan],
        ["", "ant", np.nan],
        pd.array([None, 0, None], "Int64"),
        pd.array([None, "ant", None], "string"),
        pa.array([None, 0, None]),
    ]
    for labels in label_columns:
        scores = client.score(rows.features, rows.probs, labels)
        assert np.isnan(scores.label_score).tolist() == [True, False, True]
        assert set(scores.status) == {"ok"}
    scores = client.score(rows.features, rows.probs, ["yak", 2.5, "bee"])
    assert scores.status.tolist() == ["unknown_label", "unknown_label", "ok"]


def test_client_and_dataset_parse_inputs_identically(client, data_generator, monkeypatch):
    monkeypatch.setattr(requests, "MAX_CHUNK_ROW_COUNT", 25)
    rows = data_generator.sample_rows(60)
    is_missing = np.arange(60) % 7 == 0
    label_names = np.array(CLASS_NAMES)[rows.labels]
    expected_labels = np.where(is_missing, -1, rows.labels)
    expected_scores = client.score(rows.features, rows.probs, expected_labels).label_score
    overrides_by_case = {
        "sparse matrix": {"features": scipy.sparse.csr_matrix(rows.features)},
        "axes of length 1": {"features": rows.features[:, :, None, None], "probs": rows.probs[:, None]},
        "list of tensors": {"features": list(torch.tensor(rows.features, requires_grad=True))},
        "list reprs": {"features": pd.Series(map(str, rows.features.tolist()))},
        "Arrow list column": {"features": pa.table({"embedding": rows.features.tolist()})},
        "ignore_index": {"labels": np.where(is_missing, -100, rows.labels)},
        "spreadsheet text": {"labels": np.where(is_missing, "#N/A", [f"{label}.0" for label in rows.labels])},
        "integers and NULL": {"labels": np.where(is_missing, "NULL", rows.labels.astype(object)).tolist()},
        "padded names": {"labels": np.where(is_missing, " n/a", np.strings.add(label_names, " ")).tolist()},
        "Arrow dictionary": {"labels": pa.chunked_array([pa.array(label_names, mask=is_missing).dictionary_encode()])},
        "sparse one-hot": {"labels": scipy.sparse.csr_array(np.eye(6)[rows.labels] * ~is_missing[:, None])},
        "reversed dummies": {"labels": pd.get_dummies(np.where(is_missing, None, label_names)).iloc[:, ::-1]},
    }
    for case, overrides in overrides_by_case.items():
        arguments = to_arrays(rows) | {"labels": expected_labels} | overrides
        scores = client.score(**arguments)
        np.testing.assert_allclose(scores.label_score, expected_scores, 1e-3, err_msg=case)
        assert "unknown_label" not in scores.status, case
        data = dataset(**arguments, classes=CLASS_NAMES)
        np.testing.assert_array_equal(data.labels, expected_labels, err_msg=case)
        np.testing.assert_array_equal(data.features, rows.features, err_msg=case)


@pytest.mark.parametrize(
    ("get_overrides", "message"),
    [
        (lambda rows: {"labels": rows.labels + 1}, "numbered from 1, but the training data's from 0"),
        (lambda rows: {"labels": [str(label + 1) for label in rows.labels]}, "numbered from 1"),
        (lambda rows: {"labels": np.eye(7)[rows.labels]}, "one-hot over 7 classes, but there are 6"),
        (lambda rows: {"probs": None, "logits": rows.probs.round(1)}, "pass them as probs"),
        (lambda rows: {"features": rows.features.reshape(-1, 4, 6)}, "pool or flatten"),
        (lambda rows: {"features": torch.empty(40, 24, device="meta")}, "cannot be converted to an array"),
    ],
)
def test_client_and_dataset_reject_the_same_inputs(client, data_generator, get_overrides, message):
    rows = data_generator.sample_rows(40)
    arguments = to_arrays(rows) | get_overrides(rows)
    with pytest.raises(BadRequest, match=message):
        client.score(**arguments)
    with pytest.raises(InputError, match=message):
        dataset(**arguments, classes=as_dataset(rows, classes=CLASS_NAMES).classes)


def test_single_unknown_label_gets_a_status_and_is_not_taken_for_one_based_numbering(client, data_generator):
    rows = data_generator.sample_rows(300, from_classes=[1, 2, 3])
    labels = np.maximum(rows.labels, 1)
    labels[0] = 6
    for row_count in (2, 300):
        scores = client.score(rows.features[:row_count], rows.probs[:row_count], labels[:row_count])
        assert np.flatnonzero(scores.status == "unknown_label").tolist() == [0]


def test_table_columns_are_matched_by_name(named_store_client, data_generator):
    rows = data_generator.sample_rows(20)
    expected = named_store_client.score(**to_arrays(rows)).outlier_score
    features = to_feature_frame(rows).rename(columns=lambda name: name.upper().replace(" ", "_")).iloc[:, ::-1]
    probs = pd.DataFrame(rows.probs, columns=CLASS_NAMES).add_suffix(" score").iloc[:, [3, 4, 5, 0, 1, 2]]
    for convert_frame in (
        lambda frame: frame,
        pa.table,
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.to_records(index=False),
    ):
        scores = named_store_client.score(convert_frame(features), convert_frame(probs))
        np.testing.assert_allclose(scores.outlier_score, expected, atol=1e-3)
    for get_first_row in (lambda frame: frame.iloc[0], lambda frame: frame.iloc[0].to_dict()):
        scores = named_store_client.score(get_first_row(features), get_first_row(probs))
        np.testing.assert_allclose(scores.outlier_score, expected[:1], atol=1e-3)
    with pytest.raises(BadRequest, match=r"missing \(Gauge a\) and some are unknown \(dial\)"):
        named_store_client.score(features.rename(columns={"GAUGE_A": "dial"}), probs)
    with pytest.raises(BadRequest, match="yak score"):
        named_store_client.score(features, probs.rename(columns={"ant score": "yak score"}))


def test_column_names_are_matched_to_the_reloaded_store(named_store, data_generator, tmp_path):
    rows = data_generator.sample_rows(100, seed=2)
    store_directory = shutil.copytree(named_store, tmp_path / "store")
    with Scorer(store_directory) as scorer:
        scores_before = scorer.score(to_feature_frame(rows), rows.probs)
        build_store(store_directory, data_generator, lambda rows: {"features": to_feature_frame(rows).iloc[:, ::-1]})
        scorer.reload(force=True)
        scores_after = scorer.score(to_feature_frame(rows), rows.probs)
    assert scores_before.store_ids != scores_after.store_ids
    np.testing.assert_allclose(scores_after.outlier_score, scores_before.outlier_score, atol=0.05)


def test_single_probability_column_has_its_training_class_unless_its_name_says_otherwise(tmp_path):
    data_generator = SyntheticClassifier(class_count=2)
    class_names = np.array(["fraud", "legit"])

    def get_overrides(rows):
        return {"probs": pd.Series(rows.probs[:, 0], name="p_fraud"), "labels": class_names[rows.labels]}

    rows, true_labels = data_generator.sample_with_true_labels(100, seed=2)
    with Scorer(build_store(tmp_path, data_generator, get_overrides)) as scorer:
        for probs in (rows.probs[:, 0], pd.Series(rows.probs[:, 1], name="p_legit")):
            suggested_labels = scorer.score(rows.features, probs).suggested_label
            assert (suggested_labels == class_names[true_labels]).mean() > 0.9


@pytest.mark.parametrize(
    "transform_probs",
    [lambda probs: probs**0.5 * 0.9, lambda probs: np.where(probs == probs.max(1, keepdims=True), probs, 0)],
    ids=["sigmoids", "top_k"],
)
def test_store_normalizes_its_kind_of_outputs_even_for_a_single_row(transform_probs, data_generator, tmp_path):
    data_generator = replace(data_generator, smoothing=0.3)
    rows = data_generator.sample_rows(50, seed=2)
    probs = transform_probs(rows.probs)
    with Scorer(build_store(tmp_path, data_generator, lambda rows: {"probs": transform_probs(rows.probs)})) as scorer:
        batch_scores = scorer.score(rows.features, probs)
        single_scores = scorer.score(rows.features[:1], probs[:1])
        invalid_scores = scorer.score(rows.features[:3], np.array([[0], [-1], [2]]) * np.ones(6))
    assert "invalid_probs" not in batch_scores.status
    assert batch_scores.is_outlier.mean() < 0.1
    assert single_scores.outlier_score[0] == pytest.approx(batch_scores.outlier_score[0], abs=1e-3)
    assert set(invalid_scores.status) == {"invalid_probs"}
