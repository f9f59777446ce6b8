"""`relgraph score`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import numpy as np

from relgraph.cli.connection_options import ConnectionOptions, convert_client_errors
from relgraph.cli.drift_display import print_alert, print_source_summary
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
    read_dataset,
    with_option_group,
)
from relgraph.cli.process import pause_garbage_collection
from relgraph.cli.terminal import print_json, print_summary, print_warning, show_progress_bar, summarize_report
from relgraph.common.inputs.tables import NamedFeatures
from relgraph.v1.limits import MAX_SOURCE_NAME_BYTES, MAX_SOURCES_PER_ASSESSMENT
lazy from relgraph.common.interface import ScoringInterface
lazy from relgraph.common.results import Scores
lazy from relgraph.core.classes import Classes
lazy from relgraph.core.runtime.progress import create_progress_callback
lazy from relgraph.indexer.dataset import Dataset
lazy from relgraph.indexer.files import write_table
lazy from relgraph.indexer.report.score import write_score_report
lazy from relgraph.indexer.tables import add_preview_column, build_score_table

DEGRADED_EXIT_STATUS = 3
"""Status 1 is an error, and status 2 a usage error."""
UNKNOWN_CLASS_NUMBER = -(10**17)
"""Far from every class number, so that the server mistakes it neither for a class name nor for a 1-based label."""


@with_option_group("connection", ConnectionOptions)
def run_score(
    data: DataArgument,
    output_path: OutputTableOption,
    connection: ConnectionOptions,
    store: Annotated[Path | None, typer.Option(help="Score against this store in process, without a server.")] = None,
    report_path: ReportOption = None,
    include_previews: PreviewsOption = False,
    device: DeviceOption = "auto",
    source: Annotated[str | None, typer.Option(help="Include the rows in this source's drift statistics.")] = None,
    conflict_count: Annotated[
        int, typer.Option("--conflicts", help="The number of conflicting training rows to list for each row.")
    ] = 0,
    alpha: Annotated[float, typer.Option(help="The false positive rate of is_outlier on in-distribution rows.")] = 0.01,
    model_id: Annotated[str | None, typer.Option(help="Fail if the store was built for a different model id.")] = None,
    columns: ColumnsOption = None,
    labels_path: LabelsOption = None,
    fail_on_degradation: Annotated[
        bool, typer.Option("--fail-on-harm", help=f"Exit with status {DEGRADED_EXIT_STATUS} if any source is degraded.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Score a file's rows on a server or against a store, and assess each of its sources for degradation."""
    check_output_path(output_path, data, labels_path)
    source_name = source or "default"
    with _open_scorer(connection, store, device) as scorer, show_progress_bar():
        store_info = scorer.info()
        classes = Classes.from_numbers(store_info.class_numbers, store_info.class_names)
        dataset = read_dataset(data, columns, labels_path, training_classes=classes)
        dataset = dataset.reorder_features(store_info.feature_names, store_info.ignored_features)
        dataset = replace(dataset, sources=_get_usable_sources(dataset), feature_names=store_info.feature_names)
        scores = scorer.assess(
            NamedFeatures(dataset.raw_features, headers=()),
            dataset.probs,
            _encode_labels(dataset, store_info.class_numbers),
            dataset.ids,
            dataset.sources,
            progress=create_progress_callback("Scoring"),
            source=source_name,
            conflicts=conflict_count,
            alpha=alpha,
            observe=source is not None,
            model_id=model_id,
        )

    table = build_score_table(dataset, scores.columns(), scores.conflicts if conflict_count else (), conflict_count)
    if include_previews:
        table = add_preview_column(table, dataset)
    write_table(table, output_path)
    summary = _summarize_scores(scores) | dataset.summarize_relabelling() | {"scores": str(output_path)}
    if report_path:
        previews = write_score_report(dataset, scores, report_path, name=data.resolve().name, source=source_name)
        summary |= summarize_report(report_path, previews)
    _print_result(summary, scores, as_json)
    if fail_on_degradation and any(source_summary.harms for source_summary in scores.summaries):
        raise typer.Exit(DEGRADED_EXIT_STATUS)


@contextmanager
def _open_scorer(connection: ConnectionOptions, store: Path | None, device: str) -> Iterator[ScoringInterface]:
    if store is None:
        with connection.open_client() as client:
            yield client
        return
    with pause_garbage_collection():
        from relgraph.service import Scorer

    with convert_client_errors(), Scorer(store, device=device) as scorer:
        yield scorer


def _get_usable_sources(dataset: Dataset) -> np.ndarray | None:
    """A source column that exceeds an assessment's limits holds something else, such as each row's URL."""
    if dataset.sources is None:
        return None
    names = set(dataset.sources.tolist())
    has_long_name = any(len(name.encode()) > MAX_SOURCE_NAME_BYTES for name in names)
    if len(names) > MAX_SOURCES_PER_ASSESSMENT or has_long_name:
        print_warning(
            f"The file has more than {MAX_SOURCES_PER_ASSESSMENT:,} sources, or a source name of more than "
            f"{MAX_SOURCE_NAME_BYTES:,} bytes, so all its rows are assessed as one source."
        )
        return None
    return dataset.sources


def _encode_labels(dataset: Dataset, class_numbers: list[int]) -> np.ndarray:
    """Return (n,) objects: each row's class number, `UNKNOWN_CLASS_NUMBER` for an unknown label, or None for none."""
    # An unknown label has the index C, the class count, and a missing label the index -1.
    number_by_index = np.array([*class_numbers, UNKNOWN_CLASS_NUMBER, None], object)
    return number_by_index[dataset.labels]


def _summarize_scores(scores: Scores) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "rows": len(scores),
        "outliers": int(scores.is_outlier.sum()),
        "labelled_rows": sum(source_summary.labelled_rows for source_summary in scores.summaries),
        "label_errors": int(scores.is_label_error.sum()),
    }
    row_count_by_status = Counter(scores.status.tolist())
    del row_count_by_status["ok"]
    summary.update(row_count_by_status)
    if scores.unwatched:
        summary["unwatched"] = True
    return summary


def _print_result(summary: dict[str, Any], scores: Scores, as_json: bool) -> None:
    if as_json:
        alerts = [asdict(alert) for alert in scores.alerts]
        sources = [asdict(source_summary) for source_summary in scores.summaries]
        print_json(summary | {"alerts": alerts, "sources": sources})
        return
    print_summary(summary)
    for alert in scores.alerts:
        print_alert(alert)
    for source_summary in scores.summaries:
        print_source_summary(source_summary)
