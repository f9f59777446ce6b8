"""Server processes under mixed load, while the store is swapped and a replica is suspended, replaced and killed.

`SOAK_SECONDS=600 pytest -s tests/service/test_soak.py` runs the long version and prints its statistics.
"""

import asyncio
import gc
import json
import os
import shutil
import signal
import time
import weakref
from contextlib import ExitStack
from functools import partial
from statistics import median

import pytest
from servers import find_free_port, get_statuses, run_server, run_server_process, wait_until
from soak import LoadGenerator, ScoreOracle, SoakStatistics, sample_mixed_rows
from synthetic import CLASS_NAMES, SyntheticClassifier, as_dataset, to_arrays

from relgraph.client import AsyncClient, BadRequest, Client
from relgraph.core.rows import Status
from relgraph.core.store.directory import open_staging_directory
from relgraph.core.store.manifest import Manifest
from relgraph.indexer.index import index
from relgraph.service.config import Config

DURATION_SECONDS = float(os.environ.get("SOAK_SECONDS", 15))
SWAP_COUNT = max(9, int(DURATION_SECONDS / 5))
BEHAVIOURS = ["steady"] * 21 + ["small batches"] + ["cancelling"] * 6 + ["malformed"] * 2 + ["stalling"] * 2
MAX_MEMORY_GROWTH = 1.1
"""The tolerance for allocator noise between the middle third of the run and the last third."""
MIN_STEADY_STATE_SECONDS = 120
"""A shorter run ends while the windows of the stalled streams are still filling, so its memory is not yet constant."""


@pytest.fixture
def stores(store, data_generator, tmp_path):
    """Two stores that accept the same requests, but give different scores."""
    training_data = as_dataset(data_generator.sample_rows(2000, seed=202), classes=CLASS_NAMES)
    calibration_data = as_dataset(data_generator.sample_rows(2000, seed=203), classes=CLASS_NAMES)
    index(training_data, tmp_path / "other", calibration_data, model_id="v1")
    return store, tmp_path / "other"


def publish_store(store, served_directory):
    with open_staging_directory(served_directory) as staging_directory:
        shutil.copytree(store, staging_directory, dirs_exist_ok=True)


async def inject_faults(served_directory, stores, stable_replica, faulty_replica, start_replacement, statistics):
    """Swap the store repeatedly, and meanwhile disrupt one replica. Return the other's megabytes after each swap."""
    replicas = [stable_replica, faulty_replica]
    resident_megabytes = []
    start_time = time.monotonic()
    for swap_number in range(1, SWAP_COUNT + 1):
        await asyncio.sleep(start_time + DURATION_SECONDS * swap_number / SWAP_COUNT - time.monotonic())
        if swap_number == SWAP_COUNT // 4:
            assert not statistics.outcome_counts["unavailable"]
            faulty_replica.process.send_signal(signal.SIGSTOP)
            await asyncio.to_thread(wait_until, lambda: statistics.outcome_counts["unavailable"])
            faulty_replica.process.send_signal(signal.SIGCONT)
        elif swap_number == SWAP_COUNT // 2:
            replicas[1] = await asyncio.to_thread(start_replacement)
            await check_handover(faulty_replica, replicas[1])
        elif swap_number == SWAP_COUNT * 3 // 4:
            replicas.pop().process.kill()

        publish_store(stores[swap_number % 2], served_directory)
        async with AsyncClient(",".join(replica.target for replica in replicas)) as client:
            assert {info.store_id for info in await client.reload()} == {Manifest.read_from(served_directory).id}
        resident_bytes = await asyncio.to_thread(stable_replica.read_metric, "process_resident_memory_bytes")
        if resident_bytes:  # Only Linux reports it.
            resident_megabytes.append(round(resident_bytes / 2**20))
    return resident_megabytes


async def check_handover(old_replica, new_replica):
    """Stop the old replica while the new one is running, which must then continue from every row that it saw."""
    async with AsyncClient(old_replica.target) as client:
        await client.score(**to_arrays(SyntheticClassifier().sample_rows(50)), source="handover")
    old_replica.process.terminate()
    assert await asyncio.to_thread(old_replica.process.wait, 60) == 0
    with Client(new_replica.target) as client:
        status = await asyncio.to_thread(wait_until, lambda: get_statuses(client).get("handover"))
    assert status.rows_seen == 50


