"""`relgraph demo`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from relgraph.cli.process import pause_garbage_collection


def run_demo(
    output_directory: Annotated[
        Path | None,
        typer.Option("--keep", file_okay=False, help="Keep the data files and the store in this new directory."),
    ] = None,
    http_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Keep sending traffic afterwards, and serve the live page on this port."),
    ] = None,
) -> None:
    """Train a small network on digits with injected label noise, then audit, index, serve and stream."""
    if output_directory and output_directory.exists() and any(output_directory.iterdir()):
        raise typer.BadParameter(f"{output_directory} is not empty", param_hint="--keep")

    with pause_garbage_collection():
        from relgraph.cli.demo.walkthrough import run_walkthrough

    with TemporaryDirectory() as temporary_directory:
        state_directory = Path(temporary_directory, "state")
        run_walkthrough(output_directory or Path(temporary_directory), state_directory, http_port)
