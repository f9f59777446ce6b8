"""Scores on imperfect data: near-duplicates, raw units, missing values, and few or already correct labels."""

import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import f1_score
from synthetic import SyntheticClassifier, add_jitter, as_dataset, expand_to_clips, save_rows, shuffle_rows, to_arrays

from relgraph.core.errors import InputError
from relgraph.core.rows import Status
from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.indexer.audit import audit
from relgraph.indexer.files import read
from relgraph.indexer.index import build_store, index
from relgraph.indexer.report.audit import write_audit_report
from relgraph.service import Scorer


def audit_rows(rows, **extras):
    return audit(as_dataset(rows, **extras), device="cpu", trust_class_order=True)


def index_and_score(directory, training, calibration, rows, **options):
    index(training, directory / "store", calibration, device="cpu", **options)
    with Scorer(directory / "store", device="cpu") as scorer:
        return scorer.score(**rows)


@pytest.mark.parametrize("largest_group_size", [6, 1500])
def test_near_duplicates_are_grouped_and_do_not_support_each_other(data_generator, largest_group_size):
    rows, true_labels = data_generator.sample_with_true_labels(1500)
    originals = np.r_[np.arange(1500), np.random.default_rng(0).integers(750, size=2000), [7] * largest_group_size]
    result = audit_rows(add_jitter(rows[originals]))
    assert f1_score((rows.labels != true_labels)[originals], result.is_label_error) > 0.88
    assert result.table()["duplicate_of"].to_pylist() == [""] * 1500 + list(map(str, originals[1500:]))
    summary = result.to_summary()
    assert (summary["duplicate_groups"], summary["conflicting_groups"]) == (len(set(originals[1500:])), 0)


def test_the_minority_label_among_near_duplicates_is_flagged():
    data_generator = SyntheticClassifier(noise_std=0.45, label_noise_rate=0)
    rows = data_generator.sample_rows(1000)
    hardest = rows.probs.max(1).argmin()
    rows = add_jitter(rows[np.r_[np.arange(1000), [hardest] * 5]])
    rows.labels[[hardest, -5, -4, -3, -2]], rows.labels[-1] = rows.probs[hardest].argsort()[[-2, -1]]
    result = audit_rows(rows)
    assert result.is_label_error[-1]
    assert result.to_summary()["conflicting_groups"] == 1


def test_near_duplicates_stay_on_one_side_of_the_hold_out(data_generator, tmp_path):
    training = as_dataset(shuffle_rows(expand_to_clips(data_generator.sample_rows(2500), max_length=5)))
    scores = index_and_score(
        tmp_path, training, None, to_arrays(data_generator.sample_rows(3000, seed=1)), hold_out=0.3
    )
    assert scores.is_outlier.mean() < 0.025


def test_served_rows_name_the_training_row_that_they_duplicate(client, data_generator, training_rows):
    rows = concatenate_rows([add_jitter(training_rows[:50]), data_generator.sample_rows(500, seed=5)])
    assert client.score(**to_arrays(rows)).duplicate_of.tolist() == [f"t{row}" for row in range(50)] + [""] * 500


def test_leaked_calibration_rows_are_counted(data_generator, training_rows):
    calibration = concatenate_rows([data_generator.sample_rows(300, seed=1), add_jitter(training_rows[:40])])
    metadata = build_store(as_dataset(training_rows), as_dataset(calibration), device="cpu")[1]
    assert (metadata["leaked_calibration_rows"], metadata["calibration_rows"]) == (40, 300)


def test_a_columns_unit_and_origin_do_not_matter_and_constant_or_sparse_columns_do_not_dominate(
    data_generator, training_rows
):
    rng = np.random.default_rng(0)
    expected = audit_rows(training_rows).scores
    raw = training_rows.features * 10 ** rng.uniform(-3, 4, 24) * rng.choice([1, -1], 24)
    raw += raw.std(0) * rng.uniform(-100, 100, 24)
    extras = np.c_[np.full(3000, 1e6), np.arange(3000) % 1000 == 0]
    for features, agreement in ((raw, 0.999), (np.c_[raw, extras], 0.95)):
        # Marked as encoded, since the binary column would otherwise make the features a table.
        result = audit(replace(as_dataset(training_rows, features=features), is_encoded=True), device="cpu").scores
        for name in ("outlier_score", "label_score"):
            assert np.corrcoef(result[name], expected[name])[0, 1] > agreement


def test_noise_on_values_at_the_bound_of_their_range_makes_no_outliers(data_generator, tmp_path):
    training, calibration, rows = (
        replace(part, features=part.features.clip(min=0))
        for part in (data_generator.sample_rows(2000, seed) for seed in range(3))
    )
    scores = index_and_score(tmp_path, as_dataset(training), as_dataset(calibration), to_arrays(add_jitter(rows)))
    assert scores.is_outlier.mean() < 0.02


