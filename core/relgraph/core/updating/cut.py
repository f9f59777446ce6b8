"""Updating the max-cut incrementally from its stored partition.

A row's gain is the sum over all rows j of sign_j w(i, j). A removed row therefore subtracts its term from every gain,
and an added row adds its own, with the clean sign. The normal rounds then converge, and move few rows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relgraph.core.graph.cpu_executor import sum_edge_weights
from relgraph.core.graph.edge_sums import EdgeSumTask
from relgraph.core.graph.maxcut import Cut, iterate_cut
from relgraph.core.graph.nodes import Nodes
from relgraph.core.model.model import Settings
from relgraph.core.runtime.arrays import concatenate_rows, split_into_blocks
from relgraph.core.runtime.threads import get_thread_count, sum_in_parallel
from relgraph.core.search.segment import Segment

MAX_BLOCK_ROWS = 512


def update_cut(
    segments: Sequence[Segment], removed: Sequence[tuple[Nodes, np.ndarray]], settings: Settings
) -> list[Segment]:
    """`removed` holds the nodes that left the cut, with their signs. Added rows have the sign 0 in `segments`."""
    segment_tiles = [segment.labelled_tiles for segment in segments]
    offsets = np.cumsum([0, *(len(tiles.nodes) for tiles in segment_tiles)])
    signs = np.concatenate([segment.cut.signs for segment in segments])
    gains = np.concatenate([segment.cut.gains for segment in segments])
    added = np.flatnonzero(signs == 0)
    signs[added] = 1

    def sum_edges(nodes: Nodes, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each stored row's sum of factor * w over `nodes`, and each node's gain against the stored rows."""
        if not len(nodes):
            return np.zeros_like(signs), factors

        def sum_block(block: slice) -> np.ndarray:
            totals = np.zeros(len(signs) + len(nodes))
            for tiles, offset in zip(segment_tiles, offsets, strict=False):
                span = slice(offset, offset + len(tiles.nodes))
                sums = sum_edge_weights(EdgeSumTask(settings.kernel, nodes[block], tiles, signs[span], factors[block]))
                totals[span] = sums.column_sums
                totals[len(signs) :][block] += sums.row_sums
            return totals

        block_size = min(MAX_BLOCK_ROWS, len(nodes) // get_thread_count() + 1)
        totals = sum_in_parallel(sum_block, split_into_blocks(len(nodes), block_size)).astype(np.float32)
        return totals[: len(signs)], totals[len(signs) :]

    def gather_nodes(indices: np.ndarray) -> Nodes:
        indices_by_segment = np.split(indices, indices.searchsorted(offsets[1:-1]))
        selections = zip(segment_tiles, indices_by_segment, offsets, strict=False)
        return concatenate_rows([tiles.nodes[selected - offset] for tiles, selected, offset in selections])

    for removed_nodes, removed_signs in removed:
        gains -= sum_edges(removed_nodes, removed_signs)[0]
    gain_changes, added_gains = sum_edges(gather_nodes(added), signs[added])
    gains += gain_changes
    gains[added] = added_gains

    cut = iterate_cut(
        Cut(signs, gains), lambda moved, factors: sum_edges(gather_nodes(moved), factors)[0], settings.penalty
    )
    cuts = map(Cut, np.split(cut.signs, offsets[1:-1]), np.split(cut.gains, offsets[1:-1]), strict=True)
    return [replace(segment, cut=segment_cut) for segment, segment_cut in zip(segments, cuts, strict=True)]
