"""A multivariate EWMA control chart at several time scales, and its thresholds from a double bootstrap.

    m <- m + (z - m) / scale,    chi-square = |m|^2

z is a row's standardized signal. Live detection and the simulation run the same step after every row, so alerts cannot
depend on how rows are split into messages.

Each bootstrap replicate treats the baseline rows as the population, resamples a baseline from them, and runs a healthy
stream against it. The thresholds therefore include the baseline's own estimation error.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from relgraph.core.runtime.jit import IntMatrix, Matrix, Vector, jit, jit_inline
from relgraph.core.runtime.threads import get_thread_count, run_in_parallel

TIME_SCALES = np.array([12, 48, 192], np.float32)
"""In rows. A large shift is detected first at the shortest scale, and a small one at the longest."""
VARIANCE_POOLING = 0.8
"""How far each variance is shrunk toward their mean. Otherwise the rarest class would set the threshold for all."""
MIN_REPLICATES, MAX_REPLICATES = 160, 960
SIMULATED_DIMENSIONS = 25_600
"""Summed over the replicates. A low-dimensional signal is cheap to simulate, so it gets more replicates."""
REPLICATES_PER_TASK = 16
PERIOD_ROWS = 256
"""Threshold crossings in the same or adjacent periods count as one alarm, since an alert takes that long to clear."""
PERIOD_COUNT = 14
WARM_UP_PERIOD_COUNT = 2
TAIL_FRACTION = 0.05
"""An exponential tail is fitted to this fraction of the periods, to extrapolate to rates too low to simulate."""


@jit_inline
def write_standardized(values: np.ndarray, mean: np.ndarray, std: np.ndarray, output: np.ndarray) -> None:
    for k in range(len(output)):
        output[k] = (values[k] - mean[k]) / std[k]


@jit_inline
def update_ewma(standardized: np.ndarray, one_sided: bool, means: np.ndarray, time_scale: float) -> np.float32:
    """Update the means of one time scale with one row, and return their chi-square."""
    lower_limit = np.float32(0 if one_sided else -np.inf)
    rate = np.float32(1 / time_scale)
    chi_square = np.float32(0)
    for k in range(len(means)):
        means[k] += (standardized[k] - means[k]) * rate
        chi_square += means[k] * means[k] if means[k] > lower_limit else np.float32(0)
    return chi_square


def compute_chi_square(means: np.ndarray, *, one_sided: bool) -> np.ndarray:
    """Return the squared norm along the last axis. If `one_sided`, only positive means count."""
    counted = np.maximum(means, 0) if one_sided else means
    return np.vecdot(counted, counted)


@dataclass(frozen=True)
class SignalMoments:
    """The parameters that standardize a signal. Both arrays are (m,)."""

    mean: np.ndarray
    std: np.ndarray
    shrinkage: float
    """The fraction of the differences among the m means that was attributed to sampling noise, and removed."""

    @classmethod
    def fit(cls, signal: np.ndarray) -> Self:
        """The means are James-Stein estimates, which have much less error if the classes are about balanced."""
        row_count, dimension = signal.shape
        mean, variances = signal.mean(0), signal.var(0)
        deviations = mean - mean.mean()
        sampling_variance = float(variances.mean()) / row_count
        squared_deviation = max(float(deviations @ deviations), dimension * sampling_variance, 1e-30)
        shrinkage = max(dimension - 3, 0) * sampling_variance / squared_deviation
        return cls(mean - shrinkage * deviations, _compute_pooled_std(variances, shrinkage), shrinkage)

    @property
    def relative_error_variance(self) -> float:
        """The error variance of `mean` relative to the sample mean's. The last term is the shrinkage's own error."""
        return 1 - self.shrinkage + 2 * self.shrinkage**2 / len(self.mean)


@dataclass(frozen=True)
class NullDistribution:
    peaks: np.ndarray
    """(replicates, periods, scales) the square root of the maximum chi-square in each period of healthy traffic."""

    @classmethod
    def from_bootstrap(
        cls, signal: np.ndarray, moments: SignalMoments, rng: np.random.Generator, *, one_sided: bool
    ) -> Self:
        """`signal` (n, m) is that of the baseline rows."""
        row_count, dimension = signal.shape
        squared_signal = signal**2
        population_mean = signal.mean(0)
        period_count = WARM_UP_PERIOD_COUNT + PERIOD_COUNT
        task_count = np.clip(SIMULATED_DIMENSIONS // dimension, MIN_REPLICATES, MAX_REPLICATES) // REPLICATES_PER_TASK
        peaks = np.empty((task_count, REPLICATES_PER_TASK, period_count, len(TIME_SCALES)))
        task_rngs = rng.spawn(task_count)

        def run_replicates(task: int) -> None:
            resamples = task_rngs[task].integers(row_count, size=(REPLICATES_PER_TASK, row_count))
            streams = task_rngs[task].integers(row_count, size=(REPLICATES_PER_TASK, period_count, PERIOD_ROWS))
            weights = np.array([np.bincount(rows, minlength=row_count) for rows in resamples], np.float32) / row_count
            means = weights @ signal
            stds = _compute_pooled_std((weights @ squared_signal - means**2).clip(min=0), moments.shrinkage)
            means = population_mean + moments.relative_error_variance**0.5 * (means - population_mean)
            for replicate, stream in enumerate(streams):
                peaks[task, replicate] = _simulate_stream(signal, means[replicate], stds[replicate], one_sided, stream)

        run_in_parallel(run_replicates, range(task_count), get_thread_count())
        return cls(np.sqrt(np.concatenate(peaks)[:, WARM_UP_PERIOD_COUNT:]))

    def compute_alarm_levels(self, rows_between_alarms: float) -> np.ndarray:
        """Return (scales,) levels, in the units of `peaks`, that are equally rare and jointly give this alarm rate."""
        tail_start, tail_scale = _fit_exponential_tail(self.peaks.reshape(-1, len(TIME_SCALES)))
        joint_peaks = ((self.peaks - tail_start) / tail_scale).max(2)
        # An excursion that spans several periods counts once, at its maximum.
        previous, current, following = joint_peaks[:, :-2], joint_peaks[:, 1:-1], joint_peaks[:, 2:]
        local_maxima = np.where(current >= np.maximum(previous, following), current, joint_peaks.min()).ravel()
        alarms_per_period = PERIOD_ROWS / rows_between_alarms
        if alarms_per_period < TAIL_FRACTION:
            joint_start, joint_scale = _fit_exponential_tail(local_maxima)
            joint_level = joint_start + joint_scale * np.log(TAIL_FRACTION / alarms_per_period)
        else:
            joint_level = np.quantile(local_maxima, 1 - alarms_per_period)
        return np.maximum(tail_start + tail_scale * joint_level, 1e-3)


@jit
def _simulate_stream(signal: Matrix, mean: Vector, std: Vector, one_sided: bool, stream: IntMatrix) -> np.ndarray:
    """`stream` (periods, rows) indexes `signal`. Returns (periods, scales) the maximum chi-squares."""
    means = np.zeros((len(TIME_SCALES), len(mean)), np.float32)
    standardized = np.empty(len(mean), np.float32)
    peaks = np.zeros((len(stream), len(TIME_SCALES)), np.float32)
    for period in range(len(stream)):
        for row in stream[period]:
            write_standardized(signal[row], mean, std, standardized)
            for scale in range(len(TIME_SCALES)):
                chi_square = update_ewma(standardized, one_sided, means[scale], TIME_SCALES[scale])
                peaks[period, scale] = max(peaks[period, scale], chi_square)
    return peaks


def _compute_pooled_std(variances: np.ndarray, shrinkage: float) -> np.ndarray:
    own_weight = (1 - VARIANCE_POOLING) * (1 - shrinkage)
    return np.sqrt(own_weight * variances + (1 - own_weight) * variances.mean(-1, keepdims=True) + 1e-6)


def _fit_exponential_tail(peaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start of the tail along the first axis, and the mean excess over it."""
    start = np.quantile(peaks, 1 - TAIL_FRACTION, axis=0)
    return start, (peaks - start).clip(min=0).mean(0) / TAIL_FRACTION + 1e-6
