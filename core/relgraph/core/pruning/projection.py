"""A low-dimensional discriminant projection that does not depend on the columns' units.

Standardize the columns, keep their principal components, and solve B v = r W v, where B is the scatter between groups
and W the scatter within them. Scaling each v by sqrt(r) stretches the directions that separate groups, and shrinks
those in which a group only varies: noise columns and, if the groups are classes, each source's covariate shift.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array
from sklearn.utils.extmath import randomized_svd

from relgraph.core.runtime.progress import track_progress

MAX_FIT_ROWS = 10_000
"""Enough to estimate a hundred directions. The cap keeps the cost of fitting constant."""
BLOCK_ROWS = 2000
CLIP_QUANTILE = 0.005
"""Each column is clipped at this quantile on both sides, so that a few extreme values do not determine its scale."""
MAX_COMPONENTS = 128
MIN_ROWS_PER_COMPONENT = 10
"""With fewer rows, the directions would overfit the labels that are being checked."""
SHRINKAGE = 0.2
"""The fraction of W that is replaced by an isotropic matrix, also against overfitting."""
WITHIN_SCATTER_WEIGHT = 0.5
"""This multiple of W is added to B, so that no direction vanishes: classes with equal means can differ in shape."""


@dataclass(frozen=True)
class LabelledPoints:
    """Labelled rows from several sources."""

    points: np.ndarray
    """(n, m) float32."""
    labels: np.ndarray
    """(n,) int64. Every value from 0 to C - 1 occurs."""
    sources: np.ndarray
    """(n,) int64. Every value from 0 to S - 1 occurs."""

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def source_count(self) -> int:
        return int(self.sources.max()) + 1

    @cached_property
    def class_count(self) -> int:
        return int(self.labels.max()) + 1

    @cached_property
    def label_counts(self) -> np.ndarray:
        """(S, C) the number of rows of each source with each label."""
        return build_contingency_table((self.sources, self.labels), (self.source_count, self.class_count))


def project_features(
    features: np.ndarray, groups: np.ndarray, is_trusted: np.ndarray, max_dimension: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (n, at most `max_dimension`) float32 points, with the most discriminative axis first.

    The projection is fitted to the (n,) `groups` of the rows marked in (n,) `is_trusted`.
    """
    fit_indices = rng.permutation(np.flatnonzero(is_trusted))[:MAX_FIT_ROWS]
    fit_features = features[fit_indices].astype(np.float64)
    low, high = np.quantile(fit_features, [CLIP_QUANTILE, 1 - CLIP_QUANTILE], axis=0)
    fit_features.clip(low, high, out=fit_features)
    mean = fit_features.mean(0)
    std = np.where(high > low, fit_features.std(0), np.inf)  # A constant column gets a weight of 0.
    standardized = ((fit_features - mean) / std).astype(np.float32)

    component_count = min(MAX_COMPONENTS, *standardized.shape, max(2, len(standardized) // MIN_ROWS_PER_COMPONENT))
    _, _, components = randomized_svd(standardized, component_count, n_iter=2, random_state=0)
    discriminants = _fit_discriminants(standardized @ components.T, groups[fit_indices])
    axes = components.T @ discriminants[:, :max_dimension] / std[:, None]

    blocks = []
    for start in track_progress(range(0, len(features), BLOCK_ROWS), "Projecting"):
        centered = features[start : start + BLOCK_ROWS].clip(low, high) - mean
        blocks.append((centered @ axes).astype(np.float32))
    return np.concatenate(blocks)


def _fit_discriminants(points: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (m, m) the scaled directions v as columns, for (n, m) centered points."""
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    group_means = sum_by_group(points, group_indices, len(group_sizes)) / group_sizes[:, None]
    residuals = points - group_means[group_indices]
    between_scatter = (group_means.T * group_sizes) @ group_means / len(points)
    within_scatter = residuals.T @ residuals / len(points)
    isotropic_scatter = np.eye(len(within_scatter)) * max(within_scatter.diagonal().mean(), 1e-6)
    shrunk_scatter = (1 - SHRINKAGE) * within_scatter + SHRINKAGE * isotropic_scatter
    ratios, directions = scipy.linalg.eigh(between_scatter + WITHIN_SCATTER_WEIGHT * within_scatter, shrunk_scatter)
    return (directions * np.sqrt(ratios.clip(min=0)))[:, ::-1]


def build_contingency_table(
    indices: tuple[np.ndarray, ...], shape: tuple[int, ...], weights: np.ndarray | None = None
) -> np.ndarray:
    """Count the occurrences of each multi-index, or sum their `weights`. `indices` has one array for each axis."""
    flat_indices = np.ravel_multi_index(indices, shape).ravel()
    flat_weights = None if weights is None else weights.ravel()
    return np.bincount(flat_indices, flat_weights, minlength=int(np.prod(shape))).reshape(shape)


def sum_by_group(values: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return (group_count, m) the sums of the (n, m) `values` within each of the (n,) `groups`."""
    row_count = len(groups)
    ones = np.ones(row_count, values.dtype)
    membership = csr_array((ones, (groups, np.arange(row_count))), shape=(group_count, row_count))
    return membership @ values
