"""Building a store from training rows and calibration rows."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from relgraph.core.drift.baseline import DEFAULT_FALSE_ALARM_ROWS, validate_false_alarm_rows
from relgraph.core.errors import InputError, StoreError
from relgraph.core.fitting.calibration import calibrate_model, select_calibration_rows
from relgraph.core.model.calibration import CalibrationSet
from relgraph.core.model.model import Head, Model, Settings
from relgraph.core.model.table_encoder import ColumnType
from relgraph.core.rows import Rows, Status
from relgraph.core.runtime.ranks import is_leader
from relgraph.core.scores.duplicate import NO_DUPLICATE
from relgraph.core.store.directory import check_destination, lock_store
from relgraph.core.store.lineage import Lineage
from relgraph.core.store.manifest import Manifest
from relgraph.core.store.store import Store, read_lineage, save_store
from relgraph.indexer.audit import audit, select_valid_rows
from relgraph.indexer.dataset import Dataset, as_input_errors
from relgraph.indexer.encoding import encode_training_data
from relgraph.indexer.forecast import check_memory
from relgraph.indexer.holdout import split_holdout
from relgraph.indexer.row_identity import CALIBRATION_PREFIX, normalize_ids, rename_colliding_ids


def index(
    data: Dataset,
    folder: Path | str,
    calibration: Dataset | None = None,
    settings: Settings | None = None,
    **options: Any,
) -> Manifest | None:
    """Write a store to the directory `folder`, and return its manifest. Under `torchrun`, only rank 0 does either.

    `calibration` holds rows that the classifier was not trained on. See `build_store` for the options.
    """
    directory = Path(folder)
    check_destination(directory)
    initial_store_id = _read_store_id(directory)
    store, metadata = build_store(data, calibration, settings, **options)
    if not is_leader():
        return None
    with lock_store(directory):
        if _read_store_id(directory) != initial_store_id:
            raise StoreError(
                f"{directory} was changed while this index was being built, so nothing was written: that change would "
                "be lost. Index again from data that includes it, or write to another directory"
            )
        with suppress(StoreError):  # There is no previous store, or it is damaged.
            # Servers may not have loaded its erasures yet.
            store = replace(store, lineage=store.lineage.with_absent_ids_from(read_lineage(directory)))
        return save_store(store, metadata, directory)


def _read_store_id(directory: Path) -> str | None:
    with suppress(StoreError):
        return Manifest.read_from(directory).id
    return None


def build_store(
    data: Dataset,
    calibration: Dataset | None = None,
    settings: Settings | None = None,
    *,
    head: Head | None = None,
    hold_out: float | None = None,
    model_id: str | None = None,
    false_alarm_rows: int = DEFAULT_FALSE_ALARM_ROWS,
    device: object = "auto",
    trust_class_order: bool = False,
    overwrite_probs: bool = False,
) -> tuple[Store, dict[str, Any]]:
    """Return a store in memory, and the metadata for its manifest.

    Instead of `calibration`, `hold_out` sets aside that fraction of the data, which is valid only if its probabilities
    are cross-validated. Data without probabilities needs neither. `overwrite_probs` avoids a copy by overwriting
    `data.probs`.
    """
    validate_false_alarm_rows(false_alarm_rows)
    check_memory(data)
    training_ids = normalize_ids([*data.ids, *data.dropped_ids])
    is_held_out = calibration is None
    renamed_count = 0
    if calibration is None:
        if hold_out is None and (data.probs is not None or head):
            raise InputError(
                "give --calibration rows that the model never trained on, or --hold-out a fraction of these rows "
                "if their probabilities are cross-validated"
            )
        data, calibration = split_holdout(replace(data, has_ids=True), hold_out, has_head=head is not None)
    elif hold_out is not None:
        raise InputError("give either calibration rows or a fraction to hold out, not both")
    elif calibration.has_ids:
        calibration_ids = rename_colliding_ids(calibration.ids, training_ids, CALIBRATION_PREFIX)
        renamed_count = int(np.count_nonzero(calibration_ids != calibration.ids))
        calibration = replace(calibration, ids=calibration_ids)
    data = encode_training_data(data, has_head=head is not None)
    ignored_names = data.encoder.get_names(ColumnType.IGNORED) if data.encoder else ()
    # A mismatch is reported before the slow steps.
    calibration = calibration.reorder_features(data.feature_names, ignored_names)

    result = audit(
        data, settings, head=head, device=device, trust_class_order=trust_class_order, overwrite_probs=overwrite_probs
    )
    model, corpus = replace(result.model, model_id=model_id), result.corpus
    rows, is_valid = encode_valid_rows(calibration, model, "calibration", trust_class_order)
    selected, statistics = select_calibration_rows(model, corpus, rows)
    calibration_set = create_calibration_set(calibration[is_valid], rows, false_alarm_rows, is_held_out=is_held_out)
    fitted_calibration = calibrate_model(model, corpus, calibration_set.select_rows(selected), statistics[selected])

    received_ids = training_ids | normalize_ids(calibration.ids if calibration.has_ids else ())
    excluded_ids = received_ids - normalize_ids([*corpus.ids, *fitted_calibration.calibration_set.ids])
    lineage = Lineage.create_initial(len(data) + len(calibration), len(corpus), excluded_ids)
    settings_fields = asdict(model.settings)
    metadata = {
        "model_id": model_id,
        **result.to_summary(),
        "revision": 0,
        "segments": [len(corpus)],
        "calibration_rows": len(selected),
        "invalid_calibration_rows": len(calibration) - len(rows),
        "leaked_calibration_rows": int((statistics["duplicate_of"] != NO_DUPLICATE).sum()),
        "duplicates_dropped": len(rows) - len(selected),
        **({"renamed_calibration_ids": renamed_count} if renamed_count else {}),
        "reference_rows": sum(len(segment.reference_positions) for segment in corpus.segments),
        "has_head": model.head is not None,
        "false_alarm_rows": false_alarm_rows,
        "drift_kinds": [shift.kind.public_name for shift in fitted_calibration.baseline.shifts],
        "own_baselines": list(fitted_calibration.source_baselines),
        "settings": settings_fields.pop("kernel") | settings_fields,
    }
    return Store(model, corpus, fitted_calibration, lineage), metadata


def create_calibration_set(data: Dataset, rows: Rows, false_alarm_rows: int, *, is_held_out: bool) -> CalibrationSet:
    """`rows` are the encoded rows of `data`, which supplies their ids, sources and confirmed labels."""
    blanks = np.full(len(data), "", object)
    return CalibrationSet(
        rows=rows,
        sources=blanks if data.sources is None else data.sources,
        ids=data.ids if data.has_ids else blanks,
        is_held_out=np.full(len(data), is_held_out),
        is_confirmed=np.zeros(len(data), bool) if data.is_confirmed is None else data.is_confirmed,
        false_alarm_rows=false_alarm_rows,
    )


def encode_valid_rows(data: Dataset, model: Model, role: str, trust_class_order: bool) -> tuple[Rows, np.ndarray]:
    """Encode further data for the model. Returns its valid rows, and an (n,) mask of them. Errors name the `role`."""
    data = data.reorder_features(model.feature_names, model.ignored_names)
    probs = None if model.head else data.probs
    for name, matrix, expected in (
        ("features", data.features, model.column_count),
        ("classes", probs, model.classes.count),
    ):
        if matrix is not None and matrix.shape[1] != expected:
            raise InputError(f"the {role} rows have {matrix.shape[1]} {name}, the training rows {expected}")
    with as_input_errors(role):
        if model.head is None and data.probs is None:
            raise InputError("it has no probs or logits, though the training rows have")
        encoded = model.encode_rows(model.encode_features(data.raw_features), data.probs, data.labels)
        rows, statuses = select_valid_rows(
            replace(data, features=encoded.features, probs=encoded.probs), trust_class_order
        )
    return rows, statuses == Status.OK
