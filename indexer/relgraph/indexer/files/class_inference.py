"""Inference of the classes and their order from declared class names, column headers and labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relgraph.common.inputs.arrays import parse_strings
from relgraph.common.inputs.cells import AMBIGUOUS_MISSING_MARKERS
from relgraph.common.inputs.headers import extract_class_names, format_names, strip_common_prefix
from relgraph.common.inputs.labels import (
    MISSING_LABEL_NUMBERS,
    MULTI_LABEL_ADVICE,
    EncodedLabels,
    match_class_headers,
    normalize_label,
    parse_integer,
    parse_integers,
    parse_labels,
)
from relgraph.common.inputs.probabilities import MIN_INFERENCE_ROW_COUNT
from relgraph.core.classes import Classes
from relgraph.core.errors import InputError

CLASSES_ADVICE = "give `classes`, the classes in column order"
AMBIGUOUS_LABEL_PROBLEM = (
    "may be a class or a missing label, and there are no probabilities to show the number of classes; give `classes` "
    "(--column classes=a,b,c) with it if it is a class and without it otherwise, or leave missing labels empty"
)
SQL_NULL_MARKER = r"\N"
"""Unlike None and NA, it is not a plausible class name."""
REAL_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
MAX_TYPO_FRACTION = 0.05
"""If a larger fraction of the labels has no probability column, columns are missing and typos are not the cause."""


@dataclass(frozen=True)
class ClassHints:
    """Everything that is known about the classes, apart from the labels."""

    training_classes: Classes | None
    """None if the data is the training data itself."""
    declared_classes: Classes | None
    """From the data's own `classes` array."""
    class_headers: Sequence[str]
    """The headers of the probability columns. The first is empty if a binary model has a single column."""
    class_count: int | None
    """The number of the model's outputs, if there are probabilities or a head."""
    has_probs: bool


def parse_classes(values: Any) -> Classes:
    """Parse a `classes` array, which holds names, or integers as in scikit-learn's `classes_`."""
    encoded_names = parse_labels(parse_strings(values, "classes"))
    names = encoded_names.to_strings().tolist()
    if "" in names:
        raise InputError(f"classes: class {names.index('')} has no name")
    if len(encoded_names.categories) < len(names):
        repeated_name = encoded_names.categories[np.bincount(encoded_names.codes).argmax()]
        raise InputError(f"classes: {repeated_name!r} appears more than once; list each class once, with a unique name")
    numbers = None if parse_labels(values).is_text else parse_integers(names)
    return Classes.from_numbers(numbers) if numbers else Classes(len(names), names)


def infer_classes(labels: EncodedLabels, hints: ClassHints) -> Classes:
    """Return the classes against which `labels` are resolved."""
    _check_class_count(hints)
    training_classes = hints.training_classes
    if training_classes and training_classes.names and not hints.declared_classes:
        return training_classes

    headers = hints.class_headers
    is_single_column = len(headers) == 2 and not headers[0]
    explicit_classes = hints.declared_classes
    if not explicit_classes and headers and not is_single_column:
        explicit_classes = _infer_from_headers(headers, labels)
    if training_classes:
        return _reconcile_classes(explicit_classes, training_classes) if explicit_classes else training_classes

    if hints.has_probs and hints.class_count:
        _check_missing_columns(labels, hints.class_count)
    classes = _infer_training_classes(labels, explicit_classes, hints.class_count)
    if is_single_column and not hints.declared_classes and not labels.one_hot_column_count:
        return _move_positive_class_last(classes, headers[1])
    return classes


def _check_class_count(hints: ClassHints) -> None:
    classes = hints.training_classes or hints.declared_classes
    if classes and hints.class_count and classes.count != hints.class_count:
        subject = "the training data has" if hints.training_classes else "`classes` names"
        raise InputError(f"{subject} {classes.count} classes, but the model's outputs have {hints.class_count} columns")


def _check_missing_columns(labels: EncodedLabels, column_count: int) -> None:
    """Raise if many rows have a label that is not among the `column_count` most frequent ones."""
    if labels.one_hot_column_count:
        return
    names = _list_class_candidates(labels)
    row_counts = _count_rows_by_label(labels)
    class_sizes = sorted(row_counts[name] for name in names if row_counts[name] > 1)
    uncovered_count = sum(class_sizes[:-column_count])
    labelled_count = sum(row_counts[name] for name in names)
    if uncovered_count >= max(MIN_INFERENCE_ROW_COUNT, MAX_TYPO_FRACTION * labelled_count):
        raise InputError(
            f"the labels have {len(names)} different values ({format_names(sorted(names))}), but the probabilities "
            f"are for {column_count} classes. If they are each row's top-k probabilities, give a column for every "
            "class, with 0 where it was omitted, or give no probabilities. Otherwise use one name for each class"
        )


