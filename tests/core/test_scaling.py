"""Many rows and many classes: approximations stay accurate, and nothing grows with the square of the classes."""

import tracemalloc
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from synthetic import SyntheticClassifier, as_dataset, sort_by_label

from relgraph.core import InputError, cut_scores
from relgraph.core.graph import approximate_cut
from relgraph.core.graph.graph import RelationGraph
from relgraph.core.model.model import Settings
from relgraph.core.scores.confusion import ConfusionMatrix, get_confusion
from relgraph.indexer import forecast
from relgraph.indexer.audit import audit, select_valid_rows


@pytest.mark.parametrize(
    ("data_generator", "row_count", "is_sampled"),
    [
        (SyntheticClassifier(class_count=2, feature_count=64, noise_std=0.03), 40_000, True),
        (SyntheticClassifier(class_count=200, feature_count=64, noise_std=0.1), 6000, False),
    ],
    ids=["few classes", "many classes"],
)
def test_a_large_cut_stays_close_to_the_exact_one_and_is_reported_as_approximate(
    data_generator, row_count, is_sampled, monkeypatch
):
    rows = sort_by_label(data_generator.sample_rows(row_count))
    exact_scores = cut_scores(rows.features, rows.probs, rows.labels, device="cpu")
    monkeypatch.setattr(approximate_cut, "MAX_EXACT_PAIRS", 1e6)
    with patch.object(RelationGraph, "sum_all_edges", autospec=True, side_effect=RelationGraph.sum_all_edges) as spy:
        result = audit(as_dataset(rows), device="cpu")
    assert result.to_summary()["approximate_cut"]
    assert 0 < abs(result.scores["cut_score"] - exact_scores).max() < 0.01
    assert spy.called != is_sampled


def test_the_exact_cut_can_be_requested(monkeypatch):
    rows = SyntheticClassifier().sample_rows(3000)
    monkeypatch.setattr(approximate_cut, "MAX_EXACT_PAIRS", 1e6)
    result = audit(as_dataset(rows), Settings(exact=True), device="cpu")
    assert not result.to_summary()["approximate_cut"]
    np.testing.assert_array_equal(result.scores["cut_score"], cut_scores(*vars(rows).values(), device="cpu"))


def test_no_array_has_an_element_for_each_pair_of_classes():
    data = as_dataset(SyntheticClassifier(class_count=12_000, noise_std=0.05).sample_rows(200))
    tracemalloc.start()
    try:
        audit(data, device="cpu")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 12_000**2


def test_another_class_order_is_detected_among_thousands_of_classes():
    data = as_dataset(
        SyntheticClassifier(class_count=3000, noise_std=0.05).sample_rows(1500, from_classes=np.arange(0, 3000, 30))
    )
    assert len(select_valid_rows(data, trust_class_order=False)[0]) == 1500
    with pytest.raises(InputError, match="another order"):
        select_valid_rows(replace(data, probs=np.roll(data.probs, 7, 1)), trust_class_order=False)


def test_the_confusion_matrix_holds_the_smoothed_counts_and_wrong_labels_are_drawn_from_it():
    true_classes, labels = np.repeat([[0, 1], [0, 3], [0, 0], [3, 2]], [30, 6, 50, 12], 0).T
    off_diagonal = 1 - np.eye(4)
    counts = (np.array([[0, 30, 0, 6], [0] * 4, [0] * 4, [0, 0, 12, 0]]) + 3) * off_diagonal
    expected = counts / counts.sum(1, keepdims=True)

    confusion = ConfusionMatrix.from_labels(true_classes, labels, 4)

    actual = [[get_confusion.py_func(confusion, c, y) for y in range(4)] for c in range(4)]
    np.testing.assert_allclose(actual * off_diagonal, expected, atol=1e-6)
    samples = confusion.sample_wrong_labels(np.arange(4).repeat(20_000)).reshape(4, -1)
    np.testing.assert_allclose([np.bincount(sample, minlength=4) / 20_000 for sample in samples], expected, atol=0.01)


def test_work_that_exceeds_the_memory_limit_is_rejected_before_it_begins(tmp_path, monkeypatch):
    data = as_dataset(SyntheticClassifier().sample_rows(2000))
    monkeypatch.setattr(forecast, "CONTAINER_LIMIT", tmp_path / "memory.max")
    forecast.CONTAINER_LIMIT.write_text("1000000\n")
    with pytest.raises(InputError, match="2,000 rows of 24 features and 6 classes need at least"):
        audit(data)
    forecast.CONTAINER_LIMIT.write_text("max\n")
    assert len(audit(data).rows) == 2000
