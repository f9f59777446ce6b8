"""Whitening by the pooled within-class covariance, so that Euclidean distance is Mahalanobis distance."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from relgraph.core.model.features import MAX_SAMPLE_ROWS, FeatureScaler
from relgraph.core.model.table_encoder import TableEncoder, TableKind
from relgraph.core.numerics import sum_by_class
from relgraph.core.runtime.arrays import map_blocks, split_into_blocks
from relgraph.core.runtime.threads import limit_blas_threads, sum_in_parallel
from relgraph.core.search.duplicates import (
    MIN_RADIUS,
    NO_DUPLICATES_RADIUS,
    estimate_duplicate_radius,
    group_duplicates,
)

RIDGE = 0.1
"""This fraction of the mean variance is added to every eigenvalue, so that low-variance noise is not amplified."""
MAX_DUPLICATE_FRACTION = 0.1
"""More near-duplicates than this would distort the covariance, so it is fitted again without them."""
TABLE_OFFSET = 1.5
"""The whitened value of a table's constant feature, relative to the typical norm of the others. The larger it is, the
more closely angles follow Euclidean distances."""
STORAGE_RELATIVE_ERROR = 1e-6
"""Stored features are a unit vector times a norm, so they differ from the originals by rounding."""


@dataclass(frozen=True)
class Whitening:
    scaler: FeatureScaler
    mean: np.ndarray
    """(d,)."""
    matrix: np.ndarray
    """(d, d). Its columns are the within-class principal directions, by descending variance."""
    duplicate_radius: float
    """Whitened rows within this distance of each other are near-duplicates."""

    @classmethod
    def fit_transform(
        cls, features: np.ndarray, classes: np.ndarray, encoder: TableEncoder | None = None
    ) -> tuple[Self, np.ndarray, np.ndarray]:
        """Return the whitening, the (n, d) whitened rows, and their (n,) near-duplicate groups.

        `encoder` is the one that produced the features, if they come from a table.
        """
        whitening, whitened, groups = cls._fit_subset(features, classes, slice(None), encoder)
        distinct_rows = np.unique(groups)
        if len(distinct_rows) > (1 - MAX_DUPLICATE_FRACTION) * len(groups):
            return whitening, whitened, groups
        del whitened
        return cls._fit_subset(features, classes, distinct_rows, encoder)

    @classmethod
    def _fit_subset(
        cls, features: np.ndarray, classes: np.ndarray, subset: np.ndarray | slice, encoder: TableEncoder | None
    ) -> tuple[Self, np.ndarray, np.ndarray]:
        fit_covariance = _fit_table_covariance if encoder else _fit_covariance
        whitening = cls(*fit_covariance(features[subset], classes[subset]), duplicate_radius=0)
        whitened = whitening.transform(features)
        if encoder and encoder.kind != TableKind.CONTINUOUS:
            radius = NO_DUPLICATES_RADIUS if encoder.kind == TableKind.DISCRETE else MIN_RADIUS
        else:
            radius = estimate_duplicate_radius(whitened[subset])
        return replace(whitening, duplicate_radius=radius), whitened, group_duplicates(whitened, radius)

    @limit_blas_threads()
    def transform(self, features: np.ndarray) -> np.ndarray:
        whitened = np.empty_like(features)
        map_blocks(lambda rows: np.matmul(features[rows] - self.mean, self.matrix, out=whitened[rows]), len(features))
        return whitened

    def group_duplicates(self, features: np.ndarray) -> np.ndarray:
        """Return (n,) the near-duplicate groups of unwhitened rows."""
        return group_duplicates(self.transform(features), self.duplicate_radius)

    @np.errstate(over="ignore", invalid="ignore")
    def match_duplicates(self, features: np.ndarray, stored_features: np.ndarray) -> np.ndarray:
        """Return (n,) whether each pair of unwhitened rows are near-duplicates."""
        is_equal = np.isclose(features, stored_features, rtol=STORAGE_RELATIVE_ERROR, atol=0)
        differences = np.where(is_equal, 0, features - stored_features)
        return np.linalg.norm(differences @ self.matrix, axis=1) <= self.duplicate_radius


@limit_blas_threads()
def _fit_covariance(features: np.ndarray, classes: np.ndarray) -> tuple[FeatureScaler, np.ndarray, np.ndarray]:
    """Return the scaler, the mean and the whitening matrix."""
    scaler = FeatureScaler.fit(features)
    class_sizes = np.bincount(classes)
    blocks = split_into_blocks(len(features))

    def sum_block(block: slice) -> np.ndarray:
        return sum_by_class(scaler.clip_features(features[block]), classes[block], len(class_sizes))

    class_sums = sum_in_parallel(sum_block, blocks)
    class_means = (class_sums / class_sizes[:, None].clip(min=1)).astype(np.float32)

    def compute_scatter(block: slice) -> np.ndarray:
        deviations = (scaler.clip_features(features[block]) - class_means[classes[block]]) * scaler.factors
        return deviations.T @ deviations

    variances, axes = np.linalg.eigh(sum_in_parallel(compute_scatter, blocks) / len(features))
    mean_variance = variances.sum() / max(1, np.count_nonzero(scaler.factors))
    variances = variances.clip(min=0) + RIDGE * (mean_variance if mean_variance > 1e-10 else 1)
    matrix = scaler.factors[:, None] * (axes / np.sqrt(variances))[:, ::-1]
    mean = class_sums.sum(0) / len(features)
    return scaler, mean.astype(np.float32), matrix.astype(np.float32)


def _fit_table_covariance(features: np.ndarray, classes: np.ndarray) -> tuple[FeatureScaler, np.ndarray, np.ndarray]:
    """Like `_fit_covariance`, but the last feature, which is the constant 1, is neither centered nor dropped."""
    scaler, mean, matrix = _fit_covariance(features[:, :-1], classes)
    sample = scaler.clip_features(features[:: max(1, len(features) // MAX_SAMPLE_ROWS), :-1]) - mean
    standardized_offset, whitened_offset = (
        np.float32(TABLE_OFFSET * max(1, np.sqrt(np.square(rows).sum(1).mean())))
        for rows in (sample * scaler.factors, sample @ matrix)
    )
    matrix = np.pad(matrix, (0, 1))
    matrix[-1, -1] = whitened_offset
    scaler = FeatureScaler(
        low=np.pad(scaler.low, (0, 1)),
        high=np.pad(scaler.high, (0, 1), constant_values=2),
        factors=np.append(scaler.factors, standardized_offset),
    )
    return scaler, np.pad(mean, (0, 1)), matrix
