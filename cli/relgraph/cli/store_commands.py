"""`relgraph index`, `update` and `info`, which build, modify and describe a store."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from relgraph.cli.options import (
    ColumnsOption,
    DataArgument,
    DeviceOption,
    JsonOption,
    LabelsOption,
    StoreArgument,
    parse_column_options,
    read_dataset,
    with_option_group,
)
from relgraph.cli.process import pause_garbage_collection
from relgraph.cli.terminal import format_value, print_summary, show_progress_bar, stderr_console
from relgraph.cli.training_options import (
    HeadOption,
    TrustClassOrderOption,
    create_settings,
    read_training_data,
    run_preflight_checks,
)
from relgraph.core.model.model import Settings
lazy from relgraph.core.store.manifest import Manifest
lazy from relgraph.indexer.dataset import Dataset
lazy from relgraph.indexer.prune import prune

UPDATE_METADATA_KEYS = ("revision", "rows", "segments", "foreign_examples")
"""The entries of the new manifest's metadata that `update` includes in its summary."""


@with_option_group("settings", create_settings)
def run_index(
    *,
    data: DataArgument,
    store_directory: Annotated[Path, typer.Option("--output", "-o", help="The store directory to write.")],
    calibration: Annotated[
        Path | None, typer.Option(exists=True, help="Rows that the classifier was not trained on. Labels are optional.")
    ] = None,
    hold_out: Annotated[
        float | None,
        typer.Option(help="Calibrate on this fraction of DATA, whose probabilities must be cross-validated."),
    ] = None,
    model_id: Annotated[str | None, typer.Option(help="Reject requests that name a different model id.")] = None,
    false_alarm_rows: Annotated[
        int, typer.Option(help="The mean number of in-distribution rows between false drift alerts, per source.")
    ] = 1_000_000,
    drop_spurious: Annotated[
        bool, typer.Option("--drop-spurious", help="Exclude the rows that `relgraph prune` would remove.")
    ] = False,
    columns: ColumnsOption = None,
    labels_path: LabelsOption = None,
    head_path: HeadOption = None,
    trust_class_order: TrustClassOrderOption = False,
    settings: Settings,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Build a store, against which `relgraph serve` and `relgraph score` score new rows."""
    with pause_garbage_collection():
        from relgraph.core.runtime.ranks import join_process_group
        from relgraph.indexer.index import index

    with show_progress_bar(), join_process_group():
        training_data, head = read_training_data(data, columns, labels_path, head_path)
        run_preflight_checks(training_data, settings)
        if drop_spurious:
            training_data = _drop_spurious_rows(training_data)
        calibration_data = None
        if calibration:
            calibration_data = read_dataset(
                calibration, columns, training_classes=training_data.classes, is_calibration=True
            )
        manifest = index(
            training_data,
            store_directory,
            calibration_data,
            settings,
            head=head,
            hold_out=hold_out,
            model_id=model_id,
            false_alarm_rows=false_alarm_rows,
            device=device,
            trust_class_order=trust_class_order,
            overwrite_probs=True,
        )
    if manifest:
        _print_manifest(manifest, as_json)


def _drop_spurious_rows(data: Dataset) -> Dataset:
    """Return the rows that pruning keeps. The other ids join `dropped_ids`, so that erasing them is not an error."""
    pruning = prune(data)
    spurious_ids = data.ids[pruning.is_spurious].tolist()
    for note in pruning.notes:
        stderr_console.print(format_value(note))
    stderr_console.print(f"Excluded {len(spurious_ids):,} spurious rows.")
    return replace(data[~pruning.is_spurious], dropped_ids=(*data.dropped_ids, *spurious_ids))


def _create_path_option(metavar: str, help_text: str) -> Any:
    return typer.Option(exists=True, metavar=metavar, help=help_text)


def run_update(
    store: StoreArgument,
    add: Annotated[
        Path | None, _create_path_option("DATA", "Add these rows, replacing any that have the same ids.")
    ] = None,
    relabel: Annotated[
        Path | None, _create_path_option("TABLE", "Correct labels by id, and mark them as confirmed.")
    ] = None,
    remove: Annotated[Path | None, _create_path_option("TABLE", "Erase the rows that have these ids.")] = None,
    foreign: Annotated[
        Path | None, _create_path_option("DATA", "Add examples of out-of-distribution rows that should be flagged.")
    ] = None,
    calibration: Annotated[Path | None, _create_path_option("DATA", "Replace the calibration rows.")] = None,
    columns: ColumnsOption = None,
    trust_class_order: TrustClassOrderOption = False,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Modify a store without rebuilding it. Servers load the new revision on `reload`, or with `serve --follow`."""
    with pause_garbage_collection():
        from relgraph.core.runtime.ranks import is_leader, join_process_group, suspend_process_group
        from relgraph.indexer.update import update

    with join_process_group():
        if not is_leader():  # Under torchrun, each rank would otherwise add the same rows.
            return
        with suspend_process_group(), show_progress_bar():
            result = update(
                store,
                add=add,
                relabel=relabel,
                remove=remove,
                foreign=foreign,
                calibration=calibration,
                columns=parse_column_options(columns),
                device=device,
                trust_class_order=trust_class_order,
            )
    metadata = {key: result.manifest.metadata[key] for key in UPDATE_METADATA_KEYS}
    print_summary({"store_id": result.manifest.id, **metadata, **result.summary}, as_json=as_json)


def run_info(store: StoreArgument, as_json: JsonOption = False) -> None:
    """Describe a store, and verify the checksums of its files."""
    manifest = Manifest.read_from(store)
    manifest.verify_checksums(store)
    _print_manifest(manifest, as_json)


def _print_manifest(manifest: Manifest, as_json: bool) -> None:
    summary = {"store_id": manifest.id, "created": manifest.created, **manifest.metadata}
    print_summary(summary, as_json=as_json)
