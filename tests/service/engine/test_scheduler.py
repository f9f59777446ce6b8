"""Batching, overload, misbehaving callers, scoring failures and shutdown."""

import itertools
import signal
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from servers import run_server, run_server_process, wait_until
from synthetic import to_arrays

from relgraph.client import Client, Overloaded, RelgraphError, TimedOut, Unavailable
from relgraph.common.messages import encode_stream_requests
from relgraph.common.requests import RequestSequence
from relgraph.core.classes import UNLABELLED
from relgraph.service.engine import pipeline
from relgraph.service.engine.memory import BULK, LOW_LATENCY, MemoryLimiter
from relgraph.service.errors import ResourceExhaustedError
from relgraph.service.frontends.grpc.streams import MAX_WINDOW_REQUESTS
from relgraph.v1.relgraph_pb2_grpc import RelgraphServiceStub


@dataclass
class BlockedWorker:
    resume_event: threading.Event = field(default_factory=threading.Event)
    batch_row_counts: list = field(default_factory=list)


@pytest.fixture
def bulk_worker(monkeypatch):
    """Records the batches of the bulk queue, and blocks their scoring until `resume_event` is set."""
    worker = BlockedWorker()
    score_jobs = pipeline.score_jobs

    def score_when_resumed(jobs):
        if threading.current_thread().name == "bulk queue":
            worker.batch_row_counts.append(sum(job.row_count for job in jobs))
            assert worker.resume_event.wait(30)
        return score_jobs(jobs)

    monkeypatch.setattr(pipeline, "score_jobs", score_when_resumed)
    yield worker
    worker.resume_event.set()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as executor:
        yield executor


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.target) as channel:
        yield RelgraphServiceStub(channel)


@pytest.fixture
def sample_arrays(data_generator):
    return lambda row_count: to_arrays(data_generator.sample_rows(row_count))


def create_stream_message(arrays, **options):
    (message,) = encode_stream_requests(RequestSequence(**arrays, **options))
    return message


def get_bulk_queue_length(server):
    return server.read_metric("relgraph_queue_requests", lane="bulk")


def get_reserved_bytes(server):
    return server.read_metric("relgraph_queue_bytes")


def get_health_status(server):
    with grpc.insecure_channel(server.target) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status


def test_queued_requests_are_batched_and_small_ones_bypass_them(client, server, sample_arrays, bulk_worker, pool):
    futures = [pool.submit(client.score, **sample_arrays(20))]
    wait_until(lambda: bulk_worker.batch_row_counts)
    futures += [pool.submit(client.score, **sample_arrays(row_count)) for row_count in (30, 40, 50)]
    wait_until(lambda: get_bulk_queue_length(server) == 3)
    assert len(client.score(**sample_arrays(1))) == 1
    assert get_health_status(server) == health_pb2.HealthCheckResponse.SERVING

    bulk_worker.resume_event.set()
    assert [len(future.result()) for future in futures] == [20, 30, 40, 50]
    assert bulk_worker.batch_row_counts == [20, 120]


def test_overload_rejects_new_requests_and_completes_accepted_ones(store, sample_arrays, tmp_path, bulk_worker, pool):
    arrays = sample_arrays(2000)
    with run_server(store, tmp_path, queue_megabytes=2) as server, Client(server.target) as client:
        futures = [pool.submit(client.score, **arrays)]
        wait_until(lambda: bulk_worker.batch_row_counts)
        futures.append(pool.submit(client.score, **arrays))
        wait_until(lambda: get_bulk_queue_length(server))
        with pytest.raises(Overloaded, match=r"queue is full.*2,097,152 bytes.*--queue-megabytes"):
            client.score(**arrays)
        assert server.read_metric("relgraph_requests_total", code="RESOURCE_EXHAUSTED") == 1

        bulk_worker.resume_event.set()
        assert [len(future.result()) for future in futures] == [2000, 2000]


def test_expired_and_cancelled_requests_are_not_scored(client, server, stub, sample_arrays, bulk_worker, pool):
    blocked_future = pool.submit(client.score, **sample_arrays(20))
    wait_until(lambda: bulk_worker.batch_row_counts)
    with pytest.raises(TimedOut):
        client.score(**sample_arrays(30), timeout=0.5)
    wait_until(lambda: get_bulk_queue_length(server) == 0)

    stream = stub.ScoreStream(iter([create_stream_message(sample_arrays(40))]))
    wait_until(lambda: get_bulk_queue_length(server) == 1)
    stream.cancel()
    wait_until(lambda: server.read_metric("relgraph_open_streams") == 0)

    bulk_worker.resume_event.set()
    assert len(blocked_future.result()) == 20
    assert len(client.score(**sample_arrays(50))) == 50
    assert bulk_worker.batch_row_counts == [20, 50]


