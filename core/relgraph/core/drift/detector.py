"""The interface of a drift detector, and the rule that combines the detectors' findings for streams and batches."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from relgraph.core.drift.alerts import DriftKind
from relgraph.core.drift.metrics import Metric
from relgraph.core.drift.observations import Observations, RecentRows, Traffic

MAX_REPORTED_CLASSES = 5
MAX_REPORTED_ROWS = 10
MIN_CLASS_CONTRIBUTION = 0.3
"""A class is reported if it contributes at least this fraction of what the top class does."""


class Finding(NamedTuple):
    """The state of one detector."""

    kind: DriftKind
    uses_labels: bool = False
    is_shifted: bool = False
    """The distribution has changed. This fires an alert, as information."""
    is_degraded: bool = False
    """The change is harmful and persistent. This makes the alert sustained, which pages."""
    indicates_input_shift: bool = False
    """The inputs have changed enough to explain why correct labels would disagree with the classifier."""


class ChiSquare(NamedTuple):
    statistic: float
    threshold: float


class Attribution(NamedTuple):
    """The evidence for a finding. Indices refer to the observations that were passed to `attribute_change`."""

    onset_index: int
    classes: list[int]
    top_indices: np.ndarray


@dataclass
class FaultTotals:
    """Counts over all rows of a batch, including those that the other detectors skip."""

    row_count: int = 0
    invalid_count: int = 0
    labelled_count: int = 0
    unknown_label_count: int = 0
    largest_group_size: int = 0
    """The rows that are near-duplicates of the most frequent sample."""
    copy_count: int = 0
    """The rows that equal an earlier one."""


@dataclass
class BatchTotals:
    """The sufficient statistics of a whole batch."""

    column_sums: np.ndarray
    """Over all rows; see `ColumnProfile.sum_columns`."""
    row_count: int = 0
    distinct_row_count: int = 0
    metric_sums: defaultdict[Metric, float] = field(default_factory=lambda: defaultdict(float))
    class_counts: dict[Metric, np.ndarray] = field(default_factory=dict)
    """These two cover the distinct rows that each metric is defined for."""
    faults: FaultTotals = field(default_factory=FaultTotals)


class Detector(ABC):
    """Tests one property of a source's distinct rows against its baseline."""

    kind: DriftKind
    uses_labels = False

    def count_rows_until_transition(self, rows: Traffic) -> int:
        """Return how many of the rows `update_state` can take at once without passing over a change of the finding.

        The monitor already splits rows at block boundaries, so only a detector that tests every row overrides this.
        """
        return len(rows)

    @abstractmethod
    def update_state(self, rows: Traffic, recent: RecentRows) -> bool:
        """Process rows that have just been appended to `recent`. Returns whether the finding may have changed."""

    @abstractmethod
    def reset_state(self) -> None:
        """Discard any detected change."""

    @abstractmethod
    def get_finding(self) -> Finding: ...

    @abstractmethod
    def compute_statistic(self) -> ChiSquare | None:
        """Return None if the detector has no data yet."""

    @abstractmethod
    def attribute_change(self, rows: Observations) -> Attribution | None:
        """Locate the onset in the recent rows, and the classes and rows that contribute most."""


class BatchDetector(Detector):
    """A detector of degradation, which does not depend on row order and so can also test a whole batch."""

    @abstractmethod
    def evaluate_batch(self, totals: BatchTotals) -> Finding: ...


class Diagnosis(NamedTuple):
    shifted_kinds: set[DriftKind]
    degraded_kinds: set[DriftKind]
    inputs_shifted: bool
    """Whether the inputs have changed in a way that the class mix does not explain."""


def combine_findings(findings: Sequence[Finding]) -> Diagnosis:
    """Labels that disagree with the classifier are attributed to the labellers only if the inputs are unchanged."""
    shifted_kinds = {finding.kind for finding in findings if finding.is_shifted}

    def is_explained_by_class_mix(finding: Finding) -> bool:
        return finding.kind == DriftKind.FEATURES and not finding.is_degraded and DriftKind.CLASS_MIX in shifted_kinds

    inputs_shifted = any(
        finding.indicates_input_shift and not is_explained_by_class_mix(finding) for finding in findings
    )
    degraded_kinds = set()
    for finding in findings:
        if not finding.is_degraded:
            continue
        if finding.uses_labels and inputs_shifted:
            degraded_kinds.add(DriftKind.ACCURACY)
        elif not finding.uses_labels or finding.kind == DriftKind.LABELS:
            degraded_kinds.add(finding.kind)
    return Diagnosis(shifted_kinds, degraded_kinds, inputs_shifted)


def attribute_contributions(indices: np.ndarray, contributions: np.ndarray, classes: np.ndarray) -> Attribution:
    """Attribute a change to the observations at `indices`, given each one's contribution to the test statistic."""
    # The maximum-likelihood onset of a mean shift maximizes the standardized sum of all later values.
    standardized_tail_sums = contributions[::-1].cumsum() / np.sqrt(np.arange(1, len(contributions) + 1))
    onset = len(contributions) - 1 - int(standardized_tail_sums.argmax())
    indices, contributions, classes = indices[onset:], contributions[onset:], classes[onset:]

    class_contributions = np.bincount(classes, contributions)
    top_classes = np.argsort(-class_contributions, kind="stable")[:MAX_REPORTED_CLASSES]
    is_reported = class_contributions[top_classes] > MIN_CLASS_CONTRIBUTION * abs(class_contributions.max())
    top_rows = np.argsort(-contributions, kind="stable")[:MAX_REPORTED_ROWS]
    return Attribution(
        int(indices[0]), top_classes[is_reported].tolist(), indices[top_rows[contributions[top_rows] > 0]]
    )
