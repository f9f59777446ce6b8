"""The sources' distributions over cells, and their global divergence as rows are removed.

Joint densities are P_s(cell, label). Conditional densities are P_s(cell | label), with one stratum for each label. The
strata's divergences are averaged, weighted by the lower of the two sources' frequencies of that label. A source's class
mix then has no effect, and a class that it lacks is not compared.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from relgraph.core.divergence import compute_global_divergence, compute_renyi_divergences, compute_renyi_gradient
from relgraph.core.pruning.cells import CellAssignment
from relgraph.core.pruning.projection import LabelledPoints, build_contingency_table

PRIOR_FRACTION = 0.05
PRIOR_ROWS = 2
"""Each histogram gets pseudo-counts of that fraction of its size plus this many rows, distributed like the pooled
sources. An empty bin would otherwise make the divergence infinite. A fraction, unlike a fixed count, keeps large and
small sources comparable."""
EPSILON = 1e-12
PERMUTATION_COUNT = 20
NOISE_BOUND_STDS = 4


@dataclass(frozen=True)
class Binning:
    """The position of each row in a (strata, sources, bins) table of histograms."""

    strata: np.ndarray
    """(n,) int64."""
    sources: np.ndarray
    """(n,) int64."""
    bins: CellAssignment

    @classmethod
    def create_joint(cls, rows: LabelledPoints, cells: CellAssignment) -> Self:
        """Use a single stratum, with one bin for each pair of cell and label that occurs."""
        pair_codes = cells.indices + cells.cell_count * rows.labels[:, None]
        distinct_codes, bin_indices = np.unique(pair_codes, return_inverse=True)
        bins = CellAssignment(len(distinct_codes), bin_indices.reshape(cells.indices.shape), cells.weights)
        return cls(np.zeros_like(rows.labels), rows.sources, bins)

    @classmethod
    def create_conditional(cls, rows: LabelledPoints, cells: CellAssignment) -> Self:
        """Use one stratum for each label, with one bin for each cell."""
        return cls(rows.labels, rows.sources, cells)

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        return int(self.strata.max()) + 1, int(self.sources.max()) + 1, self.bins.cell_count

    @cached_property
    def flat_indices(self) -> np.ndarray:
        """(n, k) each row's indices in the flattened table."""
        return np.ravel_multi_index((self.strata[:, None], self.sources[:, None], self.bins.indices), self.shape)


class Densities:
    """The histograms of the rows that remain. Removing rows recomputes only the strata that contained them."""

    def __init__(self, binning: Binning, renyi_order: float) -> None:
        self._binning = binning
        self._renyi_order = renyi_order
        flat_shape = (int(np.prod(binning.shape)),)
        flat_counts = build_contingency_table((binning.flat_indices,), flat_shape, binning.bins.weights)
        self._counts = flat_counts.reshape(binning.shape)

        sizes = self._counts.sum(2, keepdims=True)
        pooled_counts = self._counts.sum(1, keepdims=True) + EPSILON
        prior_sizes = PRIOR_FRACTION * sizes + PRIOR_ROWS
        self._pseudo_counts = prior_sizes * pooled_counts / pooled_counts.sum(2, keepdims=True)

        stratum_frequencies = sizes / sizes.sum(0)
        overlaps = np.minimum(stratum_frequencies, stratum_frequencies.mT)
        self._stratum_weights = overlaps / overlaps.sum(0).clip(min=EPSILON)

        self._stratum_divergences = np.empty_like(overlaps)
        self._gradient = np.empty_like(self._counts)
        self._refresh_strata(np.arange(len(sizes)))

    @property
    def pairwise_divergences(self) -> np.ndarray:
        """(S, S) D(X_i || X_j)."""
        return (self._stratum_weights * self._stratum_divergences).sum(0)

    @property
    def global_divergence(self) -> float:
        return compute_global_divergence(self.pairwise_divergences)

    def estimate_gains(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the first-order decrease in the global divergence from removing each of these rows alone."""
        gradient = self._gradient.take(self._binning.flat_indices.take(row_indices, axis=0))
        return np.einsum("nk,nk->n", gradient, self._binning.bins.weights.take(row_indices, axis=0))

    def remove_rows(self, row_indices: np.ndarray) -> None:
        binning = self._binning
        np.subtract.at(self._counts.reshape(-1), binning.flat_indices[row_indices], binning.bins.weights[row_indices])
        self._refresh_strata(np.unique(binning.strata[row_indices]))

    def _refresh_strata(self, strata: np.ndarray) -> None:
        counts = self._counts[strata].clip(min=0) + self._pseudo_counts[strata]
        totals = counts.sum(2, keepdims=True)
        histograms = counts / totals
        self._stratum_divergences[strata] = compute_renyi_divergences(histograms, self._renyi_order)
        # An additional row raises its bin and, through the normalization, lowers every bin proportionally.
        bin_gradient = compute_renyi_gradient(histograms, self._stratum_weights[strata], self._renyi_order)
        self._gradient[strata] = (bin_gradient - (bin_gradient * histograms).sum(2, keepdims=True)) / totals


@dataclass(frozen=True)
class SamplingNoise:
    """The global divergence between identically distributed sources of the same sizes."""

    mean: float
    upper_bound: float
    """`NOISE_BOUND_STDS` standard deviations above the mean."""


def estimate_sampling_noise(binning: Binning, renyi_order: float, rng: np.random.Generator) -> SamplingNoise:
    """Estimate the null distribution by permuting the sources within each stratum."""
    stratum_order = np.argsort(binning.strata, kind="stable")
    divergences = []
    for _ in range(PERMUTATION_COUNT):
        permutation = rng.permutation(len(stratum_order))
        permuted_stratum_order = permutation[np.argsort(binning.strata[permutation], kind="stable")]
        permuted_sources = np.empty_like(binning.sources)
        permuted_sources[stratum_order] = binning.sources[permuted_stratum_order]
        divergences.append(Densities(replace(binning, sources=permuted_sources), renyi_order).global_divergence)
    mean = float(np.mean(divergences))
    return SamplingNoise(mean, mean + NOISE_BOUND_STDS * float(np.std(divergences)))
