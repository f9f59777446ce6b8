"""Minimum quality on seeded data, and the guarantees of the scores."""

from dataclasses import replace

import dense
import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from synthetic import SyntheticClassifier, as_dataset, remove_labels, score_with_store

from relgraph.core.errors import InputError
from relgraph.core.graph.kernel import Kernel
from relgraph.core.model.calibration import ScoreCalibration
from relgraph.core.model.model import Settings
from relgraph.core.rows import Rows, Status
from relgraph.core.scores.outlier import compute_p_values, validate_alpha
from relgraph.core.scoring import score_rows
from relgraph.indexer.audit import audit
from relgraph.indexer.index import build_store

DATA_GENERATORS = {
    "binary": SyntheticClassifier(class_count=2, noise_std=0.3),
    "ten classes": SyntheticClassifier(class_count=10, label_noise_rate=0.2),
    "many small classes": SyntheticClassifier(class_count=60, feature_count=48),
    "heavy noise": SyntheticClassifier(label_noise_rate=0.4),
}


def audit_rows(rows, **settings):
    return audit(as_dataset(rows), Settings(**settings), device="cpu", trust_class_order=True)


def build_test_store(training, calibration):
    return build_store(as_dataset(training), as_dataset(calibration), device="cpu", trust_class_order=True)[0]


def score_new_rows(store, rows):
    return score_with_store(store, rows).scores


@pytest.mark.parametrize("data_generator", DATA_GENERATORS.values(), ids=DATA_GENERATORS)
def test_wrong_labels_are_detected_in_training_rows_and_new_ones(data_generator):
    training_rows, training_truth = data_generator.sample_with_true_labels(5000)
    new_rows, new_truth = data_generator.sample_with_true_labels(2000, seed=2)
    audit_result = audit_rows(training_rows)
    new_scores = score_new_rows(build_test_store(training_rows, data_generator.sample_rows(1000, seed=1)), new_rows)

    noise_rate = pytest.approx(data_generator.label_noise_rate, abs=0.035)
    assert audit_result.to_summary()["estimated_noise_rate"] == noise_rate
    for scores, rows, true_labels in (
        (audit_result.scores, training_rows, training_truth),
        (new_scores, new_rows, new_truth),
    ):
        is_wrong = rows.labels != true_labels
        is_flagged = scores["label_score"] > 0.5
        assert average_precision_score(is_wrong, scores["label_score"]) > 0.93
        assert f1_score(is_wrong, is_flagged) > 0.85
        assert (scores["suggested_label"] == true_labels)[is_wrong & is_flagged].mean() > 0.9
        assert scores["label_score"].mean() == noise_rate


def test_duplicates_of_a_mislabelled_row_do_not_support_each_other(data_generator):
    rows, true_labels = data_generator.sample_with_true_labels(300)
    original_indices = np.arange(3000) % 300
    assert (
        f1_score((rows.labels != true_labels)[original_indices], audit_rows(rows[original_indices]).is_label_error)
        > 0.85
    )


def test_features_far_from_the_origin_are_not_treated_as_duplicates(data_generator):
    training, rows = data_generator.sample_rows(1000), data_generator.sample_rows(300, seed=1)
    training.features[:] += 300
    rows.features[:] += 300
    assert len(build_test_store(training, rows).calibration.calibration_set.rows) == 300


def test_clean_data_is_not_flagged():
    data_generator = SyntheticClassifier(label_noise_rate=0, noise_std=0.15)
    training = data_generator.sample_rows(3000)
    online = score_new_rows(
        build_test_store(training, data_generator.sample_rows(1500, seed=1)), data_generator.sample_rows(2000, seed=2)
    )
    for columns in (audit_rows(training).scores, online):
        assert columns["is_label_error"].mean() < 0.01


def test_calibration_rows_need_no_labels(data_generator, training_rows):
    store = build_test_store(training_rows, remove_labels(data_generator.sample_rows(500, seed=1)))
    stream, true_labels = data_generator.sample_with_true_labels(2000, seed=2)
    assert f1_score(stream.labels != true_labels, score_new_rows(store, stream)["is_label_error"]) > 0.85


def test_ood_rows_are_outliers_and_not_label_errors(data_generator, training_rows):
    store = build_test_store(training_rows, data_generator.sample_rows(1500, seed=1))
    clean_rows = data_generator.sample_rows(1000, seed=2)
    clean_scores = score_new_rows(store, clean_rows)
    ood_scores = score_new_rows(store, replace(data_generator.sample_ood_rows(1000), labels=clean_rows.labels))
    outlier_scores = np.r_[clean_scores["outlier_score"], ood_scores["outlier_score"]]
    assert roc_auc_score([0] * 1000 + [1] * 1000, outlier_scores) > 0.97
    is_rejected = ood_scores["outlier_p"] < 0.01
    assert is_rejected.mean() > 0.7
    assert (ood_scores["label_score"][is_rejected] <= 0.5).all()
    assert (ood_scores["suggested_label"] == clean_rows.labels)[is_rejected].all()