def test_values_may_be_missing_only_where_they_were_in_training(data_generator, tmp_path):
    training, calibration, rows = (data_generator.sample_rows(1000, seed) for seed in range(3))
    for part in (training, calibration, rows):
        part.features[::5, 3] = np.nan
    rows.features[1, 4] = np.nan
    scores = index_and_score(tmp_path, as_dataset(training), as_dataset(calibration), to_arrays(rows))
    assert np.flatnonzero(scores.status != "ok").tolist() == [1]
    assert scores.is_outlier[::5].mean() < 0.04


def test_correct_labels_of_a_rare_class_are_not_flagged():
    rows = SyntheticClassifier(class_count=2, label_noise_rate=0, noise_std=0.3).sample_rows(
        6000, from_classes=[0] * 49 + [1]
    )
    odds = rows.probs * np.float32([49, 1])
    rows = replace(rows, probs=odds / odds.sum(1, keepdims=True))
    assert audit_rows(rows).is_label_error[rows.labels == 1].mean() < 0.15


def test_high_and_low_label_scores_are_calibrated_probabilities():
    rows, true_labels = SyntheticClassifier(noise_std=0.3, label_noise_rate=0.15).sample_with_true_labels(12_000)
    label_scores, is_wrong = audit_rows(rows).scores["label_score"], rows.labels != true_labels
    for is_in_range in (label_scores <= 0.2, label_scores > 0.5, label_scores > 0.8):
        assert is_wrong[is_in_range].mean() == pytest.approx(label_scores[is_in_range].mean(), abs=0.06)


def test_a_confirmed_label_is_not_flagged_again(data_generator, tmp_path):
    rows = data_generator.sample_rows(500)
    path = save_rows(tmp_path / "a.npz", rows)
    kept, corrected, unconfirmed = np.flatnonzero(audit_rows(rows).is_label_error)[:3]
    lines = f"{kept},{rows.labels[kept]},yes", f"{corrected},0,TRUE", f"{unconfirmed},{rows.labels[unconfirmed]},"
    (tmp_path / "decisions.csv").write_text("\n".join(["id,label,confirmed", *lines]))
    result = audit(read(path, labels_table=tmp_path / "decisions.csv"), device="cpu").scores
    assert result["label_score"][[kept, corrected]].tolist() == [0, 0]
    assert result["is_label_error"][[kept, corrected, unconfirmed]].tolist() == [False, False, True]


def test_probabilities_that_have_memorized_the_labels_are_detected(data_generator):
    rows, true_labels = data_generator.sample_with_true_labels(3000)
    result = audit_rows(replace(rows, probs=np.eye(6, dtype=np.float32)[rows.labels] * 0.94 + 0.01))
    assert result.to_summary()["memorised_labels"]
    assert f1_score(rows.labels != true_labels, result.is_label_error) > 0.8


def test_a_very_small_training_set_has_low_support(data_generator):
    result = audit_rows(data_generator.sample_rows(12))
    assert (result.scores["status"] == Status.LOW_SUPPORT).all()
    assert not result.is_label_error.any()


def test_a_few_invalid_rows_are_excluded_and_many_are_rejected(data_generator, tmp_path):
    rows = data_generator.sample_rows(500)
    rows.features[3], rows.features[9, 2] = 0, np.nan
    result, result_without_them = audit_rows(rows), audit_rows(rows[np.delete(np.arange(500), [3, 9])])
    assert result.scores["status"][[3, 9]].tolist() == [Status.ZERO_FEATURES, Status.NON_FINITE_FEATURES]
    np.testing.assert_array_equal(
        np.delete(result.scores["label_score"], [3, 9]), result_without_them.scores["label_score"]
    )
    assert result.to_summary()["invalid_rows"] == 2
    write_audit_report(result, tmp_path / "report.html", name="rows")
    assert not re.search(r"[> ](nan|inf)[< ]", (tmp_path / "report.html").read_text())
    rows.features[:100] = 0
    with pytest.raises(InputError, match="100 rows are invalid"):
        audit_rows(rows)


def test_a_store_with_a_head_scores_as_it_was_calibrated(data_generator, tmp_path):
    rows = data_generator.sample_rows(200, seed=1)
    expected = index_and_score(
        tmp_path, as_dataset(data_generator.sample_rows(1500), probs=None), None, to_arrays(rows) | {"probs": None}
    )
    with Scorer(tmp_path / "store", device="cpu") as scorer:
        np.testing.assert_array_equal(scorer.score(**to_arrays(rows)).label_score, expected.label_score)


def test_among_rows_that_share_a_sentinel_only_true_duplicates_are_named(data_generator, tmp_path):
    training, new = data_generator.sample_rows(10_000), data_generator.sample_rows(20, seed=2)
    training.features[:8, 0] = new.features[:, 0] = 99_999
    new.features[:8] = training.features[:8]
    scores = index_and_score(
        tmp_path, as_dataset(training), as_dataset(data_generator.sample_rows(200, seed=1)), to_arrays(new)
    )
    assert scores.duplicate_of.tolist() == [*map(str, range(8)), *[""] * 12]
