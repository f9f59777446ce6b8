"""Model outputs that are not class probabilities are converted or rejected. Valid ones pass, however inaccurate."""

from itertools import product

import numpy as np
import pytest
from scipy.special import expit, softmax

from relgraph.core.errors import InputError
from relgraph.core.rows import Rows
from relgraph.indexer.audit import audit, select_valid_rows
from relgraph.indexer.class_order import check_class_order, check_probability_range
from relgraph.indexer.files import dataset

FEATURE_COUNT = 12


def sample_gaussian_classes(class_weights, distance=4, noise_rate=0.0, row_count=3000, flip_to_next_class=False):
    """Return the features, Bayes-optimal logits and labels of classes whose centers are `distance` apart."""
    rng = np.random.default_rng(0)
    class_count = len(class_weights)
    true_labels = rng.choice(class_count, row_count, p=np.divide(class_weights, sum(class_weights)))
    centers = np.eye(class_count, FEATURE_COUNT) * distance / 2**0.5
    features = centers[true_labels] + rng.normal(size=(row_count, FEATURE_COUNT))
    logits = features @ centers.T + np.log(class_weights)
    label_offsets = 1 if flip_to_next_class else rng.integers(1, class_count, row_count)
    labels = np.where(rng.random(row_count) < noise_rate, (true_labels + label_offsets) % class_count, true_labels)
    return features, logits, labels


def validate_inputs(features, probs, labels):
    rows, _ = select_valid_rows(dataset(features, probs, labels), trust_class_order=False)
    return rows


def truncate_to_top_k(probs, k, fill_value=0):
    return np.where(probs >= np.sort(probs, 1)[:, [-k]], probs, fill_value)


@pytest.mark.parametrize(
    ("class_weights", "permutation"),
    [([99, 1], [1, 0]), ([1, 300], [1, 0]), ([1, 1], [1, 0]), ([90, 5, 5], [0, 2, 1]), ([90, 9, 1], [1, 2, 0])],
)
@pytest.mark.parametrize("distance", [1.5, 5])
def test_rejects_permuted_columns_under_any_imbalance(class_weights, permutation, distance):
    features, logits, labels = sample_gaussian_classes(class_weights, distance)
    with pytest.raises(InputError, match="in another order"):
        validate_inputs(features, softmax(logits, 1)[:, permutation], labels)


@pytest.mark.parametrize("class_weights", [[1, 1], [4, 1], [1, 4], [99, 1], [1, 30]])
def test_rejects_the_confidence_of_the_predicted_class(class_weights):
    features, logits, labels = sample_gaussian_classes(class_weights)
    with pytest.raises(InputError, match="confidence of the predicted class"):
        validate_inputs(features, softmax(logits, 1).max(1), labels)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda probs: probs.max(1), "6 different values .* top-k probabilities"),
        (lambda probs: -np.sort(-probs)[:, :3], "are for 3 classes"),
        (lambda probs: -np.sort(-probs), "rows are sorted"),
        (np.random.default_rng(0).permutation, "rows may be in another order"),
        (lambda probs: 100 * probs, "percentages, divide"),
        (lambda probs: (20 * probs).round(), "votes"),
        (np.log, "give them as logits"),
    ],
)
def test_rejects_other_outputs_and_names_the_cause(transform, message):
    features, logits, labels = sample_gaussian_classes([1] * 6)
    with pytest.raises(InputError, match=message):
        validate_inputs(features, transform(softmax(logits, 1)), labels)


def test_rejects_percentages_of_a_rare_class_although_most_are_below_one():
    features, logits, labels = sample_gaussian_classes([99, 1])
    with pytest.raises(InputError, match="percentages"):
        validate_inputs(features, 100 * softmax(logits, 1)[:, 1], labels)


@pytest.mark.parametrize(
    ("transform", "expected_output_type"),
    [
        (lambda logits: truncate_to_top_k(softmax(logits / 3, 1), 3), "top_k"),
        (lambda logits: truncate_to_top_k(softmax(logits / 3, 1), 1), "top_k"),
        (lambda logits: truncate_to_top_k(softmax(logits / 3, 1), 2, np.nan), "top_k"),
        (lambda logits: truncate_to_top_k(softmax(logits / 2, 1), 5), "top_k"),
        (lambda logits: expit(logits / 2 - 2), "sigmoids"),
        (lambda logits: expit(2 * logits - 18).round(2), "sigmoids"),
        (lambda logits: softmax(logits, 1).round(2), "softmax"),
    ],
)
def test_supported_output_types_are_inferred_and_detect_label_errors(transform, expected_output_type):
    features, logits, labels = sample_gaussian_classes([1] * 8, distance=6, noise_rate=0.05, row_count=600)
    data = dataset(features, transform(logits), labels)
    assert data.classes.outputs == expected_output_type
    has_probs = data.probs.any(1)
    is_flagged = audit(data[has_probs]).is_label_error
    is_wrong = (labels != logits.argmax(1))[has_probs]
    assert is_flagged[is_wrong].mean() > 0.8
    assert is_flagged[~is_wrong].mean() < 0.02


@pytest.mark.parametrize("class_weights", [[1, 1], [99, 1], [1, 99], [100, 10, 1], [1] * 10, [50] * 3 + [1] * 7])
def test_accepts_valid_probabilities(class_weights):
    one_hot = np.eye(len(class_weights))
    for distance, noise_rate, flip_to_next_class in product([0.5, 2, 5], [0, 0.4], [False, True]):
        features, logits, labels = sample_gaussian_classes(
            class_weights, distance, noise_rate, flip_to_next_class=flip_to_next_class
        )
        probs_by_model = {
            "optimal": softmax(logits, 1),
            "underconfident": softmax(logits / 10, 1),
            "class-balanced": softmax(logits - np.log(class_weights), 1),
            "hard predictions": one_hot[logits.argmax(1)],
            "uniform": np.full(logits.shape, 1 / len(class_weights)),
            "memorized": one_hot[labels],
        }
        for model_name, probs in probs_by_model.items():
            assert len(validate_inputs(features, probs, labels)) == len(labels), model_name


def test_invalid_rows_neither_cause_a_rejection_nor_mask_permuted_columns():
    features, logits, labels = sample_gaussian_classes([9, 1])
    features[::7, 0] = np.nan
    probs = softmax(logits, 1)
    probs[:300] = np.nan
    probs[300:600] = -1
    probs[600:900] /= 2
    data = dataset(features, probs, labels)
    assert data.classes.outputs == "softmax"
    check_probability_range(data.probs)
    check_class_order(Rows(data.features, data.probs, data.labels), data.classes)
    with pytest.raises(InputError, match="in another order"):
        check_class_order(Rows(data.features, data.probs[:, ::-1], data.labels), data.classes)
