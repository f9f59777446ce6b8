"""Static checks of the Dockerfile and the Compose file, which need no container runtime."""

import json
import re
from pathlib import Path

import pytest
from deploy.tools import DEPLOY_DIRECTORY, ROOT, run_tool

DOCKERFILE_PATH = DEPLOY_DIRECTORY / "Dockerfile"


@pytest.fixture(scope="module")
def services():
    compose_path = DEPLOY_DIRECTORY / "compose/compose.yaml"
    return json.loads(run_tool("docker-compose", "--file", compose_path, "config", "--format", "json"))["services"]


def test_hadolint_passes():
    run_tool("hadolint", DOCKERFILE_PATH)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_no_image_runs_as_root(target):
    stage = DOCKERFILE_PATH.read_text().split(f" AS {target}\n")[1].split("\nFROM ")[0]
    assert re.findall(r"^USER (\S+)", stage, re.MULTILINE)[-1] == "10001:10001"


def test_the_build_context_includes_every_package():
    included_paths = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    package_directories = {path.parent.name for path in ROOT.glob("*/relgraph")}
    assert "service" in package_directories
    assert package_directories <= set(included_paths)


def test_compose_publishes_ports_only_on_loopback(services):
    ports_by_service = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert set(ports_by_service) == {"relgraph", "prometheus", "grafana"}
    assert {port["host_ip"] for ports in ports_by_service.values() for port in ports} == {"127.0.0.1"}


def test_compose_bind_mounts_exist_and_are_read_only(services):
    mounts = [mount for service in services.values() for mount in service["volumes"] if mount["type"] == "bind"]
    assert mounts
    assert all(Path(mount["source"]).is_file() and mount["read_only"] for mount in mounts)
