"""The two methods of comparing sources. Both determine how the rows are binned, and which of them may be removed."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from relgraph.core.pruning.cells import (
    CellAssignment,
    assign_histogram_cells,
    assign_kernel_cells,
    mark_source_specific_clusters,
)
from relgraph.core.pruning.densities import Binning
from relgraph.core.pruning.disagreements import LabelDisagreement, find_disagreements, mark_noisy_sources
from relgraph.core.pruning.projection import LabelledPoints, project_features
from relgraph.core.pruning.votes import Votes, compute_votes

type DensityEstimator = Literal["histogram", "kernel"]

MAX_NEIGHBOR_DIMENSION = 32
"""A nearest-neighbor search tolerates many more dimensions than a density estimate."""
MAX_DENSITY_DIMENSION = 6
"""Density estimates become unreliable above about this dimension."""
MIN_SYSTEMATIC_FRACTION = 0.2
"""If a majority rejects a source's label on this fraction of a class, all its rows with that label are suspect."""


@dataclass(frozen=True)
class SourceComparison:
    rows: LabelledPoints
    binning: Binning
    candidates: np.ndarray
    """The indices of the rows that may be removed, in the order that breaks ties."""
    in_own_cluster: np.ndarray
    """(n,) bool: whether the row lies in a cluster that is specific to its source."""
    consensus: np.ndarray | None = None
    """(n,) the label that the sources vote for. None for the joint method."""
    disagreements: list[LabelDisagreement] = field(default_factory=list)


def compare_locally(
    features: np.ndarray, labels: np.ndarray, sources: np.ndarray, rng: np.random.Generator
) -> SourceComparison:
    """Use each row's consensus as its cell. Candidates come only from rejected labels and from noisy sources."""

    def project_and_vote(is_trusted: np.ndarray) -> tuple[LabelledPoints, Votes]:
        points = project_features(features, labels, is_trusted, MAX_NEIGHBOR_DIMENSION, rng)
        rows = LabelledPoints(points, labels, sources)
        return rows, compute_votes(rows, is_trusted, rng)

    rows, votes = project_and_vote(np.ones(len(labels), bool))
    disagreements = find_disagreements(rows, votes)
    is_systematic = np.zeros_like(rows.label_counts, bool)
    for group in disagreements:
        is_systematic[group.source, group.label] |= group.has_majority and group.fraction >= MIN_SYSTEMATIC_FRACTION
    is_suspect = is_systematic[sources, labels]
    if is_suspect.any():
        # Wrong labels bias the projection and vote for one another. Unless they are excluded, some of them are missed,
        # and some correctly labelled groups appear as disagreements.
        rows, votes = project_and_vote(~is_suspect)
        disagreements = [
            group for group in find_disagreements(rows, votes) if not is_systematic[group.source, group.label]
        ]
    is_suspect |= mark_noisy_sources(rows, votes, ~is_suspect)[sources]
    for group in disagreements:
        is_suspect[group.row_indices] |= group.has_majority

    candidates = np.flatnonzero(is_suspect & (votes.consensus != labels))
    vote_margins = (votes.for_consensus[candidates] - votes.for_label[candidates]).sum(1)
    density_rows, density_cells = _project_to_cells(features, labels, sources, "histogram", rng)
    return SourceComparison(
        rows=rows,
        binning=Binning.create_conditional(rows, CellAssignment.from_indices(rows.class_count, votes.consensus)),
        candidates=candidates[np.argsort(-vote_margins, kind="stable")],
        in_own_cluster=mark_source_specific_clusters(density_rows, density_cells),
        consensus=votes.consensus,
        disagreements=disagreements,
    )


def compare_jointly(
    features: np.ndarray, labels: np.ndarray, sources: np.ndarray, estimator: DensityEstimator, rng: np.random.Generator
) -> SourceComparison:
    """The paper's method: estimate joint densities of features and labels. Every row is a candidate."""
    rows, cells = _project_to_cells(features, labels, sources, estimator, rng)
    return SourceComparison(
        rows=rows,
        binning=Binning.create_joint(rows, cells),
        candidates=rng.permutation(len(rows)),
        in_own_cluster=mark_source_specific_clusters(rows, cells),
    )


def _project_to_cells(
    features: np.ndarray, labels: np.ndarray, sources: np.ndarray, estimator: DensityEstimator, rng: np.random.Generator
) -> tuple[LabelledPoints, CellAssignment]:
    """Assign cells in the projection that best separates both the classes and the sources."""
    groups = sources * (labels.max() + 1) + labels
    points = project_features(features, groups, np.ones(len(labels), bool), MAX_DENSITY_DIMENSION, rng)
    rows = LabelledPoints(points, labels, sources)
    median_source_size = int(np.median(rows.label_counts.sum(1)))
    assign_cells = assign_kernel_cells if estimator == "kernel" else assign_histogram_cells
    return rows, assign_cells(points, median_source_size, rng)
