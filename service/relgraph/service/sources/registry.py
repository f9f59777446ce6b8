"""The bounded table of all sources that are tracked under one fitted model."""

import glob
import logging
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from relgraph.common.reports import DriftAlert
from relgraph.core.drift.alerts import Alert, ResolutionReason
from relgraph.core.drift.baseline import Baseline
from relgraph.core.drift.monitor import MonitorState
from relgraph.core.drift.observations import IdMatcher
from relgraph.core.errors import InputError
from relgraph.core.runtime.arrays import split_into_blocks
from relgraph.core.scoring import ScoredBatch
from relgraph.core.store.store import Store
from relgraph.service.config import Config
from relgraph.service.errors import FailedPreconditionError, SourceNotFoundError, format_user_text
from relgraph.service.sources.alerts import AlertBroker, to_drift_alert
from relgraph.service.sources.source import SourceState, TrackedSource

MAX_ROWS_PER_LOCK = 256
"""A large request releases its source's lock after this many rows, so that low-latency requests can acquire it."""
OVERFLOW_LOG_INTERVAL_SECONDS = 60

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OperatorDecision:
    """The acceptance of a baseline for one source or, without a baseline, the deletion of the matching sources."""

    name: str
    time: float
    accepted_baseline: Baseline | None = None
    is_pattern: bool = False
    """Whether `name` is an fnmatch pattern."""

    def match_source(self, source_name: str) -> bool:
        return fnmatchcase(source_name, self.name) if self.is_pattern else source_name == self.name


