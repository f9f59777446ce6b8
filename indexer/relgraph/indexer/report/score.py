"""The report of `relgraph score`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit, logit

from relgraph.common.pages.renderer import to_json_numbers, write_page
from relgraph.common.reports import SourceSummary
from relgraph.common.results import Scores
from relgraph.core.numerics import solve_logit_offset
from relgraph.core.rows import FIRST_INVALID_STATUS, STATUS_NAMES
from relgraph.core.scores.error import ESTIMATE_SHARPNESS
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.report import TEMPLATE_DIRECTORY
from relgraph.indexer.report.previews import Previews
from relgraph.indexer.report.row_lists import (
    CONFLICTS_PER_ROW,
    MAX_LIST_ROWS,
    ListedConflict,
    RowList,
    ValueFormat,
    build_invalid_list,
    build_label_error_lists,
    serialize_row_lists,
    sort_by_score,
)

MAX_CHART_WINDOWS = 60
MIN_WINDOW_ROWS = 50
"""A chart has one point for each window of consecutive rows. A rate over fewer rows is mostly sampling noise."""
MISPREDICTION_THRESHOLD = 0.5
QUANTILES = {"low": 0.1, "median": 0.5, "high": 0.9}
SUMMED_FIELDS = (
    "rows",
    "invalid_rows",
    "outliers",
    "expected_outliers",
    "labelled_rows",
    "label_errors",
    "training_copies",
)


def write_score_report(data: Dataset, scores: Scores, path: Path, *, name: str, source: str = "default") -> Previews:
    """`scores` is the result of `assess` on the rows and sources of `data`. `source` applies to rows without one.

    If the store's features have names, `data` must have them too. The result says which previews could not be shown.
    """
    sources = np.full(len(data), source, object)
    if data.sources is not None:
        sources = np.where(data.sources, data.sources, source)
    is_valid = ~np.isin(scores.status, STATUS_NAMES[FIRST_INVALID_STATUS:])
    flagged_scores = np.where(scores.is_label_error, scores.label_score, np.nan)
    suggested_labels = data.classes.encode_labels(scores.suggested_label)
    row_lists = _build_row_lists(scores, is_valid)
    row_data, previews = serialize_row_lists(
        replace(data, sources=sources), row_lists, suggested_labels, flagged_scores, scores.is_outlier
    )

    row_metrics = _compute_row_metrics(data, scores, is_valid)
    rows_by_source = _group_rows(sources)
    summaries = sorted(scores.summaries, key=lambda summary: (-len(summary.harms), -_get_flagged_fraction(summary)))
    assessments = [
        _build_assessment_data(data, row_metrics, rows_by_source[summary.source], summary) for summary in summaries
    ]
    totals = {field_name: sum(getattr(summary, field_name) for summary in summaries) for field_name in SUMMED_FIELDS}
    write_page(
        TEMPLATE_DIRECTORY / "score.html",
        path,
        name=name,
        totals=totals,
        notes=previews.notes,
        data=row_data | {"assessments": assessments},
    )
    return previews


def _get_flagged_fraction(summary: SourceSummary) -> float:
    return (summary.outliers + summary.label_errors + summary.invalid_rows) / summary.rows


def _group_rows(sources: np.ndarray) -> dict[str, np.ndarray]:
    """Return the row indices of each source, in increasing order."""
    source_names, source_indices, row_counts = np.unique(sources, return_inverse=True, return_counts=True)
    row_groups = np.split(source_indices.argsort(kind="stable"), row_counts.cumsum()[:-1])
    return dict(zip(source_names.tolist(), row_groups, strict=True))


def _build_row_lists(scores: Scores, is_valid: np.ndarray) -> list[RowList]:
    flagged_rows = sort_by_score(scores.label_score, scores.is_label_error)
    conflicts: dict[int, list[ListedConflict]] = {}
    if scores.replies[0].conflicts:
        for row in flagged_rows.tolist():
            conflicts[row] = [
                ({"id": conflict.id, "label": conflict.label}, conflict.relation)
                for conflict in scores.conflicts[row][:CONFLICTS_PER_ROW]
            ]
    outlier_list = _build_truncated_list(
        "Outliers",
        "Rows that are far from the training data. The class filter uses an unlabelled row's suggested class.",
        sort_by_score(scores.outlier_score, scores.is_outlier & is_valid),
        scores.outlier_score,
        caption="outlier score {}",
        value_format="score",
    )
    misprediction_list = _build_truncated_list(
        "Likely mispredictions",
        "Rows whose prediction is more likely wrong than right.",
        sort_by_score(scores.error_score, scores.error_score > MISPREDICTION_THRESHOLD),
        scores.error_score,
        caption="prediction {} likely wrong",
        value_format="probability",
    )
    duplicate_list = _build_truncated_list(
        "Near-duplicates",
        "Near-duplicates of training rows.",
        np.flatnonzero(scores.duplicate_of != ""),
        scores.duplicate_of,
        caption="copy of {}",
        value_format="text",
    )
    return [
        *build_label_error_lists(flagged_rows, scores.label_score, conflicts),
        outlier_list,
        misprediction_list,
        duplicate_list,
        build_invalid_list(scores.status),
    ]


def _build_truncated_list(
    title: str, description: str, rows: np.ndarray, column: np.ndarray, *, caption: str, value_format: ValueFormat
) -> RowList:
    """`column` (n,) holds the caption's value for every row of the data."""
    if len(rows) > MAX_LIST_ROWS:
        description += f" These are the first {MAX_LIST_ROWS:,} of {len(rows):,}."
        rows = rows[:MAX_LIST_ROWS]
    return RowList(title, description, rows, column[rows], caption, value_format)


