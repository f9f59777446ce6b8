"""A source's lock must not block other sources, and may block a small request of the same source only briefly."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from servers import get_statuses
from synthetic import to_arrays

from relgraph.service.sources.source import FairLock, TrackedSource


def test_a_locked_source_does_not_block_other_sources(client, server, data_generator):
    client.score(**to_arrays(data_generator.sample_rows(5)), source="locked")
    (locked_source,) = server.engine.serving.sources.list_sources()
    with locked_source.lock:
        for row_count in (1, 4, 300):
            arrays = to_arrays(data_generator.sample_rows(row_count))
            assert len(client.score(**arrays, source=f"other-{row_count}", timeout=15)) == row_count
    rows_seen = {name: status.rows_seen for name, status in get_statuses(client).items()}
    assert rows_seen == {"locked": 5, "other-1": 1, "other-4": 4, "other-300": 300}


def test_a_small_request_is_interleaved_with_a_large_one_of_the_same_source(client, data_generator, monkeypatch):
    block_row_counts = []
    large_request_started = threading.Event()
    small_request_finished = threading.Event()
    observe_rows = TrackedSource.observe_rows

    def observe_slowly(source, scored, *arguments):
        block_row_counts.append(len(scored))
        large_request_started.set()
        if len(scored) > 4:
            small_request_finished.wait(0.5)
        return observe_rows(source, scored, *arguments)

    monkeypatch.setattr(TrackedSource, "observe_rows", observe_slowly)
    with ThreadPoolExecutor() as pool:
        large_future = pool.submit(client.score, **to_arrays(data_generator.sample_rows(4000)))
        assert large_request_started.wait(30)
        client.score(**to_arrays(data_generator.sample_rows(4)))
        small_request_finished.set()
        assert len(large_future.result()) == 4000
    assert sum(block_row_counts[: block_row_counts.index(4)]) < 4000


def test_a_waiting_thread_gets_the_lock_before_its_holder_acquires_it_again(monkeypatch):
    fair_lock = FairLock()
    mutex = threading.Lock()
    waiter_blocked = threading.Event()
    acquisition_order = []

    def acquire_slowly():
        if not mutex.acquire(blocking=False):
            waiter_blocked.set()
            time.sleep(0.2)  # A thread that wakes slowly would lose every race for an ordinary lock.
            mutex.acquire()

    def record_acquisition(thread_name):
        with fair_lock:
            acquisition_order.append(thread_name)

    monkeypatch.setattr(fair_lock, "_mutex", SimpleNamespace(acquire=acquire_slowly, release=mutex.release))
    with ThreadPoolExecutor() as pool:
        with fair_lock:
            pool.submit(record_acquisition, "waiter")
            assert waiter_blocked.wait(30)
        record_acquisition("holder")
    assert acquisition_order == ["waiter", "holder"]
