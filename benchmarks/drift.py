"""Drift detection: its throughput, and its false alerts on in-distribution traffic in several arrival orders.

python benchmarks/drift.py [--rows 20000000] [--peer-python PYTHON]

alibi-detect needs an older numpy than relgraph, so --peer-python names an interpreter that has it and torch.
"""

import argparse
import math
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import print_table, synthetic

from relgraph.core.drift.alerts import Alert
from relgraph.core.drift.monitor import Monitor, MonitorState
from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import concatenate_rows, split_into_blocks
from relgraph.core.runtime.threads import limit_blas_threads
from relgraph.core.scoring import ScoredBatch, score_rows
from relgraph.core.store.store import Store
from relgraph.indexer.index import build_store

TRAINING_ROWS = 20_000
CALIBRATION_ROWS = 2000
ALPHA = 0.01

STORE_CLASS_COUNTS = (2, 10, 30, 10, 150) * 2
"""The false-alert rate is a mean over calibration sets, so the traffic is split among this many independent stores."""
POOL_ROWS = 100_000
FRAME_COUNT = 3
"""Traffic is sampled from a pool of distinct rows, which holds this many near-duplicate frames of every row."""
BATCH_ROWS = 20_000
SEASON_ROWS = 4000

SPEED_SHAPES = ((10, 128), (150, 384), (10, 2048))
"""Classes and features."""
SPEED_ROWS = 20_480
BULK_MESSAGE_ROWS = 4096
SINGLE_ROW_MESSAGE_COUNT = 2000
PEER_ROWS = 3000
RUN_COUNT = 3

MMD_SCRIPT = """
import sys, time, numpy
from alibi_detect.cd import MMDDriftOnline
arrays = numpy.load(sys.argv[1])
detector = MMDDriftOnline(
    arrays["reference"], ert=100, window_size=50, backend="pytorch", n_bootstraps=1000, verbose=False
)
stream = arrays["stream"]
start = time.perf_counter()
for row in stream:
    detector.predict(row)
print(len(stream) / (time.perf_counter() - start))
"""


def build_synthetic_store(classifier: synthetic.SyntheticClassifier, seed: int = 0) -> Store:
    training = synthetic.as_dataset(classifier.sample_rows(TRAINING_ROWS, seed=1))
    calibration = synthetic.as_dataset(classifier.sample_rows(CALIBRATION_ROWS, seed=100 + seed))
    store, _ = build_store(training, calibration, device="cpu")
    return store


def score_batch(store: Store, rows: Rows) -> ScoredBatch:
    return score_rows(store.model, store.corpus, store.calibration.scores, rows, conflict_count=0, alpha=ALPHA)


def create_monitor(store: Store) -> Monitor:
    state = MonitorState.from_feature_count(store.model.feature_count)
    return Monitor(store.drift_context, store.calibration.baseline, state)


def observe_batch(monitor: Monitor, batch: ScoredBatch) -> list[Alert]:
    return monitor.observe_traffic(batch.to_traffic(monitor.state.row_count), now=0)


