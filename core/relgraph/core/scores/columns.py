"""The table of result columns.

A new column needs an entry here, a formula in this package, a line in `scoring.compute_scores`, and a field of the same
name in the proto's `ScoreResponse`. The server, the clients, `Scorer` and the output tables are derived from those.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from relgraph.core.classes import UNLABELLED, Classes
from relgraph.core.rows import STATUS_NAMES
from relgraph.core.runtime.jit import create_record_array_type


@dataclass(frozen=True)
class ColumnSpec:
    dtype: type
    invalid_value: float | None
    """The value for a row that cannot be scored, chosen so that it fails closed. None keeps the computed value."""
    content: Literal["value", "status", "class", "row"] = "value"
    """Statuses, classes and training rows are integers internally, and are shown to users by name."""
    audit_index: int | None = None
    """The column's index in the output of `audit`, if it appears there."""


COLUMNS = {
    "status": ColumnSpec(np.int64, None, "status", audit_index=0),
    "outlier_score": ColumnSpec(np.float32, np.inf, audit_index=4),
    "outlier_p": ColumnSpec(np.float64, 0),
    "is_outlier": ColumnSpec(bool, True),
    "label_score": ColumnSpec(np.float64, np.nan, audit_index=1),
    "is_label_error": ColumnSpec(bool, False, audit_index=2),
    "suggested_label": ColumnSpec(np.int64, UNLABELLED, "class", audit_index=3),
    "relation_outlier": ColumnSpec(np.float32, np.inf, audit_index=6),
    "cut_score": ColumnSpec(np.float32, np.nan, audit_index=5),
    "duplicate_of": ColumnSpec(np.int64, -1, "row", audit_index=7),
    "error_score": ColumnSpec(np.float64, np.nan),
}
AUDIT_COLUMNS = sorted(
    (name for name, column in COLUMNS.items() if column.audit_index is not None),
    key=lambda name: COLUMNS[name].audit_index or 0,
)
SCORE_DTYPE = np.dtype([(name, column.dtype) for name, column in COLUMNS.items()], align=True)

ScoreColumns = Annotated[np.ndarray, create_record_array_type(SCORE_DTYPE)]
"""(n,) records with a field for each column."""


class NamedColumns(Mapping[str, np.ndarray]):
    """A view of the scores by column, in which statuses, classes and training rows have the user's names."""

    def __init__(self, scores: ScoreColumns, classes: Classes, ids_or_blank: np.ndarray) -> None:
        self._scores = scores
        self._names_by_content = {"status": STATUS_NAMES, "class": classes.labels_or_blank, "row": ids_or_blank}

    def __getitem__(self, name: str) -> np.ndarray:
        content = COLUMNS[name].content
        values = self._scores[name]
        return values.copy() if content == "value" else self._names_by_content[content].take(values)

    def __iter__(self) -> Iterator[str]:
        return iter(COLUMNS)

    def __len__(self) -> int:
        return len(COLUMNS)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the columns, and not the ids of all training rows."""
        return dict, (dict(self),)


def fill_invalid_rows(scores: ScoreColumns, is_invalid: np.ndarray) -> None:
    """Overwrite the scores of invalid rows with each column's `invalid_value`."""
    for name, column in COLUMNS.items():
        if column.invalid_value is not None:
            scores[name][is_invalid] = column.invalid_value
