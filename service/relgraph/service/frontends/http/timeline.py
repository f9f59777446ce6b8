"""Time series of each source's rates, in bounded memory. The engine has only their current values."""

import asyncio
import logging
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from relgraph.common.reports import SourceStatus
from relgraph.service.engine.engine import Engine
from relgraph.service.sources.source import TrackedSource
from relgraph.service.sources.status import create_drift_report

SAMPLE_INTERVAL_SECONDS = 2.0
MAX_CPU_FRACTION = 0.01
"""With many sources, the interval grows so that sampling uses at most this fraction of a core."""
MAX_RECENT_POINTS = 450
MAX_DOWNSAMPLED_POINTS = 288
DOWNSAMPLE_INTERVAL_SECONDS = 300
"""Points that are no longer recent are downsampled to one per five minutes, for one day."""
MIN_OUTLIER_WINDOW_ROWS = 500
"""The outlier rate covers at least this many rows, so that it is not noisy for a source with little traffic."""

# The columns of a series: the time, the cumulative counts of rows and outliers, and the four rates of `Timeline`.
TIME_COLUMN = 0
COUNT_COLUMNS = slice(1, 3)
RATE_COLUMNS = slice(3, 7)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timeline:
    """One source's rates, oldest first, at Unix times in seconds. An interval without rows has no point."""

    source: str
    time: list[float]
    outlier_rate: list[float | None]
    estimated_accuracy: list[float | None]
    measured_accuracy: list[float | None]
    wrong_label_rate: list[float | None]


class _TimeSeries:
    def __init__(self) -> None:
        self._points = np.empty((0, RATE_COLUMNS.stop))
        """It is replaced and never modified, so readers need no lock."""
        self._previous_counts: weakref.WeakKeyDictionary[TrackedSource, np.ndarray] = weakref.WeakKeyDictionary()
        """Keyed by object, because a reload may create another source of this name, whose counters start at 0."""

    def append_point(self, source: TrackedSource, status: SourceStatus, now: float) -> None:
        with source.lock:
            counts = np.array([source.counters.rows, source.counters.outliers])
        increments = counts - self._previous_counts.get(source, 0)
        self._previous_counts[source] = counts
        if not increments[0]:
            return

        earlier_totals = np.vstack([[0, 0], self._points[:, COUNT_COLUMNS]])
        totals = earlier_totals[-1] + increments
        window_start = int(earlier_totals[:, 0].searchsorted(totals[0] - MIN_OUTLIER_WINDOW_ROWS, "right")) - 1
        row_count, outlier_count = totals - earlier_totals[max(0, window_start)]
        outlier_rate = outlier_count / row_count
        rates = (outlier_rate, status.estimated_accuracy, status.measured_accuracy, status.wrong_label_rate)
        point = np.array([now, *totals, *rates], float)
        self._points = _reduce_resolution(np.vstack([self._points, point]))

    def to_timeline(self, source_name: str) -> Timeline:
        points = self._points
        times = points[:, TIME_COLUMN].round(1).tolist()
        rate_series = points[:, RATE_COLUMNS].T.round(4).tolist()
        return Timeline(source_name, times, *rate_series)


def _reduce_resolution(points: np.ndarray) -> np.ndarray:
    """Keep all recent points, and the first point of each earlier interval."""
    older_points, recent_points = points[:-MAX_RECENT_POINTS], points[-MAX_RECENT_POINTS:]
    intervals = older_points[:, TIME_COLUMN] // DOWNSAMPLE_INTERVAL_SECONDS
    _, first_indices = np.unique(intervals, return_index=True)
    return np.vstack([older_points[first_indices[-MAX_DOWNSAMPLED_POINTS:]], recent_points])


class TimelineSampler:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._series_by_source: dict[str, _TimeSeries] = {}

    def get_timelines(self, source_names: Iterable[str]) -> list[Timeline]:
        """Unknown sources are omitted."""
        series_by_source = self._series_by_source
        return [series_by_source[name].to_timeline(name) for name in source_names if name in series_by_source]

    def sample_rates(self, now: float) -> None:
        """Append a point for each source, and discard the series of deleted sources."""
        sources = self._engine.serving.sources
        report = create_drift_report(sources, refresh_attribution=False)
        statuses = {status.source: status for status in report.sources}
        series_by_source = {name: self._series_by_source.get(name) or _TimeSeries() for name in statuses}
        for source in sources.list_sources():
            if source.name in series_by_source:
                series_by_source[source.name].append_point(source, statuses[source.name], now)
        self._series_by_source = series_by_source

    async def run(self) -> None:
        """Sample until cancelled."""
        cpu_seconds = 0.0
        while True:
            await asyncio.sleep(max(SAMPLE_INTERVAL_SECONDS, cpu_seconds / MAX_CPU_FRACTION))
            cpu_seconds = await asyncio.to_thread(self._sample_and_measure)

    def _sample_and_measure(self) -> float:
        """Return the CPU time of the sample in seconds."""
        start_time = time.thread_time()
        try:
            self.sample_rates(time.time())
        except Exception:
            log.exception("rates not sampled")
        return time.thread_time() - start_time
