"""What an update's changes mean for each row of a store, by the rules in `row_identity`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relgraph.common.inputs.headers import format_names
from relgraph.core.classes import UNLABELLED
from relgraph.core.errors import InputError
from relgraph.core.model.calibration import CalibrationSet
from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import concatenate_rows, select_rows
from relgraph.core.scores.ood_examples import OodExamples
from relgraph.core.store.store import Store
from relgraph.core.updating.segments import RowEdits
from relgraph.indexer.changes import Changes, LabelDecision
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.index import create_calibration_set, encode_valid_rows
from relgraph.indexer.row_identity import (
    CALIBRATION_PREFIX,
    OOD_EXAMPLE_PREFIX,
    match_ids,
    normalize_ids,
    rename_colliding_ids,
)


@dataclass(frozen=True)
class NewRows:
    rows: Rows
    ids: np.ndarray
    is_confirmed: np.ndarray


@dataclass(frozen=True)
class EditPlan:
    segment_edits: list[RowEdits]
    added: NewRows | None
    """The new training rows."""
    calibration_set: CalibrationSet
    ood_examples: OodExamples | None
    """These two are the store's own objects if they are unchanged."""
    mentioned_ids: set[str]
    """The ids that the update adds or removes. Those that the new store lacks must be recorded as absent."""
    summary: dict[str, Any]
    warnings: list[str]


def plan_edits(store: Store, changes: Changes, trust_class_order: bool) -> EditPlan:
    return _EditPlanner(store, changes, trust_class_order).create_plan()


