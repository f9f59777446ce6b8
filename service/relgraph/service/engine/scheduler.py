"""The admission of a server's jobs, and their routing to the low-latency queue or the bulk queue."""

import time
from concurrent.futures import Future
from functools import partial

from relgraph.common.results import Reply
from relgraph.service.engine.batch_queue import BatchQueue, Flow
from relgraph.service.engine.engine import Engine
from relgraph.service.engine.memory import BULK, LOW_LATENCY, MemoryLimiter, MemoryReservation
from relgraph.service.engine.pipeline import Job

MAX_LOW_LATENCY_REQUEST_ROWS = 16
"""Requests up to this size have their own queue, so that an online caller never waits behind a bulk stream."""
MAX_LOW_LATENCY_BATCH_ROWS = 128


class Scheduler:
    def __init__(self, engine: Engine) -> None:
        config, metrics = engine.config, engine.metrics
        self.memory_limiter = MemoryLimiter(config.queue_megabytes << 20)
        self._low_latency_queue = BatchQueue[Job, Reply](LOW_LATENCY, engine.process_batch, MAX_LOW_LATENCY_BATCH_ROWS)
        self._bulk_queue = BatchQueue[Job, Reply](BULK, engine.process_batch, config.batch_rows)

        self._latency_histograms = {name: metrics.latency.labels(name) for name in (LOW_LATENCY, BULK)}
        metrics.queue_limit_bytes.set(self.memory_limiter.limit_bytes)
        for queue in (self._low_latency_queue, self._bulk_queue):
            metrics.queue_length.labels(queue.name).set_function(partial(len, queue))
            get_queue_bytes = partial(self.memory_limiter.get_queue_bytes, queue.name)
            metrics.queue_bytes.labels(queue.name).set_function(get_queue_bytes)

    @property
    def is_alive(self) -> bool:
        return self._low_latency_queue.is_alive and self._bulk_queue.is_alive

    def select_queue(self, job: Job, *, is_pipelined: bool = False) -> BatchQueue[Job, Reply]:
        """A pipelining caller, which sends before it has the previous response, needs throughput and not latency."""
        if job.row_count <= MAX_LOW_LATENCY_REQUEST_ROWS and not is_pipelined:
            return self._low_latency_queue
        return self._bulk_queue

    def submit_job(
        self, job: Job, queue: BatchQueue[Job, Reply], flow: Flow
    ) -> tuple[Future[Reply], MemoryReservation]:
        """The caller must release the reservation once the reply has been sent or discarded."""
        start_time = time.perf_counter()
        reply_bytes = job.reply_bytes
        reservation = self.memory_limiter.reserve_bytes(queue.name, job.request_bytes + reply_bytes)

        def on_job_done(_: object) -> None:
            self.memory_limiter.reduce_reservation(reservation, reply_bytes)
            self._latency_histograms[queue.name].observe(time.perf_counter() - start_time)

        future = queue.submit_job(job, job.row_count, flow)
        future.add_done_callback(on_job_done)
        return future, reservation

    def close(self) -> None:
        self._low_latency_queue.close()
        self._bulk_queue.close()