def test_cancelling_a_stream_during_scoring_does_not_affect_others(client, server, stub, sample_arrays, bulk_worker):
    stream = stub.ScoreStream(iter([create_stream_message(sample_arrays(40))]))
    wait_until(lambda: bulk_worker.batch_row_counts)
    stream.cancel()
    wait_until(lambda: server.read_metric("relgraph_open_streams") == 0)
    bulk_worker.resume_event.set()
    assert len(client.score(**sample_arrays(50))) == 50


def test_a_stream_that_is_not_read_gets_backpressure(client, server, stub, sample_arrays):
    message = create_stream_message(sample_arrays(1000), conflicts=100, observe=False)
    stream = stub.ScoreStream(itertools.repeat(message, 200))
    stream_row_counts = [0]

    def has_stalled():
        assert len(client.score(**sample_arrays(1000), conflicts=1)) == 1000
        unary_row_count = 1000 * len(stream_row_counts)
        stream_row_counts.append(server.read_metric("relgraph_rows_total") - unary_row_count)
        return len(stream_row_counts) > 10 and stream_row_counts[-1] == stream_row_counts[-10] > 0

    wait_until(has_stalled)
    assert stream_row_counts[-1] < 30_000
    assert get_reserved_bytes(server) > 1000 * 100 * pipeline.REPLY_CONFLICT_BYTES
    stream.cancel()


def test_a_deeply_pipelined_stream_does_not_delay_other_callers(store, sample_arrays, tmp_path, bulk_worker, pool):
    messages = itertools.repeat(create_stream_message(sample_arrays(8)), 2000)
    with (
        run_server(store, tmp_path, batch_rows=40) as server,
        Client(server.target) as client,
        grpc.insecure_channel(server.target) as channel,
    ):
        stream_future = pool.submit(list, RelgraphServiceStub(channel).ScoreStream(messages))
        wait_until(lambda: get_bulk_queue_length(server) >= MAX_WINDOW_REQUESTS - 5)
        assert len(client.score(**sample_arrays(4))) == 4
        initial_queue_length = get_bulk_queue_length(server)
        unary_future = pool.submit(client.score, **sample_arrays(21))
        wait_until(lambda: get_bulk_queue_length(server) > initial_queue_length)

        bulk_worker.resume_event.set()
        assert len(unary_future.result()) == 21
        assert len(stream_future.result()) == 2000
    # Only the batch with the unary request has a row count that is not a multiple of 8.
    remainders = [row_count % 8 for row_count in bulk_worker.batch_row_counts]
    assert remainders.index(21 % 8) <= 3


def test_many_unread_streams_stay_within_the_memory_limit_and_small_requests_succeed(store, sample_arrays, tmp_path):
    message = create_stream_message(sample_arrays(1000), conflicts=30, observe=False)
    channel_options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
    with (
        run_server_process(store, tmp_path, "--queue-megabytes", 24, "--max-streams", 48) as server,
        Client(server.target) as client,
        ExitStack() as channels,
    ):
        client.score(**sample_arrays(4000), conflicts=30)
        idle_resident_bytes = server.read_metric("process_resident_memory_bytes")
        streams = []  # A stream without a reference would be cancelled.
        for _ in range(48):
            channel = channels.enter_context(grpc.insecure_channel(server.target, channel_options))
            streams.append(RelgraphServiceStub(channel).ScoreStream(itertools.repeat(message, 500)))
        wait_until(lambda: server.read_metric("relgraph_requests_total", code="RESOURCE_EXHAUSTED"))
        wait_until(lambda: get_bulk_queue_length(server) == 0)

        assert server.read_metric("relgraph_queue_limit_bytes") == 24 << 20
        assert 0 < get_reserved_bytes(server) <= 24 << 20
        assert server.read_metric("process_resident_memory_bytes") < idle_resident_bytes + (150 << 20)
        assert len(client.score(**sample_arrays(4))) == 4
        channels.close()
        wait_until(lambda: get_reserved_bytes(server) == 0)


@pytest.mark.parametrize("finish_call", [list, lambda call: call.cancel()], ids=["read", "cancelled"])
def test_an_unread_unary_response_keeps_its_memory_reservation(client, server, sample_arrays, finish_call):
    request = create_stream_message(sample_arrays(1000), conflicts=100, observe=False).request
    with grpc.insecure_channel(server.target, [("grpc.http2.bdp_probe", 0)]) as channel:
        # Invoked as a streaming RPC, the response is not read until the call is iterated.
        call = channel.unary_stream("/relgraph.v1.RelgraphService/Score")(request.SerializeToString())
        wait_until(lambda: server.read_metric("relgraph_requests_total", method="Score", code="OK"))
        client.info()
        assert get_reserved_bytes(server) > 1000 * 100 * pipeline.REPLY_CONFLICT_BYTES
        assert finish_call(call)
        wait_until(lambda: get_reserved_bytes(server) == 0)


