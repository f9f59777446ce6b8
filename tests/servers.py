"""Real servers for tests, on free loopback ports: in a thread of this process, or as a `relgraph serve` subprocess."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from relgraph.service.config import Config
from relgraph.service.server import start_server

RELGRAPH_COMMAND = [sys.executable, "-m", "relgraph.cli"]
STARTUP_TIMEOUT_SECONDS = 120
"""Long enough for numba to compile everything with a cold cache."""
POLL_INTERVAL_SECONDS = 0.02


@dataclass(frozen=True)
class LocalServer:
    port: int
    metrics_port: int
    engine: object = None
    """Set for a server in this process."""
    process: subprocess.Popen | None = None
    """Set for a server in a subprocess."""
    http_port: int | None = None

    @property
    def target(self):
        return f"127.0.0.1:{self.port}"

    def fetch_text(self, path):
        """GET `path` from the metrics port, bypassing any proxy."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.metrics_port}{path}", timeout=30) as response:
            return response.read().decode()

    def read_metric(self, name, **labels):
        """Return the sum of the metric's samples that have these labels, or None if there are none."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.fetch_text("/metrics"))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None


@contextmanager
def run_server(store, state_dir, **config_overrides):
    """Run a server in a thread of this process, and shut it down gracefully on exit."""
    defaults = {"port": 0, "metrics_port": 0, "state_dir": state_dir, "grace_seconds": 5}
    config = Config(store, **defaults | config_overrides)
    startup_result = Future()
    stop_signal = Future()

    async def serve_until_stopped():
        try:
            async with start_server(config) as server:
                local_server = LocalServer(server.port, server.metrics_port, server.engine, http_port=server.http_port)
                startup_result.set_result(local_server)
                await asyncio.wrap_future(stop_signal)
        except Exception as error:  # noqa: BLE001 (the test's thread raises it again)
            startup_result.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=[serve_until_stopped()], daemon=True)
    thread.start()
    try:
        yield startup_result.result()
    finally:
        stop_signal.set_result(None)
        thread.join()


@contextmanager
def run_server_process(store, output_directory, *options, env=None, launcher=()):
    """Run `relgraph serve` with extra `options`, and kill it on exit.

    Its state directory and its log, server.log, are created in `output_directory`. `launcher` prefixes the command.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    log_path = output_directory / "server.log"
    default_options = ["--port", 0, "--metrics-port", 0, "--state-dir", output_directory / "state"]
    command = [*launcher, *RELGRAPH_COMMAND, "serve", store, *default_options, *options]
    with log_path.open("w") as log_file, subprocess.Popen(list(map(str, command)), stderr=log_file, env=env) as process:
        try:
            # The key "tls" follows the ports in the log line "serving".
            wait_until(lambda: process.poll() is not None or '"tls"' in log_path.read_text(), STARTUP_TIMEOUT_SECONDS)
            assert process.poll() is None, log_path.read_text()
            record = json.loads(next(line for line in log_path.read_text().splitlines() if '"serving"' in line))
            yield LocalServer(
                record["port"], record["metrics_port"], process=process, http_port=record.get("http_port")
            )
        finally:
            process.kill()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=30):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} seconds"
        time.sleep(POLL_INTERVAL_SECONDS)


def get_statuses(client):
    """Return the first replica's status of each source, by name. `client` may also be a `Scorer`."""
    return {status.source: status for status in client.drift()[0].sources}
