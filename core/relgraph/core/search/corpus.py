"""The corpus: all training rows, queried as one across their segments."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from relgraph.core.graph.edge_sums import EdgeSums, EdgeSumTask
from relgraph.core.graph.graph import get_executor
from relgraph.core.graph.kernel import Kernel
from relgraph.core.graph.maxcut import compute_gain_scale
from relgraph.core.graph.nodes import Nodes
from relgraph.core.graph.tiles import Tiles, compute_tile_order
from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.core.runtime.devices import CPU, Array, Device
from relgraph.core.search.index import Searcher, choose_neighbor_count, create_searcher
from relgraph.core.search.inverted_lists import SearchHits
from relgraph.core.search.neighbors import ENTRY_DTYPE, EntryTable, Neighbors, resolve_hits, write_cosine_distances
from relgraph.core.search.segment import Segment

EXTRA_HITS = 4
"""This many more hits than neighbors are requested, since the row itself and its near-duplicates are discarded."""
NO_ENTRIES = np.empty(0, np.int64)


class ConflictEdges(NamedTuple):
    """Each row's edges with the largest positive weights. Both arrays are (n, k), in descending order of weight."""

    weights: np.ndarray
    """Padded with 0."""
    positions: np.ndarray


def _cache_on_device[T](compute: Callable[[Corpus], T]) -> cached_property[T]:
    """A `cached_property` that is computed with the device active, and only once even under concurrent access."""

    def compute_once(corpus: Corpus) -> T:
        with corpus.upload_lock:
            if compute.__name__ not in vars(corpus):
                with corpus.device.activate():
                    value = compute(corpus)
                vars(corpus)[compute.__name__] = value
        return vars(corpus)[compute.__name__]

    return cached_property(compute_once)


