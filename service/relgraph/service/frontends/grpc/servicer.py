"""The RPC handlers of `RelgraphService`."""

import asyncio
import traceback
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial, wraps
from typing import Any
from urllib.parse import quote

from grpc import StatusCode, aio

from relgraph.common.messages import encode_report
from relgraph.service.errors import ResourceExhaustedError, ServiceError
from relgraph.service.frontends.dispatcher import Dispatcher
from relgraph.service.frontends.grpc.messages import decode_request, encode_response
from relgraph.service.frontends.grpc.streams import ScoringStream
from relgraph.service.sources.alerts import REPLICA_NAME
from relgraph.v1 import relgraph_pb2 as pb
from relgraph.v1.relgraph_pb2_grpc import RelgraphServiceServicer

Context = aio.ServicerContext[Any, Any]


def _wrap_rpc[H: Callable[..., Any]](*, requires_admin: bool = False, count_success: bool = True) -> Callable[[H], H]:
    """Run a handler through the dispatcher. This is the only place that converts errors to gRPC statuses."""

    def decorator(method: Any) -> Any:
        @wraps(method)
        async def wrapper(servicer: Servicer, request: object, context: Context) -> object:
            dispatcher = servicer._dispatcher
            authorization = _get_authorization(context) if dispatcher.access_control.has_tokens else ""
            try:
                return await dispatcher.dispatch_call(
                    method.__name__,
                    authorization,
                    partial(method, servicer, request, context),
                    aio.BaseError,
                    requires_admin=requires_admin,
                    count_success=count_success,
                )
            except ServiceError as error:
                # `abort` puts the error in a reference cycle, where its frames would keep a replaced store in memory.
                traceback.clear_frames(error.__traceback__)
                await context.abort(StatusCode[error.status], str(error))

        return wrapper

    return decorator


def _get_authorization(context: Context) -> str:
    metadata = dict(context.invocation_metadata() or ())
    return str(metadata.get("authorization", ""))


def _call_after_task(callback: Callable[[], None]) -> None:
    """gRPC sends a unary response from the handler's task, which ends when the caller has read it or disconnected."""
    task = asyncio.current_task()
    if task:
        task.add_done_callback(lambda _: callback())


class Servicer(RelgraphServiceServicer):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._engine = dispatcher.engine
        self._scoring_streams: set[ScoringStream] = set()
        self._open_stream_count = 0
        self._engine.metrics.open_streams.set_function(lambda: self._open_stream_count)

    def drain_streams(self) -> None:
        """End the alert streams now, and each scoring stream once its accepted requests have their responses."""
        self._engine.alert_broker.close()
        for stream in self._scoring_streams:
            stream.stop_reading()

    @_wrap_rpc()
    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        job = self._engine.create_job(decode_request(request))
        reply = await self._dispatcher.score_job(job, _call_after_task)
        return encode_response(reply)

    @_wrap_rpc(count_success=False)  # Each message is counted instead.
    async def ScoreStream(self, messages: AsyncIterable[pb.ScoreStreamRequest], context: Context) -> None:
        scheduler = self._dispatcher.scheduler
        with self._reserve_stream(), closing(ScoringStream(self._engine, scheduler, messages)) as stream:
            self._scoring_streams.add(stream)
            try:
                async for reply in stream.iter_replies():
                    await context.write(pb.ScoreStreamResponse(response=encode_response(reply)))
                    self._dispatcher.count_request("ScoreStream", "OK")
            finally:
                self._scoring_streams.remove(stream)

    @_wrap_rpc()
    async def GetDrift(self, request: pb.GetDriftRequest, context: Context) -> pb.GetDriftResponse:
        return await asyncio.to_thread(lambda: encode_report(self._engine.get_drift_report(), pb.GetDriftResponse()))

    @_wrap_rpc()
    async def GetHistory(self, request: pb.GetHistoryRequest, context: Context) -> pb.GetHistoryResponse:
        def encode_history() -> pb.GetHistoryResponse:
            alerts = [encode_report(alert, pb.DriftAlert()) for alert in self._engine.get_alert_history()]
            return pb.GetHistoryResponse(alerts=alerts)

        return await asyncio.to_thread(encode_history)

    @_wrap_rpc()
    async def WatchDrift(self, request: pb.WatchDriftRequest, context: Context) -> None:
        has_events = asyncio.Event()
        notify = partial(asyncio.get_running_loop().call_soon_threadsafe, has_events.set)
        with self._reserve_stream(), await asyncio.to_thread(self._engine.subscribe_to_alerts, notify) as queue:
            await context.send_initial_metadata([("replica", quote(REPLICA_NAME))])
            while True:
                await has_events.wait()
                has_events.clear()
                for alert in queue.drain_alerts():
                    await context.write(pb.WatchDriftResponse(alert=encode_report(alert, pb.DriftAlert())))

    @_wrap_rpc(requires_admin=True)
    async def AcceptBaseline(self, request: pb.AcceptBaselineRequest, context: Context) -> pb.AcceptBaselineResponse:
        row_count = await asyncio.to_thread(self._engine.accept_baseline, request.source)
        return pb.AcceptBaselineResponse(rows=row_count, replica=REPLICA_NAME)

    @_wrap_rpc(requires_admin=True)
    async def ForgetSource(self, request: pb.ForgetSourceRequest, context: Context) -> pb.ForgetSourceResponse:
        await asyncio.to_thread(self._engine.delete_sources, request.source)
        return pb.ForgetSourceResponse(replica=REPLICA_NAME)

    @_wrap_rpc()
    async def GetStore(self, request: pb.GetStoreRequest, context: Context) -> pb.GetStoreResponse:
        return pb.GetStoreResponse(store=encode_report(self._engine.get_store_info(), pb.StoreInfo()))

    @_wrap_rpc(requires_admin=True)
    async def ReloadStore(self, request: pb.ReloadStoreRequest, context: Context) -> pb.ReloadStoreResponse:
        store_info = await asyncio.to_thread(self._engine.reload_store, force=request.force)
        return pb.ReloadStoreResponse(store=encode_report(store_info, pb.StoreInfo()))

    @contextmanager
    def _reserve_stream(self) -> Iterator[None]:
        max_streams = self._engine.config.max_streams
        if self._open_stream_count >= max_streams:
            raise ResourceExhaustedError(
                f"the server has reached its limit of {max_streams} streams; retry, or raise --max-streams"
            )
        self._open_stream_count += 1
        try:
            yield
        finally:
            self._open_stream_count -= 1
