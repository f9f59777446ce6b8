"""The demo's steps. Each compares its results with the ground truth."""

import asyncio
import json
import logging
import signal
import time
from pathlib import Path
from typing import Any

import numpy as np

from relgraph.cli.demo.digits import (
    CHANGE_ROW,
    CLASS_NAMES,
    LABEL_NOISE_RATE,
    SWAPPED_CLASSES,
    TRAFFIC_ROW_COUNT,
    Split,
    create_splits,
)
from relgraph.cli.drift_display import print_alert, print_drift_report
from relgraph.cli.terminal import print_table, stdout_console
from relgraph.client import AsyncClient, Scores
from relgraph.indexer.audit import audit
from relgraph.indexer.files import read
from relgraph.indexer.index import index
from relgraph.service.config import Config
from relgraph.service.server import start_server

DEGRADED_SOURCES = ("mislabelling", "drifting")
SOURCES = ("clean", *DEGRADED_SOURCES)
BATCH_SIZE = 100
CONFLICT_COUNT = 3
BATCH_INTERVAL_SECONDS = 1
RECOVERY_PERIOD_SECONDS = 90


def run_walkthrough(output_directory: Path, state_directory: Path, http_port: int | None) -> None:
    _print_heading(f"1. Training a small network on handwritten digits, with about {LABEL_NOISE_RATE:.0%} label noise")
    splits = create_splits()
    _write_data_files(splits, output_directory)

    _print_heading("2. Auditing the training rows")
    training_data = read(output_directory / "train.npz")
    is_flagged = audit(training_data).is_label_error
    stdout_console.print(f"Label errors: {_describe_detections(is_flagged, splits['train'].is_mislabelled)}")

    _print_heading("3. Building a store, starting a server, and streaming three sources through it")
    store_directory = output_directory / "store"
    calibration_data = read(output_directory / "calibration.npz", classes=training_data.classes)
    index(training_data, store_directory, calibration_data)
    swapped_names = " and ".join(CLASS_NAMES[list(SWAPPED_CLASSES)])
    stdout_console.print(
        f"From row {CHANGE_ROW}, 'mislabelling' swaps the labels {swapped_names}, "
        "and 'drifting' sends some images with inverted pixels."
    )
    logging.getLogger("relgraph").setLevel(logging.ERROR)
    config = Config(store_directory, port=0, http_port=http_port, metrics_port=0, state_dir=state_directory)
    asyncio.run(_serve_traffic(config, splits))


def _write_data_files(splits: dict[str, Split], output_directory: Path) -> None:
    """Write a .npz file for each split, and row.json, a request body for the HTTP API."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, split in splits.items():
        np.savez(output_directory / name, allow_pickle=False, **split.arrays)
    first_row = _select_batch(splits["clean"], slice(1))
    request_body = {name: array.tolist() for name, array in first_row.items()}
    (output_directory / "row.json").write_text(json.dumps(request_body))


async def _serve_traffic(config: Config, splits: dict[str, Split]) -> None:
    async with start_server(config) as server, AsyncClient(f"127.0.0.1:{server.port}") as client:
        await _score_sources(client, splits)
        if server.http_port is None:
            return
        stop_event = asyncio.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        _print_heading(f"6. The live page is at http://127.0.0.1:{server.http_port}/")
        stdout_console.print("The two sources degrade and recover every few minutes. Press Ctrl-C to stop.")
        await _send_until_stopped(client, splits, stop_event)


async def _score_sources(client: AsyncClient, splits: dict[str, Split]) -> None:
    """Stream all sources concurrently, and print the results."""
    results = await asyncio.gather(*(_stream_split(client, source, splits[source]) for source in SOURCES))
    scores_by_source = dict(zip(SOURCES, results, strict=True))
    (drift_report,) = await client.drift()
    table_rows = []
    for source, scores in scores_by_source.items():
        label_errors = _describe_detections(scores.is_label_error, splits[source].is_mislabelled)
        outliers = _describe_detections(scores.is_outlier, splits[source].is_corrupted)
        table_rows.append((source, label_errors, outliers))
    print_table(["source", "label errors", "corrupted images"], table_rows)

    _print_heading("4. The drift alerts that were returned with the scores")
    for scores in results:
        for alert in scores.alerts:
            print_alert(alert)
    stdout_console.print()
    print_drift_report(drift_report)

    _print_heading("5. The most probable label error")
    _print_top_label_error("mislabelling", scores_by_source["mislabelling"], splits["mislabelling"])


async def _stream_split(client: AsyncClient, source: str, split: Split) -> Scores:
    batch_starts = range(0, TRAFFIC_ROW_COUNT, BATCH_SIZE)
    batches = (_select_batch(split, slice(start, start + BATCH_SIZE)) for start in batch_starts)
    replies: list[Any] = []
    async for batch_scores in client.stream(batches, source=source, conflicts=CONFLICT_COUNT):
        replies.extend(batch_scores.replies)
    return Scores(replies)


async def _send_until_stopped(client: AsyncClient, splits: dict[str, Split], stop_event: asyncio.Event) -> None:
    """The two degraded sources recover alternately, so that the live page changes over time."""
    rng = np.random.default_rng(1)
    start_time = time.monotonic()
    while not stop_event.is_set():
        period_index = int((time.monotonic() - start_time) / RECOVERY_PERIOD_SECONDS)
        recovering_source = DEGRADED_SOURCES[period_index % len(DEGRADED_SOURCES)]
        for source in SOURCES:
            if source == recovering_source:
                indices = rng.integers(0, CHANGE_ROW, BATCH_SIZE)
            else:
                indices = rng.integers(CHANGE_ROW, TRAFFIC_ROW_COUNT, BATCH_SIZE)
            await client.score(**_select_batch(splits[source], indices), source=source)
        await asyncio.sleep(BATCH_INTERVAL_SECONDS)


def _select_batch(split: Split, indices: slice | np.ndarray) -> dict[str, Any]:
    """Return the rows as keyword arguments for `AsyncClient.score`."""
    return {name: array[indices] for name, array in split.arrays.items() if name != "classes"}


def _print_top_label_error(source: str, scores: Scores, split: Split) -> None:
    row_index = int(np.nanargmax(scores.label_score))
    conflicts = [
        f"{conflict.id} ({conflict.label}, {conflict.relation:.2f})" for conflict in scores.conflicts[row_index]
    ]
    stdout_console.print(
        f"Row {row_index} of '{source}' is labelled {split.arrays['labels'][row_index]}, which is wrong with "
        f"probability {scores.label_score[row_index]:.1%}. The suggested label is {scores.suggested_label[row_index]}. "
        f"The training rows that conflict with it most: {', '.join(conflicts)}."
    )


def _print_heading(title: str) -> None:
    stdout_console.print(f"\n{title}", style="bold")


def _describe_detections(is_flagged: np.ndarray, is_injected: np.ndarray) -> str:
    true_positive_count = (is_flagged & is_injected).sum()
    false_positive_count = (is_flagged & ~is_injected).sum()
    recall = f"found {true_positive_count} of {is_injected.sum()}" if is_injected.any() else "none"
    return f"{recall}; {false_positive_count} false positives"