class Corpus:
    """Thread-safe. Positions number the rows through all segments in order.

    `search_index` and the `sum_*` methods take and return arrays on the device, and do not synchronize with it. The
    other methods run on the host.
    """

    def __init__(self, segments: Sequence[Segment], device: Device = CPU) -> None:
        """The indexes of all segments must have the same centroids."""
        self.segments = segments
        self.ids_or_blank = np.concatenate([*(segment.ids for segment in segments), [""]])
        """The position -1 selects the empty string."""
        self.ids = self.ids_or_blank[:-1]
        self.labels = np.concatenate([segment.nodes.labels for segment in segments])
        self.cut_scale = compute_gain_scale(np.concatenate([segment.cut.gains for segment in segments]))

        feature_count, class_count = segments[0].nodes.features.shape[1], segments[0].nodes.probs.shape[1]
        labelled_count = sum(segment.labelled_count for segment in segments)
        entry_count = sum(len(segment.entry_positions) for segment in segments)
        self.neighbor_count = choose_neighbor_count(min(labelled_count, entry_count), class_count)

        # A corpus that does not fit on the GPU is queried on the CPU, since each query would have to upload all of it.
        fits_on_device = device.is_cpu or 0 < len(self) <= device.get_row_capacity(2 * feature_count + class_count)
        self.device = device if fits_on_device else CPU
        self.upload_lock = threading.Lock()
        self._sum_edge_weights = get_executor(self.device)
        self._segment_starts = list(accumulate(map(len, segments[:-1]), initial=0))

    def __len__(self) -> int:
        return len(self.ids)

    def search_index(self, whitened: Array) -> SearchHits:
        return self._searcher.search_neighbors(whitened, self.neighbor_count + EXTRA_HITS)

    def sum_reference_kernel(self, nodes: Nodes, kernel: Kernel) -> Array:
        """Return (n,) each node's sum of k over the reference set."""
        tiles, ones = self._reference_columns
        return self._sum_edge_weights(EdgeSumTask(kernel, nodes, tiles, ones, signed=False)).row_sums

    def sum_labelled_edges(self, nodes: Nodes, kernel: Kernel, conflict_count: int) -> list[EdgeSums]:
        """Return each segment's part of the nodes' cut gains and conflicts, for `merge_edge_sums`."""
        return [
            self._sum_edge_weights(EdgeSumTask(kernel, nodes, tiles, cut_signs, top_k=conflict_count))
            for tiles, cut_signs in self._labelled_columns
        ]

    def merge_edge_sums(self, segment_sums: Sequence[EdgeSums]) -> tuple[np.ndarray, ConflictEdges]:
        """Return (n,) the cut scores, and the conflicts."""
        cut_scores = reduce(np.add, (sums.row_sums for sums in segment_sums)) / np.float32(self.cut_scale)
        if len(segment_sums) == 1:
            return cut_scores, ConflictEdges(segment_sums[0].top_weights, segment_sums[0].top_columns)
        weights = np.hstack([sums.top_weights for sums in segment_sums])
        positions = np.hstack(
            [start + sums.top_columns for start, sums in zip(self._segment_starts, segment_sums, strict=True)]
        )
        top = np.argsort(-weights, 1, kind="stable")[:, : segment_sums[0].top_weights.shape[1]]
        return cut_scores, ConflictEdges(np.take_along_axis(weights, top, 1), np.take_along_axis(positions, top, 1))

    def resolve_neighbors(
        self, hits: SearchHits, whitened: np.ndarray, duplicate_radius: float, self_positions: np.ndarray | None = None
    ) -> Neighbors:
        """If the queries are rows of the first segment, their `self_positions` exclude them from their neighbors."""
        self_entries = NO_ENTRIES if self_positions is None else self.segments[0].row_entries[self_positions]
        return Neighbors._make(
            resolve_hits(*hits, self._entry_table, whitened, self_entries, self.neighbor_count, duplicate_radius)
        )

    def compute_cosine_distances(
        self, features: np.ndarray, positions: np.ndarray, k: int, origin: np.ndarray, scales: np.ndarray
    ) -> np.ndarray:
        """Return 1 - cos between each row and its first `k` `positions`, after mapping x to (x - origin) * scales."""
        distances = np.ones((len(features), min(k, positions.shape[1])), np.float32)
        for start, segment in zip(self._segment_starts, self.segments, strict=True):
            stored = segment.nodes.features, segment.norms, start
            write_cosine_distances(features, positions, origin, scales, *stored, distances)
        return distances

    def get_features(self, positions: np.ndarray) -> np.ndarray:
        """Return (n, d) the original features of these rows."""
        features = np.empty((len(positions), self.segments[0].nodes.features.shape[1]), np.float32)
        for start, segment in zip(self._segment_starts, self.segments, strict=True):
            is_in_segment = (positions >= start) & (positions < start + len(segment))
            features[is_in_segment] = segment.get_rows(positions[is_in_segment] - start).features
        return features

    @_cache_on_device
    def _searcher(self) -> Searcher:
        return create_searcher([segment.index for segment in self.segments], self.device)

    @_cache_on_device
    def _entry_table(self) -> EntryTable:
        starts_and_segments = zip(self._segment_starts, self.segments, strict=True)
        positions = np.concatenate([start + segment.entry_positions for start, segment in starts_and_segments])
        table = np.empty(len(positions), ENTRY_DTYPE)
        table["position"] = positions
        table["label"] = self.labels[positions]
        table["whitened_norm"] = np.concatenate([segment.whitened_norms for segment in self.segments])
        return table

    @_cache_on_device
    def _reference_columns(self) -> tuple[Tiles, Array]:
        nodes = concatenate_rows([segment.nodes[segment.reference_positions] for segment in self.segments])
        if len(self.segments) > 1:
            nodes = nodes[compute_tile_order(Rows(nodes.features, nodes.probs, nodes.labels))]
        return Tiles.from_nodes(nodes).to_device(self.device), self.device.upload(np.ones(len(nodes), np.float32))

    @_cache_on_device
    def _labelled_columns(self) -> list[tuple[Tiles, Array]]:
        return [
            (segment.labelled_tiles.to_device(self.device), self.device.upload(segment.cut.signs))
            for segment in self.segments
        ]
