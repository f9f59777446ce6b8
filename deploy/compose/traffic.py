"""Sends traffic indefinitely, sampled from the files of `relgraph demo --keep`.

Two sources alternate between healthy and degraded. Two are always healthy, although one of them is sorted by class.
"""

import time
from pathlib import Path

import numpy as np
import typer

from relgraph.cli.demo.digits import CHANGE_ROW
from relgraph.client import Client, Unavailable

SOURCE_NAMES = ("clean", "sorted", "mislabelling", "drifting")
REQUEST_ROW_COUNTS = (1, 8, 64, 128)
"""Small and large requests, so that both of the server's queues are used."""


def main(
    demo_directory: Path,
    server: str,
    healthy_seconds: float = 120,
    faulty_seconds: float = 600,
    pause_seconds: float = 0.2,
) -> None:
    arrays_by_source = {
        name: dict(np.load(demo_directory / f"{name}.npz")) for name in SOURCE_NAMES if name != "sorted"
    }
    clean_arrays = arrays_by_source["clean"]
    class_order = clean_arrays["labels"].argsort(kind="stable")
    sorted_offset = 0
    rng = np.random.default_rng(0)
    start_time = time.monotonic()
    with Client(server) as client:
        while True:
            is_faulty = (time.monotonic() - start_time) % (healthy_seconds + faulty_seconds) >= healthy_seconds
            for source_name in SOURCE_NAMES:
                # Healthy traffic uses the clean file: the others have so few healthy rows that repeating them is drift.
                arrays = arrays_by_source.get(source_name, clean_arrays) if is_faulty else clean_arrays
                row_count = rng.choice(REQUEST_ROW_COUNTS)
                row_indices = rng.integers(CHANGE_ROW, len(arrays["features"]), size=row_count)
                if source_name == "sorted":
                    row_indices = class_order.take(sorted_offset + np.arange(row_count), mode="wrap")
                    sorted_offset += row_count
                batch = {name: array[row_indices] for name, array in arrays.items() if name != "classes"}
                try:
                    for alert in client.score(**batch, source=source_name).alerts:
                        print(alert, flush=True)
                except Unavailable as error:
                    print(error, flush=True)
            time.sleep(pause_seconds)


if __name__ == "__main__":
    typer.run(main)
