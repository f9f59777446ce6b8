import dense
import numpy as np
import pytest
from synthetic import SyntheticClassifier

from relgraph.core import InputError, cut_scores
from relgraph.core.fitting.training import sample_reference_set
from relgraph.core.graph.kernel import Kernel
from relgraph.core.rows import Rows


def compute_cut_scores(rows, **options):
    return cut_scores(rows.features, rows.probs, rows.labels, device="cpu", **options)


@pytest.mark.parametrize("kernel", [Kernel(), Kernel(temperature=3, similarity="rbf", use_probs=False)])
def test_one_round_is_the_published_algorithm(kernel):
    rows = SyntheticClassifier().sample_rows(700)
    expected = dense.compute_published_cut_scores(rows, kernel)
    np.testing.assert_allclose(compute_cut_scores(rows, rounds=1, kernel=kernel), expected, atol=1e-5, rtol=0)


def test_a_further_round_leaves_a_converged_cut_unchanged():
    rows = SyntheticClassifier(label_noise_rate=0.4).sample_rows(900)
    scores = compute_cut_scores(rows)
    gains = dense.compute_gains(rows, rows, scores > 0.05)
    assert not np.allclose(scores, compute_cut_scores(rows, rounds=1), atol=1e-3)
    np.testing.assert_allclose(scores, gains / abs(gains).max(), atol=1e-5, rtol=0)


def test_a_cycle_ends_on_its_best_cut():
    # Identical rows with four different labels all join the noisy set, and then all leave it.
    rows = Rows(np.ones((4, 2)), np.eye(4)[[0, 0, 0, 0]], np.arange(4))
    assert abs(compute_cut_scores(rows)).tolist() == pytest.approx([1] * 4)


def test_a_graph_without_edges_scores_zero():
    rows = Rows(SyntheticClassifier().sample_rows(50).features, np.full((50, 40), 1 / 40), np.arange(50) % 40)
    assert not compute_cut_scores(rows).any()


def test_unlabelled_rows_are_excluded():
    rows = SyntheticClassifier().sample_rows(300)
    rows.labels[::3] = -1
    scores = compute_cut_scores(rows)
    assert np.isnan(scores[::3]).all()
    np.testing.assert_allclose(scores[rows.is_labelled], compute_cut_scores(rows[rows.is_labelled]))


@pytest.mark.parametrize(
    ("array", "value", "message"),
    [
        ("features", np.nan, "features, row 7, column 0: nan"),
        ("features", 0, "features, row 7: every value is 0"),
        ("probs", -2.5, "probs, row 7, column 0: -2.5 is not a probability; if these are logits"),
        ("probs", 0.5, "probs, row 7: sums to 3"),
        ("labels", 6, "labels, row 7: 6 is not a class from 0 to 5"),
    ],
)
def test_an_invalid_row_is_named(array, value, message):
    rows = SyntheticClassifier().sample_rows(20)
    getattr(rows, array)[7] = value
    with pytest.raises(InputError, match=message):
        compute_cut_scores(rows)


def test_the_reference_set_follows_class_sizes_but_keeps_rare_classes():
    classes = np.arange(3).repeat([6000, 3000, 25])
    assert np.bincount(classes[sample_reference_set(classes, 900)]).tolist() == pytest.approx([587, 293, 20], abs=1)
