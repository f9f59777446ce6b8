"""The arguments of an update, read from their files and expressed in the store's classes and ids."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relgraph.common.inputs.arrays import parse_strings
from relgraph.common.inputs.headers import format_names
from relgraph.common.inputs.labels import parse_integer, parse_labels, resolve_class_indices
from relgraph.core.classes import UNLABELLED, Classes
from relgraph.core.errors import InputError
from relgraph.core.model.model import Model
from relgraph.core.store.store import Store
from relgraph.indexer.dataset import Dataset, as_input_errors
from relgraph.indexer.files.labels_table import check_converted_ids, resolve_table_labels
from relgraph.indexer.files.reader import read, read_labels_table, read_removal_table
from relgraph.indexer.row_identity import OOD_EXAMPLE_PREFIX, generate_ids, normalize_ids

type File = str | PathLike[str]

MIN_NEW_CLASS_ROWS = 5
"""An unknown label on fewer rows is more likely a typo."""


class LabelDecision(NamedTuple):
    class_index: int
    is_confirmed: bool


@dataclass(frozen=True)
class Changes:
    classes: Classes
    """The store's classes, followed by any new ones among the added rows."""
    added: Dataset | None
    ood_examples: Dataset | None
    calibration: Dataset | None
    decisions: dict[str, LabelDecision]
    dropped_ids: set[str]
    """The rows that a reviewer dropped."""
    erased_ids: set[str]


def read_changes(
    store: Store,
    *,
    add: Dataset | File | None,
    relabel: Mapping[Any, Any] | File | None,
    remove: Iterable[Any] | File | None,
    foreign: Dataset | File | None,
    calibration: Dataset | File | None,
    columns: Mapping[str, str],
) -> Changes:
    """The keyword arguments are those of `update`."""
    classes = store.model.classes
    added = _read_dataset(add, classes, columns, is_secondary=False)
    ood_examples = _read_dataset(foreign, classes, columns, is_secondary=bool(added))
    calibration_data = _read_dataset(calibration, classes, columns, is_secondary=bool(added))
    new_ids = normalize_ids(
        row_id for data in (added, ood_examples, calibration_data) if data and data.has_ids for row_id in data.ids
    )
    if added:
        classes = _add_new_classes(added, store.model)
        added = _convert_classes(added, classes)
        if not added.has_ids:  # Its row numbers must not replace the store's rows with the same numbers.
            added = replace(added, ids=generate_ids(store, len(added), "", new_ids), has_ids=True)
    if ood_examples:
        ood_examples = replace(ood_examples, labels=np.full(len(ood_examples), UNLABELLED), classes=classes)
        if not ood_examples.has_ids:
            ids = generate_ids(store, len(ood_examples), OOD_EXAMPLE_PREFIX, new_ids)
            ood_examples = replace(ood_examples, ids=ids, has_ids=True)
    if calibration_data:
        calibration_data = _convert_classes(calibration_data, classes)

    decisions: dict[str, LabelDecision] = {}
    dropped_ids: set[str] = set()
    if relabel is not None:
        decisions, dropped_ids = _read_decisions(relabel, classes, columns, chain(store.iter_ids(), new_ids))
    erased_ids = set() if remove is None else _read_erased_ids(remove, columns, store.iter_ids())
    kept_ids = normalize_ids(row_id for data in (added, ood_examples) if data for row_id in data.ids) | decisions.keys()
    if contradicting_ids := (erased_ids | dropped_ids) & kept_ids:
        raise InputError(f"the id {min(contradicting_ids)!r} is to be removed, and also to be added or relabelled")
    return Changes(classes, added, ood_examples, calibration_data, decisions, dropped_ids, erased_ids)


def _read_dataset(
    data: Dataset | File | None, classes: Classes, columns: Mapping[str, str], *, is_secondary: bool
) -> Dataset | None:
    if isinstance(data, str | PathLike):
        return read(Path(data), columns=columns, classes=classes, is_secondary=is_secondary)
    return data


