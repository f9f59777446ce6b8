"""The external programs that `.ci/tools` installs. A test is skipped if one is missing, unless REQUIRE_TOOLS is set."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY_DIRECTORY = ROOT / "deploy"
CHART_DIRECTORY = DEPLOY_DIRECTORY / "helm/relgraph"
ALERT_RULES_PATH = CHART_DIRECTORY / "files/alerts.yaml"
MONITORING_DOCS_PATH = ROOT / "docs/monitoring.md"


def find_tool(name):
    """Return the path of the program."""
    directories = [*map(str, ROOT.glob(".venv/tools/*/bin")), *os.get_exec_path()]
    path = shutil.which(name, path=os.pathsep.join(directories))
    if path is None:
        abort_test = pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip
        abort_test(f"{name} is not installed: run .ci/tools")
    return path


def try_tool(name, *arguments, stdin=None):
    """Return the `CompletedProcess`, whatever its exit status."""
    command = [find_tool(name), *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=300)


def run_tool(name, *arguments, stdin=None):
    """Assert that the program succeeds, and return its standard output."""
    result = try_tool(name, *arguments, stdin=stdin)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def parse_yaml_documents(text):
    return [document for document in yaml.safe_load_all(text) if document]


def load_alert_rules():
    """Return the recording rules and the alerting rules."""
    (group,) = yaml.safe_load(ALERT_RULES_PATH.read_text())["groups"]
    return group["rules"]
