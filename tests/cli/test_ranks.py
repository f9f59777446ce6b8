"""`audit`, `index` and `update` as two ranks on the loopback interface."""

import os
import shlex
import subprocess
import sys

import numpy as np
import pyarrow.parquet
import pytest
from servers import RELGRAPH_COMMAND, find_free_port
from synthetic import as_dataset, save_rows

from relgraph.core import cut_scores
from relgraph.core.store.store import load_store
from relgraph.indexer.audit import audit
from relgraph.indexer.index import index

TIMEOUT_SECONDS = 300
CRASHING_RANK_SCRIPT = """
import os, signal
from relgraph.cli.main import main
from relgraph.core.model.noise import NoiseModel
NoiseModel.fit = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
main()
"""
CRASH_ONCE_SCRIPT = """
import os, signal
from relgraph.cli.main import main
from relgraph.core.model.noise import NoiseModel
if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
    def crash(*arguments):
        open(os.environ["CRASH_MARKER_PATH"], "x").close()
        os.kill(os.getpid(), signal.SIGKILL)
    NoiseModel.fit = crash
main()
"""
SLOW_WRITE_SCRIPT = """
import time
from relgraph.cli.main import main
import relgraph.indexer.index as index_module
save_store = index_module.save_store
def save_slowly(*arguments):
    time.sleep(5)
    return save_store(*arguments)
index_module.save_store = save_slowly
main()
"""
FAULTY_COUNTER_SCRIPT = """
import itertools, sys
from collections import defaultdict
from types import SimpleNamespace
from relgraph.cli.main import main
from relgraph.core.runtime import ranks

# Each rank gets counters of its own. From 1, all ranks run every step; from a large value, none runs any.
first_value = int(sys.argv.pop(1))
counters = defaultdict(lambda: itertools.count(first_value))
faulty_store = SimpleNamespace(add=lambda key, amount: next(counters[key]))
job_class = ranks._DistributedJob
ranks._DistributedJob = lambda store: job_class(faulty_store)
main()
"""


@pytest.fixture
def job_environment():
    rendezvous_variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    return os.environ | rendezvous_variables | {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def training_path(data_generator, tmp_path):
    return save_rows(tmp_path / "train.npz", data_generator.sample_rows(10_000))


@pytest.fixture
def calibration_path(data_generator, tmp_path):
    return save_rows(tmp_path / "calibration.npz", data_generator.sample_rows(300, seed=1))


def run_torchrun(environment, *arguments):
    """Run a job of two ranks, and assert that it succeeds."""
    address_options = ["--master-addr", environment["MASTER_ADDR"], "--master-port", environment["MASTER_PORT"]]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address_options, *arguments]
    with subprocess.Popen(command, env=environment) as launcher:
        try:
            assert launcher.wait(TIMEOUT_SECONDS) == 0
        finally:
            launcher.terminate()  # Unlike SIGKILL, this lets torchrun stop its ranks.


def run_two_ranks(environment, leader_command, follower_command, *, thread_counts=(1, 1)):
    """Run a different command as each rank, without torchrun. Return the completed process of rank 0."""
    leader_environment, follower_environment = (
        environment | {"WORLD_SIZE": "2", "RANK": str(rank), "OMP_NUM_THREADS": str(thread_count)}
        for rank, thread_count in enumerate(thread_counts)
    )
    with subprocess.Popen(follower_command, env=follower_environment) as follower:
        try:
            return subprocess.run(
                leader_command, env=leader_environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
            )
        finally:
            follower.kill()


def assert_matches_single_process(output_path, rows):
    actual = pyarrow.parquet.read_table(output_path)
    expected = audit(as_dataset(rows)).table()
    for column in ("cut_score", "relation_outlier", "outlier_score", "label_score"):
        assert np.isclose(actual[column], expected[column], rtol=1e-3, atol=1e-3).mean() > 0.999, column


def test_distributed_audit_matches_a_single_process(data_generator, training_path, job_environment, tmp_path):
    output_path = tmp_path / "out.parquet"
    run_torchrun(job_environment, "-m", "relgraph.cli", "audit", training_path, "-o", output_path, "--device", "cpu")
    assert_matches_single_process(output_path, data_generator.sample_rows(10_000))


def test_distributed_index_matches_a_single_process(
    data_generator, training_path, calibration_path, job_environment, tmp_path
):
    options = ["--calibration", calibration_path, "-o", tmp_path / "distributed", "--device", "cpu"]
    run_torchrun(job_environment, "-m", "relgraph.cli", "index", training_path, *options)
    training_data = as_dataset(data_generator.sample_rows(10_000))
    calibration_data = as_dataset(data_generator.sample_rows(300, seed=1))
    index(training_data, tmp_path / "single", calibration_data, device="cpu")

    actual = load_store(tmp_path / "distributed").store
    expected = load_store(tmp_path / "single").store
    np.testing.assert_array_equal(actual.corpus.segments[0].cut.signs, expected.corpus.segments[0].cut.signs)
    np.testing.assert_allclose(
        actual.calibration.scores.outlier_scores, expected.calibration.scores.outlier_scores, rtol=0, atol=0.01
    )


