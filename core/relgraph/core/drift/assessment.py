"""The assessment of a whole batch from one source, such as a vendor's file. Row order has no effect on it."""

from dataclasses import dataclass

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.drift.alerts import DriftKind
from relgraph.core.drift.baseline import Baseline, DriftContext
from relgraph.core.drift.columns import ColumnDetector, ColumnState, create_column_sums
from relgraph.core.drift.degradation import DegradationDetector
from relgraph.core.drift.detector import BatchDetector, BatchTotals, combine_findings
from relgraph.core.drift.faults import FAULT_KINDS, FaultDetector, FaultState
from relgraph.core.drift.metrics import Metric, Rates, Total
from relgraph.core.drift.observations import Traffic
from relgraph.core.rows import FIRST_INVALID_STATUS, Status
from relgraph.core.search.duplicates import MIN_RADIUS, group_duplicates


@dataclass(frozen=True)
class AssessmentResult:
    duplicate_row_count: int
    """The rows that are near-duplicates of another row in the batch."""
    rates: Rates
    shifted_columns: list[int]
    degraded_kinds: set[DriftKind]


class Assessment:
    """Rows are buffered until `flush_rows` deduplicates them and reduces them to totals."""

    def __init__(self, context: DriftContext, baseline: Baseline) -> None:
        self._context = context
        self._class_count, feature_count = context.column_profile.class_means.shape
        self._last_values = np.full(feature_count, np.nan, np.float32)
        self._buffered_observations: list[np.ndarray] = []
        self._buffered_sketches: list[np.ndarray] = []
        self._totals = BatchTotals(create_column_sums(feature_count).astype(np.float64))
        self._totals_with_duplicates = dict.fromkeys(Metric, Total())
        self._baseline = baseline

    def add_rows(self, traffic: Traffic) -> None:
        faults = self._totals.faults
        unknown_label_count = np.count_nonzero(traffic.statuses == Status.UNKNOWN_LABEL)
        faults.row_count += len(traffic)
        faults.invalid_count += int(np.count_nonzero(traffic.statuses >= FIRST_INVALID_STATUS))
        faults.unknown_label_count += int(unknown_label_count)
        faults.labelled_count += int(
            unknown_label_count + np.count_nonzero(traffic.observations["label"] != UNLABELLED)
        )

        traffic = traffic.filter_rows(traffic.is_observable)
        profile = self._context.column_profile
        self._totals.column_sums += profile.sum_columns(traffic.features, traffic.observations, self._last_values)
        self._buffered_observations.append(traffic.observations)
        self._buffered_sketches.append(traffic.sketches)

    def flush_rows(self) -> None:
        if not self._buffered_observations:
            return
        rows = np.concatenate(self._buffered_observations)
        sketches = np.concatenate(self._buffered_sketches)
        groups = group_duplicates(sketches, self._context.duplicate_radius)
        self._count_repeats(sketches, groups)
        self._buffered_observations, self._buffered_sketches = [], []
        _, distinct_indices = np.unique(np.c_[groups, rows["label"]], axis=0, return_index=True)
        distinct_rows = rows[distinct_indices]

        totals, error_model = self._totals, self._context.error_model
        totals.row_count += len(rows)
        totals.distinct_row_count += len(np.unique(groups))
        for metric in Metric:
            _, values, classes = metric.evaluate_rows(distinct_rows, error_model)
            totals.metric_sums[metric] += float(values.sum())
            class_counts = np.bincount(classes, minlength=self._class_count)
            totals.class_counts[metric] = totals.class_counts.get(metric, 0) + class_counts

            all_values = metric.evaluate_rows(rows, error_model).values
            value, row_count = self._totals_with_duplicates[metric]
            self._totals_with_duplicates[metric] = Total(value + float(all_values.sum()), row_count + len(all_values))

    def _count_repeats(self, sketches: np.ndarray, groups: np.ndarray) -> None:
        faults = self._totals.faults
        faults.largest_group_size += int(np.bincount(groups).max(initial=0))
        grouped_sketches = sketches[np.bincount(groups)[groups] > 1]
        faults.copy_count += len(grouped_sketches) - len(np.unique(group_duplicates(grouped_sketches, MIN_RADIUS)))

    def compute_result(self) -> AssessmentResult:
        self.flush_rows()
        context, baseline, totals = self._context, self._baseline, self._totals
        column_state = ColumnState.from_feature_count(len(self._last_values))
        column_detector = ColumnDetector(context.column_profile, baseline.columns, column_state)
        detectors: list[BatchDetector] = [column_detector]
        detectors += [FaultDetector(kind, baseline.fault_fractions, FaultState()) for kind in FAULT_KINDS]
        for metric, metric_baseline in baseline.metrics.items():
            detectors.append(DegradationDetector(metric, metric_baseline, context.error_model, windows={}))
        diagnosis = combine_findings([detector.evaluate_batch(totals) for detector in detectors])

        error_count, labelled_count = self._totals_with_duplicates[Metric.MEASURED_ERRORS]
        wrong_labels = Total()
        if not diagnosis.inputs_shifted:
            checked_count = int(np.sum(totals.class_counts.get(Metric.WRONG_LABELS, 0)))
            wrong_labels = Total(totals.metric_sums[Metric.WRONG_LABELS], checked_count)
        rates = Rates.from_totals(
            estimated_errors=self._totals_with_duplicates[Metric.ESTIMATED_ERRORS],
            correct_predictions=Total(labelled_count - error_count, labelled_count),
            wrong_labels=wrong_labels,
        )
        return AssessmentResult(
            duplicate_row_count=totals.row_count - totals.distinct_row_count,
            rates=rates,
            shifted_columns=column_detector.compare_batch(totals).worst_columns,
            degraded_kinds=diagnosis.degraded_kinds,
        )
