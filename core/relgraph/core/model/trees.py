"""A head of gradient-boosted trees, held as plain arrays. `fitting.trees` fits it."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from relgraph.core.runtime.jit import IntMatrix, IntVector, Matrix, Vector, jit

LEAF = -1


@dataclass(frozen=True)
class TreeHead:
    """The nodes of all trees are numbered consecutively. Each tree adds the value of one leaf to one class's logit."""

    bias: np.ndarray
    """(C,) float32."""
    roots: np.ndarray
    """(trees, 2) each tree's first node and its class."""
    split_features: np.ndarray
    """(nodes,) the feature that a node tests, or `LEAF`."""
    values: np.ndarray
    """(nodes,) float32: a node's threshold, or a leaf's value."""
    children: np.ndarray
    """(nodes, 2) the next node for a feature that is at most the threshold, and for one that is above it."""
    is_fitted: ClassVar[bool] = True

    def predict_probs(self, features: np.ndarray) -> np.ndarray:
        """Return (n, C) probabilities for (n, d) features."""
        return _predict_probs(features, self.bias, self.roots, self.split_features, self.values, self.children)


@jit
def _predict_probs(
    features: Matrix, bias: Vector, roots: IntMatrix, split_features: IntVector, values: Vector, children: IntMatrix
) -> np.ndarray:
    probs = np.empty((len(features), len(bias)), np.float32)
    for row in range(len(features)):
        logits = bias.copy()
        for tree in range(len(roots)):
            node = roots[tree, 0]
            while split_features[node] != LEAF:
                node = children[node, int(features[row, split_features[node]] > values[node])]
            logits[roots[tree, 1]] += values[node]
        odds = np.exp(logits - logits.max())
        probs[row] = odds / odds.sum()
    return probs
