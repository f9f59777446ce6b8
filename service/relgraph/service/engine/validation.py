"""Validation of a request's shape against the store and the limits. Scoring validates the values, row by row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import replace

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.headers import format_names
from relgraph.common.inputs.labels import match_class_headers, parse_labels, resolve_class_indices
from relgraph.common.inputs.probabilities import normalize_probs, reorder_class_columns
from relgraph.common.inputs.tables import Features, reorder_columns
from relgraph.common.requests import Labels, Request
from relgraph.core.classes import UNLABELLED, Classes
from relgraph.core.errors import InputError
from relgraph.core.model.model import Model
from relgraph.core.scores.outlier import validate_alpha
from relgraph.core.store.store import Store
from relgraph.service.errors import FailedPreconditionError, InvalidArgumentError, format_user_text
from relgraph.v1 import limits

DEFAULT_SOURCE_NAME = "default"
MAX_HEADER_COUNT = 1 << 16
MAX_HEADER_LENGTH = 256
"""Header matching caches its recent arguments, so their size must be bounded."""

_ALL_UNLABELLED = np.full(limits.MAX_ROWS_PER_REQUEST, UNLABELLED)
_ALL_UNLABELLED.flags.writeable = False


def validate_request(request: Request, store: Store) -> Request:
    """Return the request with its columns in the store's order, and its probs normalized like the training rows'."""
    model = store.model
    row_count = len(request.features)
    if request.model_id and request.model_id != model.model_id:
        store_model = f"is for {model.model_id!r}" if model.model_id else "was built without --model-id"
        raise FailedPreconditionError(
            f"the request is for the model {format_user_text(request.model_id)}, but the store {store_model}"
        )
    if model.head and request.probs is not None:  # The store uses its own head, which may have gained a class.
        request = replace(request, probs=None, prob_headers=())
    if request.feature_headers or request.prob_headers:
        request = _reorder_columns(request, model)

    _check_column_count("features", request.features, model.column_count)
    _check_limit("rows in one request", row_count, limits.MAX_ROWS_PER_REQUEST)
    _check_limit("conflicts for one row", request.conflicts, limits.MAX_CONFLICTS_PER_ROW)
    _check_limit("conflicts in one request", row_count * request.conflicts, limits.MAX_CONFLICTS_PER_REQUEST)
    if request.probs is not None:
        _check_column_count("probs", request.probs, model.classes.count)
        _check_row_count("rows of probs", len(request.probs), row_count)
        if model.classes.outputs != "softmax":
            request = replace(request, probs=normalize_probs(request.probs, model.classes.outputs))
    elif model.head is None:
        raise InvalidArgumentError("the request has no probs, and the store has no head; pass probs or logits")
    if request.ids:
        _check_row_count("ids", len(request.ids), row_count)
        _check_limit("bytes in an id", max(map(len, map(str.encode, request.ids))), limits.MAX_ID_BYTES)
    if request.delivery and request.delivery.sources:
        _check_row_count("sources", len(request.delivery.sources), row_count)
        for source_name in set(request.delivery.sources):
            parse_source_name(source_name)
    try:
        validate_alpha(request.alpha, len(store.calibration.scores.outlier_scores))
    except InputError as error:
        raise InvalidArgumentError(str(error)) from error
    return request


def parse_source_name(text: str) -> str:
    _check_limit("bytes in the source's name", len(text.encode()), limits.MAX_SOURCE_NAME_BYTES)
    return text or DEFAULT_SOURCE_NAME


def encode_request_labels(labels: Labels | None, row_count: int, classes: Classes) -> np.ndarray:
    """Return (n,) class indices: `UNLABELLED` for a missing label, and `classes.count` for an unknown one."""
    if labels is None:
        return _ALL_UNLABELLED[:row_count]
    _check_row_count("labels", len(labels.values), row_count)
    if labels.missing and (len(labels.missing) > row_count or max(labels.missing) >= row_count):
        raise InvalidArgumentError(
            f"labels.missing has {len(labels.missing)} indices up to {max(labels.missing)}, "
            f"but there are {row_count} rows"
        )
    is_one_hot = labels.form == "columns"
    class_indices = _encode_one_hot_labels(labels, classes) if is_one_hot else classes.encode_labels(labels.values)
    if labels.missing:
        class_indices[list(labels.missing)] = UNLABELLED
    if is_one_hot or classes.count not in class_indices.tolist():
        return class_indices
    # The full parser is slower, so it runs only if some label is not an exact match.
    raw_labels = labels.values.astype(object)
    raw_labels[list(labels.missing)] = None
    with _convert_parser_errors():
        return resolve_class_indices(parse_labels(raw_labels), classes)


def check_compatibility(new: Model, old: Model) -> None:
    """Raise if requests that are valid for the `old` model would fail under the `new` one, or change their meaning."""
    differences = []
    if old.model_id and new.model_id != old.model_id:  # Without an old model_id, no valid request names a model.
        differences.append(f"has model_id={new.model_id!r}, not {old.model_id!r}")
    if new.column_count != old.column_count:
        differences.append(f"has {new.column_count} features, not {old.column_count}")
    elif required_names := sorted(set(old.ignored_names) - set(new.ignored_names)):
        differences.append(f"needs the columns {format_names(required_names)}, which callers could omit")
    if new.feature_names and old.feature_names and list(new.feature_names) != list(old.feature_names):
        differences.append("has other feature names")
    # A store with a head may append classes, because callers do not send it probabilities.
    compared_labels = new.classes.labels[: old.classes.count] if new.head else new.classes.labels
    if compared_labels.tolist() != old.classes.labels.tolist():
        differences.append("has other classes")
    shared_count = min(new.classes.count, old.classes.count)
    if new.classes.integer_labels[:shared_count] != old.classes.integer_labels[:shared_count]:
        differences.append("has other class numbers")
    if old.head is not None and new.head is None:
        differences.append("has no head to compute probabilities")
    if differences:
        raise InputError(f"the new store {' and '.join(differences)}. If the callers expect that, reload with --force")


def _reorder_columns(request: Request, model: Model) -> Request:
    """Match the columns of the features and the probs to the store's by their headers."""
    features, probs = request.features, request.probs
    with _convert_parser_errors():
        feature_headers = _validate_headers("features", request.feature_headers, features.shape[1])
        features = reorder_columns(features, feature_headers, model.feature_names, model.ignored_names)
        if probs is not None:
            _check_column_count("probs", probs, model.classes.count)
            prob_headers = _validate_headers("probs", request.prob_headers, probs.shape[1])
            probs = reorder_class_columns(probs, prob_headers, model.classes)
    return replace(request, features=features, probs=probs)


