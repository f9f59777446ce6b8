"""Drift reports, alerts and batch assessments as text that fits a terminal of 80 columns."""

from collections.abc import Sequence
from datetime import datetime

from rich.padding import Padding
from rich.text import Text

from relgraph.cli.terminal import format_value, print_table, stdout_console
lazy from relgraph.common.reports import DriftAlert, DriftReport, SourceRates, SourceStatus, SourceSummary

MAX_ALERT_ID_COUNT = 5
MAX_TABLE_NAME_LENGTH = 22
"""A longer source name would not leave enough width for the table's other columns."""
SOURCE_TABLE_HEADINGS = ("source", "state", "rows", "estimated\naccuracy", "measured\naccuracy", "wrong\nlabels")
DEGRADED_TAG = "DEGRADED"

RESOLUTION_DESCRIPTIONS = {
    "recovery": "This statistic has returned to its baseline.",
    "store_replaced": "The store was replaced. This does not mean that the traffic has recovered.",
    "accepted": "The traffic was accepted as the source's baseline.",
    "forgotten": "The source's state was deleted.",
    "handed_over": "The source's state was replaced by that of a replica that stopped.",
    "no_labels": "The source no longer sends labels.",
    "inputs_moved": "The input distribution has shifted, so the labels may be correct.",
}
"""By `DriftAlert.ended_by`."""
DEGRADATION_DESCRIPTIONS = {
    "foreign": "out-of-distribution rows",
    "features": "a broken column",
    "labels": "wrong labels",
    "accuracy": "reduced accuracy",
    "invalid": "invalid rows",
    "unknown_labels": "unknown labels",
    "repeats": "repeated rows",
    "training_copies": "mostly training rows",
}
"""By the values of `SourceSummary.harms`."""


def print_drift_report(report: DriftReport) -> None:
    """Print a table of one replica's sources, and then the details that the table cannot hold."""
    stdout_console.print(format_value(f"Replica {report.replica}: global divergence {report.global_divergence:.3g}"))
    table_rows = [
        (status.source, _format_state(status), status.rows_seen, *_format_rates(status))
        for status in report.sources
        if _can_fit_table(status)
    ]
    if table_rows:
        print_table(SOURCE_TABLE_HEADINGS, table_rows)
    for status in report.sources:
        sentences = _describe_source(status)
        if sentences:
            _print_entry(f"{status.source}:", sentences)


def _can_fit_table(status: SourceStatus) -> bool:
    return len(format_value(status.source)) <= MAX_TABLE_NAME_LENGTH


def _describe_source(status: SourceStatus) -> list[str]:
    sentences = []
    if not _can_fit_table(status):
        sentences.append(f"{_format_state(status)}, {status.rows_seen:,} rows.")
        sentences.extend(_describe_rates(status))
    if status.invalid_rows:
        sentences.append(f"{status.invalid_rows:,} invalid rows.")
    if status.own_baseline:
        sentences.append("It has its own baseline.")
    if status.alerts and status.divergence is not None:
        sentence = f"Its divergence is {status.divergence:.3g} from the calibration rows"
        if status.divergence_from_others is not None:
            sentence += f", and {status.divergence_from_others:.3g} from the other sources"
        sentences.append(f"{sentence}.")
    return sentences


def _format_state(status: SourceStatus) -> str:
    """The state `drifting` covers both a benign shift and a degradation, which are shown differently here."""
    is_degraded = status.state == "drifting" and any(alert.sustained for alert in status.alerts)
    return DEGRADED_TAG if is_degraded else status.state.replace("_", " ")


def print_alert(alert: DriftAlert) -> None:
    if alert.firing:
        sentences = [
            f"Onset at row {alert.onset_row:,}. Divergence {alert.divergence:.3g}, threshold {alert.threshold:.3g}.",
            *_describe_list("Columns", alert.columns),
            *_describe_list("Classes", alert.classes),
            *_describe_list("Ids", alert.ids[:MAX_ALERT_ID_COUNT]),
        ]
    else:
        sentences = [RESOLUTION_DESCRIPTIONS.get(alert.ended_by, alert.ended_by)]
    state, style = _get_alert_state_and_style(alert)
    timestamp = datetime.fromtimestamp(alert.time)
    title = f"{timestamp:%F %T}  {state}  {alert.source}  {alert.kind}  at row {alert.rows_seen:,}"
    _print_entry(title, sentences, style)


def _get_alert_state_and_style(alert: DriftAlert) -> tuple[str, str]:
    if alert.ended_by not in ("", "recovery"):
        return "ended", ""
    if alert.sustained:
        return "sustained", "red"
    if alert.firing:
        return "firing", "yellow"
    return "resolved", "green"


def print_source_summary(summary: SourceSummary) -> None:
    """Print the assessment of one source in a scored file."""
    sentences = [
        f"{summary.rows:,} rows, with {summary.outliers:,} outliers "
        f"where about {summary.expected_outliers:,.0f} are expected."
    ]
    if summary.invalid_rows:
        sentences.append(f"{summary.invalid_rows:,} are invalid.")
    if summary.labelled_rows:
        sentences.append(f"{summary.label_errors:,} of {summary.labelled_rows:,} labels are flagged.")
    sentences.extend(_describe_rates(summary))
    sentences.append(
        f"{summary.training_copies:,} rows are near-duplicates of training rows, and {summary.repeats:,} of each other."
    )
    sentences.extend(_describe_list("Shifted columns", summary.columns))
    if summary.harms:
        degradations = ", ".join(DEGRADATION_DESCRIPTIONS.get(kind, kind) for kind in summary.harms)
        _print_entry(f"{summary.source}  {DEGRADED_TAG}: {degradations}", sentences, "red")
    else:
        _print_entry(f"{summary.source}  not degraded", sentences, "green")


def _print_entry(title: str, sentences: Sequence[str], style: str = "") -> None:
    """Print a title, and a paragraph indented below it."""
    stdout_console.print(format_value(title), style=style)
    paragraph = Text(format_value(" ".join(sentences)))
    stdout_console.print(Padding.indent(paragraph, 2))


def _format_rates(rates: SourceRates) -> list[str]:
    """Return the estimated accuracy, measured accuracy and wrong label rate as percentages, or "" where unknown."""
    fractions = (rates.estimated_accuracy, rates.measured_accuracy, rates.wrong_label_rate)
    return ["" if fraction is None else f"{fraction:.1%}" for fraction in fractions]


def _describe_rates(rates: SourceRates) -> list[str]:
    estimated_accuracy, measured_accuracy, wrong_label_rate = _format_rates(rates)
    sentences = []
    if wrong_label_rate:
        interval = " to ".join(f"{bound:.1%}" for bound in rates.wrong_label_interval)
        sentences.append(f"About {wrong_label_rate} of the labels are wrong ({interval}).")
    if estimated_accuracy:
        sentences.append(f"Estimated accuracy is {estimated_accuracy}.")
    if measured_accuracy:
        sentences.append(f"Accuracy against the labels is {measured_accuracy}.")
    return sentences


def _describe_list(name: str, values: Sequence[object]) -> list[str]:
    """Return one sentence, or none if `values` is empty."""
    return [f"{name}: {', '.join(map(str, values))}."] if values else []
