"""Comparing sources with each other, which distinguishes one broken source from a shift in all of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relgraph.core.divergence import compute_global_divergence, compute_mean_divergences
from relgraph.core.drift.baseline import Baseline
from relgraph.core.drift.ewma import TIME_SCALES
from relgraph.core.drift.monitor import Monitor


@dataclass(frozen=True)
class SourceDivergences:
    from_calibration: np.ndarray
    """(s,)."""
    from_others: np.ndarray
    """(s,) the median over the other sources, or NaN if there are none."""
    total: float


def get_signal_means(monitor: Monitor, default: Baseline) -> np.ndarray:
    """Return a source's slowest EWMAs, standardized by the `default` baseline so that sources are comparable.

    Labels are excluded, since not every source has them.
    """
    return np.concatenate(
        [
            (detector.baseline.mean + detector.baseline.std * detector.means[-1] - shift.mean) / shift.std
            for shift, detector in zip(default.shifts, monitor.shift_detectors, strict=False)
            if not detector.uses_labels
        ]
    )


def compare_sources(signal_means: Sequence[np.ndarray]) -> SourceDivergences:
    """Takes the result of `get_signal_means` for each source."""
    if not signal_means:
        return SourceDivergences(np.empty(0), np.empty(0), 0.0)
    means = np.array([np.zeros_like(signal_means[0]), *signal_means], np.float64)  # The calibration rows come first.
    ewma_variance = 1 / (2 * TIME_SCALES[-1] - 1)
    sampling_noise = np.r_[0, np.full(len(signal_means), means.shape[1] * ewma_variance)]
    divergences = compute_mean_divergences(means, sampling_noise)
    pairwise = divergences[1:, 1:]
    from_others = np.median(np.sort(pairwise)[:, 1:], 1) if len(signal_means) > 1 else np.array([np.nan])
    return SourceDivergences(divergences[0, 1:], from_others, compute_global_divergence(pairwise))
