"""Terminal output: results go to standard output, and progress and warnings to standard error."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
lazy from rich.progress import Progress

from relgraph.core.runtime.progress import report_progress_to
lazy from relgraph.indexer.report.previews import Previews

MAX_LISTED_ITEM_COUNT = 20
"""A longer list in a summary, such as one of ids, is truncated. `--json` prints all of it."""

# Markup is off so that brackets in class names and source names are printed literally.
stdout_console = Console(markup=False, emoji=False, highlight=False)
stderr_console = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def format_value(value: object) -> str:
    """Return `value` as text. Control characters are escaped, so a name cannot move the cursor or forge a line."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value))
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(value))


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def print_warning(message: str) -> None:
    stderr_console.print(format_value(message), style="yellow")


def print_summary(summary: Mapping[str, Any], *, as_json: bool = False) -> None:
    """Print a command's summary as one JSON object, or as a line for each key.

    The sentences under the key "warnings" go to standard error. The JSON object includes them too.
    """
    for warning in summary.get("warnings", ()):
        print_warning(f"Warning: {warning}")
    if as_json:
        print_json(summary)
        return
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim")
    grid.add_column(overflow="fold")
    for key, value in summary.items():
        if key != "warnings":
            grid.add_row(key.replace("_", " "), _format_summary_value(value))
    stdout_console.print(grid)


def _format_summary_value(value: object) -> str:
    if isinstance(value, Mapping):
        entries = [f"{format_value(key)}={_format_item(item)}" for key, item in value.items() if item is not None]
        return ", ".join(entries) or "none"
    if isinstance(value, list | tuple):
        text = ", ".join(map(_format_item, value[:MAX_LISTED_ITEM_COUNT]))
        if len(value) > MAX_LISTED_ITEM_COUNT:
            text += f" and {len(value) - MAX_LISTED_ITEM_COUNT:,} more (--json lists all)"
        return text or "none"
    return format_value(value) or "none"


def _format_item(item: object) -> str:
    """Format an item of a comma-separated list: numbers have no separators, and ambiguous strings are quoted."""
    if isinstance(item, Mapping | list | tuple):
        return f"({_format_summary_value(item)})"
    if isinstance(item, str) and (not item or "," in item or item != item.strip()):
        return format_value(repr(item))
    return format_value(str(item))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(format_value, row))
    stdout_console.print(table)


def summarize_report(report_path: Path, previews: Previews) -> dict[str, Any]:
    """Return the summary's entries for an HTML report, and warn about any previews that the report omits."""
    for note in previews.notes:
        print_warning(note)
    summary: dict[str, Any] = {"report": str(report_path)}
    if previews.missing_paths:
        summary["missing_images"] = len(previews.missing_paths)
    return summary


@contextmanager
def show_progress_bar() -> Iterator[None]:
    with Progress(console=stderr_console, transient=True, disable=not stderr_console.is_terminal) as progress:
        task_id = progress.add_task("Reading", total=None)

        def update_bar(stage: str, completed_fraction: float) -> None:
            progress.update(task_id, description=stage, completed=completed_fraction, total=1)

        with report_progress_to(update_bar):
            yield
