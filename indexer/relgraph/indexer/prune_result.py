"""The results of pruning: for each row, for each source, and for each pair of sources.

The field names of `RemovalGroup`, `PrunedSource` and `LabelConflict` are keys of `relgraph prune --json`.
"""

from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from relgraph.core.classes import UNLABELLED
from relgraph.core.divergence import compute_global_divergence
from relgraph.indexer.dataset import Dataset

type Label = str | int
type RemovalReason = Literal["contradicted", "own cluster", "surplus"]

MAX_LISTED_GROUPS = 4
"""A noisy source has a removal group for every pair of classes, which is too many to display."""


class PruneStatus(IntEnum):
    """Whether a row was compared, or else the first of these reasons why it was not. The table shows the names."""

    OK = 0
    NON_FINITE_FEATURES = 1
    UNLABELLED = 2
    SMALL_SOURCE = 3


@dataclass(frozen=True)
class RemovalGroup:
    """Rows of one source and label that were removed for the same reason."""

    reason: RemovalReason
    label: Label
    consensus: Label | None
    """The other sources' label for these rows, if the reason is "contradicted"."""
    rows: int

    @property
    def description(self) -> str:
        """The reason, as a phrase for display."""
        return {
            "contradicted": f"other sources say {self.consensus}",
            "own cluster": "in a cluster that other sources lack",
            "surplus": "other sources have fewer such rows",
        }[self.reason]


@dataclass(frozen=True)
class PrunedSource:
    name: str
    rows: int
    """The number of its rows that were compared. The next two fields count subsets of those."""
    removed: int
    in_own_clusters: int
    removals: list[RemovalGroup]
    """The largest first."""

    @property
    def largest_removals(self) -> list[RemovalGroup]:
        return self.removals[:MAX_LISTED_GROUPS]


@dataclass(frozen=True)
class LabelConflict:
    """Rows on whose label the sources disagree, with no majority for either label."""

    source: str
    label: Label
    opponents: list[str]
    """The disagreeing sources, which predict `their_label`."""
    their_label: Label
    rows: int


@dataclass(frozen=True)
class PruneResult:
    statuses: np.ndarray
    """(n,) `PruneStatus` values."""
    removal_rank: np.ndarray
    """(n,) 1 for the first row removed, 2 for the next, and 0 for rows that are kept."""
    consensus: np.ndarray
    """(n,) the class index that the sources vote for, or `UNLABELLED` where there was no vote."""
    in_conflict: np.ndarray
    """(n,) bool: whether the row belongs to one of `conflicts`."""
    in_own_cluster: np.ndarray
    """(n,) bool: whether the row lies in a dense region that at least half of the other sources lack."""
    source_indices: np.ndarray
    """(n,) indices into `sources`, or -1 for rows that were not compared."""
    points: np.ndarray
    """(n, 2) coordinates on the projection's leading axes, or NaN for rows that were not compared."""
    sources: list[PrunedSource]
    conflicts: list[LabelConflict]
    pairwise_before: np.ndarray
    pairwise_after: np.ndarray
    """These two are (S, S) D(X_i || X_j) before and after removal, in the order of `sources`."""
    curve_removed_counts: np.ndarray
    curve_divergences: np.ndarray
    """These two are (steps,) the divergence curve, which continues past the stopping point."""
    noise_bound: float | None
    """The global divergence that sampling noise can explain. Up to it, the joint method removes nothing."""
    method: str
    order: float
    stop_reason: str
    notes: list[str]
    """Warnings about the rows that were not compared."""

    @property
    def is_spurious(self) -> np.ndarray:
        """(n,) bool: whether the row was removed."""
        return self.removal_rank > 0

    def table(self, dataset: Dataset) -> pa.Table:
        """Return the results for every row of `dataset`, which must be the one that was pruned."""
        has_suggestion = (self.is_spurious | self.in_conflict) & (self.consensus != UNLABELLED)
        suggested_indices = pa.array(self.consensus, mask=~has_suggestion)
        status_names = pa.array([status.name.lower() for status in PruneStatus])
        return pa.table(
            {
                "id": dataset.ids,
                "source": dataset.sources,
                "is_spurious": self.is_spurious,
                "removal_rank": pa.array(self.removal_rank, mask=~self.is_spurious),
                "suggested_label": pa.array(dataset.classes.labels).take(suggested_indices),
                "in_conflict": self.in_conflict,
                "in_own_cluster": self.in_own_cluster,
                "status": status_names.take(self.statuses),
            }
        )

    def to_summary(self) -> dict[str, Any]:
        """Return everything except the per-row results and the curve, as JSON-serializable values."""
        status_counts = np.bincount(self.statuses, minlength=len(PruneStatus)).tolist()
        return {
            "rows": len(self.removal_rank),
            "compared_rows": status_counts[PruneStatus.OK],
            "invalid_rows": status_counts[PruneStatus.NON_FINITE_FEATURES],
            "unlabelled_rows": status_counts[PruneStatus.UNLABELLED],
            "small_source_rows": status_counts[PruneStatus.SMALL_SOURCE],
            "removed": int(self.is_spurious.sum()),
            "stop": self.stop_reason,
            "method": self.method,
            "order": self.order,
            "divergence_before": compute_global_divergence(self.pairwise_before),
            "divergence_after": compute_global_divergence(self.pairwise_after),
            "divergence_from_noise": self.noise_bound,
            "sources": [asdict(source) for source in self.sources],
            "conflicts": [asdict(conflict) for conflict in self.conflicts],
            "pairwise_before": self.pairwise_before.tolist(),
            "pairwise_after": self.pairwise_after.tolist(),
            "notes": self.notes,
        }
