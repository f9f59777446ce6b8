"""The detector of pipeline faults: invalid rows, unknown labels, and one sample that is sent again and again.

The other detectors skip these rows, so this one takes every row that a source sends, except for retries. It needs no
warm-up.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.drift.alerts import DriftKind
from relgraph.core.drift.deduplication import SKETCH_DIMENSION
from relgraph.core.drift.detector import BatchDetector, BatchTotals, ChiSquare, Finding
from relgraph.core.drift.observations import Observations, RecentRows, Traffic
from relgraph.core.rows import FIRST_INVALID_STATUS, MAX_INVALID_FRACTION, Status, get_invalid_row_limit
from relgraph.core.runtime.jit import IntVector, Matrix, MutableIntVector, MutableMatrix, jit

FAULT_KINDS = (DriftKind.INVALID, DriftKind.UNKNOWN_LABELS, DriftKind.REPEATS)
INVALID_COUNT, UNKNOWN_COUNT, LABELLED_COUNT, FIRST_MATCH_COUNT = range(4)
"""The elements of `FaultState.counts`. One count for each candidate follows."""
FAULT_BLOCK_ROWS = 256
TOLERANCES = {DriftKind.INVALID: MAX_INVALID_FRACTION, DriftKind.UNKNOWN_LABELS: 0.05, DriftKind.REPEATS: 0.2}
"""The fraction of rows by which a source may exceed its baseline."""
PERSISTENCE_BLOCKS = {DriftKind.INVALID: 2, DriftKind.UNKNOWN_LABELS: 2, DriftKind.REPEATS: 4}
"""A video clip has tens of frames, and a frozen feed thousands."""
HISTORY_BLOCKS = 4
CLEAR_BLOCKS, CLEAR_FRACTION = 2, 0.6
STANDARD_ERROR_COUNT = 3
MIN_LABELLED_ROWS = 100
"""Unknown labels count as a fraction of at least this many labelled rows, so that a few typos do not page."""
CANDIDATE_COUNT = 16
MIN_BATCH_REPEATS = 500
"""In a batch, fewer near-duplicates of one sample may be a clip."""
MIN_BATCH_ROWS, MAX_BATCH_COPY_FRACTION = 20, 0.5
"""A batch of at least this many rows is degraded if most are exact copies of each other."""


def _create_candidates() -> np.ndarray:
    """One sketch per column, so that a row is compared with all of them in one vector operation."""
    return np.full((SKETCH_DIMENSION, CANDIDATE_COUNT), np.nan, np.float32)


@dataclass
class FaultState:
    """Each block's rows are compared with a few candidates for the most frequent sample.

    The first candidate is the most frequent one so far. The others are the last rows of the previous block.
    """

    rows_in_block: int = 0
    counts: np.ndarray = field(default_factory=lambda: np.zeros(FIRST_MATCH_COUNT + CANDIDATE_COUNT, np.int64))
    candidates: np.ndarray = field(default_factory=_create_candidates)
    next_candidates: np.ndarray = field(default_factory=_create_candidates)
    fractions: np.ndarray = field(default_factory=lambda: np.zeros((len(FAULT_KINDS), HISTORY_BLOCKS), np.float32))
    """Of each kind in the latest complete blocks, oldest first."""
    start_rows: np.ndarray = field(default_factory=lambda: np.zeros(HISTORY_BLOCKS, np.int64))
    start_times: np.ndarray = field(default_factory=lambda: np.zeros(HISTORY_BLOCKS))
    """These two are of the first row of the latest blocks, including the current one."""
    is_degraded: np.ndarray = field(default_factory=lambda: np.zeros(len(FAULT_KINDS), bool))

    def count_rows(self, rows: Traffic, duplicate_radius: float, now: float) -> bool:
        """The rows must not extend past the end of the current block. Returns whether they complete it."""
        if not self.rows_in_block:
            self.start_rows = np.append(self.start_rows[1:], rows.row_numbers[0])
            self.start_times = np.append(self.start_times[1:], now)
        arrays = self.candidates, self.next_candidates, self.counts
        _count_rows(rows.statuses, rows.observations, rows.sketches, duplicate_radius, self.rows_in_block, *arrays)
        self.rows_in_block = (self.rows_in_block + len(rows)) % FAULT_BLOCK_ROWS
        if not self.rows_in_block:
            self._complete_block()
        return not self.rows_in_block

    def erase_candidates(self) -> None:
        self.candidates, self.next_candidates = _create_candidates(), _create_candidates()

    def _complete_block(self) -> None:
        match_counts = self.counts[FIRST_MATCH_COUNT:]
        # Candidates that are near-duplicates of each other have almost equal counts, and must not take turns.
        best = int(match_counts.argmax()) if match_counts.max() > 2 * match_counts[0] else 0
        if best:
            self.fractions[FAULT_KINDS.index(DriftKind.REPEATS)] = 0
        block_fractions = [
            self.counts[INVALID_COUNT] / FAULT_BLOCK_ROWS,
            self.counts[UNKNOWN_COUNT] / max(self.counts[LABELLED_COUNT], MIN_LABELLED_ROWS),
            match_counts[best] / FAULT_BLOCK_ROWS,
        ]
        self.fractions = np.column_stack([self.fractions[:, 1:], block_fractions]).astype(np.float32)
        self.next_candidates[:, 0] = self.candidates[:, best]
        self.candidates, self.next_candidates = self.next_candidates, _create_candidates()
        self.counts.fill(0)


@jit
def _count_rows(
    statuses: IntVector,
    observations: Observations,
    sketches: Matrix,
    duplicate_radius: float,
    first_position: int,
    candidates: Matrix,
    next_candidates: MutableMatrix,
    counts: MutableIntVector,
) -> None:
    squared_distances = np.empty(CANDIDATE_COUNT, np.float32)
    for row, status in enumerate(statuses):
        if status >= FIRST_INVALID_STATUS:
            counts[INVALID_COUNT] += 1
            continue
        counts[UNKNOWN_COUNT] += status == Status.UNKNOWN_LABEL
        counts[LABELLED_COUNT] += status == Status.UNKNOWN_LABEL or observations[row].label != UNLABELLED
        squared_distances.fill(0)
        for k in range(SKETCH_DIMENSION):
            value = sketches[row, k]
            for candidate in range(candidates.shape[1]):
                squared_distances[candidate] += np.square(candidates[k, candidate] - value)
        for candidate in range(CANDIDATE_COUNT):
            counts[FIRST_MATCH_COUNT + candidate] += squared_distances[candidate] <= duplicate_radius**2
        slot = FAULT_BLOCK_ROWS - 1 - (first_position + row)
        if slot < CANDIDATE_COUNT:
            next_candidates[:, slot] = sketches[row]


class FaultDetector(BatchDetector):
    """Tests one kind of fault. All three share a state, which the monitor passes the rows to."""

    def __init__(self, kind: DriftKind, baseline_fractions: np.ndarray, state: FaultState) -> None:
        self.kind = kind
        self._index = FAULT_KINDS.index(kind)
        self._state = state
        self._baseline = float(baseline_fractions[self._index])
        noise = STANDARD_ERROR_COUNT * math.sqrt(self._baseline * (1 - self._baseline) / FAULT_BLOCK_ROWS)
        self._threshold = TOLERANCES[kind] + noise

    def update_state(self, rows: Traffic, recent: RecentRows) -> bool:
        """Call this when the state has completed a block."""
        excess = (self._state.fractions[self._index] - self._baseline).tolist()
        was_degraded = bool(self._state.is_degraded[self._index])
        if was_degraded:
            is_degraded = max(excess[-CLEAR_BLOCKS:]) > CLEAR_FRACTION * self._threshold
        else:
            is_degraded = min(excess[-PERSISTENCE_BLOCKS[self.kind] :]) > self._threshold
        self._state.is_degraded[self._index] = is_degraded
        return is_degraded != was_degraded

    def reset_state(self) -> None:
        self._state.is_degraded[self._index] = False

    def get_finding(self) -> Finding:
        return Finding(self.kind, is_degraded=bool(self._state.is_degraded[self._index]))

    def get_onset(self) -> tuple[int, float]:
        """Return the row number and the time at which a degradation that has just been detected began."""
        block = -PERSISTENCE_BLOCKS[self.kind]
        return int(self._state.start_rows[block]), float(self._state.start_times[block])

    def compute_statistic(self) -> ChiSquare:
        excess = max(float(self._state.fractions[self._index, -CLEAR_BLOCKS:].max()) - self._baseline, 0)
        return ChiSquare((excess / self._threshold) ** 2, 1)

    def attribute_change(self, rows: Observations) -> None:
        """The recent rows do not include those that have a fault."""

    def evaluate_batch(self, totals: BatchTotals) -> Finding:
        faults = totals.faults
        if self.kind == DriftKind.INVALID:
            expected_count = self._baseline * faults.row_count
            is_degraded = faults.invalid_count > expected_count + get_invalid_row_limit(faults.row_count)
        elif self.kind == DriftKind.UNKNOWN_LABELS:
            fraction = faults.unknown_label_count / max(faults.labelled_count, MIN_LABELLED_ROWS)
            is_degraded = fraction > self._baseline + self._threshold
        else:
            max_count = max(MIN_BATCH_REPEATS, (self._baseline + self._threshold) * faults.row_count)
            max_copy_count = max(MAX_BATCH_COPY_FRACTION, self._baseline + self._threshold) * faults.row_count
            is_mostly_copies = faults.row_count >= MIN_BATCH_ROWS and faults.copy_count > max_copy_count
            is_degraded = faults.largest_group_size > max_count or is_mostly_copies
        return Finding(self.kind, is_degraded=is_degraded)
