"""Updating an existing store: adding, relabelling and erasing rows, OOD examples, and new calibration rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.drift.baseline import MIN_BASELINE_ROWS
from relgraph.core.errors import InputError, is_out_of_memory
from relgraph.core.fitting.calibration import calibrate_model, select_calibration_rows
from relgraph.core.fitting.ood_examples import fit_ood_examples
from relgraph.core.fitting.training import MIN_LABELLED_ROWS, get_reference_size
from relgraph.core.graph.nodes import Nodes
from relgraph.core.model.calibration import Calibration, CalibrationSet
from relgraph.core.model.model import Model
from relgraph.core.scores.outlier import OOD_P_VALUE
from relgraph.core.scoring import compute_row_statistics, compute_scores
from relgraph.core.search.corpus import Corpus
from relgraph.core.search.segment import SegmentRows
from relgraph.core.store.directory import lock_store
from relgraph.core.store.lineage import Lineage
from relgraph.core.store.manifest import Manifest
from relgraph.core.store.store import Store, load_store, save_store
from relgraph.core.updating.cut import update_cut
from relgraph.core.updating.segments import RowEdits, RowSelection, rebuild_segments
from relgraph.indexer.changes import Changes, File, read_changes
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.edit_plan import EditPlan, NewRows, plan_edits
from relgraph.indexer.encoding import describe_schema
from relgraph.indexer.refitting import create_training_data, get_refit_reason, refit_model
from relgraph.indexer.row_identity import normalize_ids

INHERITED_METADATA = "model_id", "features", "classes", "has_head", "false_alarm_rows", "settings"
"""The other keys are recomputed, or described rows that have changed since."""


@dataclass(frozen=True)
class Update:
    manifest: Manifest
    summary: dict[str, Any]
    """What was done. docs/updating.md lists the keys."""


def update(
    folder: File,
    *,
    add: Dataset | File | None = None,
    relabel: Mapping[Any, Any] | File | None = None,
    remove: Iterable[Any] | File | None = None,
    foreign: Dataset | File | None = None,
    calibration: Dataset | File | None = None,
    columns: Mapping[str, str] | None = None,
    device: object = "auto",
    trust_class_order: bool = False,
) -> Update:
    """Change the store in the directory `folder` atomically. A concurrent update waits for this one.

    add: rows to add. They replace the rows that have the same ids, but not their confirmed labels.
    relabel: labels by id, or a table of them. These labels count as correct from now on.
    remove: ids, or a table of them, whose rows are erased.
    foreign: examples of out-of-distribution rows that should have been rejected.
    calibration: rows that replace the calibration rows.
    columns: the names of the files' arrays, as for `read`.
    device: where the model is refitted, if that is necessary.
    """
    if all(argument is None for argument in (add, relabel, remove, foreign, calibration)):
        raise InputError("there is nothing to do: give --add, --relabel, --remove, --foreign or --calibration")
    directory = Path(folder)
    Manifest.read_from(directory)
    with lock_store(directory):
        previous = load_store(directory, for_update=True)
        changes = read_changes(
            previous.store,
            add=add,
            relabel=relabel,
            remove=remove,
            foreign=foreign,
            calibration=calibration,
            columns=columns or {},
        )
        revision = _Revision(previous.store, changes, plan_edits(previous.store, changes, trust_class_order))
        store = revision.build_store(device)
        metadata = {key: previous.manifest.metadata.get(key) for key in INHERITED_METADATA} | _describe_store(store)
        return Update(save_store(store, metadata, directory, previous), revision.summary)


def load_training_data(directory: File) -> tuple[Dataset, Model]:
    """Return a store's current training rows, in the order in which it received them, and its model."""
    store, _ = load_store(Path(directory), for_update=True)
    selections = [RowSelection.from_all_rows(SegmentRows.from_segment(segment)) for segment in store.corpus.segments]
    calibration_set = store.calibration.calibration_set
    is_reviewed = calibration_set.is_confirmed & calibration_set.is_held_out
    labels = np.array([*map(str, store.model.classes.labels), ""], object)[calibration_set.rows.labels[is_reviewed]]
    held_out_decisions = dict(zip(map(str.strip, calibration_set.ids[is_reviewed]), labels, strict=True))
    return replace(create_training_data(selections, store.model), other_decisions=held_out_decisions), store.model


