"""The nodes of the relation graph: rows with normalized features and probabilities."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import gather_rows, map_blocks, permute_rows_in_place
from relgraph.core.runtime.devices import Array, Device
from relgraph.core.runtime.jit import MutableMatrix, jit
from relgraph.core.runtime.vectors import normalize_rows, normalize_rows_in_parallel

MIN_PROBABILITY = 1e-12
"""Smaller probabilities are set to 0. Their products are denormal, which is 100 times slower on some processors."""


@dataclass(frozen=True)
class Nodes:
    features: Array
    """(n, d), with unit L2 norm."""
    probs: Array
    """(n, C), each row summing to 1."""
    labels: Array
    """(n,) class indices."""

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        features, probs = rows.features.copy(), rows.probs.copy()
        normalize_rows(features)
        _normalize_probs(probs)
        return cls(features, probs, rows.labels)

    @classmethod
    def from_reordered_rows(cls, rows: Rows, order: np.ndarray, *, overwrite_probs: bool = False) -> Self:
        """Return the nodes of `rows[order]`. `overwrite_probs` avoids a copy by reusing the memory of `rows.probs`."""
        features = gather_rows(rows.features, order)
        normalize_rows_in_parallel(features)
        probs = permute_rows_in_place(rows.probs, order) if overwrite_probs else gather_rows(rows.probs, order)
        map_blocks(lambda block: _normalize_probs(probs[block]), len(order))
        return cls(features, probs, rows.labels[order])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Array | slice) -> Self:
        return type(self)(self.features[index], self.probs[index], self.labels[index])

    @property
    def values_per_node(self) -> int:
        """d + C, which is also the number of multiplications per edge."""
        return self.features.shape[1] + self.probs.shape[1]

    def to_device(self, device: Device, *, float16: bool = False) -> Self:
        if device.is_cpu:
            return self
        features, probs = (
            device.upload_float16([matrix]) if float16 else device.upload(matrix, aligned=True)
            for matrix in (self.features, self.probs)
        )
        return type(self)(features, probs, device.upload(self.labels))


@jit
def _normalize_probs(probs: MutableMatrix) -> None:
    for row in range(len(probs)):
        total = np.float32(0)
        for column in range(probs.shape[1]):
            total += probs[row, column]
        for column in range(probs.shape[1]):
            probability = probs[row, column] / total
            probs[row, column] = probability if probability > np.float32(MIN_PROBABILITY) else np.float32(0)
