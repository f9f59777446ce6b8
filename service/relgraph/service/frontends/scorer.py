"""Scoring in the caller's own process, without a server."""

import math
import threading
import time
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Unpack

from relgraph.common.errors import TimedOut
from relgraph.common.interface import ScoringInterface
from relgraph.common.reports import DriftAlert, DriftReport, StoreInfo
from relgraph.common.requests import Batch, RequestSequence, ScoreOptions
from relgraph.common.results import Scores
from relgraph.service.config import Config
from relgraph.service.engine.engine import Engine
from relgraph.service.engine.metrics import ServiceMetrics
from relgraph.service.errors import UnavailableError
from relgraph.service.sources.alerts import REPLICA_NAME


class Scorer(ScoringInterface):
    """Has the methods, results and errors of `relgraph.client.Client`, but loads the store into this process.

    Rows are scored on the calling thread, so it works with or without a running event loop.
    """

    def __init__(
        self,
        store: str | PathLike[str],
        *,
        state_dir: str | PathLike[str] | None = None,
        device: str = "auto",
        max_sources: int = Config.max_sources,
    ) -> None:
        """The drift state is saved in `state_dir`, in the same format as a server's. By default nothing is written."""
        config = Config(Path(store).absolute(), device=device, max_sources=max_sources)
        state_directory = Path(state_dir).absolute() if state_dir else None
        self._open_engine: Engine | None = Engine(config, state_directory, ServiceMetrics())

    def close(self) -> None:
        engine = self._open_engine
        self._open_engine = None
        if engine:
            engine.close()

    def stream(
        self, batches: Iterable[Batch], *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Iterator[Scores]:
        deadline = _compute_deadline(timeout)
        for batch in batches:
            yield self._score_until(RequestSequence.from_batch(batch, options), deadline)

    def info(self) -> StoreInfo:
        return self._engine.get_store_info()

    def drift(self) -> list[DriftReport]:
        return [self._engine.get_drift_report()]

    def history(self) -> list[DriftAlert]:
        return self._engine.get_alert_history()

    def watch(self) -> Iterator[DriftAlert]:
        has_events = threading.Event()
        with self._engine.subscribe_to_alerts(has_events.set) as queue:
            while True:
                has_events.wait()
                has_events.clear()
                yield from queue.drain_alerts()

    def accept(self, source: str) -> dict[str, int]:
        return {REPLICA_NAME: self._engine.accept_baseline(source)}

    def forget(self, source: str) -> list[str]:
        self._engine.delete_sources(source)
        return [REPLICA_NAME]

    def reload(self, *, force: bool = False) -> list[StoreInfo]:
        return [self._engine.reload_store(force=force)]

    @property
    def _engine(self) -> Engine:
        engine = self._open_engine
        if engine is None:
            raise UnavailableError("the scorer has been closed")
        return engine

    def _score_requests(self, requests: RequestSequence, timeout: float | None) -> Scores:
        return self._score_until(requests, _compute_deadline(timeout))

    def _score_until(self, requests: RequestSequence, deadline: float) -> Scores:
        """Scoring cannot be interrupted, so the deadline is checked between the requests of the call."""
        engine = self._engine
        assessment = None
        replies = []
        for index in range(len(requests)):
            if time.monotonic() > deadline:
                raise TimedOut(f"the call exceeded its timeout after {index} of its {len(requests)} requests")
            job = engine.create_job(requests[index], assessment)
            replies.append(engine.process_job(job))
            assessment = job.assessment
        return Scores(replies)


def _compute_deadline(timeout_seconds: float | None) -> float:
    return math.inf if timeout_seconds is None else time.monotonic() + timeout_seconds
