"""Transport-independent scoring requests, and the splitting of a call's rows into requests within the size limits."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from copy import replace
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypedDict

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.arrays import FLOAT32, parse_strings
from relgraph.common.inputs.labels import parse_integers, parse_labels
from relgraph.common.inputs.probabilities import parse_probs
from relgraph.common.inputs.tables import Features, FeatureTable, parse_features
from relgraph.v1 import limits

MAX_CHUNK_ROW_COUNT = 4096
MAX_CHUNK_BYTES = 3 << 20
"""Large enough for efficient batching on the server, and under the 4 MB that proxies allow by default."""
ROW_OVERHEAD_BYTES = 16
"""An estimate for a row's label and protobuf framing."""

DEFAULT_ALPHA = 0.01

Batch = Mapping[str, Any] | Sequence[Any]
"""One batch of a stream: the keyword or positional arguments of `score`."""
BATCH_POSITIONAL_NAMES = ("features", "probs", "labels", "ids", "source", "conflicts", "alpha", "observe", "model_id")
BATCH_KEYS = (*BATCH_POSITIONAL_NAMES, "logits")


class ScoreOptions(TypedDict, total=False):
    """The options that apply to all rows of a call. `ScoringInterface.score` documents them."""

    source: str
    conflicts: int
    alpha: float
    observe: bool
    model_id: str | None


class Labels(NamedTuple):
    """The labels of a request, before they are resolved against a store's classes."""

    form: str
    """The field of the proto's `Labels` that holds `values`: numbers, names or columns."""
    values: np.ndarray
    missing: Sequence[int]
    """The indices of the unlabelled rows, whose entries in `values` are ignored."""
    headers: Sequence[str] = ()
    """For one-hot labels, the name of each column, or "" if it has none."""

    def slice_rows(self, start: int, stop: int) -> Self:
        """`missing` must be sorted."""
        missing_rows = self.missing[bisect_left(self.missing, start) : bisect_left(self.missing, stop)]
        return self._replace(values=self.values[start:stop], missing=[row - start for row in missing_rows])


class DeliveryPart(NamedTuple):
    """Marks a request as part of a batch assessment. The proto's message of the same name documents the fields."""

    sources: Sequence[str]
    last: bool


@dataclass(slots=True)
class Request:
    """Rows from one source. The proto's `ScoreRequest` documents the fields."""

    features: Features
    probs: np.ndarray | None = None
    labels: Labels | None = None
    ids: Sequence[str] = ()
    source: str = ""
    conflicts: int = 0
    alpha: float = DEFAULT_ALPHA
    observe: bool = True
    model_id: str = ""
    feature_headers: Sequence[str] = ()
    prob_headers: Sequence[str] = ()
    """Headers are matched on the server, so that the store cannot be reloaded between matching and scoring."""
    delivery: DeliveryPart | None = None

    def slice_rows(self, start: int, stop: int) -> Request:
        return replace(
            self,
            features=self.features[start:stop],
            probs=None if self.probs is None else self.probs[start:stop],
            labels=None if self.labels is None else self.labels.slice_rows(start, stop),
            ids=self.ids[start:stop],
        )


class RequestSequence:
    """The parsed arguments of one `score` call, as a sequence of requests that are each within the size limits.

    Each request is created on access, so a call needs little memory beyond its arrays.
    """

    def __init__(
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
    ) -> None:
        if not isinstance(source, str) and isinstance(source, Collection):
            raise BadRequest(f"source must be one name for all rows of a call, not a {type(source).__name__}")
        try:
            conflicts = int(conflicts)
            alpha = DEFAULT_ALPHA if alpha is None else float(alpha)
            observe = bool(observe)
        except (TypeError, ValueError, OverflowError) as error:
            raise BadRequest(f"conflicts, alpha and observe must each be one number for a call: {error}") from error
        if not 0 <= conflicts <= limits.MAX_CONFLICTS_PER_ROW:
            raise BadRequest(f"conflicts must be from 0 to {limits.MAX_CONFLICTS_PER_ROW}, not {conflicts}")

        parsed_features, feature_headers = parse_features(features, vector_is_row=True)
        self.row_count = len(parsed_features)
        prob_matrix = parse_probs(probs, logits, self.row_count)
        self.unsplit_request = Request(
            features=parsed_features,
            probs=None if prob_matrix is None else prob_matrix.values,
            labels=None if labels is None else _parse_request_labels(labels, self.row_count),
            ids=_parse_row_strings(ids, "ids", self.row_count),
            source="" if source is None else str(source),
            conflicts=conflicts,
            alpha=alpha,
            observe=observe,
            model_id="" if model_id is None else str(model_id),
            feature_headers=feature_headers,
            prob_headers=() if prob_matrix is None else prob_matrix.headers,
        )
        """All rows in one request, which may exceed the size limits."""
        self._chunk_row_count = _compute_chunk_row_count(self.unsplit_request)

    @classmethod
    def from_batch(cls, batch: Batch, options: ScoreOptions) -> Self:
        """Parse one batch of a stream. Its own arguments override the stream's `options`."""
        if isinstance(batch, Mapping):
            batch_arguments = dict(batch)
        elif not isinstance(batch, tuple | list):
            batch_arguments = {"features": batch}
        elif len(batch) <= len(BATCH_POSITIONAL_NAMES):
            batch_arguments = dict(zip(BATCH_POSITIONAL_NAMES, batch, strict=False))
        else:
            raise BadRequest(
                f"a batch of {len(batch)} items is too long for a tuple of arguments; pass a list of rows as (rows,)"
            )
        arguments: dict[str, Any] = {**options, **batch_arguments}
        for key in arguments:
            if key not in BATCH_KEYS:
                raise BadRequest(f"a stream does not accept {key!r}; a batch's keys are {', '.join(BATCH_KEYS)}")
        if "features" not in arguments:
            raise BadRequest("a batch has no features; pass them first in a tuple, or as 'features' in a dict")
        return cls(**arguments)

    def __len__(self) -> int:
        """A call without rows still has one request, so that the server validates its arguments."""
        return max(1, math.ceil(self.row_count / self._chunk_row_count))

    def __getitem__(self, index: int) -> Request:
        if index >= len(self):
            raise IndexError(index)
        start = index * self._chunk_row_count
        return self.unsplit_request.slice_rows(start, start + self._chunk_row_count)


