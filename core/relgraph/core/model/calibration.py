"""The calibration rows, and everything that is derived from their scores. `fitting.calibration` computes it."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from relgraph.core.drift.baseline import Baseline
from relgraph.core.drift.columns import ColumnProfile
from relgraph.core.model.noise import NoiseModel
from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import concatenate_rows, select_rows
from relgraph.core.scores.error import ErrorModel
from relgraph.core.scores.outlier import OOD_P_VALUE


@dataclass(frozen=True)
class CalibrationSet:
    """The user's input to calibration. A store keeps it, so that it can be recalibrated."""

    rows: Rows
    sources: np.ndarray
    """(n,) `str` objects, empty where the source is unknown."""
    ids: np.ndarray
    """(n,) `str` objects, empty where there is no id. They allow a row to be erased."""
    is_held_out: np.ndarray
    """(n,) bool: the rows that were split from the training data, whose ids they therefore belong to."""
    is_confirmed: np.ndarray
    """(n,) bool: the rows whose label a person has reviewed."""
    false_alarm_rows: int
    """The target mean number of healthy rows between two false drift alerts."""

    def select_rows(self, index: np.ndarray) -> Self:
        return select_rows(self, index)

    def append_rows(self, other: Self) -> Self:
        return concatenate_rows([self, other])


@dataclass(frozen=True)
class ScoreCalibration:
    """Converts row statistics to p-values and probabilities. An audit derives it from the training rows."""

    outlier_scores: np.ndarray
    """Those of in-distribution rows, ascending."""
    noise_model: NoiseModel
    confident_margins: np.ndarray
    """(C,) the class margin from which a row's class counts as certain."""
    error_model: ErrorModel | None = None
    """None if too few of the rows were labelled."""

    @property
    def ood_threshold(self) -> float:
        """The outlier score above which a row is treated as out of distribution."""
        return float(self.outlier_scores[math.ceil((1 - OOD_P_VALUE) * len(self.outlier_scores)) - 1])


@dataclass(frozen=True)
class Calibration:
    calibration_set: CalibrationSet
    method: str
    """The version of the scoring method. The p-values are valid only for rows that are scored with the same one."""
    scores: ScoreCalibration
    column_profile: ColumnProfile
    baseline: Baseline
    """The drift baseline of every source that has none in `source_baselines`."""
    source_baselines: dict[str, Baseline]
