"""A single limit on the memory of all accepted requests and all unsent responses."""

import threading
from collections import Counter

from relgraph.service.errors import ResourceExhaustedError

LOW_LATENCY = "express"
BULK = "bulk"
"""The names of the two queues, which are also the values of the metric label `lane`."""
ASSESSMENTS = "assessments"
"""The buffers of open assessments. They are counted apart from `BULK`, so that one cannot block its own requests."""

LOW_LATENCY_ONLY_FRACTION = 1 / 32
"""The part of the limit that only low-latency requests may use, so that they succeed while bulk ones are rejected."""
PRESSURE_FRACTION = 0.25


class MemoryLimiter:
    """Thread-safe. Memory is counted by category: `LOW_LATENCY`, `BULK` or `ASSESSMENTS`."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._lock = threading.Lock()
        self._reserved_bytes = Counter({LOW_LATENCY: 0, BULK: 0, ASSESSMENTS: 0})

    @property
    def is_under_pressure(self) -> bool:
        return self._reserved_bytes.total() > PRESSURE_FRACTION * self.limit_bytes

    def get_queue_bytes(self, queue_name: str) -> int:
        """Assessments are reported with the bulk queue, which scores their rows."""
        assessment_bytes = self._reserved_bytes[ASSESSMENTS] if queue_name == BULK else 0
        return self._reserved_bytes[queue_name] + assessment_bytes

    def reserve_bytes(self, category: str, size_bytes: int) -> MemoryReservation:
        """A category's only reservation always succeeds, so that a request larger than the limit can be served."""
        usable_fraction = 1 if category == LOW_LATENCY else 1 - LOW_LATENCY_ONLY_FRACTION
        with self._lock:
            total_bytes = self._reserved_bytes.total()
            if self._reserved_bytes[category] and total_bytes + size_bytes > usable_fraction * self.limit_bytes:
                raise ResourceExhaustedError(
                    f"the queue is full: a request of {size_bytes:,} bytes does not fit ({total_bytes:,} of "
                    f"{self.limit_bytes:,} bytes in use); retry, add replicas, or raise --queue-megabytes"
                )
            self._reserved_bytes[category] += size_bytes
        return MemoryReservation(self, category, size_bytes)

    def reduce_reservation(self, reservation: MemoryReservation, size_bytes: int) -> None:
        """Reduce it to `size_bytes`, unless it is already smaller."""
        with self._lock:
            released_bytes = max(0, reservation.size_bytes - size_bytes)
            self._reserved_bytes[reservation.category] -= released_bytes
            reservation.size_bytes -= released_bytes


class MemoryReservation:
    """The memory that is counted for one request."""

    def __init__(self, limiter: MemoryLimiter, category: str, size_bytes: int) -> None:
        self._limiter = limiter
        self.category = category
        self.size_bytes = size_bytes

    def release_bytes(self) -> None:
        """Idempotent."""
        self._limiter.reduce_reservation(self, 0)
