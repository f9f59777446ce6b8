"""Updates of a store, compared with a fresh index of the same rows."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import dense
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import RELGRAPH_COMMAND
from sklearn.metrics import roc_auc_score
from synthetic import CLASS_NAMES, SyntheticClassifier, as_dataset, save_rows, score_with_store, to_arrays

from relgraph.core.errors import InputError
from relgraph.core.graph.kernel import DEFAULT_PENALTY
from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.core.store.manifest import Manifest
from relgraph.core.store.store import load_store
from relgraph.indexer.audit import audit
from relgraph.indexer.index import index
from relgraph.indexer.update import load_training_data, update
from relgraph.service import Scorer

EXIT_AT_STEP = """
import os, sys
from relgraph.core.store import directory
from relgraph.indexer.update import update
steps, sync_to_disk = iter(range(int(sys.argv[2]))), directory.sync_to_disk
directory.sync_to_disk = lambda path: sync_to_disk(path) if next(steps, None) is not None else os._exit(9)
update(sys.argv[1], remove=["t1"], relabel={"t2": "fox"})
"""


@pytest.fixture
def store_copy(store, tmp_path):
    return shutil.copytree(store, tmp_path / "store")


def create_dataset(rows, prefix, **extras):
    return as_dataset(rows, ids=[f"{prefix}{row}" for row in range(len(rows))], classes=CLASS_NAMES, **extras)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


STEPS = st.fixed_dictionaries(
    {
        name: st.sampled_from(counts)
        for name, counts in (
            ("add", [0, 1, 30, 250]),
            ("replace", [0, 5]),
            ("relabel", [0, 40]),
            ("unlabel", [0, 0, 9]),
            ("remove", [0, 0, 60]),
        )
    }
).filter(lambda step: any(step.values()))


@settings(max_examples=8)
@given(steps=st.lists(STEPS, min_size=1, max_size=5))
def test_any_updates_give_the_conflicts_of_a_fresh_index_and_a_converged_cut(
    store, data_generator, training_rows, tmp_path_factory, steps
):
    directory = shutil.copytree(store, tmp_path_factory.mktemp("updated") / "store")
    rng = np.random.default_rng(0)
    expected_rows = {f"t{row}": training_rows[row : row + 1] for row in range(len(training_rows))}
    for step_index, step in enumerate(steps):
        unused_ids = iter(rng.permutation(list(expected_rows)).tolist())
        replaced, relabelled, unlabelled, removed = (
            list(islice(unused_ids, step[name])) for name in ("replace", "relabel", "unlabel", "remove")
        )
        ids = [*replaced, *(f"a{step_index}-{row}" for row in range(step["add"]))]
        labels = {row_id: int(rng.integers(6)) for row_id in relabelled} | dict.fromkeys(unlabelled, -1)
        new_rows = data_generator.sample_rows(len(ids), seed=300 + step_index)
        new_data = as_dataset(new_rows, ids=ids, classes=CLASS_NAMES) if ids else None
        added = new_data and replace(new_data, is_confirmed=np.ones(len(ids), bool))
        update(directory, add=added, relabel=labels or None, remove=removed or None, trust_class_order=True)
        expected_rows |= {row_id: new_rows[row : row + 1] for row, row_id in enumerate(ids)}
        for row_id, label in labels.items():
            expected_rows[row_id] = replace(expected_rows[row_id], labels=np.array([label]))
        for row_id in removed:
            del expected_rows[row_id]

    updated = load_store(directory).store
    segments = updated.corpus.segments
    assert sorted(updated.corpus.ids) == sorted(expected_rows)
    labelled_ids = np.concatenate([segment.ids[: segment.labelled_count] for segment in segments])
    rows = concatenate_rows([expected_rows[row_id] for row_id in labelled_ids])
    assert rows.is_labelled.all()
    assert len(rows) == sum(row.is_labelled.sum() for row in expected_rows.values())
    queries = data_generator.sample_rows(40, seed=7)
    expected_weights = -np.sort(-dense.compute_weights(queries, rows))[:, :3].clip(max=0)
    np.testing.assert_allclose(score_with_store(updated, queries, 3).conflicts.weights, expected_weights, atol=1e-4)
    signs = np.concatenate([segment.cut.signs for segment in segments])
    gains = np.concatenate([segment.cut.gains for segment in segments])
    np.testing.assert_allclose(gains, dense.compute_weights(rows, rows) @ signs, atol=0.01)
    assert ((gains / abs(gains).max() > DEFAULT_PENALTY) == (signs < 0)).all()


def test_a_small_update_writes_no_large_file_and_segments_stay_few(store_copy, data_generator):
    large_file_names = {path.name for path in store_copy.glob("[si][en][gd]*")}
    for day in range(12):
        result = update(
            store_copy,
            add=create_dataset(data_generator.sample_rows(25, seed=day), f"d{day}-"),
            relabel={f"t{day}": "ant"},
        )
        assert len(result.manifest.metadata["segments"]) <= 3
    assert len(large_file_names) == 2
    assert large_file_names <= set(read_files(store_copy))
    assert (result.manifest.metadata["revision"], result.manifest.metadata["rows"]) == (12, 3300)


def test_rows_without_ids_get_new_numbers_and_replace_nothing(data_generator, training_rows, tmp_path):
    index(as_dataset(training_rows), tmp_path, as_dataset(data_generator.sample_rows(300, seed=1)))
    summary = update(tmp_path, add=as_dataset(data_generator.sample_rows(50, seed=2))).summary
    assert (summary["added"], summary["replaced"], len(set(load_store(tmp_path).store.corpus.ids))) == (50, 0, 3050)


def test_a_confirmed_label_is_not_flagged_by_the_stores_next_audit(store_copy, tmp_path):
    def audit_flagged_labels():
        subprocess.run(
            [*RELGRAPH_COMMAND, "audit", store_copy, "-o", tmp_path / "out.csv"], check=True, capture_output=True
        )
        lines = (tmp_path / "out.csv").read_text().replace('"', "").splitlines()
        records = [dict(zip(lines[0].split(","), line.split(","), strict=True)) for line in lines[1:]]
        return {record["id"]: record["label"] for record in records if record["is_label_error"] == "true"}

    before = audit_flagged_labels()
    confirmed = dict(list(before.items())[:20])
    (tmp_path / "fixes.csv").write_text(
        "id,label\n" + "".join(f"{row_id},{label}\n" for row_id, label in confirmed.items())
    )
    subprocess.run(
        [*RELGRAPH_COMMAND, "update", store_copy, "--relabel", tmp_path / "fixes.csv"], check=True, capture_output=True
    )
    assert set(audit_flagged_labels()) == set(before) - set(confirmed)


def test_an_erased_row_is_in_no_file_even_if_it_was_held_out(data_generator, training_rows, tmp_path):
    index(create_dataset(training_rows, "customer-"), tmp_path, hold_out=0.2)
    stored = load_store(tmp_path).store
    (segment,) = stored.corpus.segments
    calibration_set = stored.calibration.calibration_set
    index_entry = segment.index.reconstruct(int(segment.row_entries[5]))
    vectors = [segment.nodes.features[5], index_entry, calibration_set.rows.features[3]]
    ids = [segment.ids[5], calibration_set.ids[3]]
    traces = [*(vector.tobytes() for vector in vectors), *(json.dumps(row_id).encode() for row_id in ids)]
    assert all(trace in b"".join(read_files(tmp_path).values()) for trace in traces)
    for _ in range(2):  # Asking again, as after a crash, is no error.
        update(tmp_path, remove=ids)
        assert not any(trace in b"".join(read_files(tmp_path).values()) for trace in traces)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda rows: {"remove": ["t1", "nobody"]}, "no row with the id 'nobody'"),
        (lambda rows: {"relabel": {"nobody": "cat"}}, "no row with the id 'nobody'"),
        (lambda rows: {"relabel": {"t1": "gnu"}}, "not one of the 6 classes"),
        (lambda rows: {"relabel": {"t1": "cat"}, "remove": ["t1"]}, "'t1' is to be removed, and also"),
        (
            lambda rows: {"relabel": {f"t{row}": "" for row in range(3000)}},
            "at least 2 labelled rows",
        ),
        (lambda rows: {"add": create_dataset(replace(rows, features=rows.features[:, :5]), "a")}, "have 5 features"),
        (
            lambda rows: {"add": as_dataset(rows, probs=None, labels=["gnu", "cat"] * 25)},
            "no output for a new class",
        ),
        (lambda rows: {"calibration": create_dataset(rows, "c")}, "at least 100 unseen rows"),
        (lambda rows: {}, "nothing to do"),
    ],
)
def test_an_invalid_update_is_reported_and_changes_nothing(store_copy, data_generator, changes, message):
    before = read_files(store_copy)
    with pytest.raises(InputError, match=message):
        update(store_copy, **changes(data_generator.sample_rows(50)))
    assert read_files(store_copy) == before


def test_an_update_that_is_killed_at_any_step_leaves_the_old_store_or_the_new(store, tmp_path):
    sizes = set()
    for step in (0, 6, 8, 12, 13):
        directory = shutil.copytree(store, tmp_path / str(step))
        assert subprocess.run([sys.executable, "-c", EXIT_AT_STEP, directory, str(step)]).returncode in (0, 9)
        actual = load_store(directory).store
        sizes.add((len(actual.corpus), sum(int(segment.is_confirmed.sum()) for segment in actual.corpus.segments)))
        update(directory, remove=["t1"])
        assert set(read_files(directory)) == {
            "manifest.json",
            *(file.name for file in Manifest.read_from(directory).files),
        }
    assert sizes == {(3000, 0), (2999, 1)}


def test_a_full_disk_changes_nothing(store_copy, data_generator, tmp_path):
    before = read_files(store_copy)
    command = [
        *RELGRAPH_COMMAND,
        "update",
        store_copy,
        "--add",
        save_rows(tmp_path / "a.npz", data_generator.sample_rows(50)),
    ]
    process = subprocess.run(["sh", "-c", 'ulimit -f 100; exec "$@"', "sh", *command], capture_output=True, text=True)
    assert (process.returncode, "could not write" in process.stderr) == (1, True)
    assert read_files(store_copy) == before


def test_two_updates_at_once_lose_no_rows(store_copy, data_generator, tmp_path):
    files = [
        save_rows(
            tmp_path / f"{name}.npz", data_generator.sample_rows(40, seed), ids=[f"{name}{row}" for row in range(40)]
        )
        for seed, name in enumerate("abc")
    ]
    processes = [
        subprocess.Popen([*RELGRAPH_COMMAND, "update", store_copy, "--add", file], stdout=subprocess.DEVNULL)
        for file in files
    ]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert (Manifest.read_from(store_copy).metadata["revision"], len(load_store(store_copy).store.corpus)) == (3, 3120)


def test_ood_examples_improve_detection_keep_p_values_valid_and_can_be_removed(store_copy, data_generator):
    def sample_near_ood_rows(seed):
        rows = data_generator.sample_rows(1000, seed, from_classes=[1, 4])
        return replace(rows, features=rows.features + np.linalg.svd(data_generator.class_centres).Vh[-1] * 0.5)

    def measure_ood_auroc():
        with Scorer(store_copy) as scorer:
            scores = scorer.score(
                **to_arrays(concatenate_rows([data_generator.sample_rows(4000, seed=5), sample_near_ood_rows(6)]))
            )
        assert (scores.outlier_p[:4000] <= 0.05).mean() == pytest.approx(0.05, abs=0.015)
        return roc_auc_score(np.arange(5000) >= 4000, scores.outlier_score)

    before = measure_ood_auroc()
    update(store_copy, foreign=create_dataset(sample_near_ood_rows(7)[:100], "x"))
    assert measure_ood_auroc() > (1 + before) / 2
    update(store_copy, remove=[f"x{row}" for row in range(100)])
    assert measure_ood_auroc() == pytest.approx(before, abs=1e-4)


def test_new_calibration_rows_set_the_p_values(store_copy, data_generator):
    wider = replace(data_generator, noise_std=0.22)
    update(store_copy, calibration=create_dataset(wider.sample_rows(1500, seed=1), "c"))
    with Scorer(store_copy) as scorer:
        assert scorer.info().calibration_rows == 1500
        assert scorer.score(
            **to_arrays(wider.sample_rows(4000, seed=2)), alpha=0.05
        ).is_outlier.mean() == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (SyntheticClassifier().sample_rows(3100, seed=1), "have changed"),
        (SyntheticClassifier().sample_ood_rows(300), "are unlike"),
    ],
)
def test_the_model_is_refitted_when_it_no_longer_suits_the_rows(store_copy, rows, reason):
    before = Manifest.read_from(store_copy)
    result = update(store_copy, add=create_dataset(rows, "a"), relabel={"t0": "cat"})
    assert reason in result.summary["refitted"]
    assert result.manifest.fit_id != before.fit_id
    assert [result.manifest.metadata[name] for name in ("segments", "confirmed_rows", "model_id")] == [
        [3000 + len(rows)],
        1,
        "v1",
    ]


def test_a_store_with_a_fitted_head_learns_a_new_class_but_not_a_typo(data_generator, tmp_path):
    def create_features_only_dataset(rows, prefix):
        return as_dataset(
            rows,
            probs=None,
            labels=np.array(CLASS_NAMES)[rows.labels],
            ids=[f"{prefix}{row}" for row in range(len(rows))],
        )

    clean = replace(data_generator, label_noise_rate=0)
    directory = tmp_path / "store"
    index(create_features_only_dataset(clean.sample_rows(1500, from_classes=range(5)), "t"), directory)
    with pytest.raises(InputError, match=r"'fox'.*typo"):
        update(
            directory, add=create_features_only_dataset(clean.sample_rows(40, seed=1, from_classes=[0] * 19 + [5]), "a")
        )
    with Scorer(directory) as scorer:
        assert update(
            directory, add=create_features_only_dataset(clean.sample_rows(300, seed=1, from_classes=[5]), "a")
        ).summary["refitted"]
        assert scorer.reload()[0].class_names == CLASS_NAMES
        scores = scorer.score(clean.sample_rows(300, seed=2, from_classes=[5]).features)
    assert (scores.suggested_label == "fox").mean() > 0.9 > 0.05 > scores.is_outlier.mean()


@pytest.mark.parametrize("name", ["1", "1-inverted-file", "1-fitted-head"])
def test_a_store_of_the_first_format_can_be_updated_and_keeps_its_drift_state(name, tmp_path, monkeypatch):
    monkeypatch.setattr("relgraph.service.sources.registry.SourceRegistry.delete_expired_sources", lambda sources: None)
    directory = shutil.copytree(Path(__file__).parents[1] / "formats" / name, tmp_path / "old")
    expected = json.loads((directory / "expected.json").read_text())
    data, _ = load_training_data(directory / "store")
    duplicate_ids = data.ids[np.isclose(data.features, data.features[0]).all(1)]
    update(
        directory / "store",
        remove=[*duplicate_ids, data.ids[1]],
        add=replace(data[:1], ids=np.array(["again"], object)),
    )
    with Scorer(directory / "store", state_dir=directory / "state") as scorer:
        assert scorer.drift()[0].sources[0].rows_seen == expected["source"][1]
        actual = scorer.score(**expected["request"]).outlier_score
        assert scorer.score(data.features[:1], data.probs[:1]).duplicate_of.tolist() == ["again"]
    np.testing.assert_allclose(actual, expected["scores"]["outlier_score"], atol=0.1)
    assert audit(data, device="cpu").is_label_error.mean() < 0.3


def test_later_segments_follow_the_first_when_its_index_gets_new_centroids(data_generator, tmp_path):
    index(
        create_dataset(data_generator.sample_rows(9000), "t"),
        tmp_path,
        as_dataset(data_generator.sample_rows(300, seed=1)),
    )
    added = data_generator.sample_rows(200, seed=2)

    def find_duplicates_after_update(**change):
        assert len(update(tmp_path, **change).manifest.metadata["segments"]) == 2
        with Scorer(tmp_path) as scorer:
            return list(scorer.score(added.features, added.probs).duplicate_of)

    ids = [f"a{row}" for row in range(len(added))]
    assert find_duplicates_after_update(add=create_dataset(added, "a")) == ids
    for removed in (range(100), range(100, 4000), range(4000, 6000)):  # The same lists, fewer, and then a flat index.
        assert find_duplicates_after_update(remove=[f"t{row}" for row in removed]) == ids


def test_a_new_class_leaves_the_numbers_of_the_others_as_they_are(data_generator, tmp_path):
    clean = replace(data_generator, label_noise_rate=0)
    old_rows = clean.sample_rows(600, from_classes=range(5))
    new_rows = clean.sample_rows(60, from_classes=[5])
    index(as_dataset(old_rows, probs=None, labels=old_rows.labels + 1, classes=CLASS_NAMES[:5]), tmp_path)
    update(tmp_path, add=as_dataset(new_rows, probs=None, labels=["fox"] * 60))
    with Scorer(tmp_path) as scorer:
        assert (scorer.info().class_names, scorer.info().class_numbers) == (CLASS_NAMES, [1, 2, 3, 4, 5, 6])


def test_ids_that_an_update_excluded_can_be_erased(store_copy, data_generator):
    added = data_generator.sample_rows(50, seed=3)
    added.features[0] = 0
    update(
        store_copy,
        add=create_dataset(added, "a"),
        calibration=create_dataset(data_generator.sample_rows(200, seed=4), "c"),
    )
    update(store_copy, calibration=create_dataset(data_generator.sample_rows(200, seed=5), "d"))
    assert update(store_copy, remove=["a0", "c0", "a1"]).summary["removed"] == 1
