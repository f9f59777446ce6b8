"""A table of row ids and labels, such as the decisions file that the audit report saves.

A decisions file has the columns id, label, confirmed and drop. Version 0.2.0 saved it without drop.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.arrays import parse_strings
from relgraph.common.inputs.headers import format_names, normalize_name
from relgraph.common.inputs.labels import (
    EncodedLabels,
    factorize_labels,
    parse_integer,
    parse_labels,
    resolve_class_indices,
)
from relgraph.core.classes import Classes
from relgraph.core.errors import InputError
from relgraph.indexer.dataset import LocatedInputError
from relgraph.indexer.files.formats import DataFile
from relgraph.indexer.files.roles import assign_roles, create_missing_role_error, has_columns, load_role
from relgraph.indexer.files.spreadsheets import find_conversion, unescape_cell

DROP_COLUMN = "drop"
"""It is not a role, because a data file may have a feature of this name."""
TRUE_CELLS = ("yes", "true", "1", "1.0")
FALSE_CELLS = ("no", "false", "0", "0.0", "")
CONVERSION_ADVICE = "restore the column, and import it as text when you open the table in a spreadsheet"


@dataclass(frozen=True)
class LabelsTable:
    ids: list[str]
    labels: EncodedLabels
    """A dropped row has no label."""
    is_confirmed: np.ndarray | None
    """(n,) bool, or None if the table has no column `confirmed`."""
    is_dropped: np.ndarray
    """(n,) bool: whether the row is to be removed from the data. All False if the table has no column `drop`."""
    path: Path
    unprotected_roles: Collection[str] = ()
    """Those of "ids" and "labels" that were CSV columns without escapes, which a spreadsheet may have converted."""

    @property
    def dropped_ids(self) -> list[str]:
        return list(compress(self.ids, self.is_dropped))

    def create_error(self, problem: str) -> LocatedInputError:
        return LocatedInputError(f"{self.path}: {problem}")

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Prefix errors with the table's path."""
        try:
            yield
        except LocatedInputError:
            raise
        except (BadRequest, InputError) as error:
            raise self.create_error(str(error)) from error


def resolve_table_labels(table: LabelsTable, classes: Classes, *, strict: bool = True) -> np.ndarray:
    """Return (n,) class indices, with `UNLABELLED` for a dropped row or an empty label. Errors name the file and row.

    An unknown label raises if `strict`, and otherwise gets the index `classes.count`.
    """
    labels = table.labels
    class_names = classes.names or ()
    check_converted_labels(table, class_names, exempt_labels=_list_number_aliases(labels, classes))
    with table.locate_errors():
        if strict and labels.is_text and table.is_confirmed is not None and any(map(str.isdecimal, class_names)):
            # A decisions file holds names, so another number is a typo, and must not be resolved as a class index.
            unknown_numbers = [label for label in labels.categories if label.isdecimal() and label not in class_names]
            if unknown_numbers:
                problem = f"is not one of the {classes.count} classes ({format_names(class_names)})"
                raise labels.create_error(unknown_numbers, problem)
        return resolve_class_indices(labels, classes, strict=strict)


def check_converted_labels(
    table: LabelsTable, class_names: Collection[str], exempt_labels: Collection[str] = ()
) -> None:
    """Raise if a spreadsheet seems to have converted one of `class_names` to a number or a date."""
    labels = table.labels
    if labels.is_text is False:  # Typed integers are class numbers.
        return
    is_escaped = "labels" not in table.unprotected_roles
    cells = set(labels.list_non_missing()).difference(exempt_labels)
    conversion = find_conversion(cells, class_names, is_escaped=is_escaped)
    if conversion is None:
        return
    with table.locate_errors():
        raise labels.create_error(
            [conversion.cell],
            f"may be a class such as {conversion.original!r} that a spreadsheet has converted; {CONVERSION_ADVICE}. "
            "If the label is correct, save the table as Parquet or JSON, and declare any new class in `classes`",
        )


def check_converted_ids(table: LabelsTable, data_ids: Iterable[str]) -> None:
    """Raise if a spreadsheet seems to have converted one of `data_ids` to a number or a date."""
    table_ids = list(map(str.strip, table.ids))
    is_escaped = "ids" not in table.unprotected_roles
    conversion = find_conversion(table_ids, set(map(str.strip, data_ids)), is_escaped=is_escaped)
    if conversion:
        raise table.create_error(
            f"ids, row {table_ids.index(conversion.cell)}: {conversion.cell!r} may be an id such as "
            f"{conversion.original!r} that a spreadsheet has converted; {CONVERSION_ADVICE}. "
            "If the id is correct, save the table as Parquet or JSON"
        )


def select_table_columns(file: DataFile, columns: Mapping[str, str]) -> dict[str, str]:
    """Return the entries of `columns` that apply to a labels table, whose names may differ from the data's."""
    return {role: name for role, name in columns.items() if role in ("labels", "ids") and has_columns(file, name)}


def load_labels_table(file: DataFile, columns: Mapping[str, str]) -> LabelsTable:
    return _load_table(file, _assign_table_roles(file, columns, required_roles=("ids", "labels")))


