"""The input of drift detection: a compact record for each scored row, and a ring buffer of the recent ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Annotated, Self

import numpy as np
from msgspec import Struct

from relgraph.core.classes import UNLABELLED
from relgraph.core.runtime.arrays import allocate_records
from relgraph.core.runtime.jit import Vector, create_record_array_type, jit
from relgraph.core.scores.columns import ScoreColumns
from relgraph.core.scores.outlier import OOD_P_VALUE
from relgraph.core.scores.row_statistics import RESIDUAL_DIMENSION, TOP_CLASS_COUNT, RowStatistics

BLOCK_ROWS = 128
"""Most detectors are evaluated once per block of this many distinct rows."""
RECENT_ROWS = 8 * BLOCK_ROWS
NOT_CONFIDENT = -1
MIN_P_VALUE = 0.005
"""`outlier_p` is clipped to this, so that one extreme row cannot cause an alert."""

OBSERVATION_DTYPE = np.dtype(
    [
        ("top_classes", "<i4", TOP_CLASS_COUNT),
        ("top_probs", "<f4", TOP_CLASS_COUNT),
        ("outlier_p", "<f4"),
        ("label", "<i4"),
        ("label_score", "<f4"),
        ("confident_class", "<i4"),  # The row's class if it is certain without its label, and else `NOT_CONFIDENT`.
        ("error_score", "<f4"),
        ("residuals", "i1", RESIDUAL_DIMENSION),
        ("predicted_class_vote", "<f4"),
    ]
)

Observations = Annotated[np.ndarray, create_record_array_type(OBSERVATION_DTYPE)]
"""(n,) records."""

type IdMatcher = Callable[[Iterable[str]], np.ndarray]
"""Takes n ids, and returns an (n,) mask of those that match."""


def exclude_ids(ids: Sequence[str], match_ids: IdMatcher) -> list[str]:
    return list(compress(ids, ~match_ids(ids)))


def create_observations(statistics: RowStatistics, scores: ScoreColumns, confident_margins: np.ndarray) -> Observations:
    observations = allocate_records(len(statistics), OBSERVATION_DTYPE)
    _write_observations(observations, statistics, scores, confident_margins)
    return observations


@jit
def _write_observations(
    observations: Observations, statistics: RowStatistics, scores: ScoreColumns, confident_margins: Vector
) -> None:
    for i, observation in enumerate(observations):
        row, score = statistics[i], scores[i]
        observation.outlier_p = score.outlier_p
        observation.label_score = score.label_score
        observation.error_score = score.error_score
        observation.predicted_class_vote = row.predicted_class_vote
        observation.label = row.label if row.is_labelled else UNLABELLED
        is_confident = row.class_margin >= confident_margins[row.supported_class] and score.outlier_p > OOD_P_VALUE
        observation.confident_class = row.supported_class if is_confident else NOT_CONFIDENT
        for rank in range(TOP_CLASS_COUNT):
            observation.top_classes[rank] = row.top_classes[rank]
            observation.top_probs[rank] = row.top_probs[rank]
        for k in range(RESIDUAL_DIMENSION):
            observation.residuals[k] = row.residuals[k]


class Traffic(Struct, frozen=True):
    """Rows of one source, in arrival order."""

    statuses: np.ndarray
    """(n,) int64."""
    is_observable: np.ndarray
    """(n,) bool. Only `FaultDetector` takes the other rows."""
    observations: Observations
    sketches: np.ndarray
    """(n, `SKETCH_DIMENSION`), for near-duplicate detection."""
    features: np.ndarray
    row_numbers: np.ndarray
    """(n,) each row's index among all rows that the source has sent."""
    ids: Sequence[str] = ()
    """Empty if the rows have no ids."""

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __getitem__(self, span: slice) -> Self:
        if span.start == 0 and span.stop >= len(self.row_numbers):
            return self
        return self._select_rows(span, self.ids[span])

    def filter_rows(self, mask: np.ndarray) -> Self:
        if np.count_nonzero(mask) == len(mask):
            return self
        return self._select_rows(mask, list(compress(self.ids, mask)))

    def _select_rows(self, index: np.ndarray | slice, ids: Sequence[str]) -> Self:
        arrays = self.statuses, self.is_observable, self.observations, self.sketches, self.features, self.row_numbers
        statuses, is_observable, observations, sketches, features, row_numbers = [array[index] for array in arrays]
        return type(self)(statuses, is_observable, observations, sketches, features, row_numbers, ids)


@dataclass
class RecentRows:
    """A ring buffer of the latest distinct rows. The r-th row is in slot r modulo `RECENT_ROWS`."""

    count: int = 0
    """The number of rows ever appended."""
    observations: np.ndarray = field(default_factory=lambda: np.zeros(RECENT_ROWS, OBSERVATION_DTYPE))
    row_numbers: np.ndarray = field(default_factory=lambda: np.zeros(RECENT_ROWS, np.int64))
    ids: np.ndarray = field(default_factory=lambda: np.full(RECENT_ROWS, "", object))
    times: np.ndarray = field(default_factory=lambda: np.zeros(RECENT_ROWS))

    @property
    def rows_in_block(self) -> int:
        """The number of rows in the unfinished block. It is 0 if a block has just ended."""
        return self.count % BLOCK_ROWS

    def append_rows(self, rows: Traffic, now: float) -> None:
        """The rows must not extend past the end of the current block."""
        start = self.count % RECENT_ROWS
        slots = slice(start, start + len(rows))
        _copy_observations(rows.observations, self.observations[slots])
        self.row_numbers[slots] = rows.row_numbers
        self.ids[slots] = rows.ids or ""
        self.times[slots] = now
        self.count += len(rows)

    def get_current_block(self) -> Observations:
        """Return a view of the block that contains the latest row."""
        row_count = min(self.rows_in_block or BLOCK_ROWS, self.count)
        start = (self.count - row_count) % RECENT_ROWS
        return self.observations[start : start + row_count]

    def get_slots(self) -> np.ndarray:
        """Return the occupied slots, oldest first."""
        return np.arange(max(0, self.count - RECENT_ROWS), self.count) % RECENT_ROWS

    def get_ids(self, slots: np.ndarray) -> list[str]:
        """A row without an id is identified by its row number."""
        return [self.ids[slot] or str(self.row_numbers[slot]) for slot in slots]


@jit
def _copy_observations(source: Observations, destination: Observations) -> None:
    """numpy assigns structured arrays field by field, which is many times slower."""
    for i in range(len(source)):
        destination[i] = source[i]
