"""The row lists of a report, serialized as the JSON that `rows.js` and `browser.js` read.

Each row is stored once, in columnar form, however many lists contain it. The page renders only the visible rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from relgraph.common.pages.renderer import to_json_numbers
from relgraph.core.classes import UNLABELLED
from relgraph.core.rows import FIRST_INVALID_STATUS, STATUS_NAMES
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.report.cells import serialize_cells
from relgraph.indexer.report.previews import Previews, load_previews

MIN_CONFIDENT_LABEL_SCORE = 0.8
"""The `label_score` that divides the flagged rows into two lists. Nearly all labels above it are wrong."""
MAX_LIST_ROWS = 100_000
CONFLICTS_PER_ROW = 3
CONFLICT_RANK_FACTOR = 4
"""A conflicting row's preview has this multiple of its flagged row's rank, so that flagged rows take priority."""

type ValueFormat = Literal["probability", "score", "text"]
type ListedConflict = tuple[int | dict[str, Any], float]
"""The conflicting row and its relation. The row is an index into the data, or a training row's id and label."""


@dataclass(frozen=True)
class RowList:
    """One tab of the page."""

    title: str
    description: str
    rows: np.ndarray
    """(m,) indices into the data, in display order."""
    values: np.ndarray | None = None
    """(m,) each row's value for the {} in `caption`."""
    caption: str = "{}"
    value_format: ValueFormat = "text"
    shows_suggestions: bool = False
    """Whether the rows are shown with their suggested label."""
    conflicts: Mapping[int, Sequence[ListedConflict]] = field(default_factory=dict)
    """By row index. A row is absent if its conflicts were not computed."""
    headings: Sequence[tuple[int, str]] = ()
    """The start position and the title of each group of rows."""


