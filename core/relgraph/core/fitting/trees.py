"""Fitting gradient-boosted trees to a table, for users who provide no probabilities.

Trees find the interactions and thresholds that a linear head misses, but need more rows. The head with the lower
held-out loss is kept.
"""

from typing import Any

import numpy as np
lazy from sklearn.ensemble import HistGradientBoostingClassifier

from relgraph.core.fitting.head import fit_head, split_stratified_folds
from relgraph.core.model.model import Head
from relgraph.core.model.trees import LEAF, TreeHead
from relgraph.core.runtime.progress import track_progress

MIN_TRAINING_ROWS = 500
MAX_TRAINING_ROWS = 50_000
MAX_CLASS_COUNT = 20
"""Each class needs its own trees."""
MIN_CLASS_ROWS = 5
"""A smaller class cannot be split for early stopping, so it gets no trees."""
OMITTED_CLASS_LOGIT = -10
BOOSTING_OPTIONS: dict[str, Any] = {
    "max_iter": 150,
    "max_leaf_nodes": 16,
    "l2_regularization": 1,
    "early_stopping": True,
    "n_iter_no_change": 20,
    "random_state": 0,
}


def fit_table_head(features: np.ndarray, labels: np.ndarray, class_count: int) -> tuple[Head | TreeHead, np.ndarray]:
    """Like `fit_head`, but return trees if they predict held-out labels better."""
    linear_head, linear_probs = fit_head(features, labels, class_count)
    folds = split_stratified_folds(labels)
    labelled = np.random.default_rng(0).permutation(np.concatenate(folds))
    is_large_class = np.bincount(labels[labelled]) >= 2 * MIN_CLASS_ROWS
    if len(labelled) < MIN_TRAINING_ROWS or class_count > MAX_CLASS_COUNT or is_large_class.sum() < 2:
        return linear_head, linear_probs

    def fit_without(held_out: np.ndarray) -> TreeHead:
        indices = labelled[~np.isin(labelled, held_out)][:MAX_TRAINING_ROWS]
        return fit_trees(features[indices], labels[indices], class_count)

    fold_probs: list[np.ndarray] = []
    for fold in track_progress(folds, "Fitting boosted trees"):
        tree_probs = fit_without(fold).predict_probs(features[fold])
        is_linear_better = _compute_loss(linear_probs[fold], labels[fold]) <= _compute_loss(tree_probs, labels[fold])
        if is_linear_better and not fold_probs:  # The first fold decides, which saves fitting the others.
            return linear_head, linear_probs
        fold_probs.append(tree_probs)
    head = fit_without(np.empty(0, np.int64))
    probs = head.predict_probs(features)
    probs[np.concatenate(folds)] = np.concatenate(fold_probs)
    return head, probs


def _compute_loss(probs: np.ndarray, labels: np.ndarray) -> float:
    return float(-np.log(probs[np.arange(len(labels)), labels] + 1e-4).mean())


def fit_trees(features: np.ndarray, labels: np.ndarray, class_count: int) -> TreeHead:
    is_included = np.bincount(labels)[labels] >= MIN_CLASS_ROWS
    classifier = HistGradientBoostingClassifier(**BOOSTING_OPTIONS).fit(features[is_included], labels[is_included])
    return export_trees(classifier, class_count)


def export_trees(classifier: Any, class_count: int) -> TreeHead:
    """scikit-learn has no public access to these trees, and can save them only as a pickle."""
    # With two classes there are trees only for the second one.
    tree_classes = classifier.classes_[-classifier.n_trees_per_iteration_ :]
    bias = np.full(class_count, OMITTED_CLASS_LOGIT, np.float32)
    bias[classifier.classes_] = 0
    bias[tree_classes] = classifier._baseline_prediction.ravel()

    trees = [predictor.nodes for iteration in classifier._predictors for predictor in iteration]
    tree_sizes = np.array(list(map(len, trees)))
    first_nodes = tree_sizes.cumsum() - tree_sizes
    nodes = np.concatenate(trees)
    is_leaf = nodes["is_leaf"].astype(bool)
    return TreeHead(
        bias=bias,
        roots=np.stack([first_nodes, np.resize(tree_classes, len(trees))], axis=1),
        split_features=np.where(is_leaf, LEAF, nodes["feature_idx"]).astype(np.int64),
        values=np.where(is_leaf, nodes["value"], nodes["num_threshold"]).astype(np.float32),
        children=np.stack([nodes["left"], nodes["right"]], axis=1) + first_nodes.repeat(tree_sizes)[:, None],
    )
