"""One source of traffic: its persistent state, its drift monitor and its counters."""

import threading
import zlib
from collections import Counter, deque
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.drift.alerts import Alert, DriftKind, ResolutionReason
from relgraph.core.drift.baseline import Baseline, DriftContext
from relgraph.core.drift.monitor import Monitor, MonitorState
from relgraph.core.drift.observations import Traffic
from relgraph.core.scoring import ScoredBatch

WARMUP_ROWS = 500
RETRY_WINDOW_ROWS = 1024
"""A retry loop over more rows than this is a representative sample of the traffic, so it does not look like drift."""


@dataclass
class SourceState:
    """The part of a source that is saved. Times are Unix timestamps in seconds."""

    name: str
    monitor: MonitorState
    accepted_baseline: Baseline | None
    last_seen_time: float
    baseline_start_time: float
    """When the source was first seen, or its baseline was last accepted. Earlier decisions are already in effect."""
    received_row_count: int = 0
    """Including invalid rows and retries. It also provides the default id of a row."""

    def create_snapshot(self) -> SourceState:
        """Return a copy that later rows do not change. The baseline and the id strings are immutable, and shared."""
        ids = self.monitor.recent.ids
        return deepcopy(self, memo={id(self.accepted_baseline): self.accepted_baseline, id(ids): ids.copy()})


@dataclass(slots=True)
class SourceCounters:
    """Row counts since the source was created in this process. The fields are named after their metrics."""

    rows: int = 0
    invalid_rows: int = 0
    outliers: int = 0
    labelled_rows: int = 0
    label_errors: int = 0

    def add_rows(self, scored: ScoredBatch, invalid_row_count: int) -> None:
        self.rows += len(scored)
        self.invalid_rows += invalid_row_count
        self.outliers += int(np.count_nonzero(scored.scores["is_outlier"]))
        self.labelled_rows += int(np.count_nonzero(scored.observations["label"] != UNLABELLED))
        self.label_errors += int(np.count_nonzero(scored.scores["is_label_error"]))


class FairLock:
    """A mutex whose holder cannot acquire it again before a thread that is already waiting."""

    def __init__(self) -> None:
        self._turnstile = threading.Lock()
        self._mutex = threading.Lock()

    def __enter__(self) -> None:
        with self._turnstile:
            self._mutex.acquire()

    def __exit__(self, *exception_info: object) -> None:
        self._mutex.release()


class RetryFilter:
    """Detects rows that are sent again, so that a retry loop does not look like drift."""

    def __init__(self) -> None:
        self._recent_keys: deque[int] = deque()
        self._key_set: set[int] = set()

    def mark_new_rows(self, traffic: Traffic) -> np.ndarray:
        """Return an (n,) mask. Callers may reuse ids, so a retry must also have the same features and label."""
        checksums = map(zlib.crc32, traffic.features)
        labels = traffic.observations["label"].tolist()
        keys = map(hash, zip(traffic.ids, checksums, labels, strict=True))
        is_new = np.ones(len(traffic), bool)
        for row_index, key in enumerate(keys):
            if key in self._key_set:
                is_new[row_index] = False
                continue
            self._key_set.add(key)
            self._recent_keys.append(key)
            if len(self._recent_keys) > RETRY_WINDOW_ROWS:
                self._key_set.remove(self._recent_keys.popleft())
        return is_new


class TrackedSource:
    """Not thread-safe: hold `lock` to read or modify it."""

    def __init__(self, state: SourceState, context: DriftContext, store_baseline: Baseline) -> None:
        """`store_baseline` applies until an operator accepts another one."""
        self.name = state.name
        self.state = state
        self.lock = FairLock()
        self.is_dirty = False
        """Whether `state` has changed since it was saved."""
        self.counters = SourceCounters()
        self.fired_alert_counts: Counter[DriftKind] = Counter()
        self._context = context
        self._store_baseline = store_baseline
        self._retry_filter = RetryFilter()
        self.monitor = self._create_monitor()

    @property
    def baseline(self) -> Baseline:
        return self.state.accepted_baseline or self._store_baseline

    @property
    def is_warmed_up(self) -> bool:
        return self.state.monitor.row_count >= WARMUP_ROWS

    def observe_rows(self, scored: ScoredBatch, ids: Sequence[str], now: float) -> list[Alert]:
        """Count the rows, pass all but retries to the monitor, and return the alert transitions."""
        state = self.state
        row_count = len(scored)
        invalid_row_count = row_count - int(np.count_nonzero(scored.is_valid))
        self.counters.add_rows(scored, invalid_row_count)

        traffic = scored.to_traffic(state.received_row_count, ids)
        if ids:
            traffic = traffic.filter_rows(self._retry_filter.mark_new_rows(traffic))

        firing_kinds = {alert.kind for alert in state.monitor.alerts}
        transitions = self.monitor.observe_traffic(traffic, now)
        for alert in transitions:
            if alert.kind not in firing_kinds:
                self.fired_alert_counts[alert.kind] += 1
            if alert.firing:
                firing_kinds.add(alert.kind)
            else:
                firing_kinds.discard(alert.kind)

        state.received_row_count += row_count
        state.last_seen_time = now
        self.is_dirty = True
        return transitions

    def apply_revision(self, context: DriftContext, store_baseline: Baseline) -> None:
        """Continue with the same state under another revision of the store."""
        self._context = context
        self._store_baseline = store_baseline
        self.monitor = self._create_monitor()

    def restore_state(self, state: SourceState) -> None:
        self.state = state
        self.is_dirty = True
        self.monitor = self._create_monitor()

    def accept_baseline(self, baseline: Baseline, decision_time: float) -> list[Alert]:
        """Switch to the baseline, and return the resolutions of the alerts that were firing."""
        resolutions = self.monitor.create_resolutions(ResolutionReason.ACCEPTED, decision_time)
        self.state.accepted_baseline = baseline
        self.state.baseline_start_time = decision_time
        self.is_dirty = True
        self.monitor = self._create_monitor()
        self.monitor.reset_detectors()
        return resolutions

    def _create_monitor(self) -> Monitor:
        return Monitor(self._context, self.baseline, self.state.monitor)