def test_memory_pressure_throttles_a_stream_instead_of_failing_it(store, sample_arrays, tmp_path, bulk_worker, pool):
    with run_server(store, tmp_path, queue_megabytes=1) as server, Client(server.target) as client:
        stream_future = pool.submit(list, client.stream([sample_arrays(100)] * 60))
        wait_until(lambda: get_reserved_bytes(server) > 1 << 18)
        for _ in range(60):  # Every call runs the event loop, which could then read another message of the stream.
            client.info()
        bulk_worker.resume_event.set()
        assert len(stream_future.result()) == 60


def test_the_last_part_of_the_memory_limit_is_only_for_low_latency_requests():
    limiter = MemoryLimiter(3200)
    limiter.reserve_bytes(BULK, 3100)
    with pytest.raises(ResourceExhaustedError):
        limiter.reserve_bytes(BULK, 1)
    for _ in range(10):
        limiter.reserve_bytes(LOW_LATENCY, 10)
    with pytest.raises(ResourceExhaustedError):
        limiter.reserve_bytes(LOW_LATENCY, 1)


def test_streams_beyond_max_streams_are_rejected(store, sample_arrays, tmp_path):
    with run_server(store, tmp_path, max_streams=1) as server, Client(server.target) as client:
        subscription = client.subscribe_to_alerts()
        wait_until(lambda: server.read_metric("relgraph_open_streams"))
        with pytest.raises(Overloaded, match="limit of 1 streams"):
            list(client.stream([sample_arrays(1)]))
        subscription.close()


@pytest.mark.parametrize(
    ("raised_type", "expected_type"), [(torch.OutOfMemoryError, Overloaded), (ValueError, RelgraphError)]
)
def test_a_scoring_failure_fails_only_its_own_request(
    client, server, data_generator, sample_arrays, monkeypatch, bulk_worker, pool, raised_type, expected_type
):
    score_jobs = pipeline.score_jobs

    def fail_on_unlabelled_rows(jobs):
        if any((job.labels == UNLABELLED).any() for job in jobs):
            raise raised_type("CUDA out of memory")
        return score_jobs(jobs)

    monkeypatch.setattr(pipeline, "score_jobs", fail_on_unlabelled_rows)
    pool.submit(client.score, **sample_arrays(20))
    wait_until(lambda: bulk_worker.batch_row_counts)
    labelled_future = pool.submit(client.score, **sample_arrays(30))
    unlabelled_future = pool.submit(client.score, **to_arrays(data_generator.sample_ood_rows(30)))
    wait_until(lambda: get_bulk_queue_length(server) == 2)

    bulk_worker.resume_event.set()
    assert len(labelled_future.result()) == 30
    assert type(unlabelled_future.exception()) is expected_type
    assert server.fetch_text("/healthz") == server.fetch_text("/readyz") == "200 OK\n"


@pytest.mark.parametrize("row_count", [1, 20])
@pytest.mark.parametrize("error", [SystemExit(), RuntimeError("CUDA error: an illegal memory access was encountered")])
def test_health_checks_fail_after_a_fatal_scoring_error(client, server, sample_arrays, monkeypatch, error, row_count):
    def raise_error(jobs):
        raise error

    monkeypatch.setattr(pipeline, "score_jobs", raise_error)
    with pytest.raises(Unavailable, match="the scorer has stopped"):
        client.score(**sample_arrays(row_count))
    wait_until(lambda: get_health_status(server) == health_pb2.HealthCheckResponse.NOT_SERVING)
    with pytest.raises(urllib.error.HTTPError, match="503"):
        server.fetch_text("/healthz")


def test_sigterm_completes_accepted_requests_and_closes_idle_streams(store, sample_arrays, tmp_path, pool):
    arrays = sample_arrays(4000)
    end_of_input = threading.Event()
    with run_server_process(store, tmp_path, "--grace-seconds", 600) as server, Client(server.target) as client:
        idle_stream = pool.submit(list, client.stream(iter(end_of_input.wait, True)))
        alert_stream = pool.submit(list, client.watch())
        wait_until(lambda: server.read_metric("relgraph_open_streams") == 2)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.read_metric("relgraph_reloads_total", result="ok"))
        futures = [pool.submit(client.score, **arrays, conflicts=30, observe=False) for _ in range(8)]

        def has_backlog():
            queue_length = get_bulk_queue_length(server)
            return queue_length >= 2 or (queue_length and any(future.done() for future in futures))

        wait_until(has_backlog)
        accepted_count = sum(future.done() for future in futures) + get_bulk_queue_length(server)

        server.process.terminate()

        try:
            assert server.process.wait(60) == 0
            completed_count = sum(future.exception() is None and len(future.result()) == 4000 for future in futures)
            assert completed_count >= accepted_count
            assert isinstance(idle_stream.exception(), Unavailable)
            assert isinstance(alert_stream.exception(), Unavailable)
        finally:
            end_of_input.set()
    assert "error" not in (tmp_path / "server.log").read_text()
