"""The self-check that a GPU must pass before use: it solves a small problem, and must match the CPU's result."""

import logging
from functools import cache

import numpy as np
lazy import torch

from relgraph.core.errors import InputError
from relgraph.core.graph.edge_sums import EdgeSumTask
from relgraph.core.graph.graph import get_executor
from relgraph.core.graph.kernel import Kernel
from relgraph.core.graph.nodes import Nodes
from relgraph.core.graph.tiles import Tiles
from relgraph.core.rows import Rows
from relgraph.core.runtime.devices import CPU, Device, select_device
from relgraph.core.runtime.ranks import reduce_min
from relgraph.core.search.index import build_index, create_searcher

MIN_COMPUTE_CAPABILITY = (8, 0)
"""On older GPUs the Triton kernel cannot use tensor cores."""
ROW_COUNT, FEATURE_COUNT, CLASS_COUNT = 150, 21, 5
"""None of these is a multiple of a tile size or a vector width, so the check also covers the masked remainders."""
TOP_K = 3
"""The number of conflicts and neighbors for each row."""
TOLERANCE = 0.02

log = logging.getLogger(__name__)


def select_verified_device(requested: object = "auto") -> Device:
    """Like `select_device`. If the GPU fails the check, `auto` logs the reason and uses the CPU, and `cuda` raises."""
    device = select_device(requested)
    failure = "" if device.is_cpu else _run_self_check(device)
    if reduce_min(not failure):  # All ranks must execute the same steps, so they need the same kind of device.
        return device
    reason = f"{device} cannot be used: {failure}" if failure else "the GPU of another rank cannot be used"
    if str(requested) != "auto":
        raise InputError(reason)
    log.warning(f"Using the CPU, since {reason}")
    return CPU


@cache
def _run_self_check(device: Device) -> str:
    """Return the reason for a failure, or an empty string."""
    try:
        properties = torch.cuda.get_device_properties(device.name)
        if (properties.major, properties.minor) < MIN_COMPUTE_CAPABILITY:
            return f"its compute capability is {properties.major}.{properties.minor}, but 8.0 is required"
        with device.activate():
            actual = _solve_test_problem(device)
    except Exception as error:  # noqa: BLE001 (the driver, Triton and the C compiler raise arbitrary exception types)
        return f"{type(error).__name__}: {error}"
    pairs = zip(actual, _solve_test_problem(CPU), strict=True)
    if all(np.allclose(result, expected, rtol=TOLERANCE, atol=TOLERANCE) for result, expected in pairs):
        return ""
    return "its result for the self-check problem differs from the CPU's"


def _solve_test_problem(device: Device) -> list[np.ndarray]:
    """Run each GPU kernel: edge sums for a query, edge sums for a whole graph, and a neighbor search."""
    rng = np.random.default_rng(0)
    features = rng.random((ROW_COUNT, FEATURE_COUNT), np.float32)
    probs = rng.dirichlet(np.full(CLASS_COUNT, 0.2), ROW_COUNT).astype(np.float32)
    nodes = Nodes.from_rows(Rows(features, probs, rng.integers(CLASS_COUNT, size=ROW_COUNT)))
    tiles = Tiles.from_nodes(nodes).to_device(device)
    ones = device.upload(np.ones(ROW_COUNT, np.float32))

    sum_edge_weights = get_executor(device)
    query_sums = sum_edge_weights(EdgeSumTask(Kernel(), nodes.to_device(device), tiles, ones, top_k=TOP_K))
    graph_sums = sum_edge_weights(EdgeSumTask(Kernel(), tiles.nodes, tiles, ones, ones, row_offset=0))
    searcher = create_searcher([build_index(nodes.features, TOP_K)], device)
    hits = searcher.search_neighbors(device.upload(features[:TOP_K]), TOP_K)
    return device.download(
        [query_sums.row_sums, query_sums.top_weights, graph_sums.row_sums, graph_sums.column_sums, hits.products]
    )
