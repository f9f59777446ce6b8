from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score
from synthetic import CLASS_NAMES, SyntheticClassifier, as_dataset, to_arrays

from relgraph.core import InputError, cut_scores
from relgraph.core.model.model import Head
from relgraph.core.store.store import load_store
from relgraph.indexer.audit import audit
from relgraph.indexer.files import dataset, read
from relgraph.indexer.index import index


def test_the_audit_has_one_output_row_for_each_input_row_in_order(data_generator):
    rows = data_generator.sample_rows(600)
    rows.labels[5] = -1
    table = audit(as_dataset(rows, classes=CLASS_NAMES, ids=np.arange(600) + 1000)).table().to_pydict()
    assert table["id"] == [str(1000 + row) for row in range(600)]
    assert table["label"] == [None if label < 0 else CLASS_NAMES[label] for label in rows.labels]
    assert (table["is_label_error"][5], table["suggested_label"][5]) == (False, CLASS_NAMES[rows.probs[5].argmax()])
    assert np.isnan(table["label_score"][5])
    np.testing.assert_allclose(table["cut_score"], cut_scores(rows.features, rows.probs, rows.labels), atol=1e-3)
    for label, suggested, flagged in zip(
        table["label"], table["suggested_label"], table["is_label_error"], strict=True
    ):
        assert label is None or (suggested != label) == flagged


@pytest.mark.parametrize("probs_as_features", [False, True])
def test_overwriting_the_probabilities_changes_no_score_and_no_file(tmp_path, probs_as_features):
    rows = SyntheticClassifier(class_count=70).sample_rows(700)
    for name, values in to_arrays(rows).items():
        np.save(tmp_path / name, values)
    data = read(tmp_path)
    data = replace(data, features=data.probs) if probs_as_features else data
    expected = audit(data).table()
    assert audit(data, overwrite_probs=True).table() == expected
    np.testing.assert_array_equal(np.load(tmp_path / "probs.npy"), rows.probs)


@pytest.mark.parametrize("order", [[1, 0, 2, 3, 4, 5], [1, 2, 3, 4, 5, 0]])
def test_classes_in_another_order_than_the_columns_are_rejected(training_rows, order):
    data = as_dataset(replace(training_rows, probs=training_rows.probs[:, order]), classes=CLASS_NAMES)
    with pytest.raises(InputError, match=r"another order than the model's columns: \d+% of the rows labelled 'ant'"):
        audit(data)
    assert audit(data, trust_class_order=True).to_summary()["rows"] == len(training_rows)


def test_rare_classes_that_the_model_never_predicts_do_not_look_like_a_wrong_order(data_generator):
    rows = data_generator.sample_rows(2000, from_classes=[0] * 10 + [1, 2, 3, 4, 5])
    probs = rows.probs.copy()
    probs[:, 0] += probs[:, 1:3].sum(1)
    probs[:, 1:3] = 0
    assert audit(as_dataset(replace(rows, probs=probs))).to_summary()["classes"] == 6


def test_calibration_features_are_matched_by_name(data_generator, training_rows, tmp_path):
    def create_named_dataset(rows, step=1):
        frame = pd.DataFrame(rows.features).add_prefix("dim ").iloc[:, ::step]
        return dataset(frame, rows.probs, rows.labels)

    held_out = data_generator.sample_rows(200, seed=1)
    stores = [
        index(create_named_dataset(training_rows[:500]), tmp_path / str(step), create_named_dataset(held_out, step))
        for step in (1, -1)
    ]
    assert stores[0].id == stores[1].id


def test_many_invalid_calibration_rows_are_named_and_nothing_is_written(data_generator, training_rows, tmp_path):
    calibration = data_generator.sample_rows(200)
    calibration.features[3:30, 2] = np.inf
    with pytest.raises(InputError, match=r"calibration: .*row 3, column 2: inf"):
        index(as_dataset(training_rows), tmp_path / "store", as_dataset(calibration))
    assert not list(tmp_path.iterdir())


def test_probabilities_need_calibration_rows_or_a_fraction_to_hold_out(training_rows, tmp_path):
    with pytest.raises(InputError, match="give --calibration"):
        index(as_dataset(training_rows), tmp_path)
    metadata = index(as_dataset(training_rows), tmp_path, hold_out=0.2).metadata
    assert (metadata["rows"], metadata["calibration_rows"]) == (2400, 600)


def test_features_and_labels_alone_give_a_store_with_a_head(tmp_path):
    rows, true_labels = SyntheticClassifier().sample_with_true_labels(2000)
    data = dataset(rows.features, labels=rows.labels)
    assert average_precision_score(rows.labels != true_labels, audit(data).scores["label_score"]) > 0.9
    index(data, tmp_path)
    store = load_store(tmp_path)[0]
    assert (store.model.head.predict_probs(rows.features).argmax(1) == true_labels).mean() > 0.9


def test_a_head_that_is_not_the_models_is_rejected(data_generator, training_rows):
    with pytest.raises(InputError, match="not this model's last layer"):
        audit(as_dataset(training_rows), head=Head(data_generator.class_centres[::-1], np.zeros(6)))
    with pytest.raises(InputError, match="turns 5 features into 6 classes, but the data has 24 features"):
        audit(as_dataset(training_rows), head=Head(data_generator.class_centres[:, :5], np.zeros(6)))
