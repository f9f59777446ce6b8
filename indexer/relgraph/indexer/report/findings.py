"""The content of the audit report: the rows to review, and the label noise by class, class pair and source."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relgraph.core.numerics import rank_within_class
from relgraph.core.rows import STATUS_NAMES
from relgraph.core.scores.duplicate import NO_DUPLICATE
from relgraph.indexer.audit import Audit
from relgraph.indexer.report.row_lists import (
    CONFLICTS_PER_ROW,
    MAX_LIST_ROWS,
    ListedConflict,
    RowList,
    build_invalid_list,
    build_label_error_lists,
    sort_by_score,
)

MAX_ROWS_WITH_CONFLICTS = 20_000
"""Finding a row's conflicts takes a pass over all rows, and they make its entry four times as large."""
LISTED_OUTLIER_FRACTION = 0.01
MIN_LISTED_OUTLIERS = 48
MAX_LISTED_OUTLIERS = 5000
LISTED_OUTLIERS_PER_CLASS = 3
"""These are listed even if they are not among the top outliers overall."""
MAX_LISTED_SOURCES = 100
MIN_NOISY_SOURCE_RATIO = 2
MIN_NOISY_SOURCE_FLAGGED_ROWS = 10
"""A source is called noisy if it has this many flagged rows, at that multiple of the other sources' rate."""


class GroupNoise(NamedTuple):
    """The label noise of one class or source."""

    name: str
    labelled_count: int
    flagged_count: int

    @property
    def flagged_rate(self) -> float:
        return self.flagged_count / max(self.labelled_count, 1)


class ConfusedPair(NamedTuple):
    label: str
    suggested_label: str
    row_count: int


