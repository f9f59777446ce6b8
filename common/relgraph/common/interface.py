"""The interface that `relgraph.client.Client` and the in-process `relgraph.service.Scorer` both implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, Unpack

from relgraph.common.reports import DriftAlert, DriftReport, StoreInfo
from relgraph.common.requests import DEFAULT_ALPHA, AssessmentRequestSequence, Batch, RequestSequence, ScoreOptions
from relgraph.common.results import Scores


class ScoringInterface(ABC):
    """Instances are thread-safe, and are context managers that call `close` on exit."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def score(
        self,
        features: Any,
        probs: Any = None,
        labels: Any = None,
        ids: Any = None,
        source: str = "default",
        conflicts: int = 0,
        alpha: float = DEFAULT_ALPHA,
        observe: bool = True,
        model_id: str | None = None,
        *,
        logits: Any = None,
        timeout: float | None = None,
    ) -> Scores:
        """Score any number of rows, passed as arrays, tensors, sparse matrices, tables or lists.

        features: (n, d), or (d,) for one row. The columns of a table are matched by name, as are those of `probs`.
        probs, logits: (n, C). Pass one of them, or neither if the store has a head.
        labels: (n,) class numbers or names. None, NaN and "" mean unlabelled, as do -1 and -100 if not classes.
        ids: (n,) row identifiers for alerts. The default is each row's sequence number in its source.
        source: the source whose drift statistics the rows update, unless `observe` is false.
        conflicts: the maximum number of conflicting training rows to return for each row.
        alpha: the false-positive rate of `is_outlier` on in-distribution rows.
        model_id: if set, the call is rejected unless the store was built for this model.
        timeout: seconds for the whole call.
        """
        requests = RequestSequence(
            features, probs, labels, ids, source, conflicts, alpha, observe, model_id, logits=logits
        )
        return self._score_requests(requests, timeout)

    def assess(
        self,
        features: Any,
        probs: Any = None,
        labels: Any = None,
        ids: Any = None,
        sources: Any = None,
        *,
        logits: Any = None,
        timeout: float | None = None,
        progress: Callable[[float], object] | None = None,
        **options: Unpack[ScoreOptions],
    ) -> Scores:
        """Score a batch, such as a vendor's file, and test it as a whole for degradation. See `Scores.summaries`.

        sources: (n,) the source of each row, by which the summaries are grouped. The default is `source` for all rows.
        progress: called periodically with the fraction of the rows that have been sent.
        The other arguments are those of `score`, except that `observe` defaults to false.
        """
        requests = AssessmentRequestSequence(
            features, probs, labels, ids, sources=sources, progress=progress, logits=logits, **options
        )
        return self._score_requests(requests, timeout)

    @abstractmethod
    def stream(
        self, batches: Iterable[Batch], *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Iterator[Scores]:
        """Yield the scores of each batch in order. A batch is a tuple or a dict of `score`'s arguments."""

    @abstractmethod
    def info(self) -> StoreInfo:
        """Return the store's id, sizes and classes."""

    @abstractmethod
    def drift(self) -> list[DriftReport]:
        """Return the status of every source, in one report for each replica that responds."""

    @abstractmethod
    def history(self) -> list[DriftAlert]:
        """Return the most recent alert transitions, oldest first."""

    @abstractmethod
    def watch(self) -> Iterator[DriftAlert]:
        """Yield the alerts that are firing, and then every alert transition as it happens."""

    @abstractmethod
    def accept(self, source: str) -> dict[str, int]:
        """Make a source's recent traffic its baseline. Return the baseline's row count on each replica that has it."""

    @abstractmethod
    def forget(self, source: str) -> list[str]:
        """Delete the recent rows, alerts and accepted baseline of a source. `*` matches any text, as in "cam-*".

        Return the replicas that had a matching source.
        """

    @abstractmethod
    def reload(self, *, force: bool = False) -> list[StoreInfo]:
        """Make each replica reload its store directory. Different features, classes or `model_id` need `force`."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _score_requests(self, requests: RequestSequence, timeout: float | None) -> Scores: ...
