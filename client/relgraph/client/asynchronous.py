"""The asyncio client. `Client` and `ScoringInterface` document its arguments and methods."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import closing
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, Unpack

import grpc

from relgraph.client.calls import CallState, StreamState, limit_timeout
from relgraph.client.channels import DEFAULT_TARGET, Endpoint, Tls, convert_rpc_errors
from relgraph.client.stream_status import read_stream_messages
from relgraph.client.synchronous import Client
from relgraph.common.errors import Unavailable
from relgraph.common.reports import DriftAlert, DriftReport, StoreInfo
from relgraph.common.requests import Batch, RequestSequence, ScoreOptions
from relgraph.common.results import Scores
from relgraph.v1 import relgraph_pb2 as pb
from relgraph.v1.relgraph_pb2_grpc import RelgraphServiceStub


class _LoopConnection(NamedTuple):
    channel: grpc.aio.Channel
    stub: RelgraphServiceStub


class AsyncClient:
    """`score` and `stream` use grpc.aio. The other methods are infrequent, and run a blocking `Client` in a thread.

    It connects on first use, so it can be created at import time, before any event loop or worker process exists.
    """

    def __init__(
        self,
        target: str = DEFAULT_TARGET,
        *,
        timeout: float | None = None,
        token: str | None = None,
        tls: Tls | bool | None = None,
        insecure: bool = False,
    ) -> None:
        self._endpoint = Endpoint.from_options(target, tls=tls, token=token, insecure=insecure)
        self._timeout = limit_timeout(timeout)
        self._create_blocking_client = partial(Client, target, timeout=timeout, token=token, tls=tls, insecure=insecure)
        self._connections: dict[asyncio.AbstractEventLoop, _LoopConnection] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        """A later call reconnects, so an application can be started twice in one process."""
        blocking_client = vars(self).pop("_blocking_client", None)  # Resets the cached property.
        if blocking_client is not None:
            blocking_client.close()
        connection = self._connections.pop(asyncio.get_running_loop(), None)
        if connection is not None:
            await connection.channel.close()

    async def score(
        self,
        features: Any,
        probs: Any = None,
        labels: Any = None,
        ids: Any = None,
        *,
        logits: Any = None,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> Scores:
        requests = RequestSequence(features, probs, labels, ids, logits=logits, **options)
        state = CallState(requests, self._timeout if timeout is None else timeout, self._endpoint.metadata)
        while True:
            try:
                with convert_rpc_errors(self._endpoint.target):
                    await self._send_pending_requests(state)
                return state.build_scores()
            except Unavailable as error:
                await asyncio.sleep(state.get_backoff_or_raise(error))

    async def assess(self, *arguments: Any, **options: Any) -> Scores:
        return await asyncio.to_thread(self._blocking_client.assess, *arguments, **options)

    async def stream(
        self,
        batches: Iterable[Batch] | AsyncIterable[Batch],
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> AsyncIterator[Scores]:
        state = StreamState(options)
        async_batches = batches if isinstance(batches, AsyncIterable) else _to_async_iterator(batches)
        sender_task: asyncio.Task[Any] | None = None

        async def generate_messages() -> AsyncIterator[pb.ScoreStreamRequest]:
            nonlocal sender_task
            sender_task = asyncio.current_task()
            try:
                async for batch in async_batches:
                    for message in state.add_batch(batch):
                        yield message
            except Exception as error:  # noqa: BLE001 (`check_complete` raises it again)
                state.input_error = error

        rpc = self._get_stub().ScoreStream(
            generate_messages(), timeout=limit_timeout(timeout), metadata=self._endpoint.metadata
        )
        try:
            with convert_rpc_errors(self._endpoint.target):
                async for message in read_stream_messages(rpc):
                    scores = state.add_response(message.response)
                    if scores is not None:
                        yield scores
        finally:
            rpc.cancel()
            if sender_task:  # After a failure gRPC leaves it running, and it would consume and discard one more batch.
                sender_task.cancel()
        state.check_complete()

    async def info(self) -> StoreInfo:
        return await asyncio.to_thread(self._blocking_client.info)

    async def drift(self) -> list[DriftReport]:
        return await asyncio.to_thread(self._blocking_client.drift)

    async def history(self) -> list[DriftAlert]:
        return await asyncio.to_thread(self._blocking_client.history)

    async def watch(self) -> AsyncIterator[DriftAlert]:
        subscription = await asyncio.to_thread(self._blocking_client.subscribe_to_alerts)
        with closing(subscription):
            while alert := await asyncio.to_thread(subscription.receive_alert):
                yield alert

    async def accept(self, source: str) -> dict[str, int]:
        return await asyncio.to_thread(self._blocking_client.accept, source)

    async def forget(self, source: str) -> list[str]:
        return await asyncio.to_thread(self._blocking_client.forget, source)

    async def reload(self, *, force: bool = False) -> list[StoreInfo]:
        return await asyncio.to_thread(self._blocking_client.reload, force=force)

    @cached_property
    def _blocking_client(self) -> Client:
        return self._create_blocking_client()

    def _get_stub(self) -> RelgraphServiceStub:
        """A grpc.aio channel works only in the event loop that created it, so each loop gets its own."""
        running_loop = asyncio.get_running_loop()
        if running_loop not in self._connections:
            for loop in list(self._connections):
                if loop.is_closed():
                    self._connections.pop(loop, None)
            channel = self._endpoint.create_channel(grpc.aio)
            self._connections[running_loop] = _LoopConnection(channel, RelgraphServiceStub(channel))
        return self._connections[running_loop].stub

    async def _send_pending_requests(self, state: CallState) -> None:
        stub = self._get_stub()
        if state.is_unary:
            state.add_response(await stub.Score(state.encode_unary_request(), **state.rpc_options))
            return
        rpc = stub.ScoreStream(state.encode_pending_requests(), **state.rpc_options)
        async for message in read_stream_messages(rpc):
            state.add_response(message.response)


async def _to_async_iterator(batches: Iterable[Batch]) -> AsyncIterator[Batch]:
    for batch in batches:
        yield batch
