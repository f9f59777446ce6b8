"""The blocking and asyncio clients: chunking, streams, retries, concurrency and forks."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing

import grpc
import numpy as np
import pytest
from servers import run_server
from synthetic import to_arrays

from relgraph.client import AsyncClient, BadRequest, Client, RelgraphError, Unavailable
from relgraph.common import requests
from relgraph.v1.relgraph_pb2_grpc import RelgraphServiceServicer, add_RelgraphServiceServicer_to_server

FORK_SCRIPT = """
import os, signal, sys
from relgraph.client import Client

client = Client(sys.argv[1])
features, probs = [1.0] * 24, [1, 0, 0, 0, 0, 0]
for _ in range(20):
    client.score(features, probs, source="parent")
if os.fork() == 0:
    signal.alarm(20)
    for _ in range(30):
        client.score(features, probs, source="child")
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(requests, "MAX_CHUNK_ROW_COUNT", 30)


def get_conflict_ids(scores):
    return [[conflict.id for conflict in row_conflicts] for row_conflicts in scores.conflicts]


def get_alert_ids(scores):
    return [sorted(alert.ids) for alert in scores.alerts]


def get_rows_seen(client):
    return {status.source: status.rows_seen for status in client.drift()[0].sources}


def test_chunked_call_keeps_row_order_and_sequence_numbers(client, data_generator, request):
    arrays = to_arrays(data_generator.sample_rows(305))
    arrays["features"][200:] = data_generator.sample_ood_rows(105).features
    expected = client.score(**arrays, conflicts=2, source="unchunked")
    request.getfixturevalue("small_chunks")
    actual = client.score(**arrays, conflicts=2, source="chunked")
    assert len(expected.replies) == 1
    assert len(actual.replies) == 11
    np.testing.assert_allclose(actual.outlier_score, expected.outlier_score, atol=1e-3)
    assert any(get_conflict_ids(expected))
    assert get_conflict_ids(actual) == get_conflict_ids(expected)
    assert any(get_alert_ids(expected))
    assert get_alert_ids(actual) == get_alert_ids(expected)


@pytest.mark.usefixtures("small_chunks")
def test_stream_yields_each_batch_and_then_raises_the_iterators_error(client, data_generator):
    def generate_batches():
        yield to_arrays(data_generator.sample_rows(70)) | {"source": "override"}
        yield tuple(to_arrays(data_generator.sample_rows(3)).values())
        raise KeyError("the loader failed")

    stream = client.stream(generate_batches(), source="stream default")
    assert len(next(stream)) == 70
    assert len(next(stream)) == 3
    with pytest.raises(KeyError, match="the loader failed"):
        next(stream)
    assert get_rows_seen(client) == {"override": 70, "stream default": 3}


@pytest.mark.usefixtures("small_chunks")
def test_async_client_returns_the_same_results_as_the_blocking_client(client, server, data_generator):
    ood_arrays = to_arrays(data_generator.sample_ood_rows(100))
    one_row = to_arrays(data_generator.sample_rows(1))
    expected = client.score(**ood_arrays, observe=False).outlier_score

    async def call_async_client():
        async with AsyncClient(server.target) as async_client:
            unary_scores, chunked_scores = await asyncio.gather(
                async_client.score(**one_row, observe=False), async_client.score(**ood_arrays)
            )
            stream_scores = [scores async for scores in async_client.stream([ood_arrays] * 2, observe=False)]
            async with aclosing(async_client.watch()) as alerts:
                assert (await anext(alerts)).time == chunked_scores.alerts[0].time
            with pytest.raises(BadRequest, match="'v2'"):
                await async_client.score(**ood_arrays, model_id="v2")
            assert unary_scores.store_ids == [(await async_client.info()).store_id]
            return [chunked_scores, *stream_scores]

    actual = [scores.outlier_score for scores in asyncio.run(call_async_client())]
    np.testing.assert_allclose(actual, [expected] * 3, atol=1e-3)


def test_async_client_created_outside_an_event_loop_works_in_several_loops(server, data_generator):
    client = AsyncClient(server.target)
    arrays = to_arrays(data_generator.sample_rows(2))

    async def check_client(should_close):
        assert len(await client.score(**arrays)) == 2
        assert (await client.info()).features == 24
        if should_close:
            await client.close()

    for should_close in (False, True, True):
        asyncio.run(check_client(should_close))


def test_threads_that_share_a_client_each_receive_their_own_scores(client, data_generator):
    def score_row_by_row(rows):
        return [client.score(**to_arrays(rows[index : index + 1])).outlier_score[0] for index in range(len(rows))]

    row_sets = [data_generator.sample_rows(50, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(score_row_by_row, row_sets))
    expected = [client.score(**to_arrays(rows)).outlier_score for rows in row_sets]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_forked_child_can_use_its_parents_client(server, client):
    subprocess.run([sys.executable, "-c", FORK_SCRIPT, server.target], check=True, timeout=60)
    assert get_rows_seen(client) == {"parent": 20, "child": 30}


def test_client_reconnects_after_a_server_restart(store, data_generator, tmp_path):
    arrays = to_arrays(data_generator.sample_rows(5))
    with ExitStack() as stack:
        with run_server(store, tmp_path) as server:
            client = stack.enter_context(Client(server.target))
            client.score(**arrays)
        with pytest.raises(Unavailable):
            client.score(**arrays)
        with run_server(store, tmp_path, port=server.port):
            assert len(client.score(**arrays)) == 5


class TruncatingProxy(RelgraphServiceServicer):
    """Forwards two requests of each stream to a real server, and ends the stream with `status_code` if more follow."""

    def __init__(self, client, status_code):
        self._stub = client._stub
        self._status_code = status_code
        self.first_row_ids = []

    def ScoreStream(self, messages, context):
        for _, message in zip(range(2), messages, strict=False):
            self.first_row_ids.append(int(message.request.ids[0]))
            yield from self._stub.ScoreStream(iter([message]))
        context.set_code(self._status_code if next(messages, None) else grpc.StatusCode.OK)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("status_code", [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.OK])
def test_interrupted_call_resumes_or_raises_but_never_returns_partial_scores(client, data_generator, status_code):
    arrays = to_arrays(data_generator.sample_rows(150)) | {"ids": range(150)}
    proxy = TruncatingProxy(client, status_code)
    proxy_server = grpc.server(ThreadPoolExecutor(2))
    add_RelgraphServiceServicer_to_server(proxy, proxy_server)
    proxy_port = proxy_server.add_insecure_port("127.0.0.1:0")
    proxy_server.start()
    with Client(f"127.0.0.1:{proxy_port}") as proxied_client:
        if status_code == grpc.StatusCode.OK:
            with pytest.raises(RelgraphError, match="scores for 60 of 150 rows"):
                proxied_client.score(**arrays)
        else:
            assert len(proxied_client.score(**arrays)) == 150
            assert proxy.first_row_ids == [0, 30, 60, 90, 120]
    proxy_server.stop(0)