class _Revision:
    """The steps from a store and a plan to the next revision. Each step adds to `summary`."""

    def __init__(self, store: Store, changes: Changes, plan: EditPlan) -> None:
        self._store = store
        self._changes = changes
        self._plan = plan
        self.summary: dict[str, Any] = {**plan.summary, "refitted": "", "warnings": list(plan.warnings)}

    def build_store(self, device: object) -> Store:
        store, changes, plan = self._store, self._changes, self._plan
        selections = self._select_training_rows()
        lineage = self._advance_lineage()
        examples = plan.ood_examples
        if refit := self._refit_if_due(lineage, selections, device):
            model, corpus, calibration_set = refit
            lineage = replace(lineage, fitted_row_count=len(corpus), changed_row_count=0, added_outlier_count=0)
            if examples:
                rows = examples.rows
                examples = replace(examples, rows=model.encode_rows(rows.features, rows.probs, rows.labels))
        else:
            model, calibration_set = store.model, plan.calibration_set
            corpus = _update_corpus(store, plan.segment_edits, selections)
            if changes.calibration:
                selected, _ = select_calibration_rows(model, corpus, calibration_set.rows)
                calibration_set = calibration_set.select_rows(selected)
        if refit or changes.calibration:
            planned_count = len(plan.calibration_set.rows) + sum(len(selection.positions) for selection in selections)
            self.summary["calibration_rows"] = len(calibration_set.rows)
            self.summary["duplicates_dropped"] = planned_count - len(corpus) - len(calibration_set.rows)
        if examples is not (model.ood_example_model and model.ood_example_model.examples):
            model = fit_ood_examples(model, corpus, examples)
        calibration = self._calibrate_if_possible(model, corpus, calibration_set)

        updated = Store(model, corpus, calibration, lineage)
        mentioned_ids = plan.mentioned_ids | normalize_ids(plan.calibration_set.ids)
        present_ids = mentioned_ids.intersection(map(str.strip, updated.iter_ids()))
        return replace(updated, lineage=lineage.with_ids(present_ids, mentioned_ids - present_ids))

    def _select_training_rows(self) -> list[RowSelection]:
        selections = list(map(RowEdits.apply_to, self._plan.segment_edits, self._store.corpus.segments, strict=True))
        if self._plan.added:
            added_rows, counts = _score_added_rows(self._store, self._plan.added)
            selections.append(RowSelection.from_all_rows(added_rows))
            self.summary |= counts
        labelled_count = sum(np.count_nonzero(rows.labels[kept] != UNLABELLED) for rows, kept, _ in selections)
        if labelled_count < MIN_LABELLED_ROWS:
            if not self._changes.erased_ids:
                raise InputError(f"the store must keep at least {MIN_LABELLED_ROWS} labelled rows")
            self.summary["warnings"].append(
                f"the store has {labelled_count} labelled rows left, so its scores are meaningless: index again"
            )
        return selections

    def _advance_lineage(self) -> Lineage:
        lineage, changes, plan = self._store.lineage, self._changes, self._plan
        changed_masks = map(RowEdits.find_changed_rows, plan.segment_edits, self._store.corpus.segments, strict=True)
        changed_count = sum(int(mask.sum()) for mask in changed_masks) + (len(plan.added.ids) if plan.added else 0)
        received_count = sum(len(data) for data in (changes.added, changes.ood_examples) if data)
        return replace(
            lineage,
            revision=lineage.revision + 1,
            received_row_count=lineage.received_row_count + received_count,
            changed_row_count=lineage.changed_row_count + changed_count,
            added_outlier_count=lineage.added_outlier_count + self.summary.get("added_outliers", 0),
        )

    def _refit_if_due(
        self, lineage: Lineage, selections: list[RowSelection], device: object
    ) -> tuple[Model, Corpus, CalibrationSet] | None:
        """A refit that fails is postponed, so that it cannot block an erasure, unless the old model lacks a class."""
        model, classes = self._store.model, self._changes.classes
        reason = get_refit_reason(model, lineage, classes)
        if not reason:
            return None
        try:
            refit = refit_model(model, classes, selections, self._plan.calibration_set, device)
        except Exception as error:
            if classes.count != model.classes.count or not (isinstance(error, InputError) or is_out_of_memory(error)):
                raise
            self.summary["warnings"].append(f"a refit is due, since {reason}, but it failed and was postponed: {error}")
            return None
        self.summary["refitted"] = reason
        return refit

    def _calibrate_if_possible(self, model: Model, corpus: Corpus, calibration_set: CalibrationSet) -> Calibration:
        """An erasure may leave too few calibration rows. The store then keeps what was derived from them."""
        previous = self._store.calibration
        row_count = len(calibration_set.rows)
        if row_count >= MIN_BASELINE_ROWS:
            return calibrate_model(
                model, corpus, calibration_set, previous=None if self.summary["refitted"] else previous
            )
        shortage = f"the store has {row_count} calibration rows left, and calibration needs {MIN_BASELINE_ROWS}"
        if self._changes.ood_examples:
            raise InputError(f"{shortage}, so OOD examples would invalidate its p-values: give --calibration too")
        self.summary["warnings"].append(
            f"{shortage}. It keeps its last p-values and drift baselines, which no longer follow its updates, and it "
            "cannot be refitted or take OOD examples until you give --calibration"
        )
        return replace(previous, calibration_set=calibration_set)


