"""A report on the current status of all sources, for the drift call, the metrics and the timelines."""

import math
import time
from dataclasses import replace

from relgraph.common.reports import DriftReport, Reading, SourceStatus
from relgraph.core.drift.comparison import compare_sources, get_signal_means
from relgraph.service.sources.alerts import REPLICA_NAME, to_drift_alert
from relgraph.service.sources.registry import SourceRegistry
from relgraph.service.sources.source import TrackedSource


def create_drift_report(sources: SourceRegistry, *, refresh_attribution: bool = True) -> DriftReport:
    """Without `refresh_attribution`, alerts keep their previous classes, ids and columns, which is much cheaper."""
    statuses = {}
    signal_means = {}
    for source in sources.list_sources():
        with source.lock:
            status = _create_source_status(source, sources, refresh_attribution)
            statuses[source.name] = status
            if source.is_warmed_up and status.state != "stale":
                signal_means[source.name] = get_signal_means(source.monitor, sources.default_baseline)

    divergences = compare_sources(list(signal_means.values()))
    for index, source_name in enumerate(signal_means):
        from_others = float(divergences.from_others[index])
        statuses[source_name] = replace(
            statuses[source_name],
            divergence=float(divergences.from_calibration[index]),
            divergence_from_others=None if math.isnan(from_others) else from_others,
        )
    return DriftReport(REPLICA_NAME, divergences.total, list(statuses.values()))


def _create_source_status(source: TrackedSource, sources: SourceRegistry, refresh_attribution: bool) -> SourceStatus:
    """The divergences are left empty, because they depend on the other sources."""
    monitor = source.monitor
    if time.time() - source.state.last_seen_time > sources.config.stale_seconds:
        state = "stale"
    elif monitor.state.alerts:
        state = "drifting"
    else:
        state = "ok" if source.is_warmed_up else "warming_up"
    readings = [
        Reading(
            statistic.kind.public_name, statistic.divergence, statistic.threshold, statistic.firing, statistic.sustained
        )
        for statistic in monitor.compute_statistics()
    ]
    alerts = monitor.refresh_alerts() if refresh_attribution else monitor.state.alerts
    return SourceStatus(
        source=source.name,
        state=state,
        rows_seen=monitor.state.row_count,
        invalid_rows=source.counters.invalid_rows,
        last_seen=source.state.last_seen_time,
        own_baseline=source.baseline is not sources.default_baseline,
        divergence=None,
        divergence_from_others=None,
        readings=readings,
        alerts=[to_drift_alert(alert, source.name, sources.model) for alert in alerts],
        **monitor.compute_rates()._asdict(),
    )
