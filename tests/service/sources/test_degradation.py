"""A sustained alert pages. In any row order, healthy traffic must never raise one, and degraded traffic must."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from servers import get_statuses
from sklearn.metrics import roc_auc_score
from synthetic import (
    SyntheticClassifier,
    as_dataset,
    expand_to_clips,
    remove_labels,
    shuffle_rows,
    sort_by_label,
    to_arrays,
)

from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.indexer.index import index
from relgraph.service import Scorer

GENERATOR = SyntheticClassifier(label_noise_rate=0.02)
COLUMN_NAMES = [f"sensor {letter}" for letter in "abcdefghijklmnopqrstuvwx"]
in_every_order = pytest.mark.parametrize("reorder_rows", [shuffle_rows, sort_by_label, expand_to_clips])


@pytest.fixture(scope="module")
def low_noise_store(tmp_path_factory):
    """Its columns have names, and its calibration rows contain near-duplicates."""

    def to_dataset(rows):
        return as_dataset(rows, features=pd.DataFrame(rows.features, columns=COLUMN_NAMES))

    store_directory = tmp_path_factory.mktemp("low_noise") / "store"
    calibration_rows = expand_to_clips(GENERATOR.sample_rows(2000, seed=101), max_length=4)
    index(to_dataset(GENERATOR.sample_rows(4000, seed=100)), store_directory, to_dataset(calibration_rows))
    return store_directory


@pytest.fixture
def scorer(low_noise_store):
    with Scorer(low_noise_store) as scorer:
        yield scorer


def find_sustained_kinds(scorer, rows):
    """Score the rows as a stream."""
    return {alert.kind for alert in scorer.score(**to_arrays(rows)).alerts if alert.sustained}


def find_degradations(scorer, rows):
    """Assess the rows as a batch."""
    return set(scorer.assess(**to_arrays(rows)).summaries[0].harms)


def get_status(scorer):
    return get_statuses(scorer)["default"]


def sample_noisy_inputs(row_count):
    """Return correctly labelled rows with noisier features, on which the same model is much less accurate."""
    rows = replace(GENERATOR, noise_std=0.42, label_noise_rate=0).sample_rows(row_count)
    return replace(rows, probs=GENERATOR.predict_probs(rows.features))


def sample_seasonal_rows():
    classes_by_season = [[0, 1, 1], [2, 5], [3, 4, 4]] * 2
    return concatenate_rows(
        [GENERATOR.sample_rows(1500, seed, classes) for seed, classes in enumerate(classes_by_season)]
    )


@pytest.mark.parametrize(
    "rows", [sort_by_label(GENERATOR.sample_rows(9000)), sample_seasonal_rows()], ids=["sorted", "seasonal"]
)
def test_a_class_mix_shift_fires_but_is_never_sustained(scorer, rows):
    alerts = scorer.score(**to_arrays(rows)).alerts
    assert "class_mix" in {alert.kind for alert in alerts}
    assert not any(alert.sustained for alert in alerts)
    assert not find_degradations(scorer, rows)


@pytest.mark.parametrize("has_ids", [False, True])
def test_near_duplicate_frames_raise_no_alert(scorer, has_ids):
    rows = expand_to_clips(GENERATOR.sample_rows(1000), max_length=40)
    assert not scorer.score(**to_arrays(rows), ids=range(len(rows)) if has_ids else None).alerts


def test_interleaved_clips_of_several_cameras_raise_no_alert(scorer):
    rows = expand_to_clips(GENERATOR.sample_rows(1600), max_length=12)
    indices_by_camera = np.arange(len(rows) // 8 * 8).reshape(8, -1)
    assert not scorer.score(**to_arrays(rows[indices_by_camera.T.ravel()])).alerts


@in_every_order
def test_ood_rows_are_a_degradation(scorer, reorder_rows):
    rows = reorder_rows(shuffle_rows(GENERATOR.sample_rows(1600), GENERATOR.sample_ood_rows(400)))
    assert "foreign" in find_sustained_kinds(scorer, rows)
    assert "foreign" in find_degradations(scorer, rows)


def test_entirely_ood_traffic_is_sustained_within_a_few_hundred_rows(scorer):
    assert not find_sustained_kinds(scorer, GENERATOR.sample_rows(1000))
    assert "foreign" in find_sustained_kinds(scorer, GENERATOR.sample_ood_rows(520))


@in_every_order
def test_seven_points_more_label_noise_is_a_degradation_and_its_rate_is_estimated(scorer, reorder_rows):
    rows = reorder_rows(replace(GENERATOR, label_noise_rate=0.09).sample_rows(5000))
    assert find_sustained_kinds(scorer, rows) == find_degradations(scorer, rows) == {"labels"}
    for rates in (get_status(scorer), scorer.assess(**to_arrays(rows)).summaries[0]):
        lower_bound, upper_bound = rates.wrong_label_interval
        assert rates.wrong_label_rate == pytest.approx(0.09, abs=0.015)
        assert lower_bound < rates.wrong_label_rate < upper_bound < lower_bound + 0.03


def test_errors_of_the_model_on_shifted_inputs_are_not_attributed_to_the_labels(scorer):
    rows = sample_noisy_inputs(3000)
    for kinds in (find_sustained_kinds(scorer, rows), find_degradations(scorer, rows)):
        assert "accuracy" in kinds
        assert "labels" not in kinds
    expected_accuracy = (rows.probs.argmax(1) == rows.labels).mean()
    assert get_status(scorer).measured_accuracy == pytest.approx(expected_accuracy, abs=1e-6)
    assert get_status(scorer).wrong_label_rate is None


def test_accuracy_is_estimated_without_labels(scorer):
    rows, true_labels = GENERATOR.sample_with_true_labels(3000)
    scorer.score(**to_arrays(remove_labels(rows[:99])))
    assert get_status(scorer).estimated_accuracy is None

    error_scores = scorer.score(**to_arrays(remove_labels(rows))).error_score
    predictions = rows.probs.argmax(1)
    error_rate = (predictions != rows.labels).mean()
    assert get_status(scorer).estimated_accuracy == pytest.approx(1 - error_rate, abs=0.02)
    assert get_status(scorer).measured_accuracy is None
    assert error_scores.mean() == pytest.approx(error_rate, abs=0.02)
    assert roc_auc_score(predictions != true_labels, error_scores) > 0.9
    assert "accuracy" in find_sustained_kinds(scorer, remove_labels(sample_noisy_inputs(3000)))


@pytest.mark.parametrize(
    "corrupt_column",
    [np.zeros_like, lambda column: np.full_like(column, column[0]), lambda column: column * 10],
    ids=["zero", "constant", "scaled"],
)
def test_one_broken_column_is_a_degradation_and_is_named(scorer, corrupt_column):
    rows = remove_labels(GENERATOR.sample_rows(1000))
    rows.features[:, 7] = corrupt_column(rows.features[:, 7])
    alerts = scorer.score(**to_arrays(rows)).alerts
    (feature_alert,) = [alert for alert in alerts if alert.sustained and alert.kind == "features"]
    (summary,) = scorer.assess(**to_arrays(rows)).summaries
    assert feature_alert.columns[0] == summary.columns[0] == COLUMN_NAMES[7]
    assert "features" in summary.harms


def test_attribution_tracks_the_recent_rows_and_identifies_them_by_row_number(scorer):
    for phase, classes in enumerate([[0], [4]]):
        rows = GENERATOR.sample_rows(1200, seed=phase, from_classes=classes)
        for start in range(0, len(rows), 10):
            scorer.score(**to_arrays(rows[start : start + 10]))
        (class_mix_alert,) = [alert for alert in get_status(scorer).alerts if alert.kind == "class_mix"]
        assert class_mix_alert.classes == classes
        assert len(set(class_mix_alert.ids)) == len(class_mix_alert.ids) > 3
        assert {int(row_id) // 1200 for row_id in class_mix_alert.ids} == {phase}


def test_the_log_record_of_an_alert_has_its_attribution(scorer, caplog):
    with caplog.at_level(logging.INFO, "relgraph"):
        alert = scorer.score(**to_arrays(GENERATOR.sample_ood_rows(100))).alerts[0]
    assert alert.ids
    assert alert.classes
    for name in ("source", "kind", "classes", "columns", "ids", "onset_row"):
        assert getattr(caplog.records[0], name) == getattr(alert, name)


@pytest.mark.parametrize("reorder_rows", [sort_by_label, expand_to_clips])
def test_sorted_or_duplicated_traffic_can_be_accepted_as_a_baseline(scorer, reorder_rows):
    def sample_shifted_rows(seed):
        rows = GENERATOR.sample_rows(900, seed)
        return reorder_rows(replace(rows, features=rows.features - 0.2))

    assert find_sustained_kinds(scorer, sample_shifted_rows(0))
    scorer.accept("default")
    assert not find_sustained_kinds(scorer, concatenate_rows([sample_shifted_rows(seed) for seed in (1, 2, 3)]))
    assert find_sustained_kinds(scorer, GENERATOR.sample_ood_rows(1000))
