"""Robust scaling and imputation for columns that have arbitrary units, or are constant, sparse or incomplete."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from relgraph.core.rows import get_invalid_row_limit
from relgraph.core.runtime.arrays import map_blocks

MAX_SAMPLE_ROWS = 20_000
COLUMNS_PER_TASK = 16
TRIMMED_FRACTION = 0.001
"""This fraction of a column's values at each end, and at least one value, is outside its training range."""
MIN_ROWS_TO_TRIM = 20
RANGE_MARGIN = 0.1
"""In units of the scale. Many values can be exactly at a bound, such as zeros after a ReLU, and noise crosses it."""
MIN_RELATIVE_SCALE = 1e-6
"""A column whose scale is below this fraction of its median varies only by rounding error."""
MIN_SCALE = 1e-20
MIN_MISSING_COUNT, MIN_MISSING_FRACTION = 3, 0.005
"""If a column has fewer missing values than this, their rows are treated as invalid instead of being imputed."""


@dataclass(frozen=True)
class FeatureScaler:
    """Each array is (d,) float32."""

    low: np.ndarray
    high: np.ndarray
    """The training range. Fitting clips values to it, so that one extreme value cannot dominate its column."""
    factors: np.ndarray
    """1 / scale, which removes the column's unit. It is 0 for a constant column, which is thereby ignored."""

    @classmethod
    def fit(cls, features: np.ndarray) -> Self:
        sample = _sample_rows(features)
        blocks = map_blocks(lambda columns: _fit_columns(sample[:, columns]), sample.shape[1], COLUMNS_PER_TASK)
        return cls(*np.hstack(blocks))

    def clip_features(self, features: np.ndarray) -> np.ndarray:
        return features.clip(self.low, self.high)


def _fit_columns(columns: np.ndarray) -> np.ndarray:
    """Return (3, columns): the fields of `FeatureScaler`."""
    sorted_columns = np.sort(columns.T.copy())
    row_count = len(columns)
    trimmed_count = max(1, int(TRIMMED_FRACTION * row_count)) if row_count >= MIN_ROWS_TO_TRIM else 0
    low = sorted_columns[:, trimmed_count]
    median = sorted_columns[:, row_count // 2]
    high = sorted_columns[:, -1 - trimmed_count]
    # The scale is the RMS deviation of only those rows that differ from the median. A rare binary flag then counts as
    # one unit when it is set, where dividing by its standard deviation would make it dozens.
    deviations = sorted_columns.clip(low[:, None], high[:, None]) - median[:, None]
    deviating_counts = np.count_nonzero(deviations, 1).clip(min=1)
    scale = np.sqrt(np.square(deviations, dtype=np.float64).sum(1) / deviating_counts)
    is_varying = scale > np.maximum(MIN_RELATIVE_SCALE * abs(median), MIN_SCALE)
    factors = is_varying / scale.clip(min=MIN_SCALE)
    return np.array([low - RANGE_MARGIN * scale, high + RANGE_MARGIN * scale, factors], np.float32)


def fit_imputation_values(features: np.ndarray) -> np.ndarray | None:
    """Return (d,) the median of each column that has missing values and NaN elsewhere, or None if none has any."""

    def count_missing(block: slice) -> tuple[np.ndarray, int]:
        is_missing = np.isnan(features[block])
        incomplete_rows = is_missing[is_missing.any(1) & ~is_missing.all(1)] if is_missing.any() else is_missing[:0]
        return incomplete_rows.sum(0), len(incomplete_rows)

    column_counts, row_counts = zip(*map_blocks(count_missing, len(features)), strict=True)
    is_widespread = sum(row_counts) > get_invalid_row_limit(len(features))
    min_count = 1 if is_widespread else max(MIN_MISSING_COUNT, MIN_MISSING_FRACTION * len(features))
    is_imputed = np.sum(column_counts, 0) >= min_count
    if not is_imputed.any():
        return None
    imputation_values = np.full(features.shape[1], np.nan, np.float32)
    observed_values = np.ma.masked_invalid(_sample_rows(features)[:, is_imputed])
    imputation_values[is_imputed] = np.ma.median(observed_values, 0).filled(0)
    return imputation_values


def impute_missing_values(features: np.ndarray, imputation_values: np.ndarray | None) -> np.ndarray:
    """Replace NaN in the columns that have an imputation value. A row that is entirely NaN is left unchanged."""
    if imputation_values is None:
        return features
    is_missing = np.isnan(features)
    return np.where(is_missing & ~is_missing.all(1, keepdims=True), imputation_values, features)


def _sample_rows(features: np.ndarray) -> np.ndarray:
    if len(features) <= MAX_SAMPLE_ROWS:
        return features
    return features[np.sort(np.random.default_rng(0).choice(len(features), MAX_SAMPLE_ROWS, replace=False))]
