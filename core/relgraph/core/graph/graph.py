"""Edge sums over a whole training set, distributed among threads and ranks, and streamed through a GPU if necessary."""

import threading
from collections.abc import Callable, Iterator
from copy import replace
from functools import cached_property, partial

import numpy as np

from relgraph.core.graph import cpu_executor
from relgraph.core.graph.edge_sums import EdgeSums, EdgeSumTask
from relgraph.core.graph.kernel import Kernel
from relgraph.core.graph.nodes import Nodes
from relgraph.core.graph.tiles import Tiles
from relgraph.core.runtime.arrays import split_into_blocks
from relgraph.core.runtime.devices import Array, Device
from relgraph.core.runtime.ranks import iter_claimed_steps, reduce_sum
from relgraph.core.runtime.threads import get_thread_count, run_in_parallel
lazy from relgraph.core.graph import triton_executor

CPU_BLOCK_ROWS = 512
GPU_BLOCK_ROWS = 65_536

type _TaskFactory = Callable[[slice, slice, Tiles], EdgeSumTask | None]
"""Takes a block of rows, a shard of columns and that shard's tiles. Returns None to skip the pair."""


def get_executor(device: Device) -> Callable[[EdgeSumTask], EdgeSums]:
    return cpu_executor.sum_edge_weights if device.is_cpu else triton_executor.sum_edge_weights


class RelationGraph:
    """The graph on nodes that are in tile order. Each method returns (n,) float32 sums, and reports a `stage`."""

    def __init__(self, nodes: Nodes, device: Device, probability_tolerance: float = 0) -> None:
        """See `EdgeSumTask` for `probability_tolerance`."""
        self.nodes = nodes
        self._device = device
        self._probability_tolerance = probability_tolerance
        # A GPU must hold a shard of the columns, a block of rows, and the next shard while it replaces the last.
        self._shard_size = len(nodes) if device.is_cpu else max(1, device.get_row_capacity(nodes.values_per_node) // 3)

    def sum_all_edges(self, kernel: Kernel, stage: str) -> np.ndarray:
        """For each node i, sum w(i, j) over all nodes j. Each pair is computed once."""

        def create_task(block: slice, shard: slice, columns: Tiles) -> EdgeSumTask | None:
            if block.start >= shard.stop:
                return None  # The transposed pair covers these edges.
            if block.start >= shard.start:
                row_offset = block.start - shard.start
                rows = columns.nodes[row_offset : block.stop - shard.start]
            else:
                row_offset = None
                rows = self._upload_nodes(block)
            column_factors, row_factors = self._create_ones(len(columns.nodes)), self._create_ones(len(rows))
            return EdgeSumTask(kernel, rows, columns, column_factors, row_factors, row_offset=row_offset)

        blocks = [
            slice(shard.start + block.start, shard.start + block.stop)
            for shard in split_into_blocks(len(self.nodes), self._shard_size)
            for block in self._split_rows(shard.stop - shard.start)
        ]
        return self._run_tasks(blocks, create_task, stage, add_row_sums=True)

    def sum_subset_edges(
        self, kernel: Kernel, subset: np.ndarray, factors: np.ndarray, stage: str, *, signed: bool = True
    ) -> np.ndarray:
        """For each node i, sum factor_j * w(i, j) over the nodes j whose indices are in `subset`.

        With `signed=False`, sum factor_j * k(i, j) instead, and exclude each node's edge to itself.
        """
        upload = self._device.upload

        def create_task(block: slice, shard: slice, columns: Tiles) -> EdgeSumTask:
            indices = subset[block]
            is_resident = len(columns.nodes) == len(self.nodes)
            rows = columns.nodes[upload(indices)] if is_resident else self._upload_nodes(indices)
            self_columns = None if signed else upload(indices - shard.start)
            column_factors = self._create_ones(len(columns.nodes))
            return EdgeSumTask(kernel, rows, columns, column_factors, upload(factors[block]), signed, self_columns)

        return self._run_tasks(self._split_rows(len(subset)), create_task, stage, add_row_sums=False)

    def _run_tasks(self, blocks: list[slice], create_task: _TaskFactory, stage: str, add_row_sums: bool) -> np.ndarray:
        # Threads add their sums in arbitrary order. Accumulating in float64 keeps the float32 result deterministic.
        totals = np.zeros(len(self.nodes))
        totals_lock = threading.Lock()
        sum_edge_weights = get_executor(self._device)

        def run_block(shard: slice, columns: Tiles, block: slice) -> None:
            task = create_task(block, shard, columns)
            if task is None:
                return
            sums = sum_edge_weights(replace(task, probability_tolerance=self._probability_tolerance))
            row_sums, column_sums = self._device.download([sums.row_sums, sums.column_sums])
            with totals_lock:
                totals[shard] += column_sums
                if add_row_sums:
                    totals[block] += row_sums

        thread_count = max(1, min(get_thread_count(), len(blocks))) if self._device.is_cpu else 1
        with self._device.activate():
            for shard, columns in self._iter_shards():
                run_in_parallel(partial(run_block, shard, columns), iter_claimed_steps(blocks, stage), thread_count)
        return reduce_sum(totals).astype(np.float32)

    def _iter_shards(self) -> Iterator[tuple[slice, Tiles]]:
        if len(self.nodes) <= self._shard_size:
            yield slice(0, len(self.nodes)), self._resident_tiles
        else:
            for shard in split_into_blocks(len(self.nodes), self._shard_size):
                yield shard, Tiles.from_nodes(self.nodes[shard]).to_device(self._device)

    @cached_property
    def _resident_tiles(self) -> Tiles:
        return Tiles.from_nodes(self.nodes).to_device(self._device)

    def _split_rows(self, row_count: int) -> list[slice]:
        block_size = CPU_BLOCK_ROWS if self._device.is_cpu else min(GPU_BLOCK_ROWS, self._shard_size)
        return split_into_blocks(row_count, block_size)

    def _upload_nodes(self, index: np.ndarray | slice) -> Nodes:
        return self.nodes[index].to_device(self._device, float16=True)

    def _create_ones(self, count: int) -> Array:
        return self._device.upload(np.ones(count, np.float32))