def test_ranks_may_have_different_thread_counts(data_generator, job_environment, tmp_path):
    rows = data_generator.sample_rows(5000)
    data_path = save_rows(tmp_path / "data.npz", rows)
    command = [*RELGRAPH_COMMAND, "audit", data_path, "-o", tmp_path / "out.parquet", "--device", "cpu"]
    result = run_two_ranks(job_environment, command, command, thread_counts=(2, 1))
    assert result.returncode == 0, result.stderr
    actual = pyarrow.parquet.read_table(tmp_path / "out.parquet")["cut_score"]
    np.testing.assert_allclose(actual, cut_scores(rows.features, rows.probs, rows.labels, device="cpu"), atol=1e-3)


def test_crashed_rank_fails_the_run_and_leaves_no_store(training_path, calibration_path, job_environment, tmp_path):
    arguments = ["index", training_path, "--calibration", calibration_path, "-o", tmp_path / "store", "--device", "cpu"]
    crashing_command = [sys.executable, "-c", CRASHING_RANK_SCRIPT, *arguments]
    result = run_two_ranks(job_environment, [*RELGRAPH_COMMAND, *arguments], crashing_command)
    assert result.returncode == 1
    assert set(tmp_path.iterdir()) == {training_path, calibration_path}


def join_shell_commands(*commands):
    return " && ".join(shlex.join(map(str, command)) for command in commands)


def test_each_command_of_a_job_matches_a_single_process(data_generator, job_environment, tmp_path):
    rows_by_name = {f"data{seed}": data_generator.sample_rows(6000, seed=seed) for seed in (1, 2)}
    commands = []
    for name, rows in rows_by_name.items():
        data_path = save_rows(tmp_path / f"{name}.npz", rows)
        commands.append([*RELGRAPH_COMMAND, "audit", data_path, "-o", tmp_path / f"{name}.parquet", "--device", "cpu"])
    run_torchrun(job_environment, "--no-python", "sh", "-c", join_shell_commands(*commands))
    for name, rows in rows_by_name.items():
        assert_matches_single_process(tmp_path / f"{name}.parquet", rows)


def test_next_command_can_read_what_the_leader_wrote(training_path, calibration_path, job_environment, tmp_path):
    store_directory = tmp_path / "store"
    index_options = ["--calibration", calibration_path, "-o", store_directory, "--device", "cpu"]
    index_command = [sys.executable, "-c", SLOW_WRITE_SCRIPT, "index", training_path, *index_options]
    audit_command = [*RELGRAPH_COMMAND, "audit", store_directory, "-o", tmp_path / "out.parquet", "--device", "cpu"]
    run_torchrun(job_environment, "--no-python", "sh", "-c", join_shell_commands(index_command, audit_command))
    assert len(pyarrow.parquet.read_table(tmp_path / "out.parquet")) == 10_000


def test_job_recovers_after_a_restart(data_generator, training_path, job_environment, tmp_path):
    marker_path = tmp_path / "crashed"
    arguments = ["audit", training_path, "-o", tmp_path / "out.parquet", "--device", "cpu"]
    environment = job_environment | {"CRASH_MARKER_PATH": str(marker_path)}
    run_torchrun(environment, "--max-restarts", "1", "--no-python", sys.executable, "-c", CRASH_ONCE_SCRIPT, *arguments)
    assert marker_path.exists()
    assert_matches_single_process(tmp_path / "out.parquet", data_generator.sample_rows(10_000))


@pytest.mark.parametrize(("first_counter_value", "message"), [(1, "skipped 0 and repeated"), (10**6, "repeated 0 of")])
def test_skipped_or_repeated_steps_fail_the_run(training_path, job_environment, tmp_path, first_counter_value, message):
    arguments = ["audit", training_path, "-o", tmp_path / "out.parquet", "--device", "cpu"]
    command = [sys.executable, "-c", FAULTY_COUNTER_SCRIPT, str(first_counter_value), *arguments]
    result = run_two_ranks(job_environment, command, command)
    assert result.returncode == 1
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == [training_path]


def test_ranks_with_different_data_fail_the_run(data_generator, job_environment, tmp_path):
    output_path = tmp_path / "out.parquet"
    commands = []
    for seed in (1, 2):
        data_path = save_rows(tmp_path / f"data{seed}.npz", data_generator.sample_rows(3000, seed=seed))
        commands.append([*RELGRAPH_COMMAND, "audit", data_path, "-o", output_path, "--device", "cpu"])
    result = run_two_ranks(job_environment, *commands)
    assert result.returncode == 1
    assert "different data or settings" in result.stderr
    assert not output_path.exists()


def test_an_update_under_torchrun_adds_its_rows_once(data_generator, calibration_path, job_environment, tmp_path):
    store = tmp_path / "store"
    index(as_dataset(data_generator.sample_rows(1000, seed=2)), store, hold_out=0.3)
    row_count = len(load_store(store).store.corpus)
    rows = data_generator.sample_rows(20, seed=3)
    np.savez(tmp_path / "added.npz", features=rows.features, probs=rows.probs, labels=rows.labels)

    run_torchrun(job_environment, "-m", "relgraph.cli", "update", store, "--add", tmp_path / "added.npz")

    assert len(load_store(store).store.corpus) == row_count + 20
