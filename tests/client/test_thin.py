"""The thin wheel, relgraph-client, must contain everything that the client imports."""

import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_pyproject(directory):
    return tomllib.loads((directory / "pyproject.toml").read_text())


def test_client_imports_only_what_the_thin_wheel_provides():
    script = "import sys; from relgraph.client import AsyncClient, Client, capture; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    imported_packages = {name.split(".")[1] for name in modules if name.startswith("relgraph.")}
    assert imported_packages == {"client", "common", "v1"}
    assert not modules & {"torch", "faiss", "numba", "pyarrow", "scipy", "jinja2", "rich", "typer"}

    included_paths = read_pyproject(ROOT / "client")["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert set(included_paths.values()) == {f"relgraph/{name}" for name in imported_packages - {"client"}}
    assert all((ROOT / "client" / path / "py.typed").is_file() for path in included_paths)


def test_both_wheels_have_the_same_version():
    assert read_pyproject(ROOT / "client")["project"]["version"] == read_pyproject(ROOT)["project"]["version"]