def _reconcile_classes(file_classes: Classes, training_classes: Classes) -> Classes:
    """Check that a file's classes equal those of the training data, and return the classes to resolve its labels."""
    adds_names = file_classes.names and not training_classes.names and not parse_integers(file_classes.names)
    if adds_names and file_classes.count == training_classes.count:
        return replace(training_classes, names=file_classes.names)

    file_labels = _format_class_labels(file_classes)
    training_labels = _format_class_labels(training_classes)
    has_same_numbers = not file_classes.names and file_classes.integer_labels == training_classes.integer_labels
    if file_labels == training_labels or has_same_numbers:
        return training_classes

    difference = f"there are {file_classes.count} here and {training_classes.count} there"
    for index, (file_label, training_label) in enumerate(zip(file_labels, training_labels, strict=False)):
        if file_label != training_label:
            difference = f"class {index} is {file_label!r} here and {training_label!r} there"
            break
    advice = "; put the columns in that order" if sorted(file_labels) == sorted(training_labels) else ""
    raise InputError(f"classes differ from those of the training data: {difference}{advice}")


def _infer_training_classes(
    labels: EncodedLabels, explicit_classes: Classes | None, class_count: int | None
) -> Classes:
    """`explicit_classes` come from a `classes` array or from headers."""
    if labels.one_hot_column_count or not labels.list_non_missing():
        return explicit_classes or Classes(class_count or labels.one_hot_column_count or 0)
    if explicit_classes:
        return _assign_class_numbers(explicit_classes, labels)
    numbers = parse_integers(labels.list_non_missing())
    if numbers is None:
        return _infer_from_names(labels, class_count)

    if class_count is None:
        _check_minus_one(labels, set(numbers))
    classes = _infer_from_integers(set(numbers), class_count)
    numeric_order = _format_class_labels(classes)
    if labels.is_text and class_count and numeric_order != sorted(numeric_order):
        raise InputError(
            "labels are numbers saved as text, so the columns may be in text order ('10' before '2') or in numeric "
            f"order; save the labels as integers, or {CLASSES_ADVICE}"
        )
    return classes


def _infer_from_headers(headers: Sequence[str], labels: EncodedLabels) -> Classes | None:
    """A table cannot hold a `classes` array, but headers such as prob_cat may name the classes."""
    candidates = [] if labels.one_hot_column_count else _list_class_candidates(labels)
    if parse_integers(candidates) is None:
        # Headers such as p_neg and p_pos, with labels "negative" and "positive", are abbreviations and give no names.
        matched_names = extract_class_names(headers, labels.categories)
        return parse_classes(matched_names) if matched_names else None
    if all(header[-1:].isdecimal() for header in headers):
        return None
    names = strip_common_prefix(headers)
    if parse_integers(names):  # They are booleans, and False is class 0.
        names.sort(key=str.lower)
    return parse_classes(names)


def _move_positive_class_last(classes: Classes, header: str) -> Classes:
    """Make the class that a single column names the second, which is what a client's unnamed column refers to."""
    if match_class_headers([header], classes) != [0]:
        return classes
    if classes.names:
        return Classes(2, classes.names[::-1])
    return Classes.from_numbers(classes.integer_labels[::-1])


def _assign_class_numbers(classes: Classes, labels: EncodedLabels) -> Classes:
    """Record which integer denotes each named class in `labels`, so that a server resolves integers in the same way."""
    label_numbers = parse_integers(labels.list_non_missing(classes.names or ()))
    if not classes.names or not label_numbers:
        return classes
    name_numbers = parse_integers(classes.names)
    if name_numbers is None:
        return replace(_infer_from_integers(set(label_numbers), classes.count), names=classes.names)

    present_numbers = set(label_numbers) - MISSING_LABEL_NUMBERS
    can_be_indices = present_numbers <= set(range(classes.count))
    can_be_names = present_numbers <= set(name_numbers)
    if can_be_names and (labels.is_text or not can_be_indices):
        return Classes.from_numbers(name_numbers, classes.names)
    return classes


