"""A source's baseline: what each detector expects of healthy traffic."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from relgraph.core.drift.columns import ColumnBaseline, ColumnProfile
from relgraph.core.drift.degradation import MetricBaseline
from relgraph.core.drift.faults import FAULT_KINDS
from relgraph.core.drift.mean_shift import (
    SHIFT_KINDS,
    ShiftBaseline,
    compute_signal,
    find_applicable_rows,
    get_signal_dimension,
)
from relgraph.core.drift.metrics import Metric
from relgraph.core.drift.observations import Observations
from relgraph.core.errors import InputError
from relgraph.core.runtime.progress import track_progress
from relgraph.core.scores.error import ErrorModel

DEFAULT_FALSE_ALARM_ROWS = 1_000_000
MIN_FALSE_ALARM_ROWS = 1000
MIN_BASELINE_ROWS = 100
MIN_METRIC_ROWS = 50
MAX_SHIFT_BASELINE_ROWS = 20_000
"""More would make the baseline more precise than the longest time scale can resolve."""


@dataclass(frozen=True)
class DriftContext:
    """The parameters that all drift monitors of a store share."""

    duplicate_radius: float
    column_profile: ColumnProfile
    error_model: ErrorModel | None
    false_alarm_rows: int


@dataclass(frozen=True)
class Baseline:
    shifts: list[ShiftBaseline]
    """In the order of `SHIFT_KINDS`. The last one, for labels, is absent if too few rows were labelled."""
    metrics: dict[Metric, MetricBaseline]
    """For each metric that enough rows had a value for."""
    columns: ColumnBaseline | None
    fault_fractions: np.ndarray = field(default_factory=lambda: np.zeros(len(FAULT_KINDS), np.float32))
    """The fraction of rows with each of `FAULT_KINDS` that an operator has accepted."""

    @classmethod
    def fit(
        cls,
        context: DriftContext,
        rows: Observations,
        column_sums: np.ndarray,
        default: Self | None = None,
        previous: Self | None = None,
    ) -> Self:
        """Fit on distinct rows. What a source's own rows are too few for is taken from the `default` baseline.

        The shift baselines of a `previous` baseline for the same rows are reused.
        """
        validate_false_alarm_rows(context.false_alarm_rows)
        if len(rows) < MIN_BASELINE_ROWS:
            raise InputError(f"a baseline needs at least {MIN_BASELINE_ROWS} distinct rows, but there are {len(rows)}")
        class_count, feature_count = context.column_profile.class_means.shape
        rng = np.random.default_rng(0)

        shifts = list(previous.shifts) if previous else []
        for kind in track_progress(SHIFT_KINDS[len(shifts) :], "Simulating drift thresholds"):
            sample = rng.permutation(find_applicable_rows(kind, rows))[:MAX_SHIFT_BASELINE_ROWS]
            if len(sample) >= MIN_BASELINE_ROWS:
                signal = compute_signal(
                    kind.value, rows[sample], get_signal_dimension(kind, feature_count, class_count)
                )
                shifts.append(ShiftBaseline.fit(kind, signal, context.false_alarm_rows, rng))
        if default:
            shifts += default.shifts[len(shifts) :]

        metrics = dict(default.metrics) if default else {}
        for metric in Metric:
            values = metric.evaluate_rows(rows, context.error_model)
            if len(values.indices) >= MIN_METRIC_ROWS:
                metrics[metric] = MetricBaseline.fit(metric, values, class_count, metrics.get(metric))
        return cls(shifts, metrics, ColumnBaseline.from_sums(column_sums))


def validate_false_alarm_rows(row_count: int) -> None:
    if not MIN_FALSE_ALARM_ROWS <= row_count <= 10**15:
        raise InputError(
            f"the rows between false alarms must be from {MIN_FALSE_ALARM_ROWS:,} to 10^15, not {row_count:,}"
        )
