"""The distribution of alert transitions to the log, the history and the subscribers."""

import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from relgraph.common.reports import DriftAlert, deduplicate_alerts
from relgraph.core.drift.alerts import Alert, ResolutionReason
from relgraph.core.drift.observations import IdMatcher, exclude_ids
from relgraph.core.model.model import Model
from relgraph.service.errors import ResourceExhaustedError, ServiceError, UnavailableError

REPLICA_NAME = f"{socket.gethostname()}/{os.getpid()}"
MAX_HISTORY_ALERTS = 2000
MAX_QUEUED_ALERTS = 8192
"""For each subscriber. The limits on ids and source names bound the size of an alert."""
LOGGED_FIELDS = (
    "source",
    "kind",
    "sustained",
    "divergence",
    "threshold",
    "rows_seen",
    "onset_row",
    "onset_time",
    "classes",
    "columns",
    "ids",
    "ended_by",
)
SHUTDOWN_MESSAGE = "the scorer is shutting down"

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # A program that has not configured logging gets the alerts in its scores.


def to_drift_alert(alert: Alert, source_name: str, model: Model) -> DriftAlert:
    """Convert a monitor's alert to the public type, which has the user's class labels and column names."""
    named_fields: dict[str, Any] = {
        "kind": alert.kind.public_name,
        "classes": model.classes.labels[alert.classes].tolist(),
        "columns": get_column_names(alert.columns, model),
    }
    return DriftAlert(source=source_name, replica=REPLICA_NAME, **vars(alert) | named_fields)


def get_column_names(feature_indices: list[int], model: Model) -> list[int] | list[str]:
    """Return the user's columns that these encoded features come from, as indices if they have no names."""
    column_indices = feature_indices
    if model.encoder:
        column_indices = list(dict.fromkeys(model.encoder.column_indices[feature_indices].tolist()))
    return [model.feature_names[index] for index in column_indices] if model.feature_names else column_indices


class AlertHistory:
    """The most recent alert transitions, across reloads and restarts. Thread-safe."""

    def __init__(self) -> None:
        self.is_dirty = False
        """Whether there are changes that have not been saved."""
        self._lock = threading.Lock()
        self._alerts: list[DriftAlert] = []

    def get_alerts(self) -> list[DriftAlert]:
        """Oldest first."""
        with self._lock:
            return self._alerts[-MAX_HISTORY_ALERTS:]

    def append_alert(self, alert: DriftAlert) -> None:
        with self._lock:
            self._alerts.append(alert)
            self.is_dirty = True
            if len(self._alerts) > 2 * MAX_HISTORY_ALERTS:
                del self._alerts[:-MAX_HISTORY_ALERTS]

    def merge_alerts(self, alerts: list[DriftAlert]) -> None:
        """Add the alerts of a saved history, which may overlap with this one."""
        if alerts:
            with self._lock:
                self._alerts = deduplicate_alerts([*self._alerts, *alerts])
                self.is_dirty = True

    def erase_ids(self, match_erased: IdMatcher) -> None:
        with self._lock:
            self._alerts = erase_alert_ids(self._alerts, match_erased)
            self.is_dirty = True


def erase_alert_ids(alerts: Iterable[DriftAlert], match_erased: IdMatcher) -> list[DriftAlert]:
    return [replace(alert, ids=exclude_ids(alert.ids, match_erased)) for alert in alerts]


class AlertQueue:
    """The alerts that one subscriber has not yet read. A queued error ends the subscription."""

    def __init__(self, notify: Callable[[], object]) -> None:
        self._notify = notify
        self._events: deque[DriftAlert | ServiceError] = deque()

    def __len__(self) -> int:
        return len(self._events)

    def put_event(self, event: DriftAlert | ServiceError) -> None:
        self._events.append(event)
        self._notify()

    def drain_alerts(self) -> Iterator[DriftAlert]:
        """Yield the queued alerts without blocking. Raise if the subscription has ended."""
        while self._events:
            event = self._events.popleft()
            if isinstance(event, ServiceError):
                raise event
            yield event


class AlertBroker:
    """Thread-safe."""

    def __init__(self) -> None:
        self.history = AlertHistory()
        self._lock = threading.Lock()
        self._is_closed = False
        self._firing_alerts: dict[tuple[str, str], DriftAlert] = {}
        """By source and kind."""
        self._subscriber_queues: set[AlertQueue] = set()

    def publish_alert(self, alert: DriftAlert) -> None:
        level = logging.WARNING if alert.sustained else logging.INFO
        event = "drift alert firing" if alert.firing else "drift alert cleared"
        log.log(level, event, extra={name: getattr(alert, name) for name in LOGGED_FIELDS})
        with self._lock:
            self.history.append_alert(alert)
            self._broadcast_alert(alert)

    def restore_alerts(self, firing_alerts: list[DriftAlert]) -> None:
        """Start from the firing alerts of a restored state, and make the history consistent with them."""
        last_transitions = {(alert.source, alert.kind): alert for alert in self.history.get_alerts()}
        with self._lock:
            for alert in firing_alerts:
                last_transition = last_transitions.pop((alert.source, alert.kind), None)
                if not (last_transition and last_transition.firing):
                    self.history.append_alert(replace(alert, time=time.time()))
                self._broadcast_alert(alert)
        # Any other alert that is unresolved in the history was raised under another store.
        reason = ResolutionReason.STORE_REPLACED.value
        for alert in last_transitions.values():
            if alert.firing:
                resolution = replace(alert, time=time.time(), firing=False, sustained=False, ended_by=reason)
                self.history.append_alert(resolution)

    def refresh_attribution(self, firing_alerts: list[DriftAlert]) -> None:
        """Update the classes, ids and columns that new subscribers get, unless an alert has changed state meanwhile."""
        with self._lock:
            for alert in firing_alerts:
                published_alert = self._firing_alerts.get((alert.source, alert.kind))
                if published_alert and published_alert.time == alert.time:
                    self._firing_alerts[alert.source, alert.kind] = alert

    def erase_ids(self, match_erased: IdMatcher) -> None:
        with self._lock:
            alerts = erase_alert_ids(self._firing_alerts.values(), match_erased)
            self._firing_alerts = {(alert.source, alert.kind): alert for alert in alerts}
            self.history.erase_ids(match_erased)

    @contextmanager
    def subscribe_to_alerts(self, notify: Callable[[], object]) -> Iterator[AlertQueue]:
        """Yield a queue that receives the firing alerts, and then every transition.

        `notify` is called after every event, on any thread.
        """
        queue = AlertQueue(notify)
        with self._lock:
            if self._is_closed:
                raise UnavailableError(SHUTDOWN_MESSAGE)
            self._subscriber_queues.add(queue)
            for alert in self._firing_alerts.values():
                queue.put_event(alert)
        try:
            yield queue
        finally:
            with self._lock:
                self._subscriber_queues.discard(queue)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._subscriber_queues:
                self._subscriber_queues.pop().put_event(UnavailableError(SHUTDOWN_MESSAGE))

    def _broadcast_alert(self, alert: DriftAlert) -> None:
        if alert.firing:
            self._firing_alerts[alert.source, alert.kind] = alert
        else:
            self._firing_alerts.pop((alert.source, alert.kind), None)
        for queue in list(self._subscriber_queues):
            if len(queue) < MAX_QUEUED_ALERTS:
                queue.put_event(alert)
            else:
                self._subscriber_queues.remove(queue)
                message = f"the subscriber has {MAX_QUEUED_ALERTS:,} unread alerts, which is the limit; subscribe again"
                queue.put_event(ResourceExhaustedError(message))
