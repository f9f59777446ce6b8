"""The drift monitor of one stream: it runs the detectors, and decides when alerts fire, are sustained, and resolve."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.divergence import convert_chi_square
from relgraph.core.drift.alerts import Alert, DriftKind, DriftStatistic, ResolutionReason
from relgraph.core.drift.baseline import MIN_BASELINE_ROWS, Baseline, DriftContext
from relgraph.core.drift.columns import ColumnDetector, ColumnState
from relgraph.core.drift.deduplication import Deduplicator
from relgraph.core.drift.degradation import DegradationDetector, MetricWindow
from relgraph.core.drift.detector import ChiSquare, Detector, Diagnosis, combine_findings
from relgraph.core.drift.ewma import TIME_SCALES
from relgraph.core.drift.faults import FAULT_BLOCK_ROWS, FAULT_KINDS, FaultDetector, FaultState
from relgraph.core.drift.mean_shift import CLEAR_AFTER_ROWS, MeanShiftDetector
from relgraph.core.drift.metrics import AccuracyWindow, Metric, Rates, Total
from relgraph.core.drift.observations import BLOCK_ROWS, IdMatcher, Observations, RecentRows, Traffic, exclude_ids

LABEL_TIMEOUT_BLOCKS = 128
"""Detectors that use labels are reset after this many blocks without one, since nothing else could clear them."""
LABEL_WINDOW_ROWS = 2500
"""The confident rows behind `wrong_label_rate`. They come from about 4,000 labelled rows."""


@dataclass
class MonitorState:
    """Everything that a monitor must save to continue after a restart."""

    columns: ColumnState
    shift_means: np.ndarray = field(default_factory=lambda: np.zeros((len(TIME_SCALES), 0), np.float32))
    rows_below_threshold: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """These two hold the arrays of each `MeanShiftDetector`, concatenated along the last axis."""
    metric_windows: dict[Metric, MetricWindow] = field(default_factory=dict)
    alerts: list[Alert] = field(default_factory=list)
    """Those that are firing."""
    row_count: int = 0
    """The rows observed, including near-duplicates."""
    attributed_row_count: int = 0
    """`row_count` when the alerts' classes, ids and columns were last refreshed."""
    unlabelled_block_count: int = 0
    recent: RecentRows = field(default_factory=RecentRows)
    deduplicator: Deduplicator = field(default_factory=Deduplicator)
    accuracy_window: AccuracyWindow = field(default_factory=AccuracyWindow)
    wrong_label_window: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    """Whether the label was wrong, for the confident rows of the latest complete blocks."""
    faults: FaultState = field(default_factory=FaultState)

    @classmethod
    def from_feature_count(cls, feature_count: int) -> Self:
        return cls(ColumnState.from_feature_count(feature_count))

    def erase_ids(self, match_erased: IdMatcher) -> bool:
        """Remove these ids, and everything derived from their features. Returns whether any was present."""
        recent, previous_alerts = self.recent, self.alerts
        self.alerts = [replace(alert, ids=exclude_ids(alert.ids, match_erased)) for alert in self.alerts]
        slots = np.flatnonzero(recent.ids != "")
        slots = slots[match_erased(recent.ids[slots])]
        if len(slots):
            recent.ids[slots] = ""
            recent.observations["residuals"][slots] = 0
            self.deduplicator = Deduplicator()
            self.faults.erase_candidates()
            self.columns.last_values.fill(np.nan)
        return len(slots) > 0 or previous_alerts != self.alerts