def _get_raw_labels(data: Dataset) -> np.ndarray:
    if data.raw_labels is not None:
        return data.raw_labels
    return np.array([*data.classes.labels.tolist(), None], object)[data.labels]


def _convert_classes(data: Dataset, classes: Classes) -> Dataset:
    """An in-memory data set may have its own classes, such as only those that occur in it."""
    if data.classes == classes:
        return data
    raw_labels = _get_raw_labels(data)
    with as_input_errors():
        labels = resolve_class_indices(parse_labels(raw_labels), classes)
    probs = data.probs
    if probs is not None and classes.names and sorted(data.classes.names or ()) == sorted(classes.names):
        probs = probs[:, data.classes.encode_labels(classes.labels)]
    return replace(data, probs=probs, labels=labels, classes=classes, raw_labels=raw_labels)


def _add_new_classes(added: Dataset, model: Model) -> Classes:
    classes = model.classes
    unknown_labels = _get_raw_labels(added)[_convert_classes(added, classes).labels == classes.count]
    unique_labels, counts = np.unique([str(label).strip() for label in unknown_labels], return_counts=True)
    names = unique_labels.tolist()
    if not names:
        return classes
    problem = f"the added rows have the label {format_names(list(map(repr, names)))}, which is no class of the store"
    if not (model.head and model.head.is_fitted):
        raise InputError(
            f"{problem}. Its probabilities come from your model, which has no output for a new class: retrain that "
            "and index again. Only a store that was indexed from features alone can learn a class"
        )
    if counts.min() < MIN_NEW_CLASS_ROWS:
        raise InputError(f"{problem}. If that is no typo, give at least {MIN_NEW_CLASS_ROWS} rows of each new class")
    if classes.names:
        first_number = max(classes.integer_labels) + 1
        new_numbers = range(first_number, first_number + len(names))
        return Classes.from_numbers([*classes.integer_labels, *new_numbers], [*classes.names, *names])
    numbers = [number for number in map(parse_integer, names) if number is not None]
    if len(numbers) < len(names):
        raise InputError(f"{problem}. The store's classes are numbers, so a new one must be a number too")
    return Classes.from_numbers([*classes.integer_labels, *sorted(set(numbers))])


def _read_erased_ids(remove: Iterable[Any] | File, columns: Mapping[str, str], known_ids: Iterable[str]) -> set[str]:
    if not isinstance(remove, str | PathLike):
        return normalize_ids(parse_strings(list(remove), "ids"))
    table = read_removal_table(Path(remove), columns)
    check_converted_ids(table, known_ids)
    return normalize_ids(table.dropped_ids)


def _read_decisions(
    relabel: Mapping[Any, Any] | File, classes: Classes, columns: Mapping[str, str], known_ids: Iterable[str]
) -> tuple[dict[str, LabelDecision], set[str]]:
    """Return the labels by id, and the dropped ids. A label counts as confirmed unless its table says otherwise."""
    with as_input_errors():
        if isinstance(relabel, Mapping):
            ids = parse_strings(list(relabel), "ids")
            labels = resolve_class_indices(parse_labels(list(relabel.values())), classes, strict=True)
            is_confirmed = labels != UNLABELLED
            is_dropped = np.zeros(len(ids), bool)
        else:
            table = read_labels_table(Path(relabel), columns)
            check_converted_ids(table, known_ids)
            ids = table.ids
            labels = resolve_table_labels(table, classes)
            is_confirmed = labels != UNLABELLED if table.is_confirmed is None else table.is_confirmed
            is_dropped = table.is_dropped

    decisions: dict[str, LabelDecision] = {}
    dropped_ids = set()
    for row, row_id in enumerate(map(str.strip, ids)):
        decision = LabelDecision(int(labels[row]), bool(is_confirmed[row]))
        if is_dropped[row]:
            dropped_ids.add(row_id)
        elif row_id and decisions.setdefault(row_id, decision).class_index != decision.class_index:
            raise InputError(f"the id {row_id!r} is given two different labels")
    return decisions, dropped_ids - {""}
