"""The server process: its requirements on the host, and its compatibility with released clients."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from servers import run_server, run_server_process
from synthetic import save_rows, to_arrays

from relgraph.client import Client
from relgraph.core.errors import InputError

ROOT = Path(__file__).parents[2]
RELEASE_COMMITS = {"0.1.0": "30322f1", "0.2.0": "618f212"}

SCORE_IN_PROCESS = """
import sys, numpy
from relgraph.service import Scorer
Scorer(sys.argv[1], device="cpu").score(**numpy.load(sys.argv[2]), conflicts=3)
sys.exit("torch" in sys.modules)
"""

CALL_EVERY_METHOD = """
import sys, numpy, relgraph.client
assert relgraph.client.__file__.startswith(sys.argv[3])
with relgraph.client.Client(sys.argv[1]) as client:
    scores = client.score(**numpy.load(sys.argv[2]), conflicts=3, source="old")
    assert len(scores.columns()["status"]) == len(scores.conflicts) == 3000 and scores.is_outlier.mean() > 0.5
    assert scores.alerts and next(client.watch()).firing and client.drift()[0].sources[0].state == "drifting"
    assert client.accept("old") and client.forget("old") and client.reload()[0] == client.info()
"""

SCORE_ROW_BY_ROW = """
import asyncio, sys, numpy
from relgraph.client import AsyncClient, Client, bursts
assert bursts.__file__.startswith(sys.argv[3])

# After 16 fast calls, this client tries the RPC ScoreEach. Here every call counts as fast, even on a loaded machine.
bursts.QUICK_SECONDS = bursts.BURST_SECONDS = 60
score_each_rpcs = {bursts.Bursts: [], bursts.AsyncBursts: []}
for burst_type in score_each_rpcs:
    def open_and_record(self, *arguments, open_stream=burst_type._open):
        rpc, outbox = open_stream(self, *arguments)
        score_each_rpcs[type(self)].append(rpc)
        return rpc, outbox
    burst_type._open = open_and_record

arrays = numpy.load(sys.argv[2])
rows = list(zip(arrays["features"], arrays["probs"]))

def check_results(results, status_codes, expected_codes):
    assert len(status_codes) >= 2 and {code.name for code in status_codes} <= expected_codes, status_codes
    actual_scores = numpy.concatenate([scores.outlier_score for scores in results])
    numpy.testing.assert_allclose(actual_scores, arrays["expected_scores"], atol=1e-3)

with Client(sys.argv[1]) as client:
    results = [client.score(*row, source="blocking") for row in rows]
    check_results(results, [rpc.code() for rpc in score_each_rpcs[bursts.Bursts]], {"UNIMPLEMENTED"})

async def check_async_client():
    async with AsyncClient(sys.argv[1]) as client:
        results = [await client.score(*row, source="asyncio") for row in rows]
        status_codes = [await rpc.code() for rpc in score_each_rpcs[bursts.AsyncBursts]]
        # grpc.aio reports INTERNAL when its write races with the server's status.
        check_results(results, status_codes, {"UNIMPLEMENTED", "INTERNAL"})

asyncio.run(check_async_client())
"""


def test_scoring_on_the_cpu_imports_no_torch(store, data_generator, tmp_path):
    rows_path = save_rows(tmp_path / "rows.npz", data_generator.sample_rows(50))
    subprocess.run([sys.executable, "-c", SCORE_IN_PROCESS, store, rows_path], check=True)
    with run_server_process(store, tmp_path, "--device", "cpu") as server, Client(server.target) as client:
        client.score(**to_arrays(data_generator.sample_rows(50)), conflicts=3)
        memory_maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "faiss" in memory_maps
    assert "libtorch" not in memory_maps


def test_startup_fails_on_a_port_in_use(store, server, tmp_path):
    for port_option in ({"port": server.port}, {"metrics_port": server.metrics_port}):
        with pytest.raises(InputError, match="in use"), run_server(store, tmp_path, **port_option):
            pass


def test_a_server_starts_on_a_read_only_file_system_without_a_home_directory(store, data_generator, tmp_path):
    """Only the state directory is writable, so numba has to compile everything without a cache."""
    script = 'mount --bind "$0" "$0" && for m in / "$1"; do mount -o remount,bind,ro "$(stat -c %m "$m")"; done'
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-ec", f'{script}; ! touch "$1/x"; shift; exec "$@"']
    launcher += [tmp_path, ROOT]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    env = {"PATH": os.environ["PATH"], "HOME": "/nonexistent"}
    with run_server_process(store, tmp_path, env=env, launcher=launcher) as server, Client(server.target) as client:
        assert len(client.score(**to_arrays(data_generator.sample_rows(50)), conflicts=3)) == 50


def run_with_released_client(version, directory, script, *arguments):
    """Extract that version's client into `directory`, and run `script` with the directory as its last argument."""
    command = ["git", "-C", ROOT, "archive", RELEASE_COMMITS[version], "client", "proto"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks the commit of version {version}")
    subprocess.run(["tar", "-xC", directory], input=archive.stdout, check=True)
    env = os.environ | {"PYTHONPATH": f"{directory}/client:{directory}/proto"}
    subprocess.run([sys.executable, "-c", script, *arguments, directory], env=env, check=True, timeout=120)


@pytest.mark.parametrize("version", RELEASE_COMMITS)
def test_released_client_works_against_this_server(version, server, data_generator, tmp_path):
    labels = data_generator.sample_rows(3000).labels
    rows_path = save_rows(tmp_path / "rows.npz", data_generator.sample_ood_rows(3000), labels=labels)
    run_with_released_client(version, tmp_path, CALL_EVERY_METHOD, server.target, rows_path)


def test_client_0_2_0_falls_back_from_score_each_and_each_row_is_counted_once(server, client, data_generator, tmp_path):
    rows = data_generator.sample_rows(60)
    expected_scores = client.score(**to_arrays(rows), observe=False).outlier_score
    rows_path = save_rows(tmp_path / "rows.npz", rows, expected_scores=expected_scores)
    run_with_released_client("0.2.0", tmp_path, SCORE_ROW_BY_ROW, server.target, rows_path)
    assert {status.source: status.rows_seen for status in client.drift()[0].sources} == {"blocking": 60, "asyncio": 60}
    assert server.read_metric("relgraph_requests_total", method="Score") == 1 + 2 * 60
    assert server.read_metric("relgraph_rows_total") == 3 * 60
