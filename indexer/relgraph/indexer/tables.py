"""The result table that the commands `audit` and `score` write."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relgraph.common.results import Conflict
from relgraph.core.rows import FIRST_INVALID_STATUS, STATUS_NAMES
from relgraph.core.scores.columns import COLUMNS
from relgraph.indexer.dataset import Dataset

PREVIEW_COLUMN_INDEX = 2
"""The column that follows `id` and `label`."""


def build_score_table(
    data: Dataset,
    columns: Mapping[str, np.ndarray],
    conflicts: Sequence[Sequence[Conflict]] = (),
    conflict_count: int = 0,
) -> pa.Table:
    """Build a table of each row's id, given label, result `columns` and first `conflict_count` conflicts."""
    class_labels = pa.array(data.classes.labels)
    table_columns = {"id": pa.array(data.ids, pa.string()), "label": _build_label_column(data, class_labels)}

    is_invalid = np.isin(columns["status"], STATUS_NAMES[FIRST_INVALID_STATUS:])
    for name, values in columns.items():
        holds_classes = name in COLUMNS and COLUMNS[name].content == "class"
        table_columns[name] = pa.array(values, mask=is_invalid if holds_classes else None)

    conflict_types = {"id": pa.string(), "label": class_labels.type, "relation": pa.float32()}
    for rank in range(conflict_count):
        for name, arrow_type in conflict_types.items():
            cells = [getattr(row[rank], name) if rank < len(row) else None for row in conflicts]
            table_columns[f"conflict_{rank + 1}_{name}"] = pa.array(cells, arrow_type)
    return pa.table(table_columns)


def add_preview_column(table: pa.Table, data: Dataset) -> pa.Table:
    """Insert each row's text or image path, so that the table can be reviewed without the data."""
    previews = pa.nulls(len(data), pa.string()) if data.previews is None else pa.array(data.previews, pa.string())
    return table.add_column(PREVIEW_COLUMN_INDEX, "preview", previews)


def _build_label_column(data: Dataset, class_labels: pa.Array) -> pa.Array:
    """A missing label is null. An unknown label keeps the form in which it was given, so the column becomes text."""
    is_unlabelled = data.labels < 0
    labels = class_labels.take(pa.array(data.labels, mask=is_unlabelled | (data.labels >= data.classes.count)))
    if data.raw_labels is None:
        return labels
    return pc.coalesce(labels.cast(pa.string()), pa.array(data.raw_labels, mask=is_unlabelled))