def _score_added_rows(store: Store, added: NewRows) -> tuple[SegmentRows, dict[str, int]]:
    """Score the rows against the store as it was, to decide which of them may join the reference set."""
    model, rows = store.model, added.rows
    known_labels = np.where(rows.labels < model.classes.count, rows.labels, UNLABELLED)
    statistics = compute_row_statistics(model, store.corpus, replace(rows, labels=known_labels))
    scores = compute_scores(statistics, model.outlier_model, store.calibration.scores, OOD_P_VALUE)
    is_label_error = scores["is_label_error"] & ~added.is_confirmed

    # New rows join the reference set at the same rate as the existing rows did.
    first_row_number = store.lineage.received_row_count
    total_count = len(store.corpus) + len(rows)
    reference_fraction = get_reference_size(model.settings, total_count) / total_count
    is_sampled = np.random.default_rng(first_row_number).random(len(rows)) < reference_fraction
    is_reference = is_sampled & (~is_label_error | model.settings.keep_flagged)

    norms = np.linalg.norm(rows.features, axis=1)
    segment_rows = SegmentRows.from_nodes(
        Nodes.from_rows(rows), norms, added.ids, first_row_number + np.arange(len(rows))
    )
    summary = {"added_label_errors": int(is_label_error.sum()), "added_outliers": int(scores["is_outlier"].sum())}
    return replace(segment_rows, is_confirmed=added.is_confirmed, is_reference=is_reference), summary


def _update_corpus(store: Store, segment_edits: list[RowEdits], selections: list[RowSelection]) -> Corpus:
    removed_from_cut = []
    for segment, edits in zip(store.corpus.segments, segment_edits, strict=True):
        positions = np.flatnonzero(edits.find_changed_rows(segment)[: segment.labelled_count])
        removed_from_cut.append((segment.nodes[positions], segment.cut.signs[positions]))
    segments = rebuild_segments(selections, store.corpus.segments[0].index, store.model.projection.whitening)
    return Corpus(update_cut(segments, removed_from_cut, store.model.settings))


def _describe_store(store: Store) -> dict[str, Any]:
    segments, calibration, ood_model = store.corpus.segments, store.calibration, store.model.ood_example_model
    return {
        **describe_schema(store.model.encoder),
        "revision": store.lineage.revision,
        "segments": list(map(len, segments)),
        "rows": len(store.corpus),
        "classes": store.model.classes.count,
        "labelled_rows": sum(segment.labelled_count for segment in segments),
        "confirmed_rows": sum(int(segment.is_confirmed.sum()) for segment in segments),
        "changed_since_fit": store.lineage.changed_row_count,
        "calibration_rows": len(calibration.calibration_set.rows),
        "reference_rows": sum(len(segment.reference_positions) for segment in segments),
        "foreign_examples": len(ood_model.examples.ids) if ood_model else 0,
        "drift_kinds": [shift.kind.public_name for shift in calibration.baseline.shifts],
        "own_baselines": list(calibration.source_baselines),
    }