class AssessmentRequestSequence(RequestSequence):
    """The requests of one `assess` call, whose rows are also summarised by source."""

    def __init__(
        self, *arguments: Any, sources: Any, progress: Callable[[float], object] | None, **options: Any
    ) -> None:
        options.setdefault("observe", False)
        super().__init__(*arguments, **options)
        self._sources = _parse_row_strings(sources, "sources", self.row_count)
        self._report_progress = progress

    def __getitem__(self, index: int) -> Request:
        request = super().__getitem__(index)
        if self._report_progress:
            self._report_progress(index / len(self))
        start = index * self._chunk_row_count
        sources = self._sources[start : start + self._chunk_row_count]
        return replace(request, delivery=DeliveryPart(sources, last=index == len(self) - 1))


def _compute_chunk_row_count(request: Request) -> int:
    features = request.features
    feature_bytes = (
        features.max_row_bytes if isinstance(features, FeatureTable) else FLOAT32.itemsize * features.shape[1]
    )
    probs_bytes = 0 if request.probs is None else FLOAT32.itemsize * request.probs.shape[1]
    max_id_length = max(map(len, request.ids), default=0)
    row_bytes = feature_bytes + probs_bytes + max_id_length + ROW_OVERHEAD_BYTES
    max_row_count = min(
        MAX_CHUNK_ROW_COUNT,
        MAX_CHUNK_BYTES // row_bytes,
        limits.MAX_CONFLICTS_PER_REQUEST // (request.conflicts or 1),
    )
    return max(1, max_row_count)


def _parse_request_labels(values: Any, row_count: int) -> Labels:
    """Strings are sent uninterpreted, since only the store determines whether "NA" is a class or "2" a name."""
    plain_labels = _try_wrap_plain_labels(values)
    if plain_labels is not None:
        _check_row_count(plain_labels.values, "labels", row_count)
        return plain_labels

    labels = parse_labels(values)
    _check_row_count(labels, "labels", row_count)
    present_categories = labels.list_non_missing()
    numbers = None if labels.is_text else parse_integers(present_categories)
    if numbers is None:
        return Labels("names", labels.to_strings(), missing=())

    number_by_category = dict(zip(present_categories, numbers, strict=True))
    category_numbers = np.array([number_by_category.get(category, 0) for category in labels.categories], np.int64)
    is_missing_category = np.array([category not in number_by_category for category in labels.categories], bool)
    row_numbers = category_numbers[labels.codes]
    missing_rows = np.flatnonzero(is_missing_category[labels.codes]).tolist()
    if labels.one_hot_column_count:
        headers = labels.headers or [""] * labels.one_hot_column_count
        return Labels("columns", row_numbers, missing_rows, headers)
    return Labels("numbers", row_numbers, missing_rows)


def _try_wrap_plain_labels(values: Any) -> Labels | None:
    """Wrap an integer array, a list of ints or a list of strings without parsing. Return None for any other input.

    The server has the same parser, and running it here too would slow a stream of small batches by 5 to 10%.
    """
    if type(values) is list:
        element_types = set(map(type, values))
        if element_types == {str}:
            return Labels("names", np.array(values, object), missing=())
        if element_types == {int}:
            values = np.array(values)
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind == "i":
        return Labels("numbers", values, missing=())
    return None


def _parse_row_strings(values: Any, role: str, row_count: int) -> Sequence[str]:
    """Parse an optional column that has one string for each row. None gives an empty sequence."""
    if values is None:
        return ()
    strings = parse_strings(values, role)
    _check_row_count(strings, role, row_count)
    return strings


def _check_row_count(values: Sized, role: str, row_count: int) -> None:
    if len(values) != row_count:
        raise BadRequest(f"there are {len(values)} {role} for {row_count} rows of features")
