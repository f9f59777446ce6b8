"""The cost of an update relative to indexing, the delay until a server loads it, and scoring speed after many updates.

python benchmarks/updates.py [--set million] [--updates 200]
"""

import os

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import argparse
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import measure_seconds, print_table, run_command, servers, synthetic
from speed_sets import ALL_SPECS, BenchmarkData, DatasetSpec

from relgraph.client import Client
from relgraph.core.rows import Rows
from relgraph.core.store.manifest import Manifest
from relgraph.indexer.update import update

MIN_STORE_ROWS = 10_000
CHANGED_ROWS = 1000
RUN_COUNT = 3
SCORED_ROWS = 4096
SCORING_ROUND_COUNT = 15
RELOAD_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class UpdateBenchmark:
    spec: DatasetSpec
    store_directory: Path
    client: Client
    """Connected to a server that follows `store_directory`."""
    index_seconds: float
    rng: np.random.Generator

    def measure_command(self, option: str) -> list[str]:
        """`option` is --add, --relabel or --remove."""
        command_seconds = []
        reload_seconds = []
        for run_index in range(RUN_COUNT):
            path = self._write_new_rows(run_index) if option == "--add" else self._write_labels(run_index)
            result = run_command(*servers.RELGRAPH_COMMAND, "update", self.store_directory, option, path)
            command_seconds.append(result.seconds)
            reload_seconds.append(self._wait_for_reload())
        seconds = np.median(command_seconds)
        return [
            f"`update {option}`, {CHANGED_ROWS:,} rows",
            f"{seconds:.1f} s, 1/{self.index_seconds / seconds:.0f} of that",
            f"served {np.median(reload_seconds):.1f} s later",
        ]

    def measure_python_updates(self, update_indices: range) -> list[str]:
        """Alternate between adding and relabelling rows."""
        durations = []
        for update_index in update_indices:
            new_rows = synthetic.as_dataset(self._sample_new_rows(update_index))
            ids = self.rng.choice(self.spec.row_count, CHANGED_ROWS, replace=False)
            labels = dict(zip(ids.tolist(), new_rows.labels.tolist(), strict=True))
            changes = {"relabel": labels} if update_index % 2 else {"add": new_rows}
            durations.append(measure_seconds(partial(update, self.store_directory, **changes)))
        self._wait_for_reload()
        return [
            f"{len(durations)} more, from Python",
            f"{np.median(durations):.1f} s each, {max(durations):.1f} s at most",
            f"segments {Manifest.read_from(self.store_directory).metadata['segments']}",
        ]

    def _sample_new_rows(self, update_index: int) -> Rows:
        return self.spec.classifier.sample_rows(CHANGED_ROWS, seed=10**7 + update_index)

    def _write_new_rows(self, run_index: int) -> Path:
        return synthetic.save_rows(self.store_directory.parent / "new.npz", self._sample_new_rows(run_index))

    def _write_labels(self, run_index: int) -> Path:
        """Write a table of ids and random labels. The ids of different runs are disjoint."""
        ids = self.rng.choice(self.spec.row_count // RUN_COUNT, CHANGED_ROWS, replace=False) * RUN_COUNT + run_index
        lines = [f"{row_id},{self.rng.integers(self.spec.class_count)}" for row_id in ids]
        path = self.store_directory.parent / "ids.csv"
        path.write_text("\n".join(["id,label", *lines]))
        return path

    def _wait_for_reload(self) -> float:
        """Return the seconds until the server has the latest revision."""
        start = time.perf_counter()
        revision = Manifest.read_from(self.store_directory).metadata["revision"]
        servers.wait_until(lambda: self.client.info().revision == revision, RELOAD_TIMEOUT_SECONDS)
        return time.perf_counter() - start


def measure_slowdown(updated_client: Client, initial_store: Path, rows: Rows, directory: Path) -> Iterator[list[str]]:
    """Alternate between the two stores, so that changes in the machine's speed affect both equally."""
    requests = {
        "unlabelled": {"features": rows.features, "probs": rows.probs},
        "labels and 5 conflicts": synthetic.to_arrays(rows) | {"conflicts": 5},
    }
    with servers.run_server_process(initial_store, directory) as server, Client(server.target) as initial_client:
        for name, request in requests.items():
            initial_seconds = []
            updated_seconds = []
            for _ in range(SCORING_ROUND_COUNT):
                initial_seconds.append(measure_seconds(partial(initial_client.score, **request)))
                updated_seconds.append(measure_seconds(partial(updated_client.score, **request)))
            yield [
                f"{name}, a row",
                f"{np.median(initial_seconds) / len(rows) * 1e6:.0f} µs initially",
                f"{np.median(updated_seconds) / np.median(initial_seconds):.2f} times that after the updates",
            ]


def run_benchmark(name: str, update_count: int, directory: Path) -> Iterator[list[str]]:
    spec = ALL_SPECS[name]
    data = BenchmarkData.from_spec(name, spec, directory)
    store_directory = directory / "store"
    index_options = ["--calibration", data.calibration_path, "-o", store_directory]
    index_seconds = run_command(*servers.RELGRAPH_COMMAND, "index", data.train_path, *index_options).seconds
    yield ["`index`", f"{index_seconds:.1f} s", ""]

    initial_store = shutil.copytree(store_directory, directory / "initial-store", copy_function=os.link)
    with servers.run_server_process(store_directory, directory, "--follow") as server, Client(server.target) as client:
        benchmark = UpdateBenchmark(spec, store_directory, client, index_seconds, np.random.default_rng(0))
        yield benchmark.measure_command("--add")
        yield benchmark.measure_command("--relabel")
        yield benchmark.measure_python_updates(range(2 * RUN_COUNT, update_count))
        yield from measure_slowdown(client, initial_store, data.stream[:SCORED_ROWS], directory / "initial-server")
        yield benchmark.measure_command("--remove")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    set_names = [name for name, spec in ALL_SPECS.items() if spec.row_count >= MIN_STORE_ROWS]
    parser.add_argument("--set", default="million", choices=set_names)
    parser.add_argument("--updates", type=int, default=200, help="half of them add rows, and half relabel")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        print_table(["operation", "time", ""], run_benchmark(options.set, options.updates, Path(directory)))


if __name__ == "__main__":
    main()