async def run_under_load(coroutine, target, oracle, statistics):
    """Generate load until `coroutine` finishes, and return its result."""
    stop_event = asyncio.Event()
    async with asyncio.timeout(3 * DURATION_SECONDS + 300), asyncio.TaskGroup() as load_tasks:
        for seed, behaviour in enumerate(BEHAVIOURS):
            load_tasks.create_task(LoadGenerator(behaviour, seed, oracle, statistics, stop_event).run(target))
        result = await coroutine
        stop_event.set()
    return result


def test_every_row_is_scored_correctly_or_fails_explicitly(data_generator, stores, tmp_path):
    served_directory = shutil.copytree(stores[0], tmp_path / "served")
    oracle = ScoreOracle(sample_mixed_rows(data_generator), stores)
    statistics = SoakStatistics()
    with ExitStack() as processes:

        def start_replica(name, *options):
            server = run_server_process(served_directory, tmp_path / name, "--device", "cpu", *options)
            return processes.enter_context(server)

        shared_options = ["--state-dir", tmp_path / "shared", "--grace-seconds", 5]
        replacement_port = find_free_port()
        stable_replica = start_replica("stable")
        faulty_replica = start_replica("faulty", *shared_options)
        start_replacement = partial(start_replica, "replacement", *shared_options, "--port", replacement_port)
        target = f"{stable_replica.target},{faulty_replica.target},127.0.0.1:{replacement_port}"

        faults = inject_faults(served_directory, stores, stable_replica, faulty_replica, start_replacement, statistics)
        resident_megabytes = asyncio.run(run_under_load(faults, target, oracle, statistics))
        print(f"\n{statistics}\nResident megabytes of the stable replica after each swap: {resident_megabytes}")
        wait_until(lambda: stable_replica.read_metric("relgraph_open_streams") == 0)
        wait_until(lambda: stable_replica.read_metric("relgraph_queue_bytes") == 0)
        stable_replica.process.terminate()
        assert stable_replica.process.wait(60) == 0

    assert statistics.sent_row_count == statistics.scored_row_counts.total() + statistics.failed_row_counts.total()
    assert len(statistics.scored_row_counts) == len(stores)
    assert set(statistics.status_counts) >= {status.name.lower() for status in Status if status != Status.LOW_SUPPORT}
    assert set(statistics.outcome_counts) == {"complete", "cancelled", "rejected", "unavailable"}
    assert statistics.outcome_counts["unavailable"] <= 3 * len(BEHAVIOURS), "a fault may fail one stream per caller"
    for name in ("stable", "faulty", "replacement"):
        log_lines = (tmp_path / name / "server.log").read_text().splitlines()
        assert not [line for line in log_lines if json.loads(line)["level"] == "error"]
    if resident_megabytes:
        assert max(resident_megabytes) <= resident_megabytes[0] + Config.queue_megabytes
    third = len(resident_megabytes) // 3
    if third and DURATION_SECONDS >= MIN_STEADY_STATE_SECONDS:
        assert median(resident_megabytes[-third:]) <= MAX_MEMORY_GROWTH * median(resident_megabytes[third:-third])


def test_a_rejected_request_does_not_keep_a_replaced_store_in_memory(data_generator, stores, tmp_path):
    """These stores are too small for the soak test to notice such a leak, but a real one may fill a GPU."""
    served_directory = shutil.copytree(stores[0], tmp_path / "served")
    rows = data_generator.sample_rows(5)
    with run_server(served_directory, tmp_path / "state") as server, Client(server.target) as client:
        old_store_reference = weakref.ref(server.engine.serving.store)
        gc.disable()
        try:
            with pytest.raises(BadRequest):
                list(client.stream([(rows.features[:, 1:], rows.probs)]))
            publish_store(stores[1], served_directory)
            client.reload()
            wait_until(lambda: old_store_reference() is None)
        finally:
            gc.enable()
