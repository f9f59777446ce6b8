"""Auditing a training set: scoring each row against all the others."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from relgraph.core.classes import UNLABELLED
from relgraph.core.device_check import select_verified_device
from relgraph.core.fitting.training import fit_model
from relgraph.core.model.model import Head, Model, Settings
from relgraph.core.model.trees import TreeHead
from relgraph.core.rows import Rows, Status, parse_rows
from relgraph.core.scores.columns import AUDIT_COLUMNS, SCORE_DTYPE, NamedColumns, ScoreColumns, fill_invalid_rows
from relgraph.core.scoring import find_conflicts
from relgraph.core.search.corpus import Corpus
from relgraph.indexer.class_order import check_class_order, check_probability_range
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.encoding import describe_schema, encode_training_data, impute_training_data
from relgraph.indexer.forecast import check_memory
from relgraph.indexer.heads import apply_head, fit_out_of_fold_head
from relgraph.indexer.tables import build_score_table


@dataclass(frozen=True)
class Audit:
    data: Dataset
    valid_indices: np.ndarray
    """The indices of the rows that could be scored. The others are excluded from the model and the corpus."""
    rows: Rows
    """Those rows, with missing values imputed and with the probabilities that were used."""
    model: Model
    corpus: Corpus
    scores: ScoreColumns
    """The scores of all rows, in input order. Statuses, classes and training rows are integers here."""
    memorization: float
    is_cut_approximate: bool

    @property
    def is_label_error(self) -> np.ndarray:
        return self.scores["is_label_error"]

    def table(self) -> pa.Table:
        """Return the scores, one row for each input row."""
        named_columns = NamedColumns(self.scores, self.data.classes, self.corpus.ids_or_blank)
        return build_score_table(self.data, {name: named_columns[name] for name in AUDIT_COLUMNS})

    def to_summary(self) -> dict[str, Any]:
        (segment,) = self.corpus.segments
        groups, labels = segment.row_entries, segment.nodes.labels
        differs_from_group = (labels != UNLABELLED) & (labels != labels[segment.entry_positions[groups]])
        return {
            "rows": len(self.data),
            "invalid_rows": len(self.data) - len(self.rows),
            "labelled_rows": int(self.rows.is_labelled.sum()),
            **self.data.summarize_relabelling(),
            "features": self.model.column_count,
            **describe_schema(self.model.encoder),
            "classes": self.rows.class_count,
            "label_errors": int(self.is_label_error.sum()),
            "estimated_noise_rate": round(self.model.noise_model.rate, 4),
            "memorised_labels": self.memorization > 0.5,
            "approximate_cut": self.is_cut_approximate,
            "low_support_rows": int((self.scores["status"] == Status.LOW_SUPPORT).sum()),
            "duplicate_rows": len(segment) - len(segment.entry_positions),
            "duplicate_groups": int((np.bincount(groups) > 1).sum()),
            "conflicting_groups": len(np.unique(groups[differs_from_group])),
        }

    def get_first_duplicates(self) -> np.ndarray:
        """Return (n,) `duplicate_of` as indices into the data, instead of positions in the corpus."""
        positions = self.scores["duplicate_of"]
        return np.where(positions < 0, positions, self._to_data_indices(positions))

    def find_conflicts(self, row_indices: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return (n, count) the rows that contradict these valid rows most, and their relations, padded with 0."""
        edges = find_conflicts(self.model, self.corpus, self.rows[self.valid_indices.searchsorted(row_indices)], count)
        if edges is None:
            return np.empty((len(row_indices), count), int), np.empty((len(row_indices), count))
        return self._to_data_indices(edges.positions), -edges.weights

    def _to_data_indices(self, positions: np.ndarray) -> np.ndarray:
        return self.valid_indices[self.corpus.segments[0].row_numbers[positions]]


def audit(
    data: Dataset,
    settings: Settings | None = None,
    *,
    head: Head | None = None,
    device: object = "auto",
    trust_class_order: bool = False,
    overwrite_probs: bool = False,
) -> Audit:
    """Score every row against the others. Data without probabilities gets them from `head`, or from a fitted one.

    `overwrite_probs` avoids a copy by overwriting `data.probs`. No report can be written from such an audit.
    """
    check_memory(data)
    verified_device = select_verified_device(device)
    data = encode_training_data(data, has_head=head is not None)
    encoded, imputation_values = impute_training_data(data)
    model_head: Head | TreeHead | None = head
    if head:
        encoded = apply_head(encoded, head)
    elif data.probs is None:
        model_head, probs = fit_out_of_fold_head(encoded)
        encoded = replace(encoded, probs=probs)
        trust_class_order = True

    rows, statuses = select_valid_rows(encoded, trust_class_order)
    valid_indices = np.flatnonzero(statuses == Status.OK)
    fit = fit_model(
        rows,
        data.ids[valid_indices],
        settings or Settings(),
        verified_device,
        encoder=data.encoder,
        is_confirmed=None if data.is_confirmed is None else data.is_confirmed[valid_indices],
        overwrite_probs=overwrite_probs and not np.may_share_memory(rows.features, rows.probs),
    )

    scores = np.zeros(len(data), SCORE_DTYPE)
    scores["status"] = statuses
    scores[valid_indices] = fit.scores
    fill_invalid_rows(scores, statuses != Status.OK)
    model = replace(
        fit.model,
        classes=data.classes,
        feature_names=data.feature_names,
        head=model_head,
        imputation_values=imputation_values,
    )
    return Audit(data, valid_indices, rows, model, fit.corpus, scores, fit.memorization, fit.is_cut_approximate)


def select_valid_rows(data: Dataset, trust_class_order: bool) -> tuple[Rows, np.ndarray]:
    """Return the rows that can be scored, and (n,) the status of every row."""
    if data.probs is not None:
        check_probability_range(data.probs)
    rows, statuses = parse_rows(data.features, data.probs, data.labels)
    if (statuses != Status.OK).any():
        rows = rows[statuses == Status.OK]
    if not trust_class_order:
        check_class_order(rows, data.classes)
    return rows, statuses
