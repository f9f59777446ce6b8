import subprocess
import sys

import numpy as np
import pytest
from scipy.special import softmax

from relgraph.core.errors import InputError
from relgraph.core.fitting.head import fit_head


def sample_logistic_rows(row_count, feature_count=10, class_count=4):
    """Return features, labels drawn from a linear model with imbalanced classes, and that model's probabilities."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((row_count, feature_count), np.float32)
    logits = features @ rng.normal(size=(feature_count, class_count)) + np.linspace(-2, 2, class_count)
    return features, (logits + rng.gumbel(size=logits.shape)).argmax(1), softmax(logits, 1)


def test_probabilities_approach_the_true_ones():
    features, labels, true_probs = sample_logistic_rows(4000)
    head, probs = fit_head(features, labels, 4)
    assert abs(probs - true_probs).mean() < 0.016
    assert abs(head.predict_probs(features) - true_probs).mean() < 0.016


def test_units_and_constant_features_do_not_matter():
    features, labels, _ = sample_logistic_rows(500)
    rescaled = np.c_[(features + 5) * np.logspace(-4, 4, 10), np.full(500, 0.1)].astype(np.float32)
    head, _ = fit_head(features, labels, 4)
    rescaled_head, _ = fit_head(rescaled, labels, 4)
    np.testing.assert_allclose(rescaled_head.predict_probs(rescaled), head.predict_probs(features), atol=0.01, rtol=0)


def test_a_signal_in_a_low_variance_direction_is_learned():
    rng = np.random.default_rng(0)
    labels = np.arange(600) % 2
    features = 100 * rng.standard_normal((600, 1), np.float32) + rng.standard_normal((600, 5), np.float32)
    features[:, 0] += 6 * labels
    _, probs = fit_head(features, labels, 2)
    assert (probs.argmax(1) == labels).mean() > 0.97


def test_random_labels_are_not_memorized():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    _, probs = fit_head(rng.standard_normal((200, 300), np.float32), labels, 2)
    assert probs[np.arange(200), labels].mean() < 0.53
    assert probs.max(1).mean() < 0.6


def test_unlabelled_rows_are_predicted_and_change_nothing():
    features, labels, _ = sample_logistic_rows(300)
    labels[:100] = -1
    head, probs = fit_head(features, labels, 4)
    np.testing.assert_allclose(probs[:100], head.predict_probs(features[:100]), 1e-5)
    features[:100] = 7
    assert np.array_equal(fit_head(features, labels, 4)[0].weight, head.weight)


@pytest.mark.parametrize("labels", [[0, 2], [0] * 20 + [1] * 20 + [3]])
def test_rare_and_empty_classes_give_finite_results(labels):
    labels = np.array(labels)
    features = np.eye(5, dtype=np.float32)[labels]
    head, probs = fit_head(features, labels, 5)
    np.testing.assert_allclose(probs.sum(1), 1, 1e-6)
    assert np.isfinite(head.weight).all() and np.isfinite(head.bias).all()
    assert (probs.argmax(1) != 4).all()


def test_data_that_cannot_be_fitted_is_rejected():
    with pytest.raises(InputError, match="at least two classes"):
        fit_head(np.eye(3, dtype=np.float32), np.array([1, 1, -1]), 2)
    with pytest.raises(InputError, match="row 1"):
        fit_head(np.float32([[1], [np.nan]]), np.array([0, 1]), 2)


def test_fitting_a_head_does_not_import_torch():
    script = (
        "import sys, numpy; from relgraph.indexer.audit import audit; from relgraph.indexer.files import dataset; "
        "rng = numpy.random.default_rng(0); "
        "audit(dataset(rng.normal(size=(200, 5)), labels=rng.integers(2, size=200)), device='cpu'); "
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False"]
