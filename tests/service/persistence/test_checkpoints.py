"""The drift state across restarts, rolling deploys and corrupt files."""

import errno
import json
import os
import signal
from contextlib import closing
from pathlib import Path

import pytest
from servers import get_statuses, run_server, run_server_process, wait_until
from synthetic import to_arrays

from relgraph.client import BadRequest, Client
from relgraph.service import Scorer
from relgraph.service.persistence import schema
from relgraph.service.persistence.files import encode_state_file, read_state_file


@pytest.fixture
def single_class_arrays(data_generator):
    """Enough rows to accept as a baseline."""
    return to_arrays(data_generator.sample_rows(600, from_classes=[0]))


def summarize_alerts(alerts):
    """Return the fields that do not depend on the time or the replica."""
    return [
        (alert.kind, alert.firing, alert.sustained, alert.rows_seen, alert.onset_row, alert.ids) for alert in alerts
    ]


def test_a_restart_during_an_alert_changes_nothing(store, data_generator, tmp_path):
    ood_arrays = to_arrays(data_generator.sample_ood_rows(700))
    healthy_arrays = to_arrays(data_generator.sample_rows(2500))
    with run_server(store, tmp_path / "uninterrupted") as server, Client(server.target) as client:
        client.score(**ood_arrays)
        expected_firing_alert = get_statuses(client)["default"].alerts[0]
        expected_transitions = client.score(**healthy_arrays).alerts
    assert expected_firing_alert.ids
    assert expected_transitions

    with run_server(store, tmp_path / "restarted") as server, Client(server.target) as client:
        client.score(**ood_arrays)
    with run_server(store, tmp_path / "restarted") as server, Client(server.target) as client:
        with closing(client.watch()) as alerts:
            assert summarize_alerts([next(alerts)]) == summarize_alerts([expected_firing_alert])
        assert summarize_alerts(client.score(**healthy_arrays).alerts) == summarize_alerts(expected_transitions)


def test_a_corrupt_state_file_is_renamed_and_skipped(store, data_generator, tmp_path):
    with run_server(store, tmp_path) as server, Client(server.target) as client:
        for source in ("a", "b"):
            client.score(**to_arrays(data_generator.sample_rows(5)), source=source)
    next(tmp_path.rglob("*.npz")).write_bytes(b"PK")
    with run_server(store, tmp_path) as server, Client(server.target) as client:
        assert len(get_statuses(client)) == 1
    assert len(list(tmp_path.rglob("*.damaged"))) == 1