class SourceRegistry:
    """Thread-safe. The table's lock is never held while waiting for the lock of a source."""

    def __init__(self, store: Store, config: Config, alert_broker: AlertBroker) -> None:
        self.config = config
        self.overflow_row_count = 0
        """The rows that were not observed, because the table was full."""
        self._alert_broker = alert_broker
        self._table: dict[str, TrackedSource] = {}
        self._table_lock = threading.Lock()
        self._is_serving = False
        self._last_overflow_log_time = 0.0
        self.apply_revision(store)

    def apply_revision(self, store: Store) -> None:
        """Switch to a revision of the same fitted model. Windows, alerts and accepted baselines are preserved."""
        with self._table_lock:
            self.model = store.model
            self.default_baseline = store.calibration.baseline
            self._source_baselines = store.calibration.source_baselines
            self._context = store.drift_context
        for source in self.list_sources():
            with source.lock:
                source.apply_revision(self._context, self._get_store_baseline(source.name))

    def start_serving(self) -> None:
        """Start to publish alerts. Until now, restoring the state has published none."""
        if not self._is_serving:
            self._is_serving = True
            self._alert_broker.restore_alerts(self.get_firing_alerts())

    def stop_serving(self) -> None:
        """Resolve all alerts, since another fit takes over. Requests in flight are still scored, but not observed."""
        self._is_serving = False
        for source in self.list_sources():
            with source.lock:
                for alert in source.monitor.create_resolutions(ResolutionReason.STORE_REPLACED, time.time()):
                    self._alert_broker.publish_alert(to_drift_alert(alert, source.name, self.model))

    def list_sources(self) -> list[TrackedSource]:
        """Sorted by name."""
        with self._table_lock:
            return [self._table[name] for name in sorted(self._table)]

    def get_baseline(self, source_name: str) -> Baseline:
        source = self._table.get(source_name)
        return source.baseline if source else self._get_store_baseline(source_name)

    def get_firing_alerts(self) -> list[DriftAlert]:
        """Their attribution is refreshed."""
        alerts = []
        for source in self.list_sources():
            with source.lock:
                alerts += [to_drift_alert(alert, source.name, self.model) for alert in source.monitor.refresh_alerts()]
        return alerts

    def observe_rows(self, source_name: str, scored: ScoredBatch, ids: Sequence[str]) -> list[DriftAlert] | None:
        """Return the alert transitions that the rows cause, or None if the source is new and the table is full."""
        if not len(scored) and source_name not in self._table:
            return []
        now = time.time()
        source = self._table.get(source_name) or self._try_add_source(source_name, len(scored), now)
        if source is None:
            return None
        if len(scored) <= MAX_ROWS_PER_LOCK:
            return self._observe_block(source, scored, ids, now)
        alerts = []
        for block in split_into_blocks(len(scored), MAX_ROWS_PER_LOCK):
            alerts += self._observe_block(source, scored[block], ids[block], now)
        return alerts

    def fit_baseline(self, source_name: str) -> tuple[Baseline, int]:
        """Return a baseline for the source's rows since its latest shift, and the number of those rows."""
        source = self._table.get(source_name)
        if source is None:
            raise _create_not_found_error(source_name)
        with source.lock:
            rows = source.monitor.get_rows_since_shift()
            column_sums = source.state.monitor.columns.recent_sums
            fault_fractions = source.monitor.get_fault_fractions()
            has_fault = bool(source.state.monitor.faults.is_degraded.any())
        try:
            baseline = Baseline.fit(self._context, rows, column_sums, self.default_baseline)
        except InputError as error:
            if not has_fault:
                raise FailedPreconditionError(f"{error} since the source changed") from error
            baseline = source.baseline  # A source that repeats one sample has too few distinct rows for a new one.
        return replace(baseline, fault_fractions=fault_fractions), len(rows)

    def plan_deletion(self, name_or_pattern: str) -> OperatorDecision:
        """Return the decision to delete the source of this name or, if there is none, those that match the pattern.

        `*` is the only wildcard. Brackets and question marks are common in names, so they match only themselves.
        """
        if name_or_pattern in self._table:
            return OperatorDecision(name_or_pattern, time.time())
        pattern = "*".join(map(glob.escape, name_or_pattern.split("*")))
        decision = OperatorDecision(pattern, time.time(), is_pattern=True)
        if not any(decision.match_source(source.name) for source in self.list_sources()):
            raise _create_not_found_error(name_or_pattern)
        return decision

    def apply_decision(self, decision: OperatorDecision) -> None:
        """Idempotent: a source whose baseline is newer than the decision is not affected."""
        if decision.accepted_baseline:
            with self._table_lock:  # The baseline also applies to a source that this replica has not seen yet.
                if decision.name not in self._table:
                    self._insert_source(decision.name, last_seen_time=decision.time, baseline_start_time=0)
        for source in self.list_sources():
            if not decision.match_source(source.name) or source.state.baseline_start_time >= decision.time:
                continue
            if decision.accepted_baseline:
                with source.lock:
                    self._publish_alerts(source, source.accept_baseline(decision.accepted_baseline, decision.time))
            else:
                self._delete_source(source)

    def restore_source(self, state: SourceState) -> None:
        """Continue from a saved state, unless this replica has seen more rows or has a newer accepted baseline."""
        with self._table_lock:
            existing_source = self._table.get(state.name)
            if existing_source is None and self._is_full and not state.accepted_baseline:
                return
            source = existing_source or TrackedSource(state, self._context, self._get_store_baseline(state.name))
            self._table[state.name] = source
        with source.lock:
            resolutions = []
            if existing_source:
                current = existing_source.state
                has_newer_baseline = (
                    current.accepted_baseline and current.baseline_start_time > state.baseline_start_time
                )
                if has_newer_baseline or current.monitor.row_count >= state.monitor.row_count:
                    return
                resolutions = source.monitor.create_resolutions(ResolutionReason.HANDED_OVER, time.time())
            source.restore_state(state)
            firing_kinds = {alert.kind for alert in state.monitor.alerts}
            self._publish_alerts(source, [alert for alert in resolutions if alert.kind not in firing_kinds])
            self._publish_alerts(source, state.monitor.alerts)

    def delete_expired_sources(self) -> None:
        """Delete the sources that have expired. One with an accepted baseline is kept, as an operator chose that."""
        expiry_time = time.time() - self.config.forget_seconds
        for source in self.list_sources():
            if not source.state.accepted_baseline and source.state.last_seen_time < expiry_time:
                self._delete_source(source)

    def erase_ids(self, match_erased: IdMatcher) -> None:
        for source in self.list_sources():
            with source.lock:
                if source.state.monitor.erase_ids(match_erased):
                    source.is_dirty = True

    @property
    def _is_full(self) -> bool:
        return len(self._table) >= self.config.max_sources

    def _get_store_baseline(self, source_name: str) -> Baseline:
        return self._source_baselines.get(source_name, self.default_baseline)

    def _observe_block(
        self, source: TrackedSource, scored: ScoredBatch, ids: Sequence[str], now: float
    ) -> list[DriftAlert]:
        with source.lock:
            if not self._is_serving or self._table.get(source.name) is not source:
                return []  # An alert of a deleted or replaced source would never be resolved.
            return self._publish_alerts(source, source.observe_rows(scored, ids, now))

    def _try_add_source(self, source_name: str, row_count: int, now: float) -> TrackedSource | None:
        with self._table_lock:
            if source_name in self._table:
                return self._table[source_name]
            if not self._is_full or self._evict_source(now):
                return self._insert_source(source_name, last_seen_time=now, baseline_start_time=now)
            self.overflow_row_count += row_count
            if now > self._last_overflow_log_time + OVERFLOW_LOG_INTERVAL_SECONDS:
                self._last_overflow_log_time = now
                fields = {"source": source_name, "sources": len(self._table)}
                log.warning("too many sources to watch another", extra=fields)
        return None

    def _insert_source(self, source_name: str, last_seen_time: float, baseline_start_time: float) -> TrackedSource:
        """The table's lock must be held."""
        monitor_state = MonitorState.from_feature_count(self.model.feature_count)
        state = SourceState(source_name, monitor_state, None, last_seen_time, baseline_start_time)
        source = TrackedSource(state, self._context, self._get_store_baseline(source_name))
        self._table[source_name] = source
        return source

    def _evict_source(self, now: float) -> bool:
        """Evict the source with the fewest rows among those that have expired or never warmed up, if there is one.

        Accidental sources, such as request ids that are sent as names, never warm up. The table's lock must be held.
        """
        expiry_time = now - self.config.forget_seconds
        candidates = [
            source.state
            for source in self._table.values()
            if not (source.state.accepted_baseline or source.state.monitor.alerts)
            and (not source.is_warmed_up or source.state.last_seen_time < expiry_time)
        ]
        if not candidates:
            return False
        evicted = min(candidates, key=lambda state: (state.monitor.row_count, state.last_seen_time, state.name))
        del self._table[evicted.name]
        return True

    def _delete_source(self, source: TrackedSource) -> None:
        with self._table_lock:
            if self._table.get(source.name) is not source:
                return
            del self._table[source.name]
        with source.lock:
            resolutions = source.monitor.create_resolutions(ResolutionReason.SOURCE_DELETED, time.time())
            self._publish_alerts(source, resolutions)

    def _publish_alerts(self, source: TrackedSource, transitions: Iterable[Alert]) -> list[DriftAlert]:
        alerts = [to_drift_alert(alert, source.name, self.model) for alert in transitions]
        if self._is_serving:
            for alert in alerts:
                self._alert_broker.publish_alert(alert)
        return alerts


def _create_not_found_error(source_name: str) -> SourceNotFoundError:
    return SourceNotFoundError(f"no source called {format_user_text(source_name)} has been seen")
