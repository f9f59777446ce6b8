"""`relgraph prune`."""

from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Annotated, Any, Literal

import typer

from relgraph.cli.options import (
    ColumnsOption,
    DataArgument,
    JsonOption,
    LabelsOption,
    OutputTableOption,
    ReportOption,
    check_output_path,
    read_dataset,
)
from relgraph.cli.process import pause_garbage_collection
from relgraph.cli.terminal import (
    format_value,
    print_json,
    print_summary,
    print_table,
    print_warning,
    show_progress_bar,
    stdout_console,
    summarize_report,
)
lazy from relgraph.indexer.prune_evaluation import Trial
lazy from relgraph.indexer.prune_result import PruneResult
lazy from relgraph.indexer.report.prune import write_prune_report

MAX_MATRIX_SOURCE_COUNT = 8
"""The divergence matrix of more sources does not fit a terminal. The report and the JSON still include it."""
HEADLINE_KEYS = (
    "rows",
    "compared_rows",
    "removed",
    "stop",
    "divergence_before",
    "divergence_after",
    "divergence_from_noise",
)


def run_prune(
    data: DataArgument,
    output_path: OutputTableOption,
    report_path: ReportOption = None,
    should_evaluate: Annotated[
        bool,
        typer.Option("--evaluate", help="Test an SVM and a random forest on each held-out source, before and after."),
    ] = False,
    method: Annotated[
        Literal["local", "joint"],
        typer.Option(
            help="local removes contradicted labels; joint also removes clusters that only some sources have."
        ),
    ] = "local",
    estimator: Annotated[
        Literal["histogram", "kernel"], typer.Option(help="The joint method's density estimator.")
    ] = "histogram",
    order: Annotated[float, typer.Option(help="The order of the Renyi divergence; 1 is Kullback-Leibler.")] = 1.0,
    target_divergence: Annotated[
        float | None, typer.Option("--divergence", help="Stop at this global divergence instead of the change point.")
    ] = None,
    removed_fraction: Annotated[
        float | None, typer.Option("--share", help="Stop at this fraction of the rows instead of the change point.")
    ] = None,
    columns: ColumnsOption = None,
    labels_path: LabelsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the rows that other sources contradict. DATA needs features, labels and sources."""
    with pause_garbage_collection():
        from relgraph.indexer.files import write_table
        from relgraph.indexer.prune import PruneSettings, prune
        from relgraph.indexer.prune_evaluation import evaluate_pruning
        from relgraph.indexer.report.prune_summary import build_prune_summary

    settings = PruneSettings(method, estimator, order, target_divergence, removed_fraction)
    check_output_path(output_path, data, labels_path)
    with show_progress_bar():
        dataset = read_dataset(data, columns, labels_path)
        pruning = prune(dataset, settings)
        write_table(pruning.table(dataset), output_path)
        trials = evaluate_pruning(dataset, pruning) if should_evaluate else []
        file_summary: dict[str, Any] = dataset.summarize_relabelling()
        if report_path:
            name = data.resolve().name
            conclusion, previews = write_prune_report(dataset, pruning, report_path, name=name, trials=trials)
            file_summary |= summarize_report(report_path, previews)
        else:
            conclusion = build_prune_summary(pruning, trials)

    for note in pruning.notes:
        print_warning(note)
    summary = pruning.to_summary()
    if as_json:
        evaluation = [asdict(trial) for trial in trials]
        print_json(summary | file_summary | {"verdict": str(conclusion), "evaluation": evaluation})
        return
    style = "bold red" if conclusion.tone == "alert" else "bold"
    stdout_console.print(format_value(conclusion), style=style, end="\n\n")
    print_summary({key: summary[key] for key in HEADLINE_KEYS} | file_summary)
    _print_sources(pruning)
    _print_conflicts(pruning)
    _print_divergence_matrices(pruning)
    _print_trials(trials)


def _print_sources(pruning: PruneResult) -> None:
    source_rows = [(source.name, source.rows, source.removed, source.in_own_clusters) for source in pruning.sources]
    _print_section("Sources", ("source", "rows", "removed", "in source-specific clusters"), source_rows)
    group_rows = [
        (source.name, group.rows, str(group.label), group.description)
        for source in pruning.sources
        for group in source.largest_removals
    ]
    _print_section("Largest groups removed", ("source", "rows", "label", "reason"), group_rows)


def _print_conflicts(pruning: PruneResult) -> None:
    headings = ("source", "its label", "disagreeing sources", "their label", "rows")
    rows = [
        (conflict.source, str(conflict.label), conflict.opponents, str(conflict.their_label), conflict.rows)
        for conflict in pruning.conflicts
    ]
    _print_section("Label conflicts without a majority", headings, rows)


def _print_divergence_matrices(pruning: PruneResult) -> None:
    if len(pruning.sources) > MAX_MATRIX_SOURCE_COUNT:
        return
    names = [format_value(source.name) for source in pruning.sources]
    for stage, matrix in (("before", pruning.pairwise_before), ("after", pruning.pairwise_after)):
        rows = []
        for name, divergences in zip(names, matrix, strict=True):
            cells = [f"{divergence:.3f}" for divergence in divergences]
            rows.append([name, *cells])
        _print_section(f"Pairwise divergence {stage}", ["", *names], rows)


def _print_trials(trials: Sequence[Trial]) -> None:
    headings = ("source", "model", "before", "after", "kept rows, before", "kept rows, after")
    _print_section("Accuracy on a held-out source", headings, [astuple(trial) for trial in trials])


def _print_section(title: str, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        stdout_console.print(f"\n{title}", style="bold")
        print_table(headings, rows)
