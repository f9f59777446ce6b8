"""Reads a `Dataset`, a labels table or a table of ids from a file or directory."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.arrays import parse_strings
from relgraph.common.inputs.labels import parse_labels
from relgraph.common.inputs.tables import NamedFeatures, parse_features
from relgraph.core.classes import Classes
from relgraph.core.errors import InputError
from relgraph.indexer.dataset import COLUMN_DECLARATIONS, Dataset, as_input_errors
from relgraph.indexer.files.builder import build_dataset
from relgraph.indexer.files.directories import open_path
from relgraph.indexer.files.formats import DataFile
from relgraph.indexer.files.label_join import LabelJoin, join_labels
from relgraph.indexer.files.labels_table import LabelsTable, load_labels_table, load_removal_table, select_table_columns
from relgraph.indexer.files.roles import assign_roles, create_missing_role_error, has_columns, load_role

OPTIONAL_ROLES = ("ids", "labels", "classes", "sources", "previews")


@as_input_errors()
def read(
    path: Path,
    *,
    columns: Mapping[str, str] | None = None,
    labels_table: Path | None = None,
    classes: Classes | None = None,
    class_count: int | None = None,
    needs_labels: bool = False,
    is_secondary: bool = False,
) -> Dataset:
    """Read a file or directory, by the same rules that `dataset` applies to arrays in memory.

    columns: maps a role to a name, a comma list or a glob. For `classes`, a comma list holds the class names.
        The keys in `COLUMN_DECLARATIONS` override the inferred types of a table's columns.
    labels_table: a table of ids and labels, which override those of the data. Rows that it drops are removed.
    classes: the classes of the training data, when reading any other data.
    is_secondary: `columns` describes another file, so this one may lack the arrays that it names for `OPTIONAL_ROLES`.
    """
    path = Path(path)
    columns = dict(columns or {})
    listed_classes = columns.pop("classes").split(",") if "," in columns.get("classes", "") else None
    column_types = {
        declaration: [name.strip() for name in columns.pop(declaration).split(",")]
        for declaration in COLUMN_DECLARATIONS
        if declaration in columns
    }
    file = open_path(path)
    table_file = open_path(Path(labels_table)) if labels_table else None

    optional_roles: Collection[str] = ()
    if is_secondary:
        optional_roles = OPTIONAL_ROLES
    elif table_file:
        optional_roles = select_table_columns(table_file, columns)
    file_columns = {
        role: name for role, name in columns.items() if role not in optional_roles or has_columns(file, name)
    }
    roles = assign_roles(file, file_columns)
    required_roles = ("features", "labels") if needs_labels and not table_file else ("features",)
    for role in required_roles:
        if role not in roles:
            raise create_missing_role_error(file, role)
    arrays = _load_arrays(file, roles, listed_classes)

    label_join = _join_table(load_labels_table(table_file, columns), arrays) if table_file else None
    with as_input_errors(path):
        if "labels" in roles:
            try:
                has_types = roles["labels"][0] not in file.untyped_names
                arrays["labels"] = parse_labels(arrays["labels"], has_types=has_types)
            except BadRequest:
                if not (label_join and label_join.is_matched.all()):
                    raise
                arrays["labels"] = None  # They are unusable, but the table overrides all of them.
        data = build_dataset(arrays, classes, class_count, label_join)
    if needs_labels and not data.classes.count:
        raise InputError(f"{path}: no row has a label")
    if label_join:
        data = label_join.apply_decisions(data)
    data_directory = path if path.is_dir() else path.parent
    return replace(data, folder=data_directory.resolve(), column_types=column_types)


@as_input_errors()
def read_labels_table(path: Path, columns: Mapping[str, str]) -> LabelsTable:
    return load_labels_table(open_path(path), columns)


@as_input_errors()
def read_removal_table(path: Path, columns: Mapping[str, str]) -> LabelsTable:
    return load_removal_table(open_path(path), columns)


def _load_arrays(file: DataFile, roles: Mapping[str, list[str]], listed_classes: list[str] | None) -> dict[str, Any]:
    """Return the values of each role. The features are parsed already, so that the row count is known."""
    arrays = {role: load_role(file, names, role) for role, names in roles.items() if role != "confirmed"}
    if listed_classes:
        arrays["classes"] = listed_classes
    elif "classes" not in arrays and "labels" in roles:
        arrays["classes"] = file.class_names.get(roles["labels"][0])
    with as_input_errors(file.path):
        arrays["features"] = NamedFeatures(*parse_features(arrays["features"]))
    return arrays


def _join_table(table: LabelsTable, arrays: Mapping[str, Any]) -> LabelJoin:
    if "ids" in arrays:
        return join_labels(table, parse_strings(arrays["ids"], "ids"))
    row_numbers = list(map(str, range(len(arrays["features"].features))))
    valid_ids = {"", *row_numbers}
    for row_index, row_id in enumerate(table.ids):
        if row_id not in valid_ids:
            raise table.create_error(
                f"ids, row {row_index}: the data has no ids, so these must be row numbers from 0, but {row_id!r} is not"
            )
    return join_labels(table, row_numbers)
