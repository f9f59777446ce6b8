"""The time of each operation through each interface, with a peer's time and a lower bound. Medians of three runs.

python benchmarks/speed.py                           the small synthetic datasets
python benchmarks/speed.py --data DIRECTORY          your own dataset
python benchmarks/speed.py --set million --no-peers  a large synthetic dataset
python benchmarks/speed.py --device cuda --set imagenet --set two-class --no-peers
"""

import os

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from harness import dense, measure_seconds, print_table, run_command, servers, synthetic
from speed_sets import ALL_SPECS, SMALL_SPECS, BenchmarkData
lazy from cleanlab.outlier import OutOfDistribution

from relgraph.client import Client
from relgraph.common.interface import ScoringInterface
from relgraph.core import cut_scores
from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import split_into_blocks
from relgraph.core.runtime.devices import Device, select_device
from relgraph.core.runtime.threads import get_thread_count
from relgraph.service import Scorer

RUN_COUNT = 3
SINGLE_ROW_CALL_COUNT = 1000
DENSE_SAMPLE_ROWS = 1024
"""The dense reference takes the same time for every row, so it is timed on this many and extrapolated."""
DENSE_CPU_BLOCK_ELEMENTS = 1 << 24
DENSE_GPU_BLOCK_ELEMENTS = 1 << 29

BACKGROUND_STREAM_SCRIPT = """
import itertools, pathlib, sys
from relgraph.client import Client
from relgraph.indexer.files import read
data = read(pathlib.Path(sys.argv[1]))
batches = (data[start : start + 8] for start in range(0, len(data), 8))
requests = [dict(features=batch.features, probs=batch.probs, labels=batch.labels) for batch in batches]
for index, _ in enumerate(Client(sys.argv[2]).stream(itertools.cycle(requests), conflicts=5)):
    if index == 100:
        print("ready", flush=True)
"""

DATALAB_SCRIPT = """
import pathlib, sys
from cleanlab import Datalab
from relgraph.indexer.files import read
data = read(pathlib.Path(sys.argv[1]))
datalab = Datalab({"label": data.labels}, label_name="label", verbosity=0)
issue_types = {"label": {}, "outlier": {}, "near_duplicate": {}}
datalab.find_issues(features=data.features, pred_probs=data.probs, issue_types=issue_types)
datalab.get_issues().to_csv(sys.argv[2])
"""


@dataclass(frozen=True)
class Timing:
    operation: str
    seconds: float
    peer_seconds: float | None = None
    lower_bound_seconds: float | None = None
    note: str = ""

    def format_cells(self) -> list[str]:
        return [
            self.operation,
            format_duration(self.seconds),
            format_duration(self.peer_seconds),
            f"{self.peer_seconds / self.seconds:.1f}" if self.peer_seconds else "",
            format_duration(self.lower_bound_seconds),
            self.note,
        ]


class PeerLatencies(NamedTuple):
    """Seconds per row of cleanlab's OOD detector."""

    bulk: float | None = None
    single_row: float | None = None


def format_duration(seconds: float | None) -> str:
    """Use three significant digits."""
    if seconds is None:
        return ""
    if seconds < 1e-3:
        value, unit = seconds * 1e6, "µs"
    elif seconds < 1:
        value, unit = seconds * 1e3, "ms"
    else:
        value, unit = seconds, "s"
    rounded = float(f"{value:.3g}")
    return f"{rounded:g} {unit}"


def measure_median_seconds(function: Callable[[], object], run_count: int = RUN_COUNT) -> float:
    return float(np.median([measure_seconds(function) for _ in range(run_count)]))


def measure_command_seconds(*arguments: object) -> float:
    return float(np.median([run_command(*arguments).seconds for _ in range(RUN_COUNT)]))


@cache
def measure_flops(device: Device) -> float:
    """Return the operations per second of a large matrix product, in the precision of the device's executor."""
    size, dtype = (2048, torch.float32) if device.is_cpu else (8192, torch.float16)
    tensor = torch.rand(size, size, dtype=dtype, device=device.name)
    matrix = tensor.numpy() if device.is_cpu else tensor
    return 2 * size**3 / min(measure_seconds(lambda: matrix @ matrix) for _ in range(5))


