"""Ids that are erased from the store must also disappear from a server's drift state and alert history."""

import errno
import logging
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from servers import get_statuses, run_server, wait_until
from synthetic import CLASS_NAMES, as_dataset, to_arrays

from relgraph.core.store.store import load_store, save_store
from relgraph.indexer.index import index
from relgraph.indexer.update import update
from relgraph.service import Scorer
from relgraph.service.persistence import checkpoints

ID_PREFIX = "customer-"
CUSTOMER_IDS = [f"{ID_PREFIX}{row_index}" for row_index in range(100)]


@pytest.fixture(scope="module")
def customer_rows(data_generator):
    return data_generator.sample_ood_rows(len(CUSTOMER_IDS))


@pytest.fixture
def store_copy(store, customer_rows, tmp_path):
    """A store that contains the customer's rows."""
    directory = shutil.copytree(store, tmp_path / "store")
    update(directory, add=as_dataset(customer_rows, ids=CUSTOMER_IDS, classes=CLASS_NAMES))
    return directory


def find_files_with_ids(directory):
    paths = []
    for path in filter(Path.is_file, directory.rglob("*")):
        with suppress(FileNotFoundError):  # A running server renames its temporary files.
            if ID_PREFIX.encode() in path.read_bytes():
                paths.append(path)
    return paths


def has_ids_in_memory(scorer):
    return ID_PREFIX in repr([scorer.history(), scorer.drift()])


def send_customer_rows(scorer, rows):
    assert scorer.score(**to_arrays(rows), ids=CUSTOMER_IDS).alerts[0].ids


@pytest.mark.parametrize("reloads", [True, False], ids=["on reload", "on start"])
def test_erased_ids_are_removed_from_every_slot(store_copy, customer_rows, tmp_path, reloads):
    state_directory = tmp_path / "state"
    with Scorer(store_copy, state_dir=state_directory) as running_scorer:
        with Scorer(store_copy, state_dir=state_directory) as stopped_scorer:
            send_customer_rows(running_scorer, customer_rows)
            send_customer_rows(stopped_scorer, customer_rows)
        assert find_files_with_ids(state_directory)
        update(store_copy, remove=CUSTOMER_IDS)
        if reloads:
            running_scorer.reload()
            assert not find_files_with_ids(tmp_path)
    with Scorer(store_copy, state_dir=state_directory) as scorer:
        assert not find_files_with_ids(tmp_path)
        assert not has_ids_in_memory(scorer)
        assert get_statuses(scorer)["default"].rows_seen == 100


@pytest.mark.parametrize("reloads", [True, False], ids=["on reload", "on start"])
def test_erasure_deletes_the_temporary_files_of_killed_replicas(store_copy, customer_rows, tmp_path, reloads):
    state_directory = tmp_path / "state"
    with Scorer(store_copy, state_dir=state_directory) as running_scorer:
        with Scorer(store_copy, state_dir=state_directory) as stopped_scorer:
            send_customer_rows(stopped_scorer, customer_rows)
        # A process that is killed during a save leaves a file's contents under its temporary name.
        saved_paths = find_files_with_ids(state_directory / "1")
        assert {path.suffix for path in saved_paths} == {".json", ".npz"}
        for path in saved_paths:
            shutil.copy(path, path.with_name("draft-123-456"))
            shutil.copy(path, state_directory / "0" / f"draft-123-{path.stat().st_ino}")
        update(store_copy, remove=CUSTOMER_IDS)
        if reloads:
            running_scorer.reload()
            assert not find_files_with_ids(state_directory)
    with Scorer(store_copy, state_dir=state_directory):
        assert not find_files_with_ids(state_directory)


@pytest.mark.parametrize("reloads", [True, False], ids=["on reload", "on start"])
def test_erased_ids_are_removed_from_the_state_of_a_replaced_fit(
    store_copy, customer_rows, data_generator, tmp_path, caplog, reloads
):
    state_directory = tmp_path / "state"
    update(store_copy, remove=CUSTOMER_IDS)
    with Scorer(store_copy, state_dir=state_directory) as scorer:
        # The ids arrive after the erasure, so the old and the new store have the same digests.
        send_customer_rows(scorer, customer_rows)
        erased_digests = load_store(store_copy).store.lineage.absent_digests
        training_data = as_dataset(data_generator.sample_rows(1000), classes=CLASS_NAMES)
        index(training_data, tmp_path / "new", as_dataset(data_generator.sample_rows(300, seed=1)), model_id="v1")
        new_store, manifest = load_store(tmp_path / "new")
        lineage = replace(new_store.lineage, absent_digests=erased_digests)
        save_store(replace(new_store, lineage=lineage), manifest.metadata, store_copy)
        if reloads:
            with caplog.at_level(logging.INFO, "relgraph"):
                caplog.clear()
                scorer.reload()
            assert scorer.history()[-1].ended_by == "store_replaced"
            assert not has_ids_in_memory(scorer)
            assert not find_files_with_ids(state_directory)
            assert ID_PREFIX not in repr([vars(record) for record in caplog.records])
    with Scorer(store_copy, state_dir=state_directory) as scorer:
        assert not has_ids_in_memory(scorer)
        assert not find_files_with_ids(state_directory)


def test_a_reload_of_the_same_store_erases_ids_that_were_sent_again(store_copy, customer_rows, tmp_path):
    update(store_copy, remove=CUSTOMER_IDS)
    with Scorer(store_copy, state_dir=tmp_path / "state") as scorer:
        send_customer_rows(scorer, customer_rows)
        scorer.reload()
        assert not has_ids_in_memory(scorer)
    assert not find_files_with_ids(tmp_path / "state")


def test_an_erasure_that_fails_on_disk_is_retried(store_copy, customer_rows, tmp_path, monkeypatch):
    def fail_write(path, contents):
        raise OSError(errno.ENOSPC, "No space left on device")

    state_directory = tmp_path / "state"
    with run_server(store_copy, state_directory, snapshot_seconds=0.05) as server:
        with Scorer(store_copy, state_dir=state_directory) as stopped_scorer:
            send_customer_rows(stopped_scorer, customer_rows)
        update(store_copy, remove=CUSTOMER_IDS)
        with monkeypatch.context() as patch:
            patch.setattr(checkpoints, "write_atomically", fail_write)
            server.engine.reload_store()
            assert find_files_with_ids(state_directory / "1")
        wait_until(lambda: not find_files_with_ids(state_directory), timeout_seconds=10)