class Monitor:
    """A shift fires an alert, as information. The alert is sustained only while there is a degradation."""

    def __init__(self, context: DriftContext, baseline: Baseline, state: MonitorState) -> None:
        """`state` may come from another revision of the store, whose baseline differs in having labels or not."""
        self.context = context
        self.baseline = baseline
        self.state = state
        state.metric_windows = {key: window for key, window in state.metric_windows.items() if key in baseline.metrics}

        self.shift_detectors = _create_shift_detectors(baseline, state)
        self._column_detector = ColumnDetector(context.column_profile, baseline.columns, state.columns)
        self._degradation_detectors = [
            DegradationDetector(metric, baseline.metrics[metric], context.error_model, state.metric_windows)
            for metric in Metric
            if metric in baseline.metrics
        ]
        self._distinct_row_detectors = [*self.shift_detectors, self._column_detector, *self._degradation_detectors]
        self._fault_detectors = [FaultDetector(kind, baseline.fault_fractions, state.faults) for kind in FAULT_KINDS]
        self._detectors: list[Detector] = [*self._distinct_row_detectors, *self._fault_detectors]

    def observe_traffic(self, traffic: Traffic, now: float) -> list[Alert]:
        """Process rows, and return the alert transitions that they cause, in order."""
        faults = self.state.faults
        transitions = []
        start = 0
        while start < len(traffic):
            rows = traffic[start : start + FAULT_BLOCK_ROWS - faults.rows_in_block]
            start += len(rows)
            transitions += self._observe_distinct_rows(rows.filter_rows(rows.is_observable), now)
            if faults.count_rows(rows, self.context.duplicate_radius, now):
                have_changed = [detector.update_state(rows, self.state.recent) for detector in self._fault_detectors]
                transitions += self._update_alerts(now) if any(have_changed) else []
        return transitions

    def _observe_distinct_rows(self, traffic: Traffic, now: float) -> list[Alert]:
        detectors = self._distinct_row_detectors
        state, recent = self.state, self.state.recent
        state.accuracy_window.append_rows(traffic.observations)
        is_distinct = state.deduplicator.mark_distinct(traffic, self.context.duplicate_radius)
        distinct_rows = traffic.filter_rows(is_distinct)
        initial_row_count = state.row_count
        transitions = []
        start = 0
        while start < len(distinct_rows):
            # Process rows up to the next point where a finding can change, so that alerts do not depend on batching.
            rows = distinct_rows[start : start + BLOCK_ROWS - recent.rows_in_block]
            if len(rows) > 1:
                rows = rows[0 : min(detector.count_rows_until_transition(rows) for detector in detectors)]
            start += len(rows)
            recent.append_rows(rows, now)
            may_have_changed = [detector.update_state(rows, recent) for detector in detectors]
            if not recent.rows_in_block:
                self._track_labels(recent.get_current_block())
            if any(may_have_changed):
                state.row_count = initial_row_count + int(traffic.row_numbers.searchsorted(rows.row_numbers[-1])) + 1
                transitions += self._update_alerts(now)
        state.row_count = initial_row_count + len(traffic)
        return transitions

    def reset_detectors(self) -> None:
        """Discard all findings and alerts, but keep the recent rows."""
        self.state.alerts = []
        for detector in self._detectors:
            detector.reset_state()

    def refresh_alerts(self) -> list[Alert]:
        """Return the firing alerts, with the classes, ids and columns that currently contribute most."""
        state = self.state
        if state.attributed_row_count != state.row_count:
            state.attributed_row_count = state.row_count
            state.alerts = [self._with_attribution(alert, keep_onset=True) for alert in state.alerts]
        return state.alerts

    def create_resolutions(self, reason: ResolutionReason, now: float) -> list[Alert]:
        """Return the transitions to publish if something other than the traffic resolves the firing alerts."""
        return [alert.as_resolved(reason, self.state.row_count, now) for alert in self.state.alerts]

    def compute_statistics(self) -> list[DriftStatistic]:
        chi_squares = {detector.kind: detector.compute_statistic(scale=-1) for detector in self.shift_detectors}
        accuracy_detector = self._select_detector(DriftKind.ACCURACY)
        if accuracy_detector and (chi_square := accuracy_detector.compute_statistic()):
            chi_squares[DriftKind.ACCURACY] = chi_square
        for detector in self._fault_detectors:
            if detector.get_finding().is_degraded:
                chi_squares[detector.kind] = detector.compute_statistic()
        is_sustained = {alert.kind: alert.sustained for alert in self.state.alerts}
        return [
            DriftStatistic(kind, *_to_divergences(chi_square), kind in is_sustained, is_sustained.get(kind, False))
            for kind, chi_square in chi_squares.items()
        ]

    def compute_rates(self) -> Rates:
        state = self.state
        wrong_labels = Total()
        if not self._diagnose().inputs_shifted:  # Otherwise a label that disagrees may well be correct.
            unfinished_block = state.recent.get_current_block()[: state.recent.rows_in_block]
            is_wrong = Metric.WRONG_LABELS.evaluate_rows(unfinished_block, None).values
            wrong_labels = Total.from_values(np.r_[state.wrong_label_window, is_wrong])
        return Rates.from_totals(*state.accuracy_window.compute_totals(self.context.error_model), wrong_labels)

    def get_fault_fractions(self) -> np.ndarray:
        """Return the recent fraction of rows with each kind of fault, for a new baseline."""
        return self.state.faults.fractions.max(1)

    def get_rows_since_shift(self) -> Observations:
        """Return the recent observations since the latest shift, from which a new baseline can be fitted.

        Traffic that is sorted by class shifts continually, so it gets the rows since the earliest alert's onset.
        """
        recent = self.state.recent
        slots = recent.get_slots()
        rows = recent.observations[slots]
        shifted_detectors = (detector for detector in self.shift_detectors if detector.is_shifted)
        attributions = [detector.attribute_change(rows, scale=1) for detector in shifted_detectors]
        onset = max((attribution.onset_index for attribution in attributions if attribution), default=0)
        if len(rows) - onset >= MIN_BASELINE_ROWS:
            return rows[onset:]
        return rows[recent.row_numbers[slots] >= min((alert.onset_row for alert in self.state.alerts), default=0)]

    def _diagnose(self) -> Diagnosis:
        return combine_findings([detector.get_finding() for detector in self._detectors])

    def _track_labels(self, block: Observations) -> None:
        state = self.state
        if (block["label"] != UNLABELLED).any():
            is_wrong = Metric.WRONG_LABELS.evaluate_rows(block, None).values > 0
            state.wrong_label_window = np.concatenate([state.wrong_label_window, is_wrong])[-LABEL_WINDOW_ROWS:]
            state.unlabelled_block_count = 0
            return
        state.unlabelled_block_count += 1
        if state.unlabelled_block_count == LABEL_TIMEOUT_BLOCKS:
            state.wrong_label_window = state.wrong_label_window[:0]
            for detector in self._detectors:
                if detector.uses_labels:
                    detector.reset_state()

    def _update_alerts(self, now: float) -> list[Alert]:
        state = self.state
        shifted_kinds, degraded_kinds, inputs_shifted = self._diagnose()
        previous_alerts = {alert.kind: alert for alert in state.alerts}
        # OOD rows disagree with correct labels too, and they show as a shift long before they count as a degradation.
        is_ood_first = DriftKind.OOD in shifted_kinds and DriftKind.LABELS not in previous_alerts
        suppresses_labels = inputs_shifted or is_ood_first
        firing_kinds = (shifted_kinds - {DriftKind.LABELS} if suppresses_labels else shifted_kinds) | degraded_kinds

        transitions = []
        for kind in sorted(firing_kinds | previous_alerts.keys()):
            previous = previous_alerts.get(kind)
            if previous and kind not in firing_kinds:
                reason = ResolutionReason.RECOVERY
                if kind == DriftKind.LABELS and suppresses_labels:
                    reason = ResolutionReason.INPUTS_SHIFTED
                elif kind == DriftKind.LABELS and state.unlabelled_block_count == LABEL_TIMEOUT_BLOCKS:
                    reason = ResolutionReason.NO_LABELS
                transitions.append(self._with_statistic(previous).as_resolved(reason, state.row_count, now))
                state.alerts.remove(previous)
            elif not previous or previous.sustained != (kind in degraded_kinds):
                alert = replace(
                    previous or Alert(kind), sustained=kind in degraded_kinds, rows_seen=state.row_count, time=now
                )
                alert = self._with_attribution(self._with_statistic(alert), keep_onset=previous is not None)
                transitions.append(alert)
                state.alerts = [*(other for other in state.alerts if other is not previous), alert]
        return transitions

    def _select_detector(self, kind: DriftKind) -> Detector | None:
        """Return the detector that explains an alert: one that found a shift, or else the most degraded one."""
        detectors = [detector for detector in self._detectors if detector.kind == kind]
        for detector in detectors:
            if detector.get_finding().is_shifted:
                return detector
        ratios = {
            detector: ratio
            for detector in self._degradation_detectors
            if detector.kind == kind and (ratio := detector.threshold_ratio) is not None
        }
        return max(ratios, key=ratios.__getitem__) if ratios else next(iter(detectors), None)

    def _with_statistic(self, alert: Alert) -> Alert:
        detector = self._select_detector(alert.kind)
        divergence, threshold = _to_divergences((detector and detector.compute_statistic()) or ChiSquare(0, 0))
        return replace(alert, divergence=divergence, threshold=threshold)

    def _with_attribution(self, alert: Alert, *, keep_onset: bool) -> Alert:
        recent = self.state.recent
        slots = recent.get_slots()
        detector = self._select_detector(alert.kind)
        if isinstance(detector, FaultDetector):
            onset_row, onset_time = detector.get_onset()
            return alert if keep_onset else replace(alert, onset_row=onset_row, onset_time=onset_time)
        if detector and (attribution := detector.attribute_change(recent.observations[slots])):
            alert = replace(alert, classes=attribution.classes, ids=recent.get_ids(slots[attribution.top_indices]))
            if not keep_onset:
                onset_slot = slots[attribution.onset_index]
                onset_row, onset_time = int(recent.row_numbers[onset_slot]), float(recent.times[onset_slot])
                alert = replace(alert, onset_row=onset_row, onset_time=onset_time)
        if alert.kind != DriftKind.LABELS:
            comparison = self._column_detector.compare_sums(self.state.columns.recent_sums)
            alert = replace(alert, columns=comparison.worst_columns)
        return alert


def _create_shift_detectors(baseline: Baseline, state: MonitorState) -> list[MeanShiftDetector]:
    """Resize the state's arrays to the baseline's kinds, and give each detector its part of them."""
    offsets = np.cumsum([0, *(len(shift.mean) for shift in baseline.shifts)])
    kept_count = min(len(baseline.shifts), len(state.rows_below_threshold))
    means = np.zeros((len(TIME_SCALES), offsets[-1]), np.float32)
    means[:, : offsets[kept_count]] = state.shift_means[:, : offsets[kept_count]]
    counters = np.full(len(baseline.shifts), CLEAR_AFTER_ROWS)
    counters[:kept_count] = state.rows_below_threshold[:kept_count]
    state.shift_means, state.rows_below_threshold = means, counters
    return [
        MeanShiftDetector(shift, means[:, offsets[index] : offsets[index + 1]], counters[index : index + 1])
        for index, shift in enumerate(baseline.shifts)
    ]


def _to_divergences(chi_square: ChiSquare) -> tuple[float, float]:
    return float(convert_chi_square(chi_square.statistic)), float(convert_chi_square(chi_square.threshold))
