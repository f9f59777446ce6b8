"""The projection of rows into the whitened space, and their position relative to the classes.

Classes are the predicted ones here, because wrong labels would pull a class toward another.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from relgraph.core.model.whitening import Whitening
from relgraph.core.numerics import sum_by_class
from relgraph.core.runtime.arrays import split_into_blocks
from relgraph.core.runtime.devices import Array, Device
from relgraph.core.runtime.jit import Matrix, Vector, jit
from relgraph.core.runtime.products import compute_products
from relgraph.core.runtime.threads import limit_blas_threads, sum_in_parallel
from relgraph.core.runtime.vectors import compute_norm, compute_squared_distance, normalize_rows
from relgraph.core.scores.outlier import ClassGeometry
from relgraph.core.scores.row_statistics import RESIDUAL_DIMENSION, RESIDUAL_SCALE, RowStatistics

MIN_REGRESSION_ROWS = 20_000
MIN_REGRESSION_ROWS_PER_CLASS = 30
REGRESSION_RIDGE = 0.1
"""In rows. It determines the coefficients of classes that are never predicted."""
MAX_REGRESSION_CLASSES = 2048
"""Least squares is cubic in the number of classes. Above this, each class's weighted mean is used instead."""


class ProjectedRows(NamedTuple):
    whitened: Array
    """(n, d)."""
    class_products: Array
    """(n, 2C) inner products with each class's center, followed by those with each class's mean direction."""
    explained: Array
    """(n, up to 64) the leading whitened features, as predicted from the probabilities."""


class _GeometryParameters(NamedTuple):
    low: Vector
    high: Vector
    factors: Vector
    centers: Matrix
    half_squared_center_norms: Vector