def test_p_values_are_valid_and_do_not_penalize_rare_classes():
    data_generator = SyntheticClassifier()
    long_tail = [0] * 40 + [1] * 20 + [2] * 8 + [3] * 4 + [4] * 2 + [5]
    store = build_test_store(
        data_generator.sample_rows(6000, from_classes=long_tail),
        data_generator.sample_rows(3000, seed=1, from_classes=long_tail),
    )
    stream = data_generator.sample_rows(12_000, seed=2, from_classes=long_tail)
    p_values = score_new_rows(store, stream)["outlier_p"]
    for alpha in (0.01, 0.05, 0.3):
        assert (p_values <= alpha).mean() == pytest.approx(alpha, rel=0.35)
    assert max((p_values[stream.probs.argmax(1) == column] <= 0.05).mean() for column in range(6)) < 0.2


def test_a_p_value_counts_ties_and_the_row_itself():
    assert compute_p_values(np.array([0, 2, 9]), np.array([1, 2, 3])).tolist() == [1, 0.75, 0.25]


def test_an_alpha_that_needs_more_rows_says_how_many():
    validate_alpha(0.01, 99)
    with pytest.raises(InputError, match=r"needs 999 calibration rows, but the store has 300, .* of 0\.0034 or"):
        validate_alpha(0.001, 300)
    validate_alpha(0.0034, 300)


def test_a_training_row_is_left_out_of_its_own_outlier_scores(data_generator):
    rows = data_generator.sample_rows(500)
    rows.features[7] = data_generator.sample_ood_rows(1).features[0] * 2
    columns = audit_rows(rows, reference_size=500, keep_flagged=True).scores
    kernel_sums = (dense.compute_kernel_matrix(rows, rows, Kernel(temperature=1)) * (1 - np.eye(500))).sum(1)
    np.testing.assert_allclose(1 / columns["relation_outlier"], kernel_sums, atol=1e-3, rtol=1e-4)
    assert columns["outlier_score"].argmax() == 7


def test_flagged_rows_are_excluded_from_the_reference_set(training_rows):
    result = audit_rows(training_rows)
    (segment,) = result.corpus.segments
    assert result.is_label_error.any()
    assert sorted(segment.row_numbers[segment.reference_positions]) == np.flatnonzero(~result.is_label_error).tolist()


def iter_degenerate_sets():
    rows = SyntheticClassifier().sample_rows(400)
    labels_with_singleton = np.where(np.arange(400) == 0, 5, rows.labels % 3)
    yield "duplicates", rows[np.arange(400) % 20]
    yield "all the same", rows[np.zeros(50, int)]
    yield "a one-row class and empty ones", replace(rows, labels=labels_with_singleton)
    yield "one class", replace(rows, labels=np.zeros_like(labels_with_singleton))
    yield "flat probabilities", replace(rows, probs=np.full((400, 50), 0.02))
    yield "mostly unlabelled", replace(rows, labels=np.where(np.arange(400) < 3, rows.labels, -1))
    yield "two rows", rows[:2]
    yield "one feature", replace(rows, features=rows.features[:, :1])
    yield "wider than long", SyntheticClassifier(feature_count=300).sample_rows(30)
    yield "huge features", replace(rows, features=rows.features * 1e11)
    yield "tiny features", replace(rows, features=rows.features * 1e-10)


@pytest.mark.parametrize("rows", dict(iter_degenerate_sets()).values(), ids=dict(iter_degenerate_sets()))
def test_degenerate_training_sets_give_finite_scores(rows):
    result = audit_rows(rows)
    calibration = ScoreCalibration(
        np.sort(result.scores["outlier_score"]), result.model.noise_model, np.zeros(rows.class_count, np.float32)
    )
    for columns in (result.scores, score_rows(result.model, result.corpus, calibration, result.rows, 0, 0).scores):
        assert np.isfinite(columns["outlier_score"]).all()
        assert np.isfinite(columns["relation_outlier"]).all()
        for name in ("label_score", "cut_score"):
            assert (np.isfinite(columns[name]) == rows.is_labelled).all()


def test_a_row_without_any_edge_has_low_support(data_generator):
    rows = Rows(data_generator.sample_rows(200).features, np.full((200, 50), 0.02), np.arange(200) % 50)
    assert (audit_rows(rows).scores["status"] == Status.LOW_SUPPORT).all()


def test_a_few_training_rows_among_the_calibration_rows_are_dropped(data_generator, training_rows):
    rows = data_generator.sample_rows(300, seed=1)
    rows.features[:3], rows.probs[:3] = training_rows.features[:3].astype(np.float16), training_rows.probs[:3]
    np.testing.assert_array_equal(
        build_test_store(training_rows, rows).calibration.calibration_set.rows.features, rows.features[3:]
    )


@pytest.mark.parametrize(
    ("corrupt_rows", "message"),
    [
        (lambda rows, training: training[:300], "300 of the 300 calibration rows are training rows"),
        (lambda rows, training: rows[:60], "at least 100 unseen rows, but has 60"),
        (lambda rows, training: replace(rows, features=rows.features[:, :5]), "have 5 features, the training rows 24"),
        (lambda rows, training: SyntheticClassifier(seed=5).sample_rows(300), "another model"),
        (lambda rows, training: replace(rows, probs=np.roll(rows.probs, 1, 1)), "another model"),
        (lambda rows, training: replace(rows, features=rows.features * 3), "3 times that of the training rows"),
    ],
)
def test_calibration_rows_that_would_invalidate_the_p_values_are_rejected(
    data_generator, training_rows, corrupt_rows, message
):
    with pytest.raises(InputError, match=message):
        build_test_store(training_rows, corrupt_rows(data_generator.sample_rows(300, seed=1), training_rows))
