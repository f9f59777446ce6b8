"""What the benchmarks share: timing, Markdown output, and access to the support modules in tests/."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

lazy import customers
lazy import dense
lazy import servers
lazy import synthetic

__all__ = [
    "CommandResult",
    "customers",
    "dense",
    "measure_seconds",
    "print_table",
    "run_command",
    "servers",
    "synthetic",
]

PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
"""A child's peak memory includes its parent's memory before exec, so a small intermediate process must launch it."""


class CommandResult(NamedTuple):
    seconds: float
    peak_memory_kilobytes: int


def run_command(*arguments: object) -> CommandResult:
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *map(str, arguments)]
    start = time.perf_counter()
    process = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return CommandResult(time.perf_counter() - start, int(process.stdout))


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of one call, including the GPU work that it enqueues."""
    torch = sys.modules.get("torch")
    synchronize = torch.cuda.synchronize if torch and torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table. Each row appears as soon as the iterable yields it."""
    print(f"\n| {' | '.join(headings)} |")
    print(f"|{' --- |' * len(headings)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
