"""Joins a labels table to the data by id. The table's labels override those of the data."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.labels import (
    MISSING_LABEL_NUMBERS,
    MULTI_LABEL_ADVICE,
    EncodedLabels,
    factorize_labels,
    parse_integer,
    resolve_class_indices,
)
from relgraph.core.classes import Classes
from relgraph.core.errors import InputError
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.files.labels_table import (
    LabelsTable,
    check_converted_ids,
    check_converted_labels,
    clear_labels,
    resolve_table_labels,
)

NO_MATCH = -1


@dataclass(frozen=True)
class LabelJoin:
    """The table's and the data's labels stay separate, since one may be numbers or one-hot and the other names."""

    table: LabelsTable
    """Its unmatched rows have no label, so that they add no classes. They remain so that errors cite the right row."""
    table_rows: np.ndarray
    """(n,) the table row that applies to each row of the data, or `NO_MATCH`."""
    unmatched_ids: tuple[str, ...]
    """The id of each table row that matches no row of the data."""
    unmatched_decisions: dict[str, str | None]
    """The reviewed ones among them, as in `Dataset.other_decisions`."""

    @property
    def is_matched(self) -> np.ndarray:
        return self.table_rows != NO_MATCH

    @property
    def is_dropped(self) -> np.ndarray:
        return self.is_matched & self.table.is_dropped[self.table_rows]

    def infer_classes(self, data_labels: EncodedLabels, infer: Callable[[EncodedLabels], Classes]) -> Classes:
        """Apply `infer` to the corrected labels, so that a corrected typo is no class, or else to `data_labels`."""
        table_labels = self.table.labels
        if "labels" in self.table.unprotected_roles:  # In CSV, text does not imply that a number is a name.
            table_labels = replace(table_labels, is_text=None)
        retained_labels = clear_labels(data_labels, self.is_matched)
        retained_kind = _get_label_kind(retained_labels)
        if retained_kind is None:
            with self.table.locate_errors():
                return infer(table_labels)

        has_same_kind = _get_label_kind(table_labels) in (None, retained_kind)
        has_type_conflict = {retained_labels.is_text, table_labels.is_text} == {True, False}
        # This fails if the table has a typo, or has relabelled the last row of a class.
        with suppress(BadRequest, InputError):
            if retained_kind != "one-hot" and has_same_kind and not has_type_conflict:
                return infer(self._merge_labels(retained_labels))
        with suppress(BadRequest, InputError):
            return infer(data_labels)
        return infer(retained_labels)  # Its errors do not cite a row that the table has corrected.

    def resolve_labels(
        self, data_labels: EncodedLabels, classes: Classes, *, strict: bool
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Return (n,) class indices, (n,) the labels as strings, and the number of labels that the table changed."""
        retained_labels = clear_labels(data_labels, self.is_matched)
        table_indices = resolve_table_labels(self.table, classes, strict=strict)[self.table_rows]
        retained_indices = resolve_class_indices(retained_labels, classes, strict=strict)
        is_changed = self.is_matched & ~self.is_dropped
        with suppress(BadRequest):  # If the overridden labels are unusable, all of them count as changed.
            is_changed &= table_indices != resolve_class_indices(data_labels, classes)
        class_indices = np.where(self.is_matched, table_indices, retained_indices)
        table_strings = self.table.labels.to_strings()[self.table_rows]
        raw_labels = np.where(self.is_matched, table_strings, retained_labels.to_strings())
        return class_indices, raw_labels, int(is_changed.sum())

    def check_new_classes(self, data_labels: EncodedLabels) -> None:
        """Raise if a label that would become a new class is a spreadsheet's conversion of one of `data_labels`."""
        if _get_label_kind(data_labels) == "names":
            check_converted_labels(self.table, data_labels.list_non_missing())

    def apply_decisions(self, data: Dataset) -> Dataset:
        """Mark the confirmed rows of `data`, remove its dropped rows, and record the table's unmatched rows."""
        data = replace(data, unmatched_ids=self.unmatched_ids, other_decisions=self.unmatched_decisions)
        if self.table.is_confirmed is not None:
            confirmed_ids = {row_id.strip() for row_id in compress(self.table.ids, self.table.is_confirmed)}
            is_confirmed = np.array([row_id.strip() in confirmed_ids for row_id in data.ids], bool)
            data = replace(data, is_confirmed=is_confirmed & self.is_matched)
        is_dropped = self.is_dropped
        if is_dropped.all():
            raise self.table.create_error(f"it drops all {len(data):,} rows of the data")
        if not is_dropped.any():
            return data
        return replace(data[~is_dropped], dropped_ids=tuple(data.ids[is_dropped]))

    def _merge_labels(self, retained_labels: EncodedLabels) -> EncodedLabels:
        table_labels = self.table.labels
        categories, merged_codes = factorize_labels([*retained_labels.categories, *table_labels.categories])
        table_codes = table_labels.codes[self.table_rows] + len(retained_labels.categories)
        codes = np.where(self.is_matched, table_codes, retained_labels.codes)
        return replace(retained_labels, categories=categories, codes=merged_codes[codes])


