"""Estimates of the memory and time that an audit or an index will need, from the data's shape."""

import os
from contextlib import suppress
from pathlib import Path

from relgraph.core.errors import InputError
from relgraph.core.graph.approximate_cut import should_approximate_cut
from relgraph.core.model.model import Settings
from relgraph.core.runtime.threads import get_thread_count
from relgraph.indexer.dataset import Dataset

FEATURE_COPIES = 3
"""Normalized, whitened, and in the index."""
ROW_OVERHEAD_BYTES = 600
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")

# Per core, as measured on the machine of docs/performance.md.
OPERATIONS_PER_SECOND = 55e9
SECONDS_PER_ROW = 40e-6
SECONDS_PER_VALUE = 45e-9
SECONDS_PER_SEARCHED_VALUE = 4e-10
TYPICAL_SAMPLED_COLUMNS = 50_000
SAMPLE_ROWS = 256


def estimate_working_bytes(data: Dataset) -> int:
    """Return a lower bound on the memory needed in addition to the input features."""
    row_count, feature_count = data.features.shape
    return row_count * (4 * (FEATURE_COPIES * feature_count + data.classes.count) + ROW_OVERHEAD_BYTES)


def check_memory(data: Dataset) -> None:
    limit_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # There is no container, or its limit is "max".
        limit_bytes = min(limit_bytes, int(CONTAINER_LIMIT.read_text()))
    required_bytes = estimate_working_bytes(data)
    if required_bytes > limit_bytes:
        raise InputError(
            f"{len(data):,} rows of {data.features.shape[1]:,} features and {data.classes.count:,} classes need at "
            f"least {required_bytes / 1e9:,.1f} GB of memory, but there are {limit_bytes / 1e9:,.1f} GB. "
            "Give a sample of the rows"
        )


def estimate_cpu_seconds(data: Dataset, settings: Settings) -> float:
    """Return a rough wall time on this machine's cores, not counting the fitting of a head."""
    row_count, feature_count = data.features.shape
    values_per_row = feature_count + data.classes.count
    kernel = settings.kernel
    edge_density = 1 / data.classes.count if kernel.use_probs else 1
    if kernel.use_probs and data.probs is not None:
        stride = 2 + row_count // SAMPLE_ROWS
        has_edge = data.probs[::stride] @ data.probs[1::stride].T > kernel.cutoff
        edge_density = float(has_edge.sum() / max(1, has_edge.size))
    edges_per_row = edge_density * row_count / 2
    if should_approximate_cut(row_count) and not settings.exact:
        edges_per_row = min(edges_per_row, TYPICAL_SAMPLED_COLUMNS)
    product_seconds = 2 * (edges_per_row * values_per_row + 2 * feature_count**2) / OPERATIONS_PER_SECOND
    search_seconds = SECONDS_PER_SEARCHED_VALUE * row_count**0.5 * feature_count
    seconds_per_row = product_seconds + search_seconds + SECONDS_PER_VALUE * values_per_row + SECONDS_PER_ROW
    return row_count * seconds_per_row / get_thread_count()
