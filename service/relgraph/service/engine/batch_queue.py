"""Dynamic batching across callers, without a timer: whenever the worker thread is idle, it takes the queued jobs.

Jobs are ordered by fair queueing. A job's virtual finish time is its row count, plus the finish time of the previous
job of its flow or the queue's virtual time, whichever is later. However many jobs one flow has queued, a job of another
flow therefore waits for only about as many rows as it has itself.
"""

import heapq
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from relgraph.service.errors import UnavailableError

STOPPED_MESSAGE = "the scorer has stopped"

log = logging.getLogger(__name__)


@dataclass
class Flow:
    """The jobs of one call or stream. They are processed in the order of their submission."""

    last_finish_time: int = 0


@dataclass(frozen=True, order=True)
class _QueueEntry[J, R]:
    finish_time: int
    job: J = field(compare=False)
    row_count: int = field(compare=False)
    future: Future[R] = field(compare=False)


class BatchQueue[J, R]:
    """A priority queue and its worker thread. `process_batch` returns a result or an exception for each job."""

    def __init__(
        self, name: str, process_batch: Callable[[Sequence[J]], Sequence[R | Exception]], max_batch_rows: int
    ) -> None:
        self.name = name
        self.is_alive = True
        self._process_batch = process_batch
        self._max_batch_rows = max_batch_rows
        self._virtual_time = 0
        self._heap: list[_QueueEntry[J, R]] = []
        self._condition = threading.Condition()
        self._worker = threading.Thread(target=self._run_worker, name=f"{name} queue", daemon=True)
        self._worker.start()

    def __len__(self) -> int:
        return len(self._heap)

    def submit_job(self, job: J, row_count: int, flow: Flow) -> Future[R]:
        """A job whose future is cancelled while it is queued is never processed."""
        future = Future[R]()
        with self._condition:
            if not self.is_alive:
                raise UnavailableError(STOPPED_MESSAGE)
            # The extra 1 keeps jobs without rows in order.
            flow.last_finish_time = max(self._virtual_time, flow.last_finish_time) + row_count + 1
            heapq.heappush(self._heap, _QueueEntry(flow.last_finish_time, job, row_count, future))
            self._condition.notify()
        future.add_done_callback(self._remove_if_cancelled)
        return future

    def close(self) -> None:
        with self._condition:
            self.is_alive = False
            self._condition.notify()
        self._worker.join()

    def _remove_if_cancelled(self, future: Future[R]) -> None:
        """Free a cancelled job's memory immediately, rather than when it reaches the head of the queue."""
        if future.cancelled():
            with self._condition:
                self._heap = [entry for entry in self._heap if entry.future is not future]
                heapq.heapify(self._heap)

    def _run_worker(self) -> None:
        batch: list[_QueueEntry[J, R]] = []
        try:
            while batch := self._dequeue_batch():
                self._resolve_futures(batch)
                batch.clear()  # An idle worker must not keep the jobs, and their store, in memory.
        except BaseException:
            log.exception("the scorer died", extra={"lane": self.name})
        with self._condition:
            self.is_alive = False
            unfinished_futures = [entry.future for entry in (*batch, *self._heap)]
        for future in unfinished_futures:
            if future.running() or (not future.done() and future.set_running_or_notify_cancel()):
                future.set_exception(UnavailableError(STOPPED_MESSAGE))

    def _dequeue_batch(self) -> list[_QueueEntry[J, R]]:
        """Block until there is a batch. Return an empty one once the queue is closed."""
        batch: list[_QueueEntry[J, R]] = []
        batch_row_count = 0
        with self._condition:
            while not batch:
                self._condition.wait_for(lambda: self._heap or not self.is_alive)
                if not self.is_alive:
                    break
                while self._heap and (not batch or batch_row_count + self._heap[0].row_count <= self._max_batch_rows):
                    entry = heapq.heappop(self._heap)
                    self._virtual_time = max(self._virtual_time, entry.finish_time - entry.row_count)
                    if entry.future.set_running_or_notify_cancel():
                        batch.append(entry)
                        batch_row_count += entry.row_count
        return batch

    def _resolve_futures(self, batch: Sequence[_QueueEntry[J, R]]) -> None:
        results = self._process_batch([entry.job for entry in batch])
        for entry, result in zip(batch, results, strict=True):
            if isinstance(result, Exception):
                entry.future.set_exception(result)
            else:
                entry.future.set_result(result)