def join_labels(table: LabelsTable, data_ids: Sequence[str]) -> LabelJoin:
    """`table` may lack some of `data_ids`, and may have other ids."""
    if not table.ids:
        raise table.create_error("the labels table has no rows")
    table_ids = list(map(str.strip, table.ids))
    data_ids = list(map(str.strip, data_ids))
    if table_ids == data_ids:  # An edited result table is joined by position, even if ids repeat.
        return LabelJoin(table, np.arange(len(data_ids)), (), {})

    table_row_by_id = _index_table_rows(table, table_ids)
    check_converted_ids(table, data_ids)
    table_rows = np.array([table_row_by_id.get(row_id, NO_MATCH) for row_id in data_ids], np.int64)
    if data_ids and (table_rows == NO_MATCH).all():
        raise table.create_error(
            f"no id is in the labels table, which has {table_ids[0]!r} and the data {data_ids[0]!r}"
        )

    matched_ids = table_row_by_id.keys() & data_ids
    is_unmatched = np.array([row_id not in matched_ids for row_id in table_ids], bool)
    is_reviewed = table.is_dropped if table.is_confirmed is None else table.is_dropped | table.is_confirmed
    label_strings = table.labels.to_strings()
    unmatched_decisions = {
        table_ids[row]: None if table.is_dropped[row] else label_strings[row]
        for row in np.flatnonzero(is_unmatched & is_reviewed)
        if table_ids[row]
    }
    matched_table = replace(table, labels=clear_labels(table.labels, is_unmatched))
    return LabelJoin(matched_table, table_rows, tuple(compress(table_ids, is_unmatched)), unmatched_decisions)


def _index_table_rows(table: LabelsTable, table_ids: Sequence[str]) -> dict[str, int]:
    """Return the first table row of each non-empty id. Raise if a later row gives that id another label."""
    categories = table.labels.categories
    codes = table.labels.codes.tolist()
    row_by_id: dict[str, int] = {}
    for row, row_id in enumerate(table_ids):
        first_row = row_by_id.setdefault(row_id, row) if row_id else row
        if codes[first_row] != codes[row]:
            raise table.create_error(
                f"rows {first_row} and {row} give id {row_id!r} both {categories[codes[first_row]]!r} and "
                f"{categories[codes[row]]!r}; {MULTI_LABEL_ADVICE}"
            )
    return row_by_id


def _get_label_kind(labels: EncodedLabels) -> Literal["one-hot", "names", "numbers"] | None:
    """Return None if no row is labelled."""
    if labels.one_hot_column_count:
        return "one-hot"
    numbers = set(map(parse_integer, labels.list_non_missing())) - MISSING_LABEL_NUMBERS
    if not numbers:
        return None
    return "names" if None in numbers else "numbers"
