"""Density estimation over k-means cells, and the detection of clusters that only some sources have.

The cells adapt to the data, where a regular grid would be mostly empty. The histogram estimator counts a row in its
nearest cell. The kernel estimator distributes it over the nearest cells with Gaussian weights. That is a kernel density
estimate binned at the centroids: smoother than the histogram, and still linear in the number of rows.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax
from scipy.stats import hypergeom
from sklearn.cluster import KMeans
from sklearn.neighbors import NearestNeighbors

from relgraph.core.pruning.projection import LabelledPoints, build_contingency_table

ROWS_PER_CELL = 10
"""For a source of median size."""
MIN_CELLS, MAX_CELLS = 2, 64
MAX_KMEANS_ROWS = 20_000
MAX_KERNEL_CELLS = 8
"""At the bandwidths used here, more distant cells get negligible weight."""
MAX_ABSENT_DENSITY_RATIO = 0.1
"""A source is absent from another's cell if its density there is below this fraction of the other's."""
CLUSTER_FALSE_POSITIVE_RATE = 0.01
"""The probability of reporting any cluster among identically distributed sources."""


@dataclass(frozen=True)
class CellAssignment:
    cell_count: int
    indices: np.ndarray
    """(n, k) the cells of each row, the nearest first."""
    weights: np.ndarray
    """(n, k) the row's weight in those cells. They sum to 1."""

    @classmethod
    def from_indices(cls, cell_count: int, indices: np.ndarray) -> Self:
        """Assign each row entirely to one cell, given by (n,) `indices`."""
        return cls(cell_count, indices[:, None], np.ones((len(indices), 1)))


def assign_histogram_cells(points: np.ndarray, median_source_size: int, rng: np.random.Generator) -> CellAssignment:
    centroids = _fit_centroids(points, median_source_size, rng)
    search = NearestNeighbors(algorithm="brute").fit(centroids)
    nearest_cells = search.kneighbors(points, 1, return_distance=False)
    return CellAssignment.from_indices(len(centroids), nearest_cells[:, 0])


def assign_kernel_cells(points: np.ndarray, median_source_size: int, rng: np.random.Generator) -> CellAssignment:
    centroids = _fit_centroids(points, median_source_size, rng)
    search = NearestNeighbors(algorithm="brute").fit(centroids)
    distances, nearest_cells = search.kneighbors(points, min(MAX_KERNEL_CELLS, len(centroids)))
    # The bandwidth is a cell's standard deviation along one axis, since the centroids cannot resolve finer detail.
    variance = max(np.square(distances[:, 0]).mean() / points.shape[1], 1e-12)
    weights = softmax(-np.square(distances.astype(np.float64)) / (2 * variance), axis=1)
    return CellAssignment(len(centroids), nearest_cells, weights)


def _fit_centroids(points: np.ndarray, median_source_size: int, rng: np.random.Generator) -> np.ndarray:
    fit_points = points[rng.permutation(len(points))[:MAX_KMEANS_ROWS]]
    target_count = int(np.clip(median_source_size // ROWS_PER_CELL, MIN_CELLS, MAX_CELLS))
    cell_count = min(target_count, len(np.unique(fit_points, axis=0)))
    return KMeans(cell_count, n_init=1, max_iter=30, random_state=0).fit(fit_points).cluster_centers_


def mark_source_specific_clusters(rows: LabelledPoints, cells: CellAssignment) -> np.ndarray:
    """Return (n,) bool: the rows in a cell from which at least half of the other sources are absent.

    The difference must be significant by Fisher's exact test, with a Bonferroni correction over cells and sources.
    """
    nearest_cells = cells.indices[:, 0]
    counts = build_contingency_table((nearest_cells, rows.sources), (cells.cell_count, rows.source_count))
    source_sizes = counts.sum(0)
    densities = counts / source_sizes
    # At [cell, s, t]: whether source t is absent from the cell, relative to source s.
    is_absent = densities[:, None, :] < MAX_ABSENT_DENSITY_RATIO * densities[:, :, None]
    absent_counts = np.einsum("kst,kt->ks", is_absent, counts)
    absent_sizes = is_absent @ source_sizes
    p_values = hypergeom.sf(counts - 1, source_sizes + absent_sizes, counts + absent_counts, source_sizes)
    is_significant = p_values <= CLUSTER_FALSE_POSITIVE_RATE / counts.size
    is_source_specific = is_significant & (2 * is_absent.sum(2) >= rows.source_count - 1)
    return is_source_specific[nearest_cells, rows.sources]
