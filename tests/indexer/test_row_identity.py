"""No update changes, loses or misnames a row that it was not asked to touch, and erasure always works."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from stored_rows import CLASSIFIER, create_data, name_rows, read_all_bytes, read_labels, write_decisions
from synthetic import as_dataset, to_arrays

from relgraph.core.errors import InputError, StoreError
from relgraph.core.store.store import load_store
from relgraph.indexer import index as index_module
from relgraph.indexer.index import index
from relgraph.indexer.update import load_training_data, update
from relgraph.service import Scorer


@pytest.fixture
def numbered_store(tmp_path):
    """Its training file and its calibration file both number their rows from 0."""
    manifest = index(create_data(range(400), 1), tmp_path / "store", create_data(range(200), 2))
    assert manifest.metadata["renamed_calibration_ids"] == 200
    return tmp_path / "store"


@pytest.fixture
def named_store(tmp_path):
    index(create_data(name_rows("train-", 400), 1), tmp_path / "store", create_data(name_rows("customer-", 200), 2))
    return tmp_path / "store"


def test_relabelling_and_erasing_row_numbers_leaves_the_calibration_rows_alone(numbered_store):
    training, calibration = read_labels(numbered_store)
    new_labels = {str(row): (training[str(row)] + 1) % 3 for row in range(30)}

    summary = update(numbered_store, relabel=new_labels, remove=["50"]).summary
    repeated = update(numbered_store, remove=["50"]).summary

    del training["50"]
    assert read_labels(numbered_store) == (training | new_labels, calibration)
    assert (summary["relabelled"], summary["confirmed"], summary["removed_training_rows"]) == (30, 30, 1)
    assert (repeated["removed"], repeated["unmatched_ids"]) == (0, 1)
    assert "'calibration-50'" in summary["warnings"][0]
    assert update(numbered_store, remove=["calibration-50"]).summary["removed_calibration_rows"] == 1


def test_a_subject_in_both_files_is_relabelled_in_training_and_erased_everywhere(tmp_path):
    index(create_data(name_rows("customer-", 400), 1), tmp_path, create_data(name_rows("customer-", 200), 2))
    training, calibration = read_labels(tmp_path)
    new_labels = {row_id: (label + 1) % 3 for row_id, label in calibration.items() if row_id != "customer-199"}

    summary = update(tmp_path, relabel=new_labels, remove=["customer-199"]).summary

    del training["customer-199"], calibration["customer-199"]
    assert read_labels(tmp_path) == (training | new_labels, calibration)
    assert (summary["removed"], summary["removed_training_rows"], summary["removed_calibration_rows"]) == (1, 1, 1)
    assert b"customer-199" not in read_all_bytes(tmp_path)


def test_held_out_rows_belong_to_the_ids_of_their_file(tmp_path):
    data = create_data(range(600), 1)
    index(data, tmp_path, hold_out=0.3)
    training, calibration = read_labels(tmp_path)
    relabelled_id, erased_id = list(calibration)[:2]
    calibration[relabelled_id] = (calibration[relabelled_id] + 1) % 3
    del calibration[erased_id]

    summary = update(tmp_path, relabel={relabelled_id: calibration[relabelled_id]}, remove=[erased_id]).summary
    assert (summary["relabelled"], summary["relabelled_calibration_rows"], summary["removed"]) == (1, 1, 1)
    assert read_labels(tmp_path) == (training, calibration)

    summary = update(tmp_path, add=data[np.isin(data.ids, list(calibration)[:20])]).summary
    assert (summary["replaced"], summary["added_held_out_rows"], summary["kept_confirmed_labels"]) == (20, 20, 1)
    assert read_labels(tmp_path) == (training, calibration)


def test_rows_added_later_and_ood_examples_do_not_collide_with_other_files_numbers(tmp_path):
    index(create_data(range(400), 1), tmp_path, create_data(range(400, 600), 2))
    examples = as_dataset(CLASSIFIER.sample_ood_rows(10), ids=np.arange(10))
    assert update(tmp_path, add=create_data(range(400, 405), 3), foreign=examples).summary["renamed_ids"] == 15

    metadata = update(tmp_path, remove=["3", "403"]).manifest.metadata

    assert (metadata["rows"], metadata["calibration_rows"], metadata["foreign_examples"]) == (403, 200, 10)


def test_a_store_of_format_2_with_colliding_numbers_is_separated_by_its_first_update(numbered_store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(index_module, "rename_colliding_ids", lambda ids, training_ids, prefix: ids)
        index(create_data(range(400), 1), numbered_store, create_data(range(200), 2))
    metadata = update(numbered_store, remove=["5"]).manifest.metadata
    assert (metadata["rows"], metadata["calibration_rows"]) == (399, 200)


def test_generated_ids_never_reuse_erased_ones(tmp_path):
    index(create_data(range(10_000, 10_400), 1), tmp_path, create_data(name_rows("c", 200), 2))
    erased_ids = list(map(str, range(10_390, 10_400)))
    update(tmp_path, remove=erased_ids)
    update(tmp_path, add=as_dataset(CLASSIFIER.sample_rows(20, seed=3)))
    result = update(tmp_path, remove=erased_ids)
    assert (result.summary["removed"], result.manifest.metadata["rows"]) == (0, 410)


def test_adding_a_row_again_keeps_its_confirmed_label_until_another_is_confirmed(named_store):
    data = create_data(name_rows("train-", 400), 1)[:5]
    corrected = (int(data.labels[0]) + 1) % 3
    update(named_store, relabel={"train-0": corrected})

    result = update(named_store, add=data)
    assert read_labels(named_store)[0]["train-0"] == corrected
    assert (result.summary["kept_confirmed_labels"], result.manifest.metadata["confirmed_rows"]) == (1, 1)

    update(named_store, add=replace(data, is_confirmed=np.ones(5, bool)))
    assert read_labels(named_store)[0]["train-0"] == data.labels[0]


def test_a_decisions_file_removes_only_its_dropped_rows(named_store, tmp_path):
    path = write_decisions(tmp_path / "decisions.csv", {"train-1": 0, "train-2": 1}, dropped_ids=["train-3"])
    other_store = shutil.copytree(named_store, tmp_path / "other")
    expected, _ = read_labels(named_store)
    del expected["train-3"]

    update(named_store, relabel=path)
    update(other_store, remove=path)

    assert read_labels(named_store)[0] == expected | {"train-1": 0, "train-2": 1}
    assert read_labels(other_store)[0] == expected


def test_an_index_does_not_overwrite_an_update_that_was_made_meanwhile(named_store, monkeypatch):
    build_store = index_module.build_store

    def build_store_during_update(*arguments, **options):
        update(named_store, remove=["train-7"])
        return build_store(*arguments, **options)

    monkeypatch.setattr(index_module, "build_store", build_store_during_update)
    with pytest.raises(StoreError, match="was changed while this index was being built"):
        index(create_data(name_rows("train-", 400), 1), named_store, create_data(name_rows("customer-", 200), 2))
    assert "train-7" not in read_labels(named_store)[0]


def test_indexing_over_a_store_keeps_its_record_of_erased_ids(named_store):
    update(named_store, remove=["train-7"])
    index(create_data(name_rows("new-", 400), 3), named_store, create_data(name_rows("c", 200), 4))
    assert load_store(named_store).store.lineage.match_absent_ids(["train-7", "train-8"]).tolist() == [True, False]


@pytest.mark.parametrize("erased_count", [150, 200])
def test_erasing_most_calibration_rows_works_and_keeps_the_p_values(named_store, erased_count):
    request = to_arrays(CLASSIFIER.sample_rows(50, seed=5))
    with Scorer(named_store) as scorer:
        expected = scorer.score(**request).outlier_p

    (warning,) = update(named_store, remove=name_rows("customer-", erased_count)).summary["warnings"]

    assert f"{200 - erased_count} calibration rows left" in warning
    assert b"customer-149" not in read_all_bytes(named_store)
    with Scorer(named_store) as scorer:
        np.testing.assert_allclose(scorer.score(**request).outlier_p, expected, atol=0.01)
    with pytest.raises(InputError, match="give --calibration too"):
        update(named_store, foreign=as_dataset(CLASSIFIER.sample_ood_rows(10)))
    assert update(named_store, calibration=create_data(name_rows("c", 200), 6)).summary["warnings"] == []


@pytest.mark.parametrize("kept_count", [0, 1])
def test_erasing_all_training_rows_works_and_leaves_a_store_that_loads(named_store, kept_count):
    update(named_store, foreign=as_dataset(CLASSIFIER.sample_ood_rows(10), ids=name_rows("x", 10)))
    summary = update(named_store, remove=[*name_rows("train-", 400)[kept_count:], "x0"]).summary
    assert "its scores are meaningless" in summary["warnings"][0]
    assert b"train-399" not in read_all_bytes(named_store)
    with Scorer(named_store) as scorer:
        assert scorer.info().training_rows == kept_count
        assert len(scorer.score(**to_arrays(CLASSIFIER.sample_rows(50)), conflicts=2)) == 50
    assert update(named_store, add=create_data(name_rows("new-", 400), 3)).summary["refitted"]


def test_a_refit_that_fails_does_not_block_an_erasure(named_store):
    update(named_store, add=create_data(name_rows("new-", 390), 3))
    summary = update(named_store, remove=[*name_rows("train-", 20), *name_rows("customer-", 150)]).summary
    assert (summary["removed"], summary["refitted"]) == (170, "")
    assert "was postponed" in summary["warnings"][0]
    assert b'"train-19"' not in read_all_bytes(named_store)


@pytest.mark.parametrize("argument", ["relabel", "remove"])
def test_an_id_that_a_spreadsheet_may_have_converted_changes_no_other_row(argument, tmp_path):
    store = tmp_path / "store"
    index(create_data([*range(399), "007"], 1), store, create_data(name_rows("customer-", 200), 2))
    labels = read_labels(store)
    table = tmp_path / "table.csv"
    table.write_text("id,label\n7,1\n")

    with pytest.raises(InputError, match=r"table\.csv: ids, row 0: '7' may be an id such as '007'"):
        update(store, **{argument: table})
    assert read_labels(store) == labels


def test_a_store_keeps_the_decisions_on_held_out_and_unlabelled_rows(tmp_path):
    store = tmp_path / "store"
    index(create_data(name_rows("row-", 600), 1), store, hold_out=0.3)
    training_id, held_out_id = (next(iter(labels)) for labels in read_labels(store))

    update(store, relabel=write_decisions(tmp_path / "decisions.csv", {training_id: "", held_out_id: 2}))
    update(store, add=create_data([training_id], 3))

    data, _ = load_training_data(store)
    assert data.other_decisions == {held_out_id: "2"}
    assert data.ids[data.is_confirmed].tolist() == [training_id]
    assert data.labels[data.is_confirmed].tolist() == [-1]
