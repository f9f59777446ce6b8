"""`relgraph audit`."""

from pathlib import Path
from typing import Any

import typer

from relgraph.cli.options import (
    ColumnsOption,
    DataArgument,
    DeviceOption,
    JsonOption,
    LabelsOption,
    OutputTableOption,
    PreviewsOption,
    ReportOption,
    check_output_path,
    with_option_group,
)
from relgraph.cli.process import pause_garbage_collection
from relgraph.cli.terminal import print_summary, show_progress_bar, summarize_report
from relgraph.cli.training_options import (
    HeadOption,
    TrustClassOrderOption,
    create_settings,
    merge_settings,
    read_training_data,
    run_preflight_checks,
)
from relgraph.core.model.model import Settings
lazy from relgraph.indexer.audit import Audit
lazy from relgraph.indexer.files import write_table
lazy from relgraph.indexer.report.audit import write_audit_report
lazy from relgraph.indexer.tables import add_preview_column
lazy from relgraph.indexer.update import load_training_data


@with_option_group("settings", create_settings)
def run_audit(
    *,
    context: typer.Context,
    data: DataArgument,
    output_path: OutputTableOption,
    report_path: ReportOption = None,
    include_previews: PreviewsOption = False,
    columns: ColumnsOption = None,
    labels_path: LabelsOption = None,
    head_path: HeadOption = None,
    trust_class_order: TrustClassOrderOption = False,
    settings: Settings,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Find label errors and outliers in training data. DATA may also be a store."""
    with pause_garbage_collection():
        from relgraph.core.runtime.ranks import is_leader, join_process_group, suspend_process_group
        from relgraph.core.store.manifest import MANIFEST_NAME
        from relgraph.indexer.audit import audit

    check_output_path(output_path, data, labels_path)
    with join_process_group():
        with show_progress_bar():
            if (data / MANIFEST_NAME).exists():
                if labels_path or columns or head_path:
                    raise typer.BadParameter(
                        f"{data} is a store, so --labels, --column and --head do not apply; use `relgraph update`"
                    )
                training_data, model = load_training_data(data)
                settings = merge_settings(model.settings, context)
                head = None
                trust_class_order = True
            else:
                training_data, head = read_training_data(data, columns, labels_path, head_path)
            run_preflight_checks(training_data, settings)
            result = audit(
                training_data,
                settings,
                head=head,
                device=device,
                trust_class_order=trust_class_order,
                overwrite_probs=not report_path,
            )
        if is_leader():
            with suspend_process_group():
                summary = _write_results(result, output_path, report_path, data.resolve().name, include_previews)
            print_summary(summary, as_json=as_json)


def _write_results(
    result: Audit, output_path: Path, report_path: Path | None, data_name: str, include_previews: bool
) -> dict[str, Any]:
    """Write the table and any report, and return the command's summary."""
    table = result.table()
    if include_previews:
        table = add_preview_column(table, result.data)
    write_table(table, output_path)
    summary = result.to_summary() | {"scores": str(output_path)}
    if report_path:
        previews = write_audit_report(result, report_path, name=data_name)
        summary |= summarize_report(report_path, previews)
    return summary