def sort_by_score(scores: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    """Return the indices of the selected rows, sorted by decreasing score."""
    rows = np.flatnonzero(is_selected)
    return rows[np.argsort(-scores[rows], kind="stable")]


def build_label_error_lists(
    flagged_rows: np.ndarray, label_scores: np.ndarray, conflicts: Mapping[int, Sequence[ListedConflict]]
) -> list[RowList]:
    """Split `flagged_rows` at `MIN_CONFIDENT_LABEL_SCORE`."""

    def build_list(title: str, description: str, rows: np.ndarray) -> RowList:
        if conflicts:
            description += " Each is shown next to the most similar rows that have another label."
        return RowList(
            title,
            description,
            rows,
            label_scores[rows],
            caption="{} likely wrong",
            value_format="probability",
            shows_suggestions=True,
            conflicts=conflicts,
        )

    is_confident = label_scores[flagged_rows] >= MIN_CONFIDENT_LABEL_SCORE
    confident_description = f"Labels that are at least {MIN_CONFIDENT_LABEL_SCORE:.0%} likely to be wrong."
    uncertain_description = "Labels that are more likely wrong than right. Review them carefully."
    return [
        build_list("Likely label errors", confident_description, flagged_rows[is_confident]),
        build_list("Possible label errors", uncertain_description, flagged_rows[~is_confident]),
    ]


def build_invalid_list(status_names: np.ndarray) -> RowList:
    rows = np.flatnonzero(np.isin(status_names, STATUS_NAMES[FIRST_INVALID_STATUS:]))
    reasons = np.array([name.replace("_", " ") for name in status_names[rows].tolist()], object)
    return RowList("Not scored", "Rows whose features or probabilities are invalid.", rows, reasons)


def serialize_row_lists(
    data: Dataset,
    row_lists: Sequence[RowList],
    suggested_labels: np.ndarray,
    flagged_scores: np.ndarray | None = None,
    is_outlier: np.ndarray | None = None,
) -> tuple[dict[str, Any], Previews]:
    """Return the page's JSON data for `row_lists`, and the previews that it contains.

    `suggested_labels` (n,) holds class indices. `flagged_scores` (n,) is `label_score`, with NaN for unflagged rows.
    `is_outlier` (n,) selects the rows of a table whose unusual columns are marked.
    """
    row_lists = [row_list for row_list in row_lists if len(row_list.rows)]
    rows = _sort_by_priority(row_lists)
    page_indices = np.zeros(len(data), np.int64)
    page_indices[rows] = np.arange(len(rows))
    previews = load_previews(data, rows)
    label_names, label_indices = _encode_labels(data, rows)
    sources = pa.array(() if data.sources is None else data.sources[rows], pa.large_string()).dictionary_encode()
    page_data = {
        "classes": label_names,
        "sources": sources.dictionary.to_pylist(),
        "rows": {
            "id": data.ids[rows].tolist(),
            "label": label_indices.tolist(),
            "suggestedLabel": suggested_labels[rows].tolist(),
            "labelScore": [] if flagged_scores is None else to_json_numbers(flagged_scores[rows]),
            "source": sources.indices.to_pylist(),
            "preview": previews.texts,
        },
        "cells": serialize_cells(data, rows, np.zeros(len(data), bool) if is_outlier is None else is_outlier),
        "thumbnails": list(previews.thumbnails.items()),
        "missingImages": sorted(set(previews.missing_paths).intersection(previews.texts)),
        "lists": [_serialize_list(row_list, page_indices.tolist()) for row_list in row_lists],
    }
    return page_data, previews


def _sort_by_priority(row_lists: Sequence[RowList]) -> np.ndarray:
    """Return every row that is listed or is a conflict, once, sorted by its best rank in any list."""
    row_blocks = [np.empty(0, np.int64)]
    rank_blocks = [np.empty(0, np.int64)]
    for row_list in row_lists:
        conflict_rows = []
        conflict_ranks = []
        for rank, row in enumerate(row_list.rows.tolist()):
            for other_row, _ in row_list.conflicts.get(row, ()):
                if isinstance(other_row, int):
                    conflict_rows.append(other_row)
                    conflict_ranks.append(CONFLICT_RANK_FACTOR * rank)
        row_blocks += [row_list.rows, np.array(conflict_rows, np.int64)]
        rank_blocks += [np.arange(len(row_list.rows)), np.array(conflict_ranks, np.int64)]
    sorted_rows = np.concatenate(row_blocks)[np.concatenate(rank_blocks).argsort(kind="stable")]
    _, first_occurrences = np.unique(sorted_rows, return_index=True)
    return sorted_rows[np.sort(first_occurrences)]


def _encode_labels(data: Dataset, rows: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the class names followed by the unknown labels of `rows`, and each row's index into that list."""
    class_names = list(map(str, data.classes.labels))
    label_indices = data.labels[rows]
    is_unknown = label_indices >= len(class_names)
    if data.raw_labels is None:
        return class_names, np.where(is_unknown, UNLABELLED, label_indices)
    unknown_labels, unknown_codes = np.unique(data.raw_labels[rows[is_unknown]], return_inverse=True)
    label_indices[is_unknown] = len(class_names) + unknown_codes
    return class_names + unknown_labels.tolist(), label_indices


def _serialize_list(row_list: RowList, page_indices: list[int]) -> dict[str, Any]:
    """`page_indices` maps a row of the data to its index in the page's columns."""

    def serialize_conflict(conflict: ListedConflict) -> ListedConflict:
        other_row, relation = conflict
        return page_indices[other_row] if isinstance(other_row, int) else other_row, float(f"{relation:.2g}")

    rows = row_list.rows.tolist()
    values = np.empty(0) if row_list.values is None else row_list.values
    conflicts_by_position = {
        position: list(map(serialize_conflict, row_list.conflicts[row]))
        for position, row in enumerate(rows)
        if row in row_list.conflicts
    }
    return {
        "title": row_list.title,
        "description": row_list.description,
        "rows": [page_indices[row] for row in rows],
        "values": values.tolist() if row_list.value_format == "text" else to_json_numbers(values),
        "caption": row_list.caption,
        "valueFormat": row_list.value_format,
        "showsSuggestions": row_list.shows_suggestions,
        "conflicts": conflicts_by_position,
        "headings": row_list.headings,
    }
