"""Encoding a data set's features, if they are a table."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from relgraph.common.inputs.headers import format_names, match_names
from relgraph.common.inputs.tables import FeatureTable
from relgraph.core.classes import UNLABELLED
from relgraph.core.errors import InputError
from relgraph.core.fitting.table_encoder import fit_table_encoder
from relgraph.core.fitting.table_schema import infer_schema, is_table
from relgraph.core.model.features import fit_imputation_values, impute_missing_values
from relgraph.core.model.table_encoder import ColumnType, TableEncoder
from relgraph.indexer.dataset import Dataset, as_input_errors

TYPE_BY_DECLARATION = {
    "numeric": ColumnType.NUMERIC,
    "categorical": ColumnType.CATEGORICAL,
    "date": ColumnType.DATE,
    "ignore": ColumnType.IGNORED,
}


@as_input_errors()
def encode_training_data(data: Dataset, *, has_head: bool = False) -> Dataset:
    """Fit an encoder and apply it, unless the features are an embedding. The input of a user's head always is one."""
    if data.is_encoded:
        return data
    if has_head and data.column_types:
        raise InputError(
            f"a head takes the features as they are, so {min(data.column_types)} columns cannot be declared"
        )
    if has_head or not (data.column_types or is_table(data.raw_features, data.feature_names)):
        features = data.features if data.table is None else data.table.to_matrix(data.feature_names)
        return replace(data, features=features, table=None, is_encoded=True)

    table = FeatureTable.from_features(data.raw_features)
    # A reviewer's corrections would hide that a column is a copy of the original labels.
    labels = data.labels if data.is_confirmed is None else np.where(data.is_confirmed, UNLABELLED, data.labels)
    schema = infer_schema(table, data.feature_names, labels, _resolve_declared_types(data))
    encoder = fit_table_encoder(table, schema)
    return replace(data, features=encoder.encode_features(table), table=table, encoder=encoder, is_encoded=True)


def impute_training_data(data: Dataset) -> tuple[Dataset, np.ndarray | None]:
    """Return encoded data without missing values, and their replacements. A table's encoder has handled its own."""
    imputation_values = None if data.encoder else fit_imputation_values(data.features)
    return replace(data, features=impute_missing_values(data.features, imputation_values)), imputation_values


def describe_schema(encoder: TableEncoder | None) -> dict[str, Any]:
    """Return the entries of a command's summary that show how the features were read."""
    if encoder is None:
        return {"feature_kind": "embedding"}
    summary: dict[str, Any] = {"feature_kind": encoder.kind.value}
    for column_type in (ColumnType.NUMERIC, ColumnType.CATEGORICAL, ColumnType.DATE):
        summary[f"{column_type}_columns"] = encoder.get_names(column_type)
    summary["ignored_columns"] = {str(column.name): column.reason for column in encoder.columns if column.reason}
    return summary


def _resolve_declared_types(data: Dataset) -> dict[int, ColumnType]:
    names = data.feature_names or list(map(str, range(data.features.shape[1])))
    declared_types: dict[int, ColumnType] = {}
    for declaration, selectors in data.column_types.items():
        column_type = TYPE_BY_DECLARATION[declaration]
        for selector in selectors:
            indices = _select_columns(selector, names)
            if not indices:
                raise InputError(f"{declaration}: {selector!r} is not one of the features ({format_names(names)})")
            for index in indices:
                if declared_types.setdefault(index, column_type) != column_type:
                    raise InputError(
                        f"the column {names[index]!r} is declared {declared_types[index]} and {column_type}"
                    )
    return declared_types


def _select_columns(selector: str, names: Sequence[str]) -> list[int]:
    """`selector` is a name or a glob."""
    (index,) = match_names([selector], names)
    if index is not None:
        return [index]
    return [index for index, name in enumerate(names) if fnmatchcase(name.lower(), selector.lower())]
