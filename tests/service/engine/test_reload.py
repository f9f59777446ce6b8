"""Reloading a store that has been updated or indexed again."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import get_statuses, run_server, run_server_process, wait_until
from synthetic import CLASS_NAMES, SyntheticClassifier, as_dataset, remove_labels, to_arrays

from relgraph.client import BadRequest, Client
from relgraph.core.store import store as store_module
from relgraph.indexer.index import index
from relgraph.indexer.update import update
from relgraph.service import Scorer


@pytest.fixture
def store_copy(store, tmp_path):
    return shutil.copytree(store, tmp_path / "store")


@pytest.fixture
def replace_store(store_copy, data_generator, training_rows):
    """A function that indexes a smaller store over `store_copy`, and returns its id."""

    def index_store(model_id="v1"):
        training_data = as_dataset(training_rows[:1000], classes=CLASS_NAMES)
        calibration_data = as_dataset(data_generator.sample_rows(300, seed=1))
        return index(training_data, store_copy, calibration_data, model_id=model_id).id

    return index_store


def test_follow_applies_updates_without_failing_requests_or_losing_state(
    store_copy, data_generator, tmp_path, monkeypatch
):
    copied_paths = []
    read_bytes = store_module.read_bytes

    def read_and_record(path, *, memory_map):
        if not memory_map:  # `update` maps the segments, and the server would copy them.
            copied_paths.append(path)
        return read_bytes(path, memory_map=memory_map)

    with run_server(store_copy, tmp_path / "state", follow=True) as server, Client(server.target) as client:
        client.score(**to_arrays(data_generator.sample_rows(600, from_classes=[0])), source="kiosk")
        client.accept("kiosk")
        client.score(**to_arrays(data_generator.sample_ood_rows(700)), source="camera")
        old_statuses = client.drift()[0].sources
        old_history = client.history()
        unchanged_segment_path = next(store_copy.glob("segment-*"))

        rows = data_generator.sample_rows(30, seed=1)
        new_ids = [f"new{row_index}" for row_index in range(30)]
        update(store_copy, add=as_dataset(rows, ids=new_ids, classes=CLASS_NAMES), relabel={"t0": "ant"})
        monkeypatch.setattr(store_module, "read_bytes", read_and_record)
        update(store_copy, relabel={"t1": "ant"})

        wait_until(lambda: client.score(**to_arrays(rows), observe=False).revisions == [2])
        assert client.score(**to_arrays(rows[:1]), observe=False).duplicate_of.tolist() == ["new0"]
        for old, new in zip(old_statuses, client.drift()[0].sources, strict=True):
            assert (new.rows_seen, new.own_baseline, new.alerts) == (old.rows_seen, old.own_baseline, old.alerts)
        assert client.history() == old_history != []
        assert client.info().revision == 2
        assert server.read_metric("relgraph_source_rows_total") == 1300
        assert server.read_metric("relgraph_requests_total") == server.read_metric("relgraph_requests_total", code="OK")
    assert unchanged_segment_path not in copied_paths
    assert any(path.name.startswith("labels") for path in copied_paths)


def test_a_store_is_swapped_under_load_and_a_corrupt_one_is_rejected(
    store_copy, replace_store, data_generator, tmp_path
):
    arrays = to_arrays(data_generator.sample_rows(50))
    with (
        run_server(store_copy, tmp_path / "state") as server,
        Client(server.target) as client,
        ThreadPoolExecutor() as pool,
    ):
        old_store_id = client.info().store_id
        client.score(**to_arrays(data_generator.sample_ood_rows(200)), source="camera")
        new_store_id = replace_store()

        index_path = next(store_copy.glob("index-*"))
        contents = index_path.read_bytes()
        index_path.write_bytes(contents[:-9])
        with pytest.raises(BadRequest, match=f"{index_path.name} is truncated.*still serving store_id={old_store_id}"):
            client.reload()
        index_path.write_bytes(contents)

        store_ids = client.score(**arrays).store_ids
        reload_future = pool.submit(client.reload)
        while store_ids[-1] != new_store_id:
            store_ids += client.score(**arrays).store_ids
            assert not (reload_future.done() and reload_future.exception())
        assert list(dict.fromkeys(store_ids)) == [old_store_id, new_store_id]
        assert "camera" not in get_statuses(client)
        assert server.read_metric("relgraph_store_info", store_id=new_store_id) == 1
        assert server.read_metric("relgraph_reloads_total", result="refused") == 1


def test_reload_rejects_a_corrupt_copy_of_the_current_store_and_other_dimensions(store_copy, tmp_path):
    generator = SyntheticClassifier(feature_count=30, class_count=7)
    with run_server_process(store_copy, tmp_path) as server, Client(server.target) as client:
        next(store_copy.glob("index-*")).write_bytes(b"")
        with pytest.raises(BadRequest, match="truncated"):
            client.reload()

        shutil.rmtree(store_copy)
        calibration_data = as_dataset(generator.sample_rows(300, seed=1))
        index(as_dataset(generator.sample_rows(500)), store_copy, calibration_data, model_id="v1")
        with pytest.raises(BadRequest, match=r"has 30 features, not 24 and has other classes.*--force"):
            client.reload()
        assert client.info().features == 24
        assert client.reload(force=True)[0].features == 30


def test_a_scorer_reloads_its_store(store_copy, replace_store, data_generator):
    with Scorer(store_copy) as scorer:
        new_store_id = replace_store()
        assert scorer.reload()[0].store_id == new_store_id
        assert scorer.score(**to_arrays(data_generator.sample_rows(1))).store_ids == [new_store_id]


def test_the_history_survives_a_reload_and_a_restart_and_records_why_alerts_ended(
    store_copy, replace_store, data_generator, tmp_path
):
    with run_server(store_copy, tmp_path / "state") as server, Client(server.target) as client:
        fired_alerts = client.score(**to_arrays(data_generator.sample_ood_rows(600)), source="camera").alerts
        replace_store()
        client.reload()
    with run_server(store_copy, tmp_path / "state") as server, Client(server.target) as client:
        history = client.history()
    assert history[: len(fired_alerts)] == fired_alerts != []
    resolutions = {(alert.kind, alert.firing, alert.ended_by) for alert in history[len(fired_alerts) :]}
    assert resolutions == {(alert.kind, False, "store_replaced") for alert in fired_alerts}


def test_sources_continue_when_the_calibration_rows_lose_and_regain_their_labels(store_copy, data_generator):
    unlabelled_rows = remove_labels(data_generator.sample_rows(500, seed=1))
    labelled_rows = data_generator.sample_rows(500, seed=2)
    with Scorer(store_copy) as scorer:
        for seed, calibration_rows in enumerate([unlabelled_rows, labelled_rows], start=10):
            scorer.score(**to_arrays(data_generator.sample_rows(400, seed)))
            update(store_copy, calibration=as_dataset(calibration_rows, classes=CLASS_NAMES))
            scorer.reload()
        rows = data_generator.sample_rows(500, seed=3)
        assert scorer.score(rows.features, rows.probs, rows.labels * 0).alerts[0].kind == "labels"
        assert get_statuses(scorer)["default"].rows_seen == pytest.approx(1300, abs=5)


@pytest.mark.parametrize("model_id", ["v2", None])
def test_a_store_for_another_model_id_needs_force(store_copy, replace_store, data_generator, model_id):
    with Scorer(store_copy) as scorer:
        shutil.rmtree(store_copy)
        replace_store(model_id)
        with pytest.raises(BadRequest, match=f"has model_id={model_id!r}, not 'v1'.*--force"):
            scorer.reload()
        assert len(scorer.score(**to_arrays(data_generator.sample_rows(2)), model_id="v1")) == 2
        assert scorer.reload(force=True)[0].model_id == (model_id or "")


def test_a_store_may_gain_a_model_id_without_force(store_copy, replace_store):
    shutil.rmtree(store_copy)
    replace_store(model_id=None)
    with Scorer(store_copy) as scorer:
        replace_store(model_id="v2")
        assert scorer.reload()[0].model_id == "v2"


def test_a_store_serves_after_its_calibration_rows_and_then_its_training_rows_are_erased(data_generator, tmp_path):
    store_directory = tmp_path / "store"
    training_ids = [f"t{row_index}" for row_index in range(1000)]
    calibration_ids = [f"c{row_index}" for row_index in range(300)]
    training_data = as_dataset(data_generator.sample_rows(1000, seed=1), ids=training_ids)
    index(training_data, store_directory, as_dataset(data_generator.sample_rows(300, seed=2), ids=calibration_ids))
    arrays = to_arrays(data_generator.sample_rows(300, seed=3))

    with Scorer(store_directory) as scorer:
        for erased_ids, expected_count in ((calibration_ids[30:], 30), (calibration_ids[:30], 0)):
            update(store_directory, remove=erased_ids)
            assert scorer.reload()[0].calibration_rows == expected_count
            # The last calibration is kept, and still supports this alpha.
            assert scorer.score(**arrays, alpha=0.005).is_outlier.mean() < 0.05
        update(store_directory, remove=training_ids)
        assert scorer.reload()[0].training_rows == 0
    with Scorer(store_directory) as scorer:
        scores = scorer.score(**arrays, conflicts=2)
    assert set(scores.status) == {"low_support"}
    assert scores.conflicts == [[]] * 300
