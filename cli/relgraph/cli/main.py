"""The `relgraph` command. Each subcommand imports its dependencies when it runs, so `--help` is fast."""

import os
import sys

import typer

from relgraph.cli.audit_command import run_audit
from relgraph.cli.demo import run_demo
from relgraph.cli.drift_commands import run_accept, run_drift, run_forget, run_reload
from relgraph.cli.options import Command
from relgraph.cli.process import install_interrupt_handler
from relgraph.cli.prune_command import run_prune
from relgraph.cli.score_command import run_score
from relgraph.cli.serve_command import run_serve
from relgraph.cli.store_commands import run_index, run_info, run_update
from relgraph.cli.terminal import format_value, stderr_console
from relgraph.core.errors import InputError, is_out_of_memory

COMMANDS: dict[str, Command] = {
    "demo": run_demo,
    "audit": run_audit,
    "index": run_index,
    "update": run_update,
    "info": run_info,
    "serve": run_serve,
    "score": run_score,
    "drift": run_drift,
    "accept": run_accept,
    "forget": run_forget,
    "reload": run_reload,
    "prune": run_prune,
}
ERROR_EXIT_STATUS = 1

app = typer.Typer(
    help="Out-of-distribution (OOD) detection, label error detection and drift alerts for a classifier's traffic.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_name, command in COMMANDS.items():
    app.command(command_name)(command)


def main() -> None:
    # Spinning OpenMP threads starve other work on a busy machine. OpenMP reads this when FAISS is imported.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    install_interrupt_handler()
    try:
        app()
    except Exception as error:
        if is_out_of_memory(error):
            message = f"there is not enough memory for this data. {error}"
        elif isinstance(error, InputError | OSError):
            message = str(error)
        else:
            raise
        stderr_console.print(f"Error: {format_value(message)}", style="red")
        sys.exit(ERROR_EXIT_STATUS)