def _encode_one_hot_labels(labels: Labels, classes: Classes) -> np.ndarray:
    """`labels.values` holds the index of each row's hot column."""
    hot_columns = labels.values.astype(np.int64)
    column_count = len(labels.headers)
    if not column_count:
        return hot_columns
    with _convert_parser_errors():
        class_by_column = match_class_headers(_validate_headers("labels", labels.headers, column_count), classes)
    if class_by_column is not None:
        class_or_unknown = np.array([*class_by_column, classes.count])
        return class_or_unknown[np.minimum(hot_columns, len(class_by_column))]
    if column_count != classes.count:
        raise InvalidArgumentError(f"labels are one-hot over {column_count} classes, but there are {classes.count}")
    return hot_columns


def _validate_headers(role: str, headers: Sequence[str], column_count: int) -> tuple[str, ...]:
    if headers and len(headers) != column_count:
        raise InvalidArgumentError(f"{role} has {len(headers)} headers for {column_count} columns")
    header_tuple = tuple(headers)
    _check_limit(f"headers of {role}", len(header_tuple), MAX_HEADER_COUNT)
    _check_limit(f"characters in a header of {role}", max(map(len, header_tuple), default=0), MAX_HEADER_LENGTH)
    return header_tuple


@contextmanager
def _convert_parser_errors() -> Iterator[None]:
    try:
        yield
    except BadRequest as error:
        raise InvalidArgumentError(str(error)) from error


def _check_column_count(role: str, matrix: Features, expected_count: int) -> None:
    if matrix.shape[1] != expected_count:
        raise InvalidArgumentError(f"{role} has {matrix.shape[1]} columns, but the store's have {expected_count}")


def _check_row_count(role: str, actual_count: int, row_count: int) -> None:
    if actual_count != row_count:
        raise InvalidArgumentError(f"there are {actual_count} {role} for {row_count} rows of features")


def _check_limit(description: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidArgumentError(f"{count:,} {description} are more than the limit of {limit:,}")
