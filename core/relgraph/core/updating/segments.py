"""Relabelling, removing and adding rows, and merging the resulting segments."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.graph.maxcut import Cut
from relgraph.core.graph.tiles import compute_tile_order
from relgraph.core.model.whitening import Whitening
from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import map_arrays, permute_rows_in_place
from relgraph.core.search.duplicates import group_duplicates, select_representatives
from relgraph.core.search.index import Index, can_reuse_centroids
from relgraph.core.search.inverted_lists import get_centroids
from relgraph.core.search.segment import Segment, SegmentRows, build_segment

MIN_SIZE_RATIO = 8
"""Each segment has more than this many times the rows of the next, which keeps the number of segments logarithmic."""


class RowSelection(NamedTuple):
    """A lazy selection of rows. They are copied only when merged, because a segment can fill much of the memory."""

    rows: SegmentRows
    positions: np.ndarray
    reusable_segment: Segment | None = None
    """A segment with exactly these rows, whose feature and index files are still valid."""

    @classmethod
    def from_all_rows(cls, rows: SegmentRows) -> Self:
        return cls(rows, np.arange(len(rows)))


class RowEdits(NamedTuple):
    """The new state of a segment's rows. Each array is (n,)."""

    is_kept: np.ndarray
    labels: np.ndarray
    is_confirmed: np.ndarray

    def find_changed_rows(self, segment: Segment) -> np.ndarray:
        """Return an (n,) mask of the rows that are removed or relabelled, and so must leave the cut."""
        return ~self.is_kept | (self.labels != segment.nodes.labels)

    def apply_to(self, segment: Segment) -> RowSelection:
        """A relabelled row gets the cut sign 0, so that it is added to the cut again."""
        rows = SegmentRows.from_segment(segment)
        cut_signs = rows.cut_signs * ~self.find_changed_rows(segment)
        rows = replace(rows, labels=self.labels, is_confirmed=self.is_confirmed, cut_signs=cut_signs)
        has_same_labelled_rows = np.array_equal(self.labels == UNLABELLED, segment.nodes.labels == UNLABELLED)
        is_reusable = self.is_kept.all() and has_same_labelled_rows
        return RowSelection(rows, np.flatnonzero(self.is_kept), segment if is_reusable else None)


def merge_selections(
    selections: Sequence[RowSelection], compute_order: Callable[[SegmentRows], np.ndarray]
) -> SegmentRows:
    """Concatenate the selected rows with a single copy, and sort them by the permutation from `compute_order`."""
    ends = np.cumsum([len(selection.positions) for selection in selections])

    def concatenate_selected(*arrays: np.ndarray) -> np.ndarray:
        output = np.empty((ends[-1], *arrays[0].shape[1:]), arrays[0].dtype)
        for array, selection, destination in zip(arrays, selections, np.split(output, ends[:-1]), strict=True):
            array.take(selection.positions, axis=0, out=destination, mode="clip")  # The default mode copies twice.
        return output

    rows = map_arrays(concatenate_selected, *(selection.rows for selection in selections))
    order = compute_order(rows)
    return map_arrays(lambda array: permute_rows_in_place(array, order) if array.ndim == 2 else array[order], rows)


def rebuild_segments(selections: Sequence[RowSelection], first_index: Index, whitening: Whitening) -> list[Segment]:
    """A segment is rebuilt only if it loses rows, if a row gains or loses its label, or if it is merged.

    All indexes share their centroids. Those of `first_index` are kept while they suit the first segment's size.
    """
    nonempty = [selection for selection in selections if len(selection.positions)]
    first_group, *later_groups = _plan_merges(nonempty or selections[:1])
    reusable = first_group[0].reusable_segment
    if reusable and len(first_group) == 1 and reusable.index is first_index:
        segments = [_relabel_segment(reusable, first_group[0].rows)]
    else:
        segments = [_merge_segment(first_group, whitening, first_index, is_first=True)]
    has_same_centroids = np.array_equal(get_centroids(segments[0].index), get_centroids(first_index))
    for group in later_groups:
        reusable = group[0].reusable_segment
        if reusable and len(group) == 1 and has_same_centroids:
            segments.append(_relabel_segment(reusable, group[0].rows))
        else:
            segments.append(_merge_segment(group, whitening, segments[0].index))
    return segments


def _plan_merges(selections: Sequence[RowSelection]) -> list[list[RowSelection]]:
    """Return groups of consecutive selections, each of which becomes one segment."""
    groups: list[list[RowSelection]] = []
    for selection in reversed(selections):
        next_row_count = sum(len(member.positions) for member in groups[0]) if groups else 0
        if groups and len(selection.positions) <= MIN_SIZE_RATIO * next_row_count:
            groups[0].insert(0, selection)
        else:
            groups.insert(0, [selection])
    return groups


def _relabel_segment(segment: Segment, rows: SegmentRows) -> Segment:
    entry_positions = segment.entry_positions
    if len(entry_positions) < len(segment):  # A near-duplicate group votes for its current majority label.
        entry_positions = select_representatives(segment.row_entries, rows.labels)[entry_positions]
    cut = Cut(rows.cut_signs[: segment.labelled_count], segment.cut.gains)
    return replace(segment, nodes=rows.nodes, is_confirmed=rows.is_confirmed, cut=cut, entry_positions=entry_positions)


def _merge_segment(
    selections: Sequence[RowSelection], whitening: Whitening, centroid_source: Index, *, is_first: bool = False
) -> Segment:
    rows = merge_selections(
        selections, lambda rows: compute_tile_order(Rows(rows.normalized_features, rows.probs, rows.labels))
    )
    whitened = whitening.transform(rows.features)
    groups = group_duplicates(whitened, whitening.duplicate_radius)
    needs_new_centroids = is_first and not can_reuse_centroids(centroid_source, len(np.unique(groups)))
    return build_segment(rows, whitened, groups, None if needs_new_centroids else centroid_source)