def _check_minus_one(labels: EncodedLabels, numbers: set[int]) -> None:
    """Raise if -1 is part of a scale such as -1, 0, 1, where only the number of classes shows whether it is missing."""
    numbers = numbers - (MISSING_LABEL_NUMBERS - {-1})
    if numbers == {-1, 0, 1} or (-1 in numbers and min(numbers) < -1):
        minus_ones = [label for label in labels.categories if parse_integer(label) == -1]
        raise labels.create_error(minus_ones, AMBIGUOUS_LABEL_PROBLEM)


def _infer_from_integers(numbers: set[int], class_count: int | None) -> Classes:
    numbers = numbers - (MISSING_LABEL_NUMBERS - {-1})
    if numbers == {-1, 1} and class_count in (None, 2):
        return Classes.from_numbers([-1, 1])
    if numbers == {-1, 0, 1} and class_count == 3:
        raise InputError(
            f"labels are -1, 0 and 1, so -1 may be one of the 3 classes or a missing label; {CLASSES_ADVICE}"
        )
    present_numbers = sorted(numbers - MISSING_LABEL_NUMBERS)
    if class_count is None or len(present_numbers) == class_count:
        return Classes.from_numbers(present_numbers)
    base = 1 if 0 not in numbers and class_count in numbers else 0
    return Classes.from_numbers(range(base, base + class_count))


def _infer_from_names(labels: EncodedLabels, class_count: int | None) -> Classes:
    names = sorted(_list_class_candidates(labels))
    ambiguous_markers = AMBIGUOUS_MISSING_MARKERS.intersection(labels.categories)
    if len(names) + len(ambiguous_markers) == class_count:
        names = sorted([*names, *ambiguous_markers])
    non_integer_names = [name for name in names if parse_integer(name) is None]
    if all(map(REAL_NUMBER_PATTERN.fullmatch, names)) and not all(map(str.isdecimal, non_integer_names)):
        raise labels.create_error(
            non_integer_names,
            f"is not a whole number; labels are classes, not measurements. If it is a class name, {CLASSES_ADVICE}",
        )
    if len(names) == class_count:
        return Classes(class_count, names)
    _check_name_variants(labels, names)
    if class_count is None:
        possible_names = ambiguous_markers - {SQL_NULL_MARKER}
        if possible_names:
            raise labels.create_error(possible_names, AMBIGUOUS_LABEL_PROBLEM)
        return Classes(len(names), names)

    if len(non_integer_names) < len(names) / 2:
        raise labels.create_error(non_integer_names, "is not a class number like the other labels")
    problem = (
        f"the labels have {len(names)} different names ({format_names(names)}), but the model has {class_count} classes"
    )
    if len(names) < class_count:
        raise InputError(f"{problem}; {CLASSES_ADVICE}")
    rarest_name = min(names, key=_count_rows_by_label(labels).__getitem__)
    raise labels.create_error([rarest_name], f"is the rarest label, and {problem}")


def _check_name_variants(labels: EncodedLabels, names: list[str]) -> None:
    """Raise for a list of classes, or for names that differ only in case: either would become an extra class."""
    name_set = set(names)
    first_name_by_key: dict[str, str] = {}
    for name in names:
        parts = [part.strip(" '\"") for part in re.split("[,;|]", name.strip("[]"))]
        if len(parts) > 1 and (name.startswith("[") or name_set.issuperset(parts)):
            raise labels.create_error([name], f"names several classes; {MULTI_LABEL_ADVICE}")
        first_name = first_name_by_key.setdefault(name.casefold(), name)
        if first_name != name:
            raise labels.create_error(
                [name], f"differs from {first_name!r} only in case; use one form, or {CLASSES_ADVICE}"
            )


def _list_class_candidates(labels: EncodedLabels) -> list[str]:
    """Return the distinct labels, without missing-value markers and `MISSING_LABEL_NUMBERS`."""
    return [label for label in labels.list_non_missing() if parse_integer(label) not in MISSING_LABEL_NUMBERS]


def _count_rows_by_label(labels: EncodedLabels) -> dict[str, int]:
    row_counts = np.bincount(labels.codes, minlength=len(labels.categories))
    return dict(zip(labels.categories, row_counts.tolist(), strict=True))


def _format_class_labels(classes: Classes) -> list[str]:
    return [normalize_label(str(label)) for label in classes.labels]
