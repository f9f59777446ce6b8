"""The drift monitor, on rows that a real store has scored."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import score_with_store

from relgraph.core.drift.alerts import DriftKind
from relgraph.core.drift.assessment import Assessment
from relgraph.core.drift.baseline import Baseline
from relgraph.core.drift.ewma import TIME_SCALES, NullDistribution, SignalMoments
from relgraph.core.drift.mean_shift import compute_signal
from relgraph.core.drift.monitor import Monitor, MonitorState
from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.core.store.store import load_store

HEALTHY_ROWS, SHIFTED_ROWS = 20_000, 5000


@pytest.fixture(scope="module")
def loaded_store(store):
    return load_store(store).store


@pytest.fixture(scope="module")
def pool(loaded_store, data_generator):
    """Scored rows to sample traffic from: healthy ones, followed by rows with each kind of shift."""
    rows = data_generator.sample_rows(SHIFTED_ROWS, seed=3)
    # This offset changes neither the probabilities nor the variance.
    offset = np.linalg.svd(data_generator.class_centres).Vh[-1] * 0.17
    shifted_rows = {
        DriftKind.OOD: data_generator.sample_ood_rows(SHIFTED_ROWS),
        DriftKind.FEATURES: replace(rows, features=rows.features + offset),
        DriftKind.CLASS_MIX: data_generator.sample_rows(SHIFTED_ROWS, seed=2, from_classes=[0, 1, 2, 2, 2, 2, 3, 4, 5]),
        DriftKind.LABELS: replace(rows, labels=np.array([1, 0, 2, 3, 4, 5])[rows.labels]),
    }
    healthy_rows = data_generator.sample_rows(HEALTHY_ROWS, seed=1)
    return score_with_store(loaded_store, concatenate_rows([healthy_rows, *shifted_rows.values()]), alpha=0.01)


def get_pool_offset(kind):
    return HEALTHY_ROWS + (kind - 1) * SHIFTED_ROWS


def sample_indices(*phases, seed=0):
    """Each phase is a row count, a kind of shift or None, and the fraction of the rows that have that shift."""
    rng = np.random.default_rng(seed)
    indices = []
    for row_count, kind, fraction in phases:
        shifted = get_pool_offset(kind or 1) + rng.integers(SHIFTED_ROWS, size=row_count)
        is_shifted = rng.random(row_count) < fraction
        indices.append(np.where(is_shifted, shifted, rng.integers(HEALTHY_ROWS, size=row_count)))
    return np.concatenate(indices)


def to_traffic(scored):
    return scored.to_traffic()


def run_monitor(store, scored, split_points=(), baseline=None):
    """Return the monitor and its alert transitions."""
    state = MonitorState.from_feature_count(store.model.feature_count)
    monitor = Monitor(store.drift_context, baseline or store.calibration.baseline, state)
    traffic = to_traffic(scored)
    alerts = []
    for start, stop in pairwise([0, *sorted(split_points), len(scored)]):
        alerts += monitor.observe_traffic(traffic[start:stop], now=0)
    return monitor, alerts


def collect_alerts(*arguments, **options):
    return run_monitor(*arguments, **options)[1]


def fit_baseline(store, scored, false_alarm_rows):
    context = replace(store.drift_context, false_alarm_rows=false_alarm_rows)
    column_sums = context.column_profile.sum_columns(scored.features, scored.observations)
    return Baseline.fit(context, scored.observations, column_sums)


def test_the_shift_detectors_hold_exponentially_weighted_means(loaded_store, pool):
    scored = pool[:50]
    weights = (1 - 1 / TIME_SCALES[:, None]) ** np.arange(49, -1, -1) / TIME_SCALES[:, None]
    monitor, _ = run_monitor(loaded_store, scored)
    assert len(monitor.shift_detectors) == 4
    for detector in monitor.shift_detectors:
        baseline = detector.baseline
        signal = compute_signal(baseline.kind.value, scored.observations, len(baseline.mean))
        np.testing.assert_allclose(detector.means, weights @ ((signal - baseline.mean) / baseline.std), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "fraction", "classes"),
    [
        (DriftKind.OOD, 0.25, None),
        (DriftKind.FEATURES, 1, None),
        (DriftKind.CLASS_MIX, 1, {2}),
        (DriftKind.LABELS, 1, {0, 1}),
    ],
)
def test_an_alert_names_its_kind_fires_once_and_clears(loaded_store, pool, kind, fraction, classes):
    indices = sample_indices((1000, None, 0), (3000, kind, fraction), (3000, None, 0))
    all_alerts = collect_alerts(loaded_store, pool[indices])
    alerts = [alert for alert in all_alerts if alert.kind == kind]
    first, last_firing, cleared = all_alerts[0], alerts[-2], alerts[-1]
    assert [alert.firing for alert in alerts] == [True] * (len(alerts) - 1) + [False]
    assert (first.kind, cleared.ended_by) == (kind, "recovery")
    assert 1000 < first.rows_seen < 1250
    assert first.divergence > first.threshold > 0
    assert first.onset_row == pytest.approx(1000, abs=60)
    assert any(alert.sustained for alert in alerts) == (kind in (DriftKind.OOD, DriftKind.LABELS))
    assert classes is None or set(last_firing.classes) == classes
    assert 4000 < cleared.rows_seen < 5500


def test_an_alert_names_the_rows_that_caused_it(loaded_store, pool):
    indices = sample_indices((1000, None, 0))
    indices[600::3] = get_pool_offset(DriftKind.OOD) + np.arange(len(indices[600::3]))
    top_rows = list(map(int, collect_alerts(loaded_store, pool[indices])[0].ids[:5]))
    assert len(top_rows) == 5
    assert set(top_rows) <= set(range(600, 1000, 3))


@pytest.mark.parametrize(("kind", "fraction"), [(None, 0), (DriftKind.OOD, 0.3), (DriftKind.LABELS, 1)])
def test_a_stream_and_a_batch_of_the_same_rows_report_the_same_degradations(loaded_store, pool, kind, fraction):
    scored = pool[sample_indices((3000, kind, fraction))]
    monitor, _ = run_monitor(loaded_store, scored)
    assessment = Assessment(loaded_store.drift_context, loaded_store.calibration.baseline)
    assessment.add_rows(to_traffic(scored))
    sustained_kinds = {alert.kind for alert in monitor.state.alerts if alert.sustained}
    assert assessment.compute_result().degraded_kinds == sustained_kinds
    assert kind in sustained_kinds if kind else not sustained_kinds


@settings(max_examples=15)
@given(split_points=st.lists(st.integers(0, 6000), max_size=60))
def test_alerts_do_not_depend_on_how_rows_are_split_into_messages(loaded_store, pool, split_points):
    phases = (500, None, 0), (2200, DriftKind.OOD, 0.3), (300, DriftKind.LABELS, 1), (3000, None, 0)
    scored = pool[sample_indices(*phases)]
    scored.observations["label"][::3] = -1
    expected = collect_alerts(loaded_store, scored)
    assert len(expected) > 4
    assert collect_alerts(loaded_store, scored, split_points) == expected


def test_false_alarms_occur_at_about_the_stated_rate(loaded_store, pool):
    alerts = []
    for seed in range(6):
        baseline = fit_baseline(loaded_store, pool[sample_indices((1000, None, 0), seed=100 + seed)], 5000)
        alerts += collect_alerts(loaded_store, pool[sample_indices((50_000, None, 0), seed=seed)], baseline=baseline)
    assert 15 <= sum(alert.firing for alert in alerts) <= 90
    assert not any(alert.sustained for alert in alerts)


def test_one_extreme_row_fires_nothing_however_often_it_is_repeated(loaded_store, pool):
    indices = sample_indices((2000, None, 0))
    indices[900:1300] = pool.scores["outlier_score"].argmax()
    assert not collect_alerts(loaded_store, pool[indices])


def test_a_short_burst_of_ood_rows_fires_but_is_not_sustained(loaded_store, pool):
    indices = sample_indices((1000, None, 0), (100, DriftKind.OOD, 1), (4000, None, 0))
    alerts = collect_alerts(loaded_store, pool[indices])
    assert alerts
    assert not any(alert.sustained for alert in alerts)


def test_a_shift_within_the_tolerance_is_never_sustained(loaded_store, pool):
    alerts = collect_alerts(loaded_store, pool[sample_indices((300_000, DriftKind.OOD, 0.02))])
    assert alerts
    assert not any(alert.sustained for alert in alerts)


def test_labels_are_not_monitored_without_labelled_calibration_rows(loaded_store, pool):
    scored = pool[np.arange(500)]
    scored.observations["label"] = -1
    kinds = [shift.kind for shift in fit_baseline(loaded_store, scored, 5000).shifts]
    assert kinds == [DriftKind.OOD, DriftKind.FEATURES, DriftKind.CLASS_MIX]


@pytest.mark.parametrize(("imbalance", "max_error_ratio"), [(0, 0.1), (0.2, 0.6), (2, 1.05)])
def test_the_shrunk_means_have_the_error_that_the_thresholds_assume(imbalance, max_error_ratio):
    rng = np.random.default_rng(0)
    true_mean = np.exp(imbalance * rng.standard_normal(100))
    true_mean /= true_mean.sum()
    samples = [np.eye(100, dtype=np.float32)[rng.choice(100, 1500, p=true_mean)] for _ in range(60)]
    estimates = [SignalMoments.fit(sample) for sample in samples]

    shrunk_error = sum(((estimate.mean - true_mean) ** 2).sum() for estimate in estimates)
    sample_error = sum(((sample.mean(0) - true_mean) ** 2).sum() for sample in samples)

    assert shrunk_error / sample_error < max_error_ratio
    assumed_ratio = np.mean([estimate.relative_error_variance for estimate in estimates])
    assert assumed_ratio == pytest.approx(shrunk_error / sample_error, abs=0.1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [4.1, 5.3])
def test_a_constant_signal_gets_finite_thresholds(value):
    signal = np.full((150, 1), value, np.float32)
    null = NullDistribution.from_bootstrap(signal, SignalMoments.fit(signal), np.random.default_rng(0), one_sided=True)
    assert np.isfinite(null.compute_alarm_levels(1e6)).all()