def test_a_state_file_is_kept_after_a_transient_read_error(store, data_generator, tmp_path, monkeypatch):
    with Scorer(store, state_dir=tmp_path) as scorer:
        scorer.score(**to_arrays(data_generator.sample_rows(5)), source="a")
    read_bytes = Path.read_bytes

    def fail_on_state_files(path):
        if path.suffix == ".npz":
            raise OSError(errno.EIO, "Input/output error")
        return read_bytes(path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(Path, "read_bytes", fail_on_state_files)
        Scorer(store, state_dir=tmp_path)
    with Scorer(store, state_dir=tmp_path) as scorer:
        assert get_statuses(scorer)["a"].rows_seen == 5


def test_a_flipped_bit_is_either_harmless_or_detected(store, data_generator, tmp_path):
    with Scorer(store, state_dir=tmp_path) as scorer:
        scorer.score(**to_arrays(data_generator.sample_rows(5)), source="a")
    path = next(tmp_path.rglob("*.npz"))
    contents = path.read_bytes()
    zip_directory_offsets = range(len(contents) - 900, len(contents), 7)
    for offset in (*range(0, len(contents), 9973), *zip_directory_offsets):
        corrupt_contents = bytearray(contents)
        corrupt_contents[offset] ^= 0x10
        path.write_bytes(corrupt_contents)
        state = read_state_file(schema.SOURCE, path)
        if path.exists():
            assert encode_state_file(schema.SOURCE, state) == contents
        else:
            assert state is None


def test_a_rolling_restart_preserves_decisions_windows_and_alerts(store, data_generator, single_class_arrays, tmp_path):
    def run_replica(name):
        return run_server_process(store, tmp_path / name, "--state-dir", tmp_path / "state", "--snapshot-seconds", 600)

    def get_camera_alerts(client):
        return {(alert.kind, alert.sustained) for alert in get_statuses(client)["camera"].alerts}

    with run_replica("old") as old_server, Client(old_server.target) as old_client:
        for source in ("kept", "deleted"):
            old_client.score(**single_class_arrays, source=source)
            old_client.accept(source)
        old_client.score(**to_arrays(data_generator.sample_ood_rows(700)), source="camera")

        with run_replica("new") as new_server, Client(new_server.target) as new_client:
            assert get_statuses(new_client)["kept"].own_baseline
            new_client.forget("deleted")
            wait_until(lambda: "deleted" not in get_statuses(old_client))

            expected_alerts = get_camera_alerts(old_client)
            old_server.process.terminate()
            wait_until(lambda: "camera" in get_statuses(new_client))
            assert get_camera_alerts(new_client) == expected_alerts != set()

            new_client.score(**single_class_arrays, source="late")
            new_client.accept("late")  # The server is killed before it saves anything but this decision.

    with run_replica("third") as server, Client(server.target) as client:
        statuses = get_statuses(client)
    has_own_baseline = {name: status.own_baseline for name, status in statuses.items()}
    assert has_own_baseline == {"kept": True, "late": True, "camera": False}
    assert statuses["camera"].rows_seen == 700


def test_a_start_after_a_rolling_restart_restores_the_newest_slot(store, data_generator, tmp_path):
    with Scorer(store, state_dir=tmp_path) as old_scorer:
        old_scorer.score(**to_arrays(data_generator.sample_rows(300)))
        new_scorer = Scorer(store, state_dir=tmp_path)
    with new_scorer:
        wait_until(lambda: get_statuses(new_scorer))
        new_scorer.score(**to_arrays(data_generator.sample_rows(200, seed=1)))
    with Scorer(store, state_dir=tmp_path) as scorer:
        assert get_statuses(scorer)["default"].rows_seen == 500


def test_a_deleted_source_is_not_restored_from_a_killed_replica(store, data_generator, single_class_arrays, tmp_path):
    state_directory = tmp_path / "state"
    with (
        run_server_process(store, tmp_path, "--snapshot-seconds", 0.1) as old_server,
        Client(old_server.target) as old_client,
    ):
        old_client.score(**single_class_arrays, source="deleted")
        old_client.accept("deleted")
        with run_server(store, state_directory) as new_server, Client(new_server.target) as new_client:
            old_client.score(**to_arrays(data_generator.sample_rows(5)), source="restored")
            wait_until(lambda: len(list(state_directory.glob("0/*/*.npz"))) == 2)
            old_server.process.send_signal(signal.SIGSTOP)  # It cannot see the deletion, so it keeps the source's file.
            new_client.forget("deleted")
            # The decision's file has then already been read when the old replica's state is restored.
            new_server.engine.serving.checkpoints.apply_saved_decisions()
            old_server.process.kill()
            wait_until(lambda: "restored" in get_statuses(new_client))
            wait_until(lambda: "deleted" not in get_statuses(new_client), timeout_seconds=10)
    with run_server(store, state_directory) as server, Client(server.target) as client:
        assert list(get_statuses(client)) == ["restored"]


def test_a_decision_is_synced_to_disk_before_it_is_acknowledged(client, single_class_arrays, tmp_path, monkeypatch):
    synced_inodes = set()
    fsync = os.fsync

    def sync_and_record(descriptor):
        fsync(descriptor)
        synced_inodes.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", sync_and_record)
    client.score(**single_class_arrays)
    client.accept("default")
    (decision_path,) = tmp_path.glob("state/decisions/*/*.npz")
    assert {path.stat().st_ino for path in (decision_path, *decision_path.parents[:3])} <= synced_inodes


def test_a_decision_that_cannot_be_saved_has_no_effect(store, single_class_arrays, tmp_path):
    with run_server_process(store, tmp_path) as server, Client(server.target) as client:
        client.score(**single_class_arrays)
        (tmp_path / "state" / "decisions").write_text("A file at the path of the directory.")
        with pytest.raises(BadRequest, match="nothing was changed"):
            client.accept("default")
        assert not get_statuses(client)["default"].own_baseline
    assert all(map(json.loads, (tmp_path / "server.log").read_text().splitlines()))