@dataclass(frozen=True)
class Projection:
    whitening: Whitening
    origin: np.ndarray
    """(d,) the origin for cosines between standardized features."""
    centers: np.ndarray
    """(C, d) the mean whitened row of each predicted class."""
    mean_directions: np.ndarray
    """(C, d) the mean of all normalized whitened rows, weighted by their probability of each class."""
    regression: np.ndarray
    """(C, up to 64) the coefficients that predict the leading whitened features from the probabilities."""

    @classmethod
    @limit_blas_threads()
    def fit(cls, whitening: Whitening, whitened: np.ndarray, probs: np.ndarray, row_indices: np.ndarray) -> Self:
        """Fit on the rows `row_indices` of `whitened` (n, d) and `probs` (n, C)."""
        class_count = probs.shape[1]

        def sum_block(block: slice) -> np.ndarray:
            """Return (2, C, d + 1): the sums for the centers and for the mean directions, each with its weight."""
            vectors, block_probs = whitened[row_indices[block]], probs[row_indices[block]]
            ones = np.ones((len(vectors), 1), np.float32)
            center_sums = sum_by_class(np.hstack([vectors, ones]), block_probs.argmax(1), class_count)
            normalize_rows(vectors)
            return np.stack([center_sums, block_probs.T @ np.hstack([vectors, ones])])

        sums = sum_in_parallel(sum_block, split_into_blocks(len(row_indices)))
        centers, mean_directions = sums[..., :-1] / sums[..., -1:].clip(min=1)
        # A class that is never predicted gets the largest class's center, so that it changes no distance.
        class_sizes = sums[0, :, -1]
        centers[class_sizes == 0] = centers[class_sizes.argmax()]

        sample_size = max(MIN_REGRESSION_ROWS, MIN_REGRESSION_ROWS_PER_CLASS * class_count)
        sample = row_indices[:: max(1, len(row_indices) // sample_size)]
        regression = _fit_ridge_regression(probs[sample], whitened[sample, :RESIDUAL_DIMENSION])
        arrays = (np.ascontiguousarray(array, np.float32) for array in (centers, mean_directions, regression))
        return cls(whitening, whitening.mean, *arrays)

    def project_rows(self, features: Array, probs: Array, device: Device) -> ProjectedRows:
        """The arguments and the result are on `device`."""
        mean, whitening_axes, class_vectors, coefficients = self._get_operands(device)
        whitened = compute_products(features - mean, whitening_axes)
        unpadded_probs = probs[:, : len(self.centers)]  # On a GPU the probabilities are padded for alignment.
        return ProjectedRows(
            whitened, compute_products(whitened, class_vectors), compute_products(unpadded_probs, coefficients)
        )

    def compute_class_geometry(self, features: np.ndarray, probs: np.ndarray, rows: ProjectedRows) -> ClassGeometry:
        parameters = self._geometry_parameters
        return ClassGeometry(*_compute_class_geometry(features, probs, rows.whitened, rows.class_products, parameters))

    def _get_operands(self, device: Device) -> list[Array]:
        if device not in self._operands_by_device:
            class_vectors = np.concatenate([self.centers, self.mean_directions])
            arrays = self.whitening.mean, self.whitening.matrix.T, class_vectors, self.regression.T
            with device.activate():
                operands = [device.upload(np.ascontiguousarray(array, np.float32)) for array in arrays]
            self._operands_by_device.setdefault(device, operands)  # Another thread may already be using its own copy.
        return self._operands_by_device[device]

    @cached_property
    def _operands_by_device(self) -> dict[Device, list[Array]]:
        return {}

    @cached_property
    def _geometry_parameters(self) -> _GeometryParameters:
        scaler = self.whitening.scaler
        half_squared_norms = np.square(self.centers).sum(1) / 2
        return _GeometryParameters(scaler.low, scaler.high, scaler.factors, self.centers, half_squared_norms)


@jit
def _compute_class_geometry(
    features: Matrix, probs: Matrix, whitened: Matrix, class_products: Matrix, parameters: _GeometryParameters
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    row_count, feature_count = whitened.shape
    low, high, factors, centers, half_squared_center_norms = parameters
    class_count = len(centers)
    affinities = np.empty(row_count, np.float32)
    center_distances = np.empty(row_count, np.float32)
    out_of_range_fractions = np.empty(row_count, np.float32)
    for row in range(row_count):
        weighted_product = np.float32(0)
        for c in range(class_count):
            weighted_product += probs[row, c] * class_products[row, np.uint64(class_count + c)]
        affinities[row] = weighted_product / compute_norm(whitened[row])

        # The center nearest to x maximizes x . center - |center|^2 / 2.
        nearest_class, max_similarity = 0, np.float32(-np.inf)
        for c in range(class_count):
            similarity = class_products[row, c] - half_squared_center_norms[c]
            if similarity > max_similarity:
                nearest_class, max_similarity = c, similarity
        center_distances[row] = compute_squared_distance(whitened[row], centers[nearest_class]) / feature_count

        out_of_range_count = 0
        for k in range(feature_count):
            out_of_range_count += (factors[k] > 0) & ((features[row, k] < low[k]) | (features[row, k] > high[k]))
        out_of_range_fractions[row] = out_of_range_count / feature_count
    return affinities, center_distances, out_of_range_fractions


@jit
def write_residuals(statistics: RowStatistics, whitened: Matrix, explained: Matrix) -> None:
    """Write the part of the leading whitened features that the probabilities do not explain.

    Its mean does not change when only the class mix shifts. It is normalized, because its norm is heavy-tailed and
    already contributes to the outlier score.
    """
    dimension = explained.shape[1]
    for i, row in enumerate(statistics):
        norm = np.sqrt(compute_squared_distance(explained[i], whitened[i, :dimension]))
        if 0 < norm < np.inf:
            for k in range(dimension):
                row.residuals[k] = np.rint((whitened[i, k] - explained[i, k]) / norm * np.float32(RESIDUAL_SCALE))


def _fit_ridge_regression(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    if inputs.shape[1] > MAX_REGRESSION_CLASSES:
        return inputs.T @ outputs / (inputs.sum(0)[:, None] + REGRESSION_RIDGE)
    return np.linalg.solve(inputs.T @ inputs + REGRESSION_RIDGE * np.eye(inputs.shape[1]), inputs.T @ outputs)
