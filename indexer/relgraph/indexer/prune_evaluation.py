"""Leave-one-source-out evaluation of pruning: train with and without the removed rows, and compare the accuracies."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from relgraph.core.runtime.progress import track_progress
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.prune import encode_pruning_data
from relgraph.indexer.prune_result import PruneResult

MAX_ROWS = 5000
"""In the training set and in the test set, because an SVM's cost is quadratic in the number of rows."""
MAX_QUICK_ROWS = 2000
MAX_QUICK_SOURCES = 8
CLASSIFIER_FACTORIES: dict[str, Callable[[], Any]] = {
    "SVM": lambda: make_pipeline(StandardScaler(), SVC()),
    "random forest": lambda: RandomForestClassifier(n_jobs=-1, random_state=0),
}


@dataclass(frozen=True)
class Trial:
    """One classifier's accuracies on a held-out source. The field names are keys of `relgraph prune --json`.

    That source's labels can be wrong too, which penalizes a classifier that has learned the correct ones. The accuracy
    on its kept rows has the opposite bias, since those are the rows that the other sources agree with.
    """

    source: str
    model: str
    before: float
    after: float
    kept_before: float | None
    kept_after: float | None
    """These two are None if none of the source's test rows was kept."""


def evaluate_pruning(dataset: Dataset, pruning: PruneResult, *, quick: bool = False) -> list[Trial]:
    """With `quick`, take seconds at any size: use only the SVM, fewer rows, and the largest sources as test sets."""
    source_indices = list(range(len(pruning.sources)))
    if quick:
        source_indices.sort(key=lambda index: -pruning.sources[index].rows)
        del source_indices[MAX_QUICK_SOURCES:]
    model_names = ["SVM"] if quick else list(CLASSIFIER_FACTORIES)
    max_row_count = MAX_QUICK_ROWS if quick else MAX_ROWS
    shuffled_indices = np.random.default_rng(0).permutation(np.flatnonzero(pruning.source_indices >= 0))
    is_kept = ~pruning.is_spurious
    dataset = encode_pruning_data(dataset)

    trials = []
    for source_index, model_name in track_progress(list(product(source_indices, model_names)), "Evaluating"):
        is_held_out = pruning.source_indices[shuffled_indices] == source_index
        train_indices = shuffled_indices[~is_held_out][:max_row_count]
        test_indices = shuffled_indices[is_held_out][:max_row_count]
        train_set = dataset[train_indices]
        test_set = dataset[test_indices]

        is_correct_before = _mark_correct_predictions(model_name, train_set, test_set)
        is_correct_after = is_correct_before
        if not is_kept[train_indices].all():
            is_correct_after = _mark_correct_predictions(model_name, train_set[is_kept[train_indices]], test_set)
        trial = Trial(
            source=pruning.sources[source_index].name,
            model=model_name,
            before=float(is_correct_before.mean()),
            after=float(is_correct_after.mean()),
            kept_before=_compute_accuracy(is_correct_before[is_kept[test_indices]]),
            kept_after=_compute_accuracy(is_correct_after[is_kept[test_indices]]),
        )
        trials.append(trial)
    return trials


def _mark_correct_predictions(model_name: str, train_set: Dataset, test_set: Dataset) -> np.ndarray:
    """Fit a classifier, and return (test rows,) bool: whether it predicts each test label."""
    if not len(train_set):
        return np.zeros(len(test_set), bool)
    has_several_classes = np.ptp(train_set.labels) > 0
    classifier = CLASSIFIER_FACTORIES[model_name]() if has_several_classes else DummyClassifier()
    classifier.fit(train_set.features, train_set.labels)
    return classifier.predict(test_set.features) == test_set.labels


def _compute_accuracy(is_correct: np.ndarray) -> float | None:
    return float(is_correct.mean()) if len(is_correct) else None
