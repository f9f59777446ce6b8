"""A segment: a set of training rows with everything that a query needs.

Its features, probabilities and ids are immutable. Its labels, and what is derived from them, can be replaced.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.graph.maxcut import Cut
from relgraph.core.graph.nodes import Nodes
from relgraph.core.graph.tiles import Tiles
from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import gather_rows
from relgraph.core.runtime.devices import CPU, Device
from relgraph.core.runtime.vectors import normalize_rows_in_parallel
from relgraph.core.search.duplicates import select_representatives
from relgraph.core.search.index import Index, build_index, choose_neighbor_count


@dataclass(frozen=True)
class Segment:
    """Its n rows are in tile order, so the labelled rows come first. A row's index in this order is its position."""

    nodes: Nodes
    norms: np.ndarray
    """(n,) the L2 norms of the original features, which are `nodes.features * norms`."""
    ids: np.ndarray
    """(n,) the user's `str` id of each row. Ids may repeat."""
    row_numbers: np.ndarray
    """(n,) int64: a unique, permanent number for each row, in the order in which the store received them."""
    is_confirmed: np.ndarray
    """(n,) bool: the rows whose label a person has reviewed."""
    cut: Cut
    """For the labelled rows."""
    tile_max_probs: np.ndarray
    """`Tiles.max_probs` of the labelled rows."""
    reference_positions: np.ndarray
    """The rows in the reference set of `relation_outlier`, ascending."""
    index: Index
    """The whitened, normalized rows. It has one entry for each near-duplicate group, so that a group counts once."""
    whitened_norms: np.ndarray
    """(entries,) the L2 norm of each entry before normalization."""
    entry_positions: np.ndarray
    """(entries,) the row that each entry holds."""
    row_entries: np.ndarray
    """(n,) the entry that represents each row."""

    def __len__(self) -> int:
        return len(self.nodes)

    def get_rows(self, positions: np.ndarray | slice) -> Rows:
        nodes = self.nodes[positions]
        return Rows(nodes.features * self.norms[positions, None], nodes.probs, nodes.labels)

    @property
    def labelled_tiles(self) -> Tiles:
        return Tiles.from_nodes(self.nodes[: self.labelled_count], self.tile_max_probs)

    @property
    def labelled_count(self) -> int:
        return int(np.count_nonzero(self.nodes.labels != UNLABELLED))


@dataclass(frozen=True)
class SegmentRows:
    """A segment's per-row data as arrays of equal length, so that rows can be selected and concatenated."""

    normalized_features: np.ndarray
    probs: np.ndarray
    labels: np.ndarray
    norms: np.ndarray
    ids: np.ndarray
    row_numbers: np.ndarray
    is_confirmed: np.ndarray
    cut_signs: np.ndarray
    """0 for a row that is not in the cut."""
    cut_gains: np.ndarray
    is_reference: np.ndarray

    @classmethod
    def from_nodes(cls, nodes: Nodes, norms: np.ndarray, ids: np.ndarray, row_numbers: np.ndarray) -> Self:
        """Create rows that are not yet in the cut or the reference set."""
        return cls(
            normalized_features=nodes.features,
            probs=nodes.probs,
            labels=nodes.labels,
            norms=norms,
            ids=ids,
            row_numbers=row_numbers,
            is_confirmed=np.zeros(len(nodes), bool),
            cut_signs=np.zeros(len(nodes), np.float32),
            cut_gains=np.zeros(len(nodes), np.float32),
            is_reference=np.zeros(len(nodes), bool),
        )

    @classmethod
    def from_segment(cls, segment: Segment) -> Self:
        rows = cls.from_nodes(segment.nodes, segment.norms, segment.ids, segment.row_numbers)
        rows.is_reference[segment.reference_positions] = True
        return replace(rows, is_confirmed=segment.is_confirmed).with_cut(segment.cut)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def nodes(self) -> Nodes:
        return Nodes(self.normalized_features, self.probs, self.labels)

    @property
    def features(self) -> np.ndarray:
        return self.normalized_features * self.norms[:, None]

    def with_cut(self, cut: Cut) -> Self:
        """`cut` covers the labelled rows, which must come first."""
        padding = 0, len(self) - len(cut.signs)
        return replace(self, cut_signs=np.pad(cut.signs, padding), cut_gains=np.pad(cut.gains, padding))


def build_segment(
    rows: SegmentRows,
    whitened: np.ndarray,
    duplicate_groups: np.ndarray,
    centroid_source: Index | None = None,
    device: Device = CPU,
) -> Segment:
    """Build a segment from `rows` in tile order. `whitened` (n, d) may be overwritten; `duplicate_groups` is (n,)."""
    representatives = select_representatives(duplicate_groups, rows.labels)
    entry_positions, row_entries = np.unique(representatives, return_inverse=True)
    vectors = whitened if len(entry_positions) == len(whitened) else gather_rows(whitened, entry_positions)
    whitened_norms = normalize_rows_in_parallel(vectors)
    labelled_count = int(np.count_nonzero(rows.labels != UNLABELLED))
    neighbor_count = choose_neighbor_count(min(labelled_count, len(entry_positions)), rows.probs.shape[1])
    return Segment(
        nodes=rows.nodes,
        norms=rows.norms,
        ids=rows.ids,
        row_numbers=rows.row_numbers,
        is_confirmed=rows.is_confirmed,
        cut=Cut(rows.cut_signs[:labelled_count], rows.cut_gains[:labelled_count]),
        tile_max_probs=Tiles.from_nodes(rows.nodes[:labelled_count]).max_probs,
        reference_positions=np.flatnonzero(rows.is_reference),
        index=build_index(vectors, neighbor_count, centroid_source, device),
        whitened_norms=whitened_norms,
        entry_positions=entry_positions,
        row_entries=row_entries,
    )
