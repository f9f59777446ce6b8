"""Pruning time by row count, with 384 features, 20 classes, and 10 sources of which two mislabel a class.

python benchmarks/prune_speed.py [ROWS ...]
"""

import sys
import time

import numpy as np
from prune_scenarios import MultiSourceData

from relgraph.indexer.prune import PruneSettings, prune

FEATURE_COUNT = 384
CLASS_COUNT = 20
SOURCE_COUNT = 10
DEFAULT_ROW_COUNTS = (10_000, 100_000, 1_000_000)
METHODS = {
    "local": PruneSettings(),
    "joint, histogram": PruneSettings("joint"),
    "joint, kernel": PruneSettings("joint", "kernel"),
}


def generate_data(row_count: int) -> MultiSourceData:
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASS_COUNT, size=row_count)
    sources = rng.integers(SOURCE_COUNT, size=row_count)
    features = rng.standard_normal((row_count, FEATURE_COUNT), np.float32)
    features += 0.3 * rng.standard_normal((CLASS_COUNT, FEATURE_COUNT), np.float32)[labels]
    features += 0.05 * rng.standard_normal((SOURCE_COUNT, FEATURE_COUNT), np.float32)[sources]
    is_mislabelled = (sources < 2) & (labels == sources) & (rng.random(row_count) < 0.8)
    return MultiSourceData(features, labels, labels, sources).relabel_rows(is_mislabelled, CLASS_COUNT - 1)


def main() -> None:
    for row_count in map(int, sys.argv[1:] or DEFAULT_ROW_COUNTS):
        data = generate_data(row_count)
        dataset = data.to_dataset()
        for name, settings in METHODS.items():
            wall_start = time.perf_counter()
            cpu_start = time.process_time()
            is_spurious = prune(dataset, settings).is_spurious
            wall_seconds = time.perf_counter() - wall_start
            cpu_seconds = time.process_time() - cpu_start
            recall = is_spurious[data.is_mislabelled].mean()
            false_positive_rate = is_spurious[~data.is_mislabelled].mean()
            print(
                f"{row_count:>9,} rows  {name:17}{wall_seconds:6.1f} s  {cpu_seconds:6.1f} s of CPU  "
                f"removed {recall:.0%} of wrong rows, {false_positive_rate:.1%} of right ones",
                flush=True,
            )


if __name__ == "__main__":
    main()