@dataclass(frozen=True)
class SpeedBenchmark:
    data: BenchmarkData
    device: Device
    output_directory: Path
    include_peers: bool

    @property
    def store_directory(self) -> Path:
        return self.output_directory / "store"

    @property
    def device_options(self) -> tuple[str, str]:
        return "--device", self.device.name

    def measure_max_cut(self) -> Iterator[Timing]:
        train = self.data.train
        run_max_cut = partial(cut_scores, rounds=1, device=self.device.name)
        run_max_cut(**synthetic.to_arrays(train[:1024]))  # Warm-up.
        yield Timing(
            "max-cut, one round",
            measure_median_seconds(partial(run_max_cut, **synthetic.to_arrays(train))),
            peer_seconds=self._measure_dense_seconds_per_row(train) * len(train),
            lower_bound_seconds=self._estimate_lower_bound(len(train) ** 2 / 2),
            note=f"{self.data.nonzero_fraction:.2%} of pairs are not zero",
        )

    def measure_commands(self) -> Iterator[Timing]:
        """Also build the store that the later steps serve."""
        train_path = self.data.train_path
        if self.include_peers:
            table_path = self.output_directory / "scores.csv"
            command = [*servers.RELGRAPH_COMMAND, "audit", train_path, "-o", table_path, *self.device_options]
            datalab_command = [sys.executable, "-c", DATALAB_SCRIPT, train_path, table_path]
            yield Timing("`audit`", measure_command_seconds(*command), measure_command_seconds(*datalab_command))

        options = ["--calibration", self.data.calibration_path, "-o", self.store_directory, *self.device_options]
        runs = [run_command(*servers.RELGRAPH_COMMAND, "index", train_path, *options) for _ in range(RUN_COUNT)]
        store_bytes = sum(path.stat().st_size for path in self.store_directory.iterdir())
        note = f"peak memory {runs[0].peak_memory_kilobytes / 1e6:.2f} GB, store {store_bytes / 1e9:.2f} GB"
        yield Timing("`index`", np.median([run.seconds for run in runs]), note=note)

    def measure_serving(self) -> Iterator[Timing]:
        peer = self._measure_cleanlab() if self.include_peers else PeerLatencies()
        with Scorer(self.store_directory, device=self.device.name) as scorer:
            yield from self._measure_unlabelled(scorer, "`Scorer`", peer)
        del scorer  # Release its copy of the store before the server loads another.

        start = time.perf_counter()
        with (
            servers.run_server_process(self.store_directory, self.output_directory, *self.device_options) as server,
            Client(server.target) as client,
        ):
            startup_seconds = time.perf_counter() - start
            memory_bytes = server.read_metric("process_resident_memory_bytes")
            yield Timing("`serve`, until ready", startup_seconds, note=f"{memory_bytes / 1e6:,.0f} MB")
            yield from self._measure_unlabelled(client, "gRPC", peer)
            yield from self._measure_labelled(client)
            yield self._measure_latency_under_load(server.target)
            options = ["--server", server.target, "-o", self.output_directory / "scores.csv"]
            seconds = measure_command_seconds(*servers.RELGRAPH_COMMAND, "score", self.data.stream_path, *options)
            yield Timing(f"`score`, {len(self.data.stream):,} labelled rows", seconds)

    def measure_thread_scaling(self) -> Iterator[Timing]:
        """Measure one server's throughput with 1, 2, 4 and so on threads, up to the number of cores."""
        stream = self.data.stream
        for thread_count in sorted({min(2**exponent, get_thread_count()) for exponent in range(10)}):
            env = os.environ | {"OMP_NUM_THREADS": str(thread_count)}
            with (
                servers.run_server_process(
                    self.store_directory, self.output_directory, *self.device_options, env=env
                ) as server,
                Client(server.target) as client,
            ):
                score_unlabelled = partial(client.score, stream.features, stream.probs)
                score_labelled = partial(score_unlabelled, labels=stream.labels, conflicts=5)
                unlabelled_seconds = measure_median_seconds(score_unlabelled) / len(stream)
                labelled_seconds = measure_median_seconds(score_labelled) / len(stream)
            note = f"{1 / unlabelled_seconds:,.0f} rows/s, or {1 / labelled_seconds:,.0f} with labels and conflicts"
            yield Timing(f"gRPC, unlabelled on {thread_count} of the cores, a row", unlabelled_seconds, note=note)

    def _estimate_lower_bound(self, pair_count: float) -> float:
        """Return the seconds that the two inner products of only the nonzero pairs would take."""
        dimension = self.data.train.features.shape[1] + self.data.train.class_count
        return pair_count * self.data.nonzero_fraction * 2 * dimension / measure_flops(self.device)

    def _measure_dense_seconds_per_row(self, rows: Rows) -> float:
        """Return the time that the dense float32 reference takes to sum one row's edges to all training rows."""

        def to_device(host_rows: Rows) -> Rows:
            return Rows(*(torch.as_tensor(array, device=self.device.name) for array in vars(host_rows).values()))

        sample = rows[:DENSE_SAMPLE_ROWS]
        train = to_device(self.data.train)
        block_elements = DENSE_CPU_BLOCK_ELEMENTS if self.device.is_cpu else DENSE_GPU_BLOCK_ELEMENTS
        blocks = [to_device(sample[block]) for block in split_into_blocks(len(sample), block_elements // len(train))]

        def sum_edges() -> None:
            for block in blocks:
                dense.compute_signed_weights(block, train, dtype=torch.float32).sum(1)

        return measure_median_seconds(sum_edges) / len(sample)

    def _measure_cleanlab(self) -> PeerLatencies:
        detector = OutOfDistribution()
        detector.fit(features=self.data.train.features, verbose=False)
        features = self.data.stream.features[:2000]
        bulk_seconds = measure_median_seconds(partial(detector.score, features=features)) / len(features)
        latencies = [measure_seconds(partial(detector.score, features=row[None])) for row in features[:50]]
        return PeerLatencies(bulk_seconds, np.median(latencies))

    def _measure_unlabelled(self, scorer: ScoringInterface, name: str, peer: PeerLatencies) -> Iterator[Timing]:
        features, probs = self.data.stream.features, self.data.stream.probs
        row_count = len(features)
        batches = [(features[block], probs[block]) for block in split_into_blocks(row_count, 64)]
        bulk_modes = {
            "in one call": partial(scorer.score, features, probs),
            "in a stream of 64-row batches": lambda: list(scorer.stream(batches)),
        }
        for mode, score_all_rows in bulk_modes.items():
            seconds = measure_median_seconds(score_all_rows) / row_count
            yield Timing(f"{name}, unlabelled {mode}, a row", seconds, peer.bulk, note=f"{1 / seconds:,.0f} rows/s")

        row_indices = np.arange(SINGLE_ROW_CALL_COUNT) % row_count
        latencies = [measure_seconds(partial(scorer.score, features[index], probs[index])) for index in row_indices]
        note = f"p99 {format_duration(np.quantile(latencies, 0.99))}"
        yield Timing(f"{name}, one unlabelled row", np.median(latencies), peer.single_row, note=note)

    def _measure_labelled(self, client: Client) -> Iterator[Timing]:
        def create_call(rows: Rows) -> Callable[[], object]:
            return partial(client.score, **synthetic.to_arrays(rows), conflicts=5)

        stream = self.data.stream
        seconds = measure_median_seconds(create_call(stream)) / len(stream)
        lower_bound = self._estimate_lower_bound(len(self.data.train))
        dense_seconds = self._measure_dense_seconds_per_row(stream)
        yield Timing("labels and 5 conflicts, a row", seconds, dense_seconds, lower_bound, f"{1 / seconds:,.0f} rows/s")

        for batch_size, call_count in ((1, SINGLE_ROW_CALL_COUNT), (64, 40)):
            blocks = split_into_blocks(min(call_count * batch_size, len(stream)), batch_size)
            latency = np.median([measure_seconds(create_call(stream[block])) for block in blocks])
            operation = f"labels and 5 conflicts, a call of {batch_size}"
            yield Timing(operation, latency, lower_bound_seconds=batch_size * lower_bound)

    def _measure_latency_under_load(self, target: str) -> Timing:
        row = self.data.stream[:1]
        with Client(target) as client:
            score_row = partial(client.score, row.features, row.probs)
            idle_seconds = measure_median_seconds(score_row, SINGLE_ROW_CALL_COUNT)
            command = [sys.executable, "-c", BACKGROUND_STREAM_SCRIPT, self.data.stream_path, target]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as background_process:
                try:
                    if not background_process.stdout.readline():
                        raise RuntimeError(f"the background stream exited with status {background_process.wait()}")
                    loaded_seconds = measure_median_seconds(score_row, SINGLE_ROW_CALL_COUNT)
                finally:
                    background_process.kill()
        operation = "gRPC, one unlabelled row during a labelled stream of 8-row batches"
        return Timing(operation, loaded_seconds, note=f"{loaded_seconds / idle_seconds:.1f} times its idle latency")


def run_benchmark(data: BenchmarkData, output_directory: Path, options: argparse.Namespace) -> None:
    benchmark = SpeedBenchmark(data, options.device, output_directory, include_peers=not options.no_peers)
    steps = {
        "cut": benchmark.measure_max_cut,
        "commands": benchmark.measure_commands,
        "serving": benchmark.measure_serving,
        "threads": benchmark.measure_thread_scaling,
    }
    train = data.train
    print(f"\n{data.name}: {len(train):,} rows, {train.features.shape[1]} features, {train.class_count:,} classes")
    selected_steps = [step for name, step in steps.items() if name not in options.skip]
    table_rows = (timing.format_cells() for step in selected_steps for timing in step())
    print_table(["operation", "relgraph", "peer", "times faster", "lower bound", ""], table_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", action="append", choices=ALL_SPECS)
    parser.add_argument("--data", action="append", type=Path, default=[])
    parser.add_argument("--device", default="cpu", type=select_device)
    parser.add_argument("--no-peers", action="store_true", help="skip cleanlab, which takes hours on the large sets")
    parser.add_argument("--skip", action="append", choices=("cut", "serving", "threads"), default=[])
    options = parser.parse_args()
    print(f"{options.device.name}: {measure_flops(options.device) / 1e9:,.0f} GFLOP/s")
    for data_directory in options.data:
        with TemporaryDirectory() as directory:
            run_benchmark(BenchmarkData.from_directory(data_directory), Path(directory), options)
    for name in options.set or ([] if options.data else SMALL_SPECS):
        with TemporaryDirectory() as directory:
            run_benchmark(BenchmarkData.from_spec(name, ALL_SPECS[name], Path(directory)), Path(directory), options)


if __name__ == "__main__":
    main()
