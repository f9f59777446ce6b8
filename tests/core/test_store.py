import json
import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import faiss
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relgraph.core.errors import StoreError
from relgraph.core.store.directory import open_staging_directory
from relgraph.core.store.manifest import Manifest
from relgraph.core.store.store import load_store, save_store

KILLED_SAVE = """
import os, signal, sys
from dataclasses import replace
from pathlib import Path
from relgraph.core.store.store import load_store, save_store

source, target = map(Path, sys.argv[1:])
store, _ = load_store(source)
store = replace(store, model=replace(store.model, model_id="v2"))
for fatal_step, _ in enumerate(sys.stdin):
    if not (child := os.fork()):
        steps = iter(range(fatal_step))
        def kill_at_fatal_step(event, arguments):
            if event in ("open", "os.rename", "os.remove", "os.mkdir") and next(steps, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill_at_fatal_step)
        save_store(store, {}, target)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture(scope="module")
def loaded_store(store):
    return load_store(store)[0]


@pytest.fixture
def store_copy(store, tmp_path):
    return shutil.copytree(store, tmp_path / "store")


def with_new_model_id(store):
    return replace(store, model=replace(store.model, model_id="v2"))


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_saving_what_was_loaded_gives_the_same_store(store, loaded_store, tmp_path):
    original = Manifest.read_from(store)
    assert save_store(loaded_store, original.metadata, tmp_path / "again").id == original.id
    assert list_file_names(tmp_path) == ["again"]


def test_a_store_from_another_calibration_method_is_recalibrated_on_load(loaded_store, store_copy):
    correct = loaded_store.calibration
    wrong_scores = replace(
        correct.scores,
        outlier_scores=correct.scores.outlier_scores - 1,
        noise_model=replace(correct.scores.noise_model, logit_offset=9),
    )
    wrong_shifts = [replace(shift, thresholds=shift.thresholds * 9) for shift in correct.baseline.shifts]
    wrong = replace(correct, scores=wrong_scores, baseline=replace(correct.baseline, shifts=wrong_shifts))

    save_store(replace(loaded_store, calibration=wrong), {}, store_copy)
    assert load_store(store_copy)[0].calibration.scores.ood_threshold == wrong_scores.ood_threshold
    save_store(replace(loaded_store, calibration=replace(wrong, method="another")), {}, store_copy)
    actual = load_store(store_copy)[0].calibration

    assert actual.scores.ood_threshold == pytest.approx(correct.scores.ood_threshold, abs=1e-4)
    assert actual.scores.noise_model.logit_offset == pytest.approx(correct.scores.noise_model.logit_offset, abs=0.01)
    for actual_shift, expected_shift in zip(actual.baseline.shifts, correct.baseline.shifts, strict=True):
        np.testing.assert_allclose(actual_shift.thresholds, expected_shift.thresholds, rtol=0.01)


def test_a_new_store_replaces_an_old_one_and_keeps_the_users_files(loaded_store, store_copy):
    (store_copy / "notes.txt").write_text("mine")
    save_store(with_new_model_id(loaded_store), {}, store_copy)
    assert load_store(store_copy)[0].model.model_id == "v2"
    assert [name.split("-")[0] for name in list_file_names(store_copy)] == [
        "calibration",
        "index",
        "labels",
        "lineage",
        "manifest.json",
        "model",
        "notes.txt",
        "segment",
    ]


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_directory_that_is_not_a_store_is_never_overwritten(loaded_store, tmp_path, name):
    (tmp_path / name).write_text('{"format": "mine"}')
    with pytest.raises(StoreError, match="will not overwrite"):
        save_store(loaded_store, {}, tmp_path)
    assert list_file_names(tmp_path) == [name]


def test_a_store_with_a_damaged_manifest_can_be_built_again(loaded_store, store_copy):
    (store_copy / "manifest.json").write_text("{")
    assert save_store(loaded_store, {}, store_copy) == Manifest.read_from(store_copy)


def test_a_second_concurrent_writer_is_rejected(loaded_store, store_copy):
    with pytest.raises(StoreError, match="another process is writing"), open_staging_directory(store_copy):
        save_store(loaded_store, {}, store_copy)


@pytest.mark.parametrize("existing", [True, False])
def test_a_kill_at_any_step_leaves_a_complete_store_or_none(store, tmp_path, existing):
    target = shutil.copytree(store, tmp_path / "store") if existing else tmp_path / "store"
    command = [sys.executable, "-c", KILLED_SAVE, store, target]
    model_ids = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        exit_code = -signal.SIGKILL
        while exit_code == -signal.SIGKILL:
            print(file=process.stdin, flush=True)
            exit_code = int(process.stdout.readline())
            model_ids.append(load_store(target)[0].model.model_id if target.exists() else None)
    assert exit_code == 0
    assert len(model_ids) > 15
    assert list(dict.fromkeys(model_ids)) == ["v1" if existing else None, "v2"]
    assert len(list_file_names(target)) == 7


@pytest.mark.parametrize("max_file_bytes", [100, 100_000, 400_000])
def test_a_full_disk_leaves_the_old_store(loaded_store, store_copy, max_file_bytes):
    original_names = list_file_names(store_copy)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(StoreError, match="could not write"):
            save_store(with_new_model_id(loaded_store), {}, store_copy)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list_file_names(store_copy) == original_names
    assert load_store(store_copy)[0].model.model_id == "v1"


@settings(max_examples=60)
@given(
    file_index=st.integers(0, 4),
    relative_offset=st.floats(0, 0.999),
    damage=st.sampled_from(["flip", "truncate", "delete"]),
)
def test_damage_is_reported_by_file_name_before_faiss_parses_it(
    store, tmp_path_factory, file_index, relative_offset, damage
):
    store_copy = shutil.copytree(store, tmp_path_factory.getbasetemp() / "damaged", dirs_exist_ok=True)
    path = store_copy / list_file_names(store_copy)[file_index]
    data = np.fromfile(path, np.uint8)
    offset = int(relative_offset * (len(data) - 1))
    data[offset] ^= 0x80
    path.unlink()
    if damage != "delete":
        data[: offset if damage == "truncate" else None].tofile(path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(StoreError, match=path.name):
        if path.suffix == ".faiss":
            patch.delattr(faiss, "read_index")
        load_store(store_copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "has format 99, but this release reads up to format"),
        ({"facts": {"rows": 1}}, "has been altered"),
    ],
)
def test_a_newer_or_edited_manifest_is_rejected(store_copy, change, message):
    path = store_copy / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StoreError, match=message):
        load_store(store_copy)