def sample_shuffled(pool_labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(POOL_ROWS, size=BATCH_ROWS)


def sample_clips(pool_labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    clip_indices = sample_shuffled(pool_labels, rng)
    clip_lengths = rng.integers(5, 31, BATCH_ROWS)
    frame_indices = rng.integers(FRAME_COUNT, size=BATCH_ROWS)
    return np.repeat(clip_indices, clip_lengths)[:BATCH_ROWS] + POOL_ROWS * frame_indices


def sample_sorted_by_label(pool_labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    indices = sample_shuffled(pool_labels, rng)
    return indices[pool_labels[indices].argsort(kind="stable")]


def sample_seasons(pool_labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a new class mix for each season."""
    class_mixes = rng.dirichlet(np.full(pool_labels.max() + 1, 0.5), BATCH_ROWS // SEASON_ROWS)
    seasons = [rng.choice(POOL_ROWS, SEASON_ROWS, p=weights / weights.sum()) for weights in class_mixes[:, pool_labels]]
    return np.concatenate(seasons)


SAMPLERS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "shuffled": sample_shuffled,
    "in clips of 5 to 30": sample_clips,
    "sorted by label": sample_sorted_by_label,
    "seasonal": sample_seasons,
}
"""Each returns `BATCH_ROWS` indices into the pool, in one kind of arrival order."""


def count_false_alerts(row_count: int) -> list[list[object]]:
    """Return one table row for each arrival order, with the alerts that `row_count` rows fire and sustain."""
    rng = np.random.default_rng(0)
    batches_per_store = math.ceil(row_count / len(STORE_CLASS_COUNTS) / BATCH_ROWS)
    fired_counts = Counter[str]()
    sustained_counts = Counter[str]()
    for seed, class_count in enumerate(STORE_CLASS_COUNTS):
        classifier = synthetic.SyntheticClassifier(class_count=class_count, feature_count=32, seed=seed)
        store = build_synthetic_store(classifier, seed)
        distinct_rows = classifier.sample_rows(POOL_ROWS, seed=2)
        frames = [synthetic.add_jitter(distinct_rows, frame) for frame in range(FRAME_COUNT)]
        pool = score_batch(store, concatenate_rows(frames))
        for name, sample_indices in SAMPLERS.items():
            monitor = create_monitor(store)
            is_firing = {}
            for _ in range(batches_per_store):
                for alert in observe_batch(monitor, pool[sample_indices(distinct_rows.labels, rng)]):
                    fired_counts[name] += not is_firing.get(alert.kind)
                    sustained_counts[name] += alert.sustained
                    is_firing[alert.kind] = alert.firing
    return [[name, f"{row_count:,}", fired_counts[name], sustained_counts[name]] for name in SAMPLERS]


def measure_seconds_per_row(store: Store, batch: ScoredBatch, message_size: int) -> float:
    """Return the monitor's median time for a row, if `batch` arrives in messages of `message_size` rows."""
    messages = [batch[block] for block in split_into_blocks(len(batch), message_size)]
    durations = []
    for _ in range(RUN_COUNT):
        monitor = create_monitor(store)
        start = time.perf_counter()
        for message in messages:
            observe_batch(monitor, message)
        durations.append(time.perf_counter() - start)
    return float(np.median(durations)) / len(batch)


def measure_mmd_throughput(peer_python: str, reference: np.ndarray, stream: np.ndarray) -> float:
    """Return the rows per second of alibi-detect's online MMD detector."""
    with TemporaryDirectory() as directory:
        data_path = Path(directory, "data.npz")
        np.savez(data_path, reference=reference, stream=stream)
        process = subprocess.run([peer_python, "-c", MMD_SCRIPT, data_path], capture_output=True, check=True)
    return float(process.stdout)


def measure_speed(class_count: int, feature_count: int, peer_python: str | None) -> list[str]:
    classifier = synthetic.SyntheticClassifier(class_count=class_count, feature_count=feature_count)
    store = build_synthetic_store(classifier)
    rows = synthetic.remove_labels(classifier.sample_rows(SPEED_ROWS, seed=2))
    start = time.perf_counter()
    batch = score_batch(store, rows)
    scoring_seconds = (time.perf_counter() - start) / len(rows)
    bulk_seconds = measure_seconds_per_row(store, batch, BULK_MESSAGE_ROWS)
    single_row_seconds = measure_seconds_per_row(store, batch[:SINGLE_ROW_MESSAGE_COUNT], 1)
    cells = [
        f"{class_count} x {feature_count}",
        f"{1 / bulk_seconds:,.0f}",
        f"{bulk_seconds / (bulk_seconds + scoring_seconds):.1%}",
        f"{single_row_seconds * 1e6:.0f}",
    ]
    if not peer_python:
        return [*cells, "", ""]
    reference = store.calibration.calibration_set.rows.features
    peer_throughput = measure_mmd_throughput(peer_python, reference, rows.features[:PEER_ROWS])
    return [*cells, f"{peer_throughput:,.0f}", f"{1 / bulk_seconds / peer_throughput:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=20_000_000, help="rows in each arrival order; 0 skips that table")
    parser.add_argument("--peer-python")
    options = parser.parse_args()
    with limit_blas_threads():  # As in the server.
        headings = [
            "classes x features",
            "rows/s",
            "fraction of scoring time",
            "µs, one-row message",
            "MMD rows/s",
            "times faster",
        ]
        print_table(headings, (measure_speed(*shape, options.peer_python) for shape in SPEED_SHAPES))
        if options.rows:
            print_table(["arrival order", "rows", "alerts", "sustained alerts"], count_false_alerts(options.rows))


if __name__ == "__main__":
    main()
