"""The classifier's classes: their names, and the probability column that each label refers to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Literal, Self

import numpy as np

UNLABELLED = -1
BLANK_NUMBERS = (-1, -100)
"""The integer labels that mean "no label" unless they are classes, in order of preference."""


@dataclass(frozen=True)
class Classes:
    count: int
    names: Sequence[str] | None = None
    """In column order."""
    numbers: Sequence[int] | None = None
    """The integer label of each column, if it differs from the column's index: 1-based labels, or -1 and +1."""
    outputs: Literal["softmax", "top_k", "sigmoids"] = "softmax"
    """The classifier's output type. It cannot be inferred from one row, so it is inferred from the training rows."""

    @classmethod
    def from_numbers(cls, numbers: Sequence[int], names: Sequence[str] | None = None) -> Self:
        is_identity = list(numbers) == list(range(len(numbers)))
        return cls(len(numbers), names, None if is_identity else list(numbers))

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Map exact names or numbers to (n,) class indices: `UNLABELLED` for a blank, and `count` if unknown.

        Other string forms of a label are handled by `relgraph.common.inputs.labels`.
        """
        indices = map(self._index_by_label.get, labels.tolist(), repeat(self.count))
        return np.fromiter(indices, np.int64, len(labels))

    @property
    def integer_labels(self) -> list[int]:
        """The integer label of each column. Named classes have one too."""
        return list(self.numbers or range(self.count))

    @cached_property
    def labels(self) -> np.ndarray:
        """(C,) the user's label for each column: its name if there are names, and otherwise its number."""
        return np.array(self.names, object) if self.names else np.array(self.integer_labels)

    @cached_property
    def blank_label(self) -> int | str:
        """The label of a row that has none. It is never a class."""
        if self.names:
            return ""
        numbers = self.integer_labels
        return next((number for number in BLANK_NUMBERS if number not in numbers), min(numbers, default=0) - 1)

    @cached_property
    def labels_or_blank(self) -> np.ndarray:
        """(C + 1,) `labels` followed by `blank_label`, which is the element that the index `UNLABELLED` selects."""
        return np.array([*self.labels, self.blank_label])

    @cached_property
    def _index_by_label(self) -> dict[int | str, int]:
        numbers = self.integer_labels
        indices: dict[int | str, int] = dict.fromkeys((-1, "-1", "", self.blank_label), UNLABELLED)
        indices.update((number, index) for index, number in enumerate(numbers))
        indices.update((name, index) for index, name in enumerate(self.names or map(str, numbers)))
        return indices


def sum_tolerance(classes: int) -> float:
    """How far a row's probabilities may sum from 1. It allows rounding to two decimals, or three with many classes."""
    return min(0.005 * classes, 0.05 + 0.0005 * classes, 0.25)
