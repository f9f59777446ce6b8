"""One scoring stream. It reads ahead within a bounded window, and yields the replies in request order."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, NamedTuple

from relgraph.common.results import Reply
from relgraph.service.engine.batch_queue import BatchQueue, Flow
from relgraph.service.engine.engine import Engine
from relgraph.service.engine.memory import ASSESSMENTS, MemoryReservation
from relgraph.service.engine.pipeline import Job
from relgraph.service.engine.scheduler import Scheduler
from relgraph.service.errors import UnavailableError
from relgraph.service.frontends.grpc.messages import decode_request
from relgraph.service.sources.assessor import MAX_BUFFER_BYTES
from relgraph.v1 import relgraph_pb2 as pb

MAX_WINDOW_BYTES = 12 << 20
MAX_WINDOW_REQUESTS = 128
"""Reading pauses while this much is in flight, which applies backpressure to a caller that does not read."""


class _InFlightRequest(NamedTuple):
    future: asyncio.Future[Reply]
    reservation: MemoryReservation
    size_bytes: int


class ScoringStream:
    def __init__(self, engine: Engine, scheduler: Scheduler, messages: AsyncIterable[pb.ScoreStreamRequest]) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._queue: BatchQueue[Job, Reply] | None = None
        self._flow = Flow()
        self._window: deque[_InFlightRequest] = deque()
        self._window_bytes = 0
        self._assessment_reservation: MemoryReservation | None = None
        self._request_submitted = asyncio.Event()
        self._reply_sent = asyncio.Event()
        self._reader_task = asyncio.create_task(self._read_requests(messages))
        self._reader_task.add_done_callback(lambda _: self._request_submitted.set())

    def stop_reading(self) -> None:
        """Requests that are in flight still get their replies."""
        self._reader_task.cancel()

    async def iter_replies(self) -> AsyncIterator[Reply]:
        """An error of the reader is raised after the replies to all earlier requests."""
        while self._window or not self._reader_task.done():
            if not self._window:
                self._request_submitted.clear()
                await self._request_submitted.wait()
                continue
            yield await self._window[0].future
            self._release_oldest_request()
        if self._reader_task.cancelled():
            raise UnavailableError("the server is shutting down")
        self._reader_task.result()

    def close(self) -> None:
        """Discard everything that has not been scored or sent."""
        futures: list[asyncio.Future[Any]] = [self._reader_task, *(request.future for request in self._window)]
        for future in futures:
            if not future.cancel() and not future.cancelled():
                future.exception()  # Otherwise asyncio logs that it was never retrieved.
        while self._window:
            self._release_oldest_request()
        if self._assessment_reservation:
            self._assessment_reservation.release_bytes()

    async def _read_requests(self, messages: AsyncIterable[pb.ScoreStreamRequest]) -> None:
        assessment = None
        async for message in messages:
            job = self._engine.create_job(decode_request(message.request), assessment)
            assessment = job.open_assessment
            if assessment and not self._assessment_reservation:
                memory_limiter = self._scheduler.memory_limiter
                self._assessment_reservation = memory_limiter.reserve_bytes(ASSESSMENTS, MAX_BUFFER_BYTES)
            await self._submit_job(job)
            del message, job  # An idle stream would otherwise keep them, and their store, in memory.
            while self._is_window_full:
                self._reply_sent.clear()
                await self._reply_sent.wait()

    async def _submit_job(self, job: Job) -> None:
        is_pipelined = bool(self._window) and not self._window[-1].future.done()
        queue = self._scheduler.select_queue(job, is_pipelined=is_pipelined)
        if queue is not self._queue:
            if is_pipelined:  # The job could overtake its predecessor, and reach drift detection out of order.
                await asyncio.wait([self._window[-1].future])
            self._queue = queue
            self._flow = Flow()  # Each queue has its own virtual time.
        future, reservation = self._scheduler.submit_job(job, queue, self._flow)
        size_bytes = job.request_bytes + job.reply_bytes
        self._window.append(_InFlightRequest(asyncio.wrap_future(future), reservation, size_bytes))
        self._window_bytes += size_bytes
        self._request_submitted.set()

    def _release_oldest_request(self) -> None:
        request = self._window.popleft()
        self._window_bytes -= request.size_bytes
        request.reservation.release_bytes()
        self._reply_sent.set()

    @property
    def _is_window_full(self) -> bool:
        """Reading ahead gives larger batches, but stops under memory pressure so that other callers are admitted."""
        max_bytes = 0 if self._scheduler.memory_limiter.is_under_pressure else MAX_WINDOW_BYTES
        return self._window_bytes > max_bytes or len(self._window) >= MAX_WINDOW_REQUESTS
