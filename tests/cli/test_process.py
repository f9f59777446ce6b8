"""How a command exits when it is interrupted or runs out of memory."""

import subprocess
import sys

import pytest
from synthetic import save_rows

FAULT_INJECTION_SCRIPT = """
import importlib, signal, sys
from relgraph.cli.main import main
from relgraph.core.fitting import training

def raise_interrupt():
    signal.raise_signal(signal.SIGINT)

class InterruptingFinalizer:
    def __del__(self):
        raise_interrupt()

def suppress_interrupt():
    try:
        raise_interrupt()
    except BaseException:
        pass

def exhaust_memory(module_name):
    module = importlib.import_module(module_name)
    module.empty(1 << 60, dtype=module.uint8)

fault_statement = sys.argv.pop(1)
compute_tile_order = training.compute_tile_order

def inject_fault(rows, **options):
    exec(fault_statement)
    return compute_tile_order(rows)

training.compute_tile_order = inject_fault
main()
"""


def run_index_with_fault(fault_statement, data_generator, directory):
    """Run `relgraph index`, execute `fault_statement` while it fits the model, and assert that it writes nothing."""
    data_path = save_rows(directory / "data.npz", data_generator.sample_rows(800))
    arguments = ["index", data_path, "--hold-out", "0.3", "-o", directory / "store"]
    command = [sys.executable, "-c", FAULT_INJECTION_SCRIPT, fault_statement, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert list(directory.iterdir()) == [data_path]
    return result


@pytest.mark.parametrize("fault_statement", ["raise_interrupt()", "InterruptingFinalizer()", "suppress_interrupt()"])
def test_interrupt_always_terminates_the_command(data_generator, tmp_path, fault_statement):
    result = run_index_with_fault(fault_statement, data_generator, tmp_path)
    assert result.returncode == 130, result.stderr


@pytest.mark.parametrize("module_name", ["numpy", "torch"])
def test_out_of_memory_is_reported_in_one_line(data_generator, tmp_path, module_name):
    result = run_index_with_fault(f"exhaust_memory({module_name!r})", data_generator, tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "not enough memory" in line