def load_removal_table(file: DataFile, columns: Mapping[str, str]) -> LabelsTable:
    """Load a table of rows to erase. A decisions file drops only some of its rows, and any other table drops all."""
    roles = _assign_table_roles(file, columns, required_roles=("ids",))
    if DROP_COLUMN in roles:
        return _load_table(file, roles)
    if "labels" in roles and "confirmed" in roles:  # Version 0.2.0 saved a dropped row with an empty label.
        table = _load_table(file, roles)
        return replace(table, is_dropped=table.labels.to_strings() == "")
    table = _load_table(file, {"ids": roles["ids"]})
    return replace(table, is_dropped=np.ones(len(table.ids), bool))


def clear_labels(labels: EncodedLabels, is_cleared: np.ndarray) -> EncodedLabels:
    """Make the rows of `is_cleared` (n,) unlabelled, and remove unused categories so that they add no classes."""
    if labels.one_hot_column_count and not is_cleared.all():
        return replace(labels, codes=np.where(is_cleared, labels.one_hot_column_count, labels.codes))
    used_codes, row_codes = np.unique(np.where(is_cleared, -1, labels.codes), return_inverse=True)
    categories, merged_codes = factorize_labels([labels.categories[code] if code >= 0 else "" for code in used_codes])
    return EncodedLabels(categories, merged_codes[row_codes], labels.is_text)


def _list_number_aliases(labels: EncodedLabels, classes: Classes) -> list[str]:
    """Return labels such as 2.0 and TRUE that resolve by number to the class that they name ("2" or "True")."""
    class_names = classes.names or ()
    self_named_numbers = {
        number
        for name, number in zip(class_names, classes.integer_labels, strict=False)
        if parse_integer(name) == number
    }
    return [
        label for label in labels.categories if label not in class_names and parse_integer(label) in self_named_numbers
    ]


def _assign_table_roles(
    file: DataFile, columns: Mapping[str, str], required_roles: Iterable[str]
) -> dict[str, list[str]]:
    roles = assign_roles(file, select_table_columns(file, columns))
    for role in required_roles:
        if role not in roles:
            raise create_missing_role_error(file, role)
    assigned_names = {name for names in roles.values() for name in names}
    drop_names = [name for name in file.names if normalize_name(name) == DROP_COLUMN and name not in assigned_names]
    return roles | {DROP_COLUMN: drop_names} if drop_names else roles


def _load_table(file: DataFile, roles: Mapping[str, list[str]]) -> LabelsTable:
    arrays = {role: load_role(file, roles[role], role) for role in ("ids", "labels") if role in roles}
    flag_arrays = {role: file.load_array(roles[role][0]) for role in ("confirmed", DROP_COLUMN) if role in roles}
    untyped_roles = {role for role in arrays if roles[role][0] in file.untyped_names}
    try:
        ids = parse_strings(arrays["ids"], "ids")
        labels = parse_labels(arrays.get("labels", [None] * len(ids)), has_types="labels" not in untyped_roles)
        flags = {role: _parse_flags(parse_strings(values, role), role) for role, values in flag_arrays.items()}
        for role, row_count in ({"labels": len(labels)} | {role: len(flags[role]) for role in flags}).items():
            if row_count != len(ids):
                raise InputError(f"ids have {len(ids):,} rows, but {role} has {row_count:,}")
    except (BadRequest, InputError) as error:
        raise LocatedInputError(f"{file.path}: {error}") from error

    is_dropped = flags.get(DROP_COLUMN, np.zeros(len(ids), bool))
    table = LabelsTable(ids, labels, flags.get("confirmed"), is_dropped, file.path, untyped_roles)
    if "confirmed" in flags and labels.is_text is None:
        # The report saves class names, so "2" is a name even though CSV has no types.
        table = replace(table, labels=replace(labels, is_text=True))
    if DROP_COLUMN in flags:
        table = _unescape_table(table)
        table = replace(table, labels=clear_labels(table.labels, is_dropped))
        _check_drop_conflicts(table)
    return table


def _unescape_table(table: LabelsTable) -> LabelsTable:
    """Remove the apostrophes with which the report protects CSV cells from a spreadsheet's type inference."""
    ids, labels = table.ids, table.labels
    unprotected_roles = set(table.unprotected_roles)
    if "ids" in unprotected_roles:
        ids = list(map(unescape_cell, ids))
        if ids != table.ids:
            unprotected_roles.remove("ids")
    if "labels" in unprotected_roles:
        unescaped_labels = list(map(unescape_cell, labels.categories))
        if unescaped_labels != labels.categories:
            unprotected_roles.remove("labels")
            categories, merged_codes = factorize_labels(unescaped_labels)
            labels = replace(labels, categories=categories, codes=merged_codes[labels.codes])
    return replace(table, ids=ids, labels=labels, unprotected_roles=unprotected_roles)


def _check_drop_conflicts(table: LabelsTable) -> None:
    dropped_ids = {row_id.strip() for row_id in table.dropped_ids} - {""}
    for row_index in np.flatnonzero(~table.is_dropped):
        row_id = table.ids[row_index].strip()
        if row_id in dropped_ids:
            raise table.create_error(f"row {row_index}: keeps id {row_id!r}, which another row drops; delete one row")


def _parse_flags(cells: list[str], column_name: str) -> np.ndarray:
    values = [cell.strip().lower() for cell in cells]
    for row_index, value in enumerate(values):
        if value not in TRUE_CELLS and value not in FALSE_CELLS:
            raise InputError(f"{column_name}, row {row_index}: {cells[row_index]!r} is invalid; write yes or no")
    return np.array([value in TRUE_CELLS for value in values], bool)
