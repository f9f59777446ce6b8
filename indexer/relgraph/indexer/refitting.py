"""Refitting a store's model on the rows that the store holds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relgraph.core.classes import Classes
from relgraph.core.fitting.calibration import select_calibration_rows
from relgraph.core.model.calibration import CalibrationSet
from relgraph.core.model.model import Model
from relgraph.core.search.corpus import Corpus
from relgraph.core.store.lineage import Lineage
from relgraph.core.updating.segments import RowSelection, merge_selections
from relgraph.indexer.audit import audit
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.index import create_calibration_set

MAX_CHANGED_FRACTION = 1.0
MAX_ADDED_OUTLIER_FRACTION = 0.05
"""Both are relative to the rows that the model was fitted on. The first is high, since a refit resets drift state."""
MAX_NEW_CLASS_HOLDOUT_FRACTION = 0.3


def get_refit_reason(model: Model, lineage: Lineage, classes: Classes) -> str:
    """Return why the model no longer suits the rows, or an empty string."""
    fitted_count = lineage.fitted_row_count
    if classes.count != model.classes.count:
        return "a class was added"
    if lineage.changed_row_count > MAX_CHANGED_FRACTION * fitted_count:
        return f"{lineage.changed_row_count:,} rows have changed since the model was fitted on {fitted_count:,}"
    if lineage.added_outlier_count > MAX_ADDED_OUTLIER_FRACTION * fitted_count:
        return (
            f"{lineage.added_outlier_count:,} added rows are unlike the {fitted_count:,} that the model was fitted on"
        )
    return ""


def create_training_data(selections: Sequence[RowSelection], model: Model) -> Dataset:
    """Return the selected rows in the order in which the store received them."""
    rows = merge_selections(selections, lambda rows: rows.row_numbers.argsort())
    return Dataset(
        rows.features,
        rows.probs,
        rows.labels,
        model.classes,
        rows.ids,
        feature_names=model.feature_names,
        is_confirmed=rows.is_confirmed,
        is_encoded=True,
        encoder=model.encoder,
    )


def refit_model(
    model: Model, classes: Classes, selections: Sequence[RowSelection], calibration_set: CalibrationSet, device: object
) -> tuple[Model, Corpus, CalibrationSet]:
    """Return a new model and corpus for the selected rows, and the calibration rows that are usable with them."""
    data = replace(create_training_data(selections, model), classes=classes)
    if model.head and model.head.is_fitted:
        data, calibration_set = _hold_out_new_classes(replace(data, probs=None), model, calibration_set)
    result = audit(data, model.settings, device=device, trust_class_order=True)
    # The stored rows are already imputed, and the stored probabilities are those of any head that the user gave.
    new_model = replace(
        result.model,
        model_id=model.model_id,
        head=result.model.head or model.head,
        imputation_values=model.imputation_values,
    )
    rows = calibration_set.rows
    rows = new_model.encode_rows(rows.features, rows.probs, rows.labels)
    selected, _ = select_calibration_rows(new_model, result.corpus, rows)
    return new_model, result.corpus, replace(calibration_set, rows=rows).select_rows(selected)


def _hold_out_new_classes(
    data: Dataset, model: Model, calibration_set: CalibrationSet
) -> tuple[Dataset, CalibrationSet]:
    """The calibration rows must represent the traffic, so each new class gives them a proportional part of its rows."""
    calibration_count = len(calibration_set.rows)
    new_classes = np.setdiff1d(np.arange(model.classes.count, data.classes.count), calibration_set.rows.labels)
    fraction = min(calibration_count / max(1, calibration_count + len(data)), MAX_NEW_CLASS_HOLDOUT_FRACTION)
    is_held_out = np.isin(data.labels, new_classes) & (np.random.default_rng(0).random(len(data)) < fraction)
    held_out = data[is_held_out]
    rows = model.encode_rows(held_out.features, None, held_out.labels)
    additions = create_calibration_set(held_out, rows, calibration_set.false_alarm_rows, is_held_out=True)
    return data[~is_held_out], calibration_set.append_rows(additions)
