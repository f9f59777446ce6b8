"""The label confusion matrix: M[c, y] is the fraction of class c's wrong labels that are y."""

from typing import NamedTuple, Self

import numpy as np

from relgraph.core.runtime.jit import IntVector, Vector, jit_inline

PSEUDOCOUNT = 3
"""Added to every count. With less smoothing, M learns the classifier's own confusions and counts them twice."""


class ConfusionMatrix(NamedTuple):
    """Sparse: only the observed confusions are stored, so its size does not grow with the square of the classes."""

    floors: Vector
    """(C,) M[c, y] for every label y that was never observed for class c."""
    cells: IntVector
    """c * C + y for the observed cells, ascending. The last cell of M is appended as a sentinel for binary search."""
    excess: Vector
    """M minus the floor in each of those cells."""

    @classmethod
    def from_labels(cls, true_classes: np.ndarray, labels: np.ndarray, class_count: int) -> Self:
        is_wrong = true_classes != labels
        cells, counts = np.unique((true_classes * class_count + labels)[is_wrong], return_counts=True)
        totals = np.bincount(true_classes[is_wrong], minlength=class_count) + PSEUDOCOUNT * (class_count - 1)
        return cls(
            floors=(PSEUDOCOUNT / totals).astype(np.float32),
            cells=np.append(cells, class_count**2 - 1),
            excess=np.append(counts / totals[cells // class_count], 0).astype(np.float32),
        )

    def sample_wrong_labels(self, true_classes: np.ndarray) -> np.ndarray:
        """Draw (n,) a wrong label for each class from M."""
        class_count = len(self.floors)
        rng = np.random.default_rng(0)
        uniform_labels = (true_classes + rng.integers(1, class_count, len(true_classes))) % class_count
        cumulative_excess = np.append(0, self.excess.cumsum(dtype=np.float64))
        row_starts = cumulative_excess[self.cells.searchsorted(true_classes * class_count)]
        row_ends = cumulative_excess[self.cells.searchsorted((true_classes + 1) * class_count)]
        draws = row_starts + rng.random(len(true_classes))
        drawn_cells = self.cells.take(cumulative_excess.searchsorted(draws, "right") - 1, mode="clip")
        return np.where(draws < row_ends, drawn_cells % class_count, uniform_labels)


@jit_inline
def get_confusion(matrix: ConfusionMatrix, true_class: int, label: int) -> np.float32:
    """Return M[true_class, label], for a label that differs from the class."""
    cell = true_class * len(matrix.floors) + label
    index = np.searchsorted(matrix.cells, cell)
    floor = matrix.floors[true_class]
    return floor + matrix.excess[index] if matrix.cells[index] == cell else floor