def _compute_row_metrics(data: Dataset, scores: Scores, is_valid: np.ndarray) -> dict[str, np.ndarray]:
    """Return (n,) values for each chart, with NaN for a row that does not count. Their mean is the charted rate.

    The exception is "estimated_accuracy", which holds `error_score` until `_estimate_row_accuracies` converts it.
    """
    is_labelled = np.isfinite(scores.label_score)
    is_correct = np.nan if data.probs is None else np.nan_to_num(data.probs).argmax(1) == data.labels
    return {
        "estimated_accuracy": scores.error_score,
        "measured_accuracy": np.where(is_labelled, is_correct, np.nan),
        "outlier_rate": np.where(is_valid, scores.is_outlier, np.nan),
        "wrong_label_rate": np.where(is_labelled, scores.is_label_error, np.nan),
    }


def _build_assessment_data(
    data: Dataset, row_metrics: dict[str, np.ndarray], rows: np.ndarray, summary: SourceSummary
) -> dict[str, Any]:
    """Return the summary and the chart series of the source that has `rows`."""
    window_count = np.clip(len(rows) // MIN_WINDOW_ROWS, 1, MAX_CHART_WINDOWS)
    windows = np.array_split(np.arange(len(rows)), window_count)
    # The first and last windows are repeated at the ends of the axis, so that even a single window gives a line.
    x_values = [0, *(window.mean().item() for window in windows), len(rows)]
    windows = [windows[0], *windows, windows[-1]]

    metrics = {name: values[rows] for name, values in row_metrics.items()}
    metrics["estimated_accuracy"] = _estimate_row_accuracies(metrics["estimated_accuracy"], summary.estimated_accuracy)
    series = {}
    for name, values in metrics.items():
        means = [window_values.mean() for window_values in _split_finite_values(values, windows)]
        series[name] = to_json_numbers(np.array(means))

    column_series = []
    for column in summary.columns:
        column_index = column if isinstance(column, int) else data.feature_names.index(column)
        values = data.features[rows, column_index]
        if np.isfinite(values).any():  # A text column has no quantiles.
            column_series.append({"name": column, **_compute_window_quantiles(values, windows)})
    return {"summary": asdict(summary), "xValues": x_values, "series": series, "columns": column_series}


def _split_finite_values(values: np.ndarray, windows: list[np.ndarray]) -> list[np.ndarray]:
    """Return the finite values of each window, or a single NaN if it has none."""
    finite_values = [values[window][np.isfinite(values[window])] for window in windows]
    return [window_values if len(window_values) else np.array([np.nan]) for window_values in finite_values]


def _compute_window_quantiles(values: np.ndarray, windows: list[np.ndarray]) -> dict[str, list[float | None]]:
    """Return a series for each of `QUANTILES`, rounded to four significant digits to keep the page small."""
    levels = list(QUANTILES.values())
    quantiles = np.array(
        [np.quantile(window_values, levels) for window_values in _split_finite_values(values, windows)]
    )
    return {
        name: [float(f"{value:.4g}") if np.isfinite(value) else None for value in series]
        for name, series in zip(QUANTILES, quantiles.T, strict=True)
    }


def _estimate_row_accuracies(error_scores: np.ndarray, estimated_accuracy: float | None) -> np.ndarray:
    """Return (n,) each row's term in its source's `estimated_accuracy`, as the store's `ErrorModel` computes it.

    The scores do not include the model's logit offset, so it is recovered as the one that gives that mean.
    """
    if estimated_accuracy is None:
        return np.full(len(error_scores), np.nan)
    logits = ESTIMATE_SHARPNESS * logit(error_scores)
    return 1 - expit(logits + solve_logit_offset(logits[~np.isnan(logits)], 1 - estimated_accuracy))