class AuditFindings:
    """Every list that it returns is sorted by decreasing severity."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._data = audit.data
        self._scores = audit.scores
        self._class_names = [str(label) for label in audit.data.classes.labels]
        confirmed = audit.data.is_confirmed
        self._is_unreviewed = np.ones(len(audit.data), bool) if confirmed is None else ~confirmed
        self.flagged_rows = sort_by_score(self._scores["label_score"], self._scores["is_label_error"])
        self.outlier_rows = self._select_outliers()

    def build_row_lists(self) -> list[RowList]:
        outlier_description = (
            "The rows with the highest outlier scores, overall and in each class. A typical row scores 0, and a row "
            "one standard deviation farther out about 1. Clean data has top scores too, so inspect the rows."
        )
        outlier_scores = self._scores["outlier_score"][self.outlier_rows]
        return [
            *build_label_error_lists(self.flagged_rows, self._scores["label_score"], self._find_conflicts()),
            self._build_duplicate_list(),
            RowList("Outliers", outlier_description, self.outlier_rows, outlier_scores, "outlier score {}", "score"),
            build_invalid_list(STATUS_NAMES[self._scores["status"]]),
        ]

    def list_notes(self) -> list[str]:
        if len(self.flagged_rows) <= MAX_ROWS_WITH_CONFLICTS:
            return []
        return [f"Every flagged row is listed, but only the top {MAX_ROWS_WITH_CONFLICTS:,} have their conflicts."]

    def compute_class_noise(self) -> list[GroupNoise]:
        class_noise = self._compute_group_noise(self._data.labels, self._class_names)
        return sorted(class_noise, key=lambda noise: -noise.flagged_rate)

    def count_confused_pairs(self) -> list[ConfusedPair]:
        label_pairs = np.stack([self._data.labels, self._scores["suggested_label"]], axis=1)[self.flagged_rows]
        distinct_pairs, row_counts = np.unique(label_pairs, axis=0, return_counts=True)
        pairs = [
            ConfusedPair(self._class_names[label], self._class_names[suggested_label], row_count)
            for (label, suggested_label), row_count in zip(distinct_pairs.tolist(), row_counts.tolist(), strict=True)
        ]
        return sorted(pairs, key=lambda pair: -pair.row_count)

    def compute_source_noise(self) -> list[GroupNoise]:
        """Return the sources with the most flagged rows. Selecting by rate would favor sources of one or two rows."""
        if self._data.sources is None:
            return []
        sources = pa.array(self._data.sources, pa.large_string()).dictionary_encode()
        source_noise = self._compute_group_noise(sources.indices.to_numpy(), sources.dictionary.to_pylist())
        source_noise.sort(key=lambda noise: -noise.flagged_count)
        return sorted(source_noise[:MAX_LISTED_SOURCES], key=lambda noise: -noise.flagged_rate)

    def find_noisy_source(self, source_noise: Sequence[GroupNoise]) -> tuple[GroupNoise, GroupNoise] | None:
        """Return the first source that is far noisier than all other sources combined, and their total."""
        labelled_count = int((self._data.labels >= 0).sum())
        flagged_count = len(self.flagged_rows)
        for source in source_noise:
            others = GroupNoise("", labelled_count - source.labelled_count, flagged_count - source.flagged_count)
            is_noisier = source.flagged_rate >= MIN_NOISY_SOURCE_RATIO * others.flagged_rate
            if is_noisier and others.labelled_count and source.flagged_count >= MIN_NOISY_SOURCE_FLAGGED_ROWS:
                return source, others
        return None

    def _compute_group_noise(self, group_indices: np.ndarray, group_names: Sequence[str]) -> list[GroupNoise]:
        labelled_counts = np.bincount(group_indices[self._data.labels >= 0], minlength=len(group_names))
        flagged_counts = np.bincount(group_indices[self.flagged_rows], minlength=len(group_names))
        return list(map(GroupNoise, group_names, labelled_counts.tolist(), flagged_counts.tolist(), strict=True))

    def _find_conflicts(self) -> dict[int, list[ListedConflict]]:
        rows = self.flagged_rows[:MAX_ROWS_WITH_CONFLICTS]
        if not len(rows):
            return {}
        other_rows, relations = self._audit.find_conflicts(rows, CONFLICTS_PER_ROW)
        conflicts: dict[int, list[ListedConflict]] = {}
        for index, row in enumerate(rows.tolist()):
            edges = zip(other_rows[index].tolist(), relations[index].tolist(), strict=True)
            conflicts[row] = [(other_row, relation) for other_row, relation in edges if relation < 0]
        return conflicts

    def _select_outliers(self) -> np.ndarray:
        """Return the top outliers overall and of each class. An unlabelled row belongs to its suggested class."""
        is_valid = np.isin(np.arange(len(self._data)), self._audit.valid_indices)
        rows = sort_by_score(self._scores["outlier_score"], is_valid & self._is_unreviewed)
        labels = self._data.labels[rows]
        class_indices = np.where(labels < 0, self._scores["suggested_label"][rows], labels)
        overall_ranks = np.arange(len(rows))
        class_ranks, _ = rank_within_class(overall_ranks, class_indices)
        overall_count = np.clip(LISTED_OUTLIER_FRACTION * len(rows), MIN_LISTED_OUTLIERS, MAX_LISTED_OUTLIERS)
        return rows[(overall_ranks < overall_count) | (class_ranks < LISTED_OUTLIERS_PER_CLASS)]

    def _build_duplicate_list(self) -> RowList:
        """Groups with conflicting labels come first, and groups that are completely reviewed come last."""
        rows, row_groups, group_sizes = _group_duplicates(self._audit.get_first_duplicates())
        group_count = len(group_sizes)
        labels = self._data.labels[rows]
        distinct_group_labels = np.unique(np.stack([row_groups, labels])[:, labels >= 0], axis=1)
        label_counts = np.bincount(distinct_group_labels[0], minlength=group_count)
        is_reviewed = np.bincount(row_groups, self._is_unreviewed[rows], group_count) == 0
        group_order = np.lexsort((-group_sizes, label_counts < 2, is_reviewed))
        group_ranks = group_order.argsort()
        is_flagged = self._scores["is_label_error"][rows]
        rows = rows[np.lexsort((~is_flagged, group_ranks[row_groups]))]

        headings = []
        start = 0
        for group in group_order:
            if start >= MAX_LIST_ROWS:
                break
            disagreement = f" with {label_counts[group]} labels" if label_counts[group] > 1 else ""
            headings.append((start, f"{group_sizes[group]:,} copies{disagreement}"))
            start += int(group_sizes[group])
        description = "Groups of duplicates and near-duplicates. If a group's labels disagree, some are wrong."
        if len(rows) > MAX_LIST_ROWS:
            description += f" These are the first {MAX_LIST_ROWS:,} of {len(rows):,}; see the table's duplicate_of."
        return RowList("Near-duplicates", description, rows[:MAX_LIST_ROWS], headings=headings)


def _group_duplicates(duplicate_of: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (m,) the rows that are in a group of near-duplicates, (m,) their group indices, and the group sizes."""
    is_duplicate = duplicate_of != NO_DUPLICATE
    rows = np.union1d(np.flatnonzero(is_duplicate), duplicate_of[is_duplicate])
    first_rows = np.where(is_duplicate[rows], duplicate_of[rows], rows)
    _, row_groups, group_sizes = np.unique(first_rows, return_inverse=True, return_counts=True)
    return rows, row_groups, group_sizes