class _EditPlanner:
    def __init__(self, store: Store, changes: Changes, trust_class_order: bool) -> None:
        self._store = store
        self._changes = changes
        self._trust_class_order = trust_class_order
        self._summary: dict[str, Any] = {"added": 0, "relabelled": 0, "removed": 0}
        self._mentioned_ids = changes.erased_ids | changes.dropped_ids

        stored_set = store.calibration.calibration_set
        self._corpus_ids = normalize_ids(store.corpus.ids)
        self._held_out_ids = normalize_ids(stored_set.ids[stored_set.is_held_out])
        added_ids = normalize_ids(changes.added.ids if changes.added else ())
        self._training_ids = self._corpus_ids | self._held_out_ids | added_ids
        self._mentioned_ids |= added_ids

    def create_plan(self) -> EditPlan:
        changes = self._changes
        calibration_set, ood_examples = self._get_calibration_set(), self._get_ood_examples()
        calibration_ids = normalize_ids(calibration_set.ids)
        example_ids = normalize_ids(ood_examples.ids if ood_examples else ())
        self._check_ids(self._training_ids | calibration_ids, example_ids)

        added, replaced_ids = None, set[str]()
        decisions = changes.decisions
        if changes.added:
            trust_class_order = self._trust_class_order or bool(self._store.model.head)
            data, rows = self._encode_rows(changes.added, "added", trust_class_order)
            replaced_ids = normalize_ids(data.ids)
            decisions = self._collect_confirmed_labels(data, rows) | decisions
            added, calibration_set = self._route_added_rows(data, rows, decisions, calibration_set)

        removed_ids = changes.erased_ids | changes.dropped_ids
        segment_edits = []
        for segment in self._store.corpus.segments:
            is_removed = match_ids(segment.ids, removed_ids)
            is_kept = ~is_removed & ~match_ids(segment.ids, replaced_ids)
            labels = _apply_decisions(
                segment.ids, segment.nodes.labels, segment.is_confirmed, changes.decisions, is_kept
            )
            segment_edits.append(RowEdits(is_kept, *labels))
            self._count_rows("relabelled", labels[0] != segment.nodes.labels)
            self._count_rows("removed_training_rows", is_removed)
        calibration_set = self._edit_calibration_set(calibration_set)
        if ood_examples and (is_erased := match_ids(ood_examples.ids, changes.erased_ids)).any():
            self._count_rows("removed_foreign_examples", is_erased)
            ood_examples = select_rows(ood_examples, ~is_erased)

        warnings = _warn_of_renamed_rows(changes.erased_ids, calibration_ids | example_ids)
        return EditPlan(
            segment_edits, added, calibration_set, ood_examples, self._mentioned_ids, self._summary, warnings
        )

    def _count_rows(self, key: str, mask: np.ndarray) -> None:
        """Add to a count in the summary. A count of 0 creates no key."""
        if count := int(np.count_nonzero(mask)):
            self._summary[key] = self._summary.get(key, 0) + count

    def _encode_rows(self, data: Dataset, role: str, trust_class_order: bool) -> tuple[Dataset, Rows]:
        """Return the valid part of `data`, and its rows. Rows of a new class are validated as unlabelled."""
        model = self._store.model
        is_new_class = (data.labels >= model.classes.count) & (data.labels < self._changes.classes.count)
        known_labels = np.where(is_new_class, UNLABELLED, np.minimum(data.labels, model.classes.count))
        known_data = replace(data, labels=known_labels, classes=model.classes)
        rows, is_valid = encode_valid_rows(known_data, model, role, trust_class_order)
        self._summary[f"invalid_{role}_rows"] = len(data) - len(rows)
        return data[is_valid], replace(rows, labels=data.labels[is_valid])

    def _rename_ids(self, ids: np.ndarray, prefix: str) -> np.ndarray:
        renamed = rename_colliding_ids(ids, self._training_ids, prefix)
        self._count_rows("renamed_ids", renamed != ids)
        return renamed

    def _get_calibration_set(self) -> CalibrationSet:
        stored_set = self._store.calibration.calibration_set
        if data := self._changes.calibration:
            self._mentioned_ids |= normalize_ids(stored_set.ids)
            if data.has_ids:
                data = replace(data, ids=self._rename_ids(data.ids, CALIBRATION_PREFIX))
                self._mentioned_ids |= normalize_ids(data.ids)
            data, rows = self._encode_rows(data, "calibration", self._trust_class_order)
            return create_calibration_set(data, rows, stored_set.false_alarm_rows, is_held_out=False)
        ids = stored_set.ids.copy()
        ids[~stored_set.is_held_out] = self._rename_ids(ids[~stored_set.is_held_out], CALIBRATION_PREFIX)
        return stored_set if np.array_equal(ids, stored_set.ids) else replace(stored_set, ids=ids)

    def _get_ood_examples(self) -> OodExamples | None:
        ood_model = self._store.model.ood_example_model
        examples = ood_model.examples if ood_model else None
        if examples and (ids := self._rename_ids(examples.ids, OOD_EXAMPLE_PREFIX)) is not examples.ids:
            examples = replace(examples, ids=ids)
        if data := self._changes.ood_examples:
            data = replace(data, ids=self._rename_ids(data.ids, OOD_EXAMPLE_PREFIX))
            self._mentioned_ids |= normalize_ids(data.ids)
            data, rows = self._encode_rows(data, "foreign", trust_class_order=True)
            self._summary["added_foreign_examples"] = len(rows)
            new_examples = OodExamples(rows, data.ids)
            if examples is None:
                return new_examples
            is_replaced = match_ids(examples.ids, normalize_ids(data.ids))
            self._count_rows("replaced_foreign_examples", is_replaced)
            return concatenate_rows([select_rows(examples, ~is_replaced), new_examples])
        return examples

    def _check_ids(self, labelled_set_ids: set[str], example_ids: set[str]) -> None:
        """Reject ids that the store has never had, and count those that currently match no row."""
        changes = self._changes
        reviewed_ids = changes.decisions.keys() | changes.dropped_ids
        unmatched_ids = (reviewed_ids - labelled_set_ids) | (changes.erased_ids - labelled_set_ids - example_ids)
        candidates = np.array(sorted(unmatched_ids - example_ids - normalize_ids(self._store.iter_ids())), object)
        unknown_ids = candidates[~self._store.lineage.match_absent_ids(candidates)]
        if len(unknown_ids):
            names = format_names(list(map(repr, unknown_ids)))
            raise InputError(f"the store has no row with the id {names}, so nothing was changed")
        self._summary["removed"] = len((changes.erased_ids | changes.dropped_ids) - unmatched_ids)
        if changes.decisions:
            matched_decisions = (changes.decisions[row_id] for row_id in changes.decisions.keys() - unmatched_ids)
            self._summary["confirmed"] = sum(decision.is_confirmed for decision in matched_decisions)
        if unmatched_ids:
            self._summary["unmatched_ids"] = len(unmatched_ids)

    def _collect_confirmed_labels(self, data: Dataset, rows: Rows) -> dict[str, LabelDecision]:
        """A confirmed label outlives the replacement of its row, unless the new row's label is confirmed too."""
        stored_set = self._store.calibration.calibration_set
        replaced_ids = normalize_ids(data.ids)
        label_sets = [
            (segment.ids, segment.nodes.labels, segment.is_confirmed) for segment in self._store.corpus.segments
        ]
        label_sets.append((stored_set.ids, stored_set.rows.labels, stored_set.is_confirmed & stored_set.is_held_out))
        if data.is_confirmed is not None:
            label_sets.append((data.ids, rows.labels, data.is_confirmed))
        return {
            row_id: LabelDecision(label, is_confirmed=True)
            for ids, labels, is_confirmed in label_sets
            for row_id, label in zip(map(str.strip, ids[is_confirmed]), labels[is_confirmed].tolist(), strict=True)
            if row_id in replaced_ids
        }

    def _route_added_rows(
        self, data: Dataset, rows: Rows, decisions: Mapping[str, LabelDecision], calibration_set: CalibrationSet
    ) -> tuple[NewRows | None, CalibrationSet]:
        """A row that replaces a held-out row is held out too. All others become training rows."""
        labels, is_confirmed = _apply_decisions(data.ids, rows.labels, np.zeros(len(rows), bool), decisions)
        is_relabelled = match_ids(data.ids, self._changes.decisions)
        self._count_rows("relabelled", (labels != rows.labels) & is_relabelled)
        self._count_rows("kept_confirmed_labels", (labels != rows.labels) & ~is_relabelled)
        data, rows = replace(data, is_confirmed=is_confirmed), replace(rows, labels=labels)

        added_ids = normalize_ids(data.ids)
        held_out_ids = normalize_ids(calibration_set.ids[calibration_set.is_held_out]) & added_ids
        self._summary["added"] = len(rows)
        self._summary["replaced"] = len((added_ids & self._corpus_ids) | held_out_ids)
        is_held_out = match_ids(data.ids, held_out_ids - self._corpus_ids)
        if held_out_ids:
            self._count_rows("added_held_out_rows", is_held_out)
            is_replaced = calibration_set.is_held_out & match_ids(calibration_set.ids, held_out_ids)
            false_alarm_rows = calibration_set.false_alarm_rows
            additions = create_calibration_set(data[is_held_out], rows[is_held_out], false_alarm_rows, is_held_out=True)
            if data.sources is None:
                sources = dict(zip(map(str.strip, calibration_set.ids), calibration_set.sources, strict=True))
                additions.sources[:] = [sources[row_id.strip()] for row_id in additions.ids]
            calibration_set = calibration_set.select_rows(~is_replaced).append_rows(additions)
        added = select_rows(NewRows(rows, data.ids, is_confirmed), ~is_held_out)
        return added if len(added.ids) else None, calibration_set

    def _edit_calibration_set(self, calibration_set: CalibrationSet) -> CalibrationSet:
        changes, rows, ids = self._changes, calibration_set.rows, calibration_set.ids
        is_reviewable = calibration_set.is_held_out | ~match_ids(ids, self._training_ids)
        is_removed = match_ids(ids, changes.erased_ids) | (is_reviewable & match_ids(ids, changes.dropped_ids))
        labels, is_confirmed = _apply_decisions(
            ids, rows.labels, calibration_set.is_confirmed, changes.decisions, is_reviewable
        )
        self._count_rows("relabelled", labels != rows.labels)
        self._count_rows("relabelled_calibration_rows", labels != rows.labels)
        self._count_rows("removed_calibration_rows", is_removed)
        if is_removed.any() or (labels != rows.labels).any() or (is_confirmed != calibration_set.is_confirmed).any():
            edited = replace(calibration_set, rows=replace(rows, labels=labels), is_confirmed=is_confirmed)
            return edited.select_rows(~is_removed)
        return calibration_set


def _apply_decisions(
    ids: np.ndarray,
    labels: np.ndarray,
    is_confirmed: np.ndarray,
    decisions: Mapping[str, LabelDecision],
    is_eligible: np.ndarray | bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the new labels and the new `is_confirmed`."""
    labels, is_confirmed = labels.copy(), is_confirmed.copy()
    for row in np.flatnonzero(match_ids(ids, decisions) & is_eligible):
        labels[row], is_confirmed[row] = decisions[ids[row].strip()]
    return labels, is_confirmed


def _warn_of_renamed_rows(erased_ids: set[str], other_ids: set[str]) -> list[str]:
    namesakes = {prefix + row_id for row_id in erased_ids for prefix in (CALIBRATION_PREFIX, OOD_EXAMPLE_PREFIX)}
    kept_ids = sorted((namesakes & other_ids) - erased_ids)
    if not kept_ids:
        return []
    return [
        f"{len(kept_ids):,} rows from other files have the same numbers as erased rows, and were kept: "
        f"{format_names(list(map(repr, kept_ids)))}. If they are the same subjects, remove those ids too"
    ]
