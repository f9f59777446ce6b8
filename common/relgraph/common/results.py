"""Scoring results: the reply to one request, and the `Scores` of a whole call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from relgraph.common.reports import DriftAlert, SourceSummary


class Conflict(NamedTuple):
    """A training row that is similar to the scored row but has a different label."""

    id: str
    label: int | str
    relation: float
    """From -1, for an identical row, up to 0."""


class Conflicts(NamedTuple):
    """The conflicts of all rows of a request, concatenated in row order."""

    counts: Sequence[int]
    """For each scored row, its number of entries in the other fields."""
    ids: Sequence[str]
    labels: Sequence[int] | Sequence[str]
    relations: Sequence[float]


@dataclass(slots=True)
class Reply:
    """The transport-independent result of one request. The proto's `ScoreResponse` documents the fields."""

    row_count: int
    columns: Mapping[str, np.ndarray]
    conflicts: Conflicts | None
    alerts: list[DriftAlert]
    store_id: str
    unwatched: bool = False
    summaries: Sequence[SourceSummary] = ()
    revision: int = 0
    replica: str = ""


@dataclass(frozen=True, repr=False, eq=False)
class Scores:
    """The result of a call. Each result column, such as `is_outlier` or `label_score`, is an attribute.

    A column is an (n,) numpy array, in the order of the input rows. docs/scores.md defines the columns.
    """

    replies: Sequence[Reply]

    def __len__(self) -> int:
        return sum(reply.row_count for reply in self.replies)

    def __repr__(self) -> str:
        flag_counts = f"{self.is_outlier.sum()} outliers, {self.is_label_error.sum()} label errors"
        return f"<Scores of {len(self)} rows: {flag_counts}, {len(self.alerts)} alerts>"

    def __getattr__(self, name: str) -> np.ndarray:
        try:
            # `self.replies` would recurse here on the empty instance that copy and pickle create.
            chunks = [reply.columns[name] for reply in vars(self)["replies"]]
        except KeyError:
            raise AttributeError(f"Scores has no column or attribute {name!r}") from None
        column = np.concatenate(chunks)
        vars(self)[name] = column  # Caches it, bypassing the frozen dataclass's __setattr__.
        return column

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self.replies[0].columns})

    @cached_property
    def conflicts(self) -> list[list[Conflict]]:
        """Each row's conflicts, the most negative relation first."""
        return [row_conflicts for reply in self.replies for row_conflicts in _split_conflicts(reply)]

    @property
    def alerts(self) -> list[DriftAlert]:
        """The alert transitions that these rows caused, in order."""
        return [alert for reply in self.replies for alert in reply.alerts]

    @property
    def unwatched(self) -> bool:
        """Whether drift tracking skipped any rows, because the server had reached its maximum number of sources."""
        return any(reply.unwatched for reply in self.replies)

    @property
    def summaries(self) -> list[SourceSummary]:
        """After `assess`, the summary of each source."""
        return list(self.replies[-1].summaries)

    @property
    def store_ids(self) -> list[str]:
        """The id of the store that scored the rows, or several ids if it was reloaded during the call."""
        return list(dict.fromkeys(reply.store_id for reply in self.replies))

    @property
    def revisions(self) -> list[int]:
        """For each of `store_ids`, the number of updates to that store since it was indexed."""
        revision_by_store_id = {reply.store_id: reply.revision for reply in self.replies}
        return list(revision_by_store_id.values())

    def columns(self) -> dict[str, np.ndarray]:
        """Return all columns by name, in the form that `pandas.DataFrame` and `pyarrow.table` accept."""
        return {name: getattr(self, name) for name in self.replies[0].columns}

    def table(self) -> np.ndarray:
        """Return an (n,) structured array, which can be filtered, sorted or converted to a data frame."""
        columns = self.columns()
        fields = [(name, column.dtype) for name, column in columns.items()]
        return np.asarray(np.rec.fromarrays(list(columns.values()), fields))

    def records(self) -> list[dict[str, Any]]:
        """Return a JSON-serialisable dict for each row, including its `conflicts` if they were requested.

        NaN and infinity become None, since JSON cannot represent them.
        """
        columns = {name: _to_json_values(column) for name, column in self.columns().items()}
        if self.replies[0].conflicts is not None:
            columns["conflicts"] = [[conflict._asdict() for conflict in row] for row in self.conflicts]
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]


def _to_json_values(column: np.ndarray) -> list[Any]:
    if column.dtype.kind == "f":
        column = np.where(np.isfinite(column), column, np.array(None))
    return column.tolist()


def _split_conflicts(reply: Reply) -> Iterator[list[Conflict]]:
    """Yield the conflicts of each row of `reply`."""
    conflicts = reply.conflicts or Conflicts(counts=[0] * reply.row_count, ids=[], labels=[], relations=[])
    entries = map(Conflict, conflicts.ids, conflicts.labels, conflicts.relations, strict=True)
    for conflict_count in conflicts.counts:
        yield list(islice(entries, conflict_count))
