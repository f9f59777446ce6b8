"""Builds a `Dataset` from arrays in memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.arrays import parse_strings
from relgraph.common.inputs.labels import match_class_headers, parse_labels, resolve_class_indices
from relgraph.common.inputs.probabilities import infer_output_kind, normalize_probs, parse_probs, reorder_class_columns
from relgraph.common.inputs.tables import parse_features
from relgraph.core.classes import Classes, sum_tolerance
from relgraph.core.errors import InputError
from relgraph.indexer.dataset import Dataset, as_input_errors, split_features
from relgraph.indexer.files.class_inference import ClassHints, infer_classes, parse_classes
from relgraph.indexer.files.label_join import LabelJoin

type ColumnSelection = str | int | Iterable[str | int]
"""Names or globs, or the indices of columns that have no names."""

STRING_ROLES = ("ids", "sources", "previews")
OUTPUT_SAMPLE_VALUE_COUNT = 1 << 22
"""The kind of the model's outputs is inferred from a sample of about this many probabilities."""


@as_input_errors()
def dataset(
    features: Any,
    probs: Any = None,
    labels: Any = None,
    *,
    logits: Any = None,
    classes: Any = None,
    ids: Any = None,
    sources: Any = None,
    previews: Any = None,
    class_count: int | None = None,
    numeric: ColumnSelection = (),
    categorical: ColumnSelection = (),
    date: ColumnSelection = (),
    ignore: ColumnSelection = (),
) -> Dataset:
    """Build a `Dataset` from arrays, tensors, sparse matrices, tables or lists. Shapes are validated, but not values.

    `classes` holds the class names in column order, and any other label is an error. It may also be the `Classes` of
    the training data, in which case an unknown label gets the index `classes.count`. `class_count` is for features
    without probabilities, which a stored head will compute. `numeric`, `categorical`, `date` and `ignore` override the
    inferred types of a table's columns.
    """
    training_classes = classes if isinstance(classes, Classes) else None
    arrays = {
        "features": features,
        "probs": probs,
        "logits": logits,
        "labels": labels,
        "classes": None if training_classes else classes,
        "ids": ids,
        "sources": sources,
        "previews": previews,
    }
    selections = {"numeric": numeric, "categorical": categorical, "date": date, "ignore": ignore}
    column_types = {
        declaration: selectors
        for declaration, selection in selections.items()
        if (selectors := list(map(str, [selection] if isinstance(selection, str | int) else selection)))
    }
    return replace(build_dataset(arrays, training_classes, class_count), column_types=column_types)


def build_dataset(
    arrays: Mapping[str, Any],
    training_classes: Classes | None,
    class_count: int | None,
    label_join: LabelJoin | None = None,
) -> Dataset:
    """`arrays` maps each role to its values. `training_classes` is None if `arrays` is the training data itself."""
    is_training_data = training_classes is None
    raw_features, feature_headers = parse_features(arrays["features"])
    features, table = split_features(raw_features)
    if not features.size:
        raise InputError(f"features are empty: their shape is {features.shape}")
    row_count = len(features)
    probs, class_headers = parse_probs(arrays.get("probs"), arrays.get("logits"), row_count) or (None, ())
    labels = parse_labels(np.full(row_count, np.nan) if arrays.get("labels") is None else arrays["labels"])
    string_columns = _parse_string_columns(arrays, row_count)
    for role, values in {"labels": labels.codes, **string_columns}.items():
        if len(values) != row_count:
            raise InputError(f"features have {row_count:,} rows, but {role} have {len(values):,}")
    # The first row is tested first, which avoids a pass over the whole matrix for valid data.
    if is_training_data and probs is not None and np.isnan(probs[0]).all() and np.isnan(probs).all():
        raise InputError("the model's outputs are empty in every row; fill them in, or omit their column")

    hints = ClassHints(
        training_classes=training_classes,
        declared_classes=None if arrays.get("classes") is None else parse_classes(arrays["classes"]),
        class_headers=class_headers,
        class_count=class_count if probs is None else probs.shape[1],
        has_probs=probs is not None,
    )
    if label_join:
        if is_training_data and not hints.declared_classes:
            label_join.check_new_classes(labels)
        classes = label_join.infer_classes(labels, partial(infer_classes, hints=hints))
        class_indices, raw_labels, changed_count = label_join.resolve_labels(labels, classes, strict=is_training_data)
    else:
        classes = infer_classes(labels, hints)
        class_indices = resolve_class_indices(labels, classes, strict=is_training_data)
        raw_labels = labels.to_strings()
        changed_count = None

    if probs is not None:
        if not is_training_data or _has_class_headers(class_headers, classes):
            probs = reorder_class_columns(probs, class_headers, classes)
        if is_training_data:
            sample = probs[:: 1 + probs.size // OUTPUT_SAMPLE_VALUE_COUNT]
            classes = replace(classes, outputs=infer_output_kind(sample, sum_tolerance(classes.count)))
        probs = _to_writable_float32(normalize_probs(probs, classes.outputs))
    has_unknown_labels = (class_indices == classes.count).any()
    return Dataset(
        features=_to_writable_float32(features),
        probs=probs,
        labels=class_indices,
        classes=training_classes or classes,
        ids=string_columns["ids"],
        sources=string_columns.get("sources"),
        previews=string_columns.get("previews"),
        feature_names=feature_headers if len(feature_headers) > 1 else (),
        raw_labels=raw_labels if has_unknown_labels else None,
        has_ids=arrays.get("ids") is not None,
        changed_label_count=changed_count,
        table=table,
    )


def _parse_string_columns(arrays: Mapping[str, Any], row_count: int) -> dict[str, np.ndarray]:
    """Return an array of `str` objects for each of `STRING_ROLES` that is present. Ids default to row numbers."""
    columns = {role: arrays[role] for role in STRING_ROLES if arrays.get(role) is not None}
    columns.setdefault("ids", np.arange(row_count))
    return {role: np.array(parse_strings(values, role), object) for role, values in columns.items()}


def _to_writable_float32(values: np.ndarray) -> np.ndarray:
    """Compiled kernels and torch require contiguous, aligned and writable arrays."""
    return np.require(values, np.float32, ["C", "A", "W", "E"])


def _has_class_headers(headers: Sequence[str], classes: Classes) -> bool:
    """Whether every header names a class. If they are only abbreviations, the order of the declared classes applies."""
    try:
        return match_class_headers(headers, classes) is not None
    except BadRequest:
        return False
