"""Per-source drift tracking through a server: alerts, baselines, deletion and the limit on sources."""

import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from servers import get_statuses, run_server, wait_until
from synthetic import as_dataset, remove_labels, to_arrays

from relgraph.client import BadRequest, Client
from relgraph.core.drift.detector import MAX_REPORTED_ROWS
from relgraph.core.drift.metrics import Metric
from relgraph.indexer.index import index
from relgraph.indexer.update import update


def shift_features(rows):
    return replace(rows, features=rows.features + 0.15)


def find_alert_kinds(client, rows, source="default"):
    return {alert.kind for alert in client.score(**to_arrays(rows), source=source).alerts}


def test_two_swapped_labels_raise_an_alert_that_names_the_classes_and_rows(client, server, data_generator):
    rows = data_generator.sample_rows(3000)
    rows.labels[500:] = np.array([0, 1, 3, 2, 4, 5])[rows.labels[500:]]
    ids = [f"r{row_index}" for row_index in range(3000)]

    fired, sustained = client.score(**to_arrays(rows), ids=ids, source="vendor").alerts

    assert (fired.source, fired.kind, fired.firing, fired.sustained) == ("vendor", "labels", True, False)
    assert fired.onset_row == pytest.approx(500, abs=30)
    assert sorted(sustained.classes) == ["cat", "dog"]
    swapped_ids = {ids[row_index] for row_index in range(500, 3000) if rows.labels[row_index] in (2, 3)}
    assert len(set(sustained.ids)) == MAX_REPORTED_ROWS
    assert set(sustained.ids) <= swapped_ids
    for name in ("relgraph_drift_firing", "relgraph_drift_sustained", "relgraph_drift_alerts_total"):
        assert server.read_metric(name, source="vendor", kind="labels") == server.read_metric(name) == 1
    assert server.read_metric("relgraph_source_label_errors_total", source="vendor") > 800


def test_one_shifted_source_diverges_from_five_healthy_ones(client, data_generator):
    for seed in range(5):
        client.score(**to_arrays(data_generator.sample_rows(1500, seed)), source=f"healthy-{seed}")
    client.score(**to_arrays(shift_features(data_generator.sample_rows(1500, seed=9))), source="shifted")

    statuses = get_statuses(client)
    shifted = statuses.pop("shifted")
    assert shifted.state == "drifting"
    assert min(shifted.divergence, shifted.divergence_from_others) > 1
    assert [status.state for status in statuses.values()] == ["ok"] * 5
    for status in statuses.values():
        assert max(status.divergence, status.divergence_from_others) < 0.15
    assert client.drift()[0].global_divergence > 10


def test_sources_with_the_same_shift_do_not_diverge_from_one_another(client, data_generator):
    for seed in range(4):
        client.score(**to_arrays(shift_features(data_generator.sample_rows(1500, seed))), source=f"shifted-{seed}")
    statuses = get_statuses(client).values()
    assert [status.state for status in statuses] == ["drifting"] * 4
    for status in statuses:
        assert status.divergence > 1
        assert status.divergence_from_others < 0.15


def test_alerts_resolve_when_a_source_recovers_and_remain_counted(client, server, data_generator):
    fired_kinds = find_alert_kinds(client, data_generator.sample_ood_rows(200))
    transitions = client.score(**to_arrays(data_generator.sample_rows(2500))).alerts
    assert "foreign" in fired_kinds
    assert {alert.kind for alert in transitions if not alert.firing} == fired_kinds
    assert get_statuses(client)["default"].state == "ok"
    assert server.read_metric("relgraph_drift_firing") == 0
    assert server.read_metric("relgraph_drift_alerts_total") == len(fired_kinds)


def test_a_new_subscriber_gets_the_firing_alerts_and_then_the_transitions(client, data_generator):
    ood_arrays = to_arrays(data_generator.sample_ood_rows(100))
    early_alerts = client.score(**ood_arrays, source="early").alerts
    with closing(client.watch()) as subscription:
        assert [next(subscription).rows_seen for _ in early_alerts] == [alert.rows_seen for alert in early_alerts] != []
        late_alerts = client.score(**ood_arrays, source="late").alerts
        assert [next(subscription) for _ in late_alerts] == late_alerts != []


def test_backfills_and_retries_are_not_observed(client, data_generator):
    client.score(**to_arrays(data_generator.sample_ood_rows(500)), observe=False)
    assert not get_statuses(client)
    for _ in range(100):
        assert not client.score(**to_arrays(data_generator.sample_rows(20)), ids=range(20)).alerts
    client.score(**to_arrays(data_generator.sample_rows(20, seed=1)), ids=range(20))
    status = get_statuses(client)["default"]
    assert (status.rows_seen, status.state) == (40, "warming_up")


def test_an_accepted_baseline_is_used_after_a_restart(store, data_generator, tmp_path):
    with run_server(store, tmp_path) as server, Client(server.target) as client:
        assert find_alert_kinds(client, data_generator.sample_rows(1200, from_classes=[0, 1]), "kiosk")
        assert list(client.accept("kiosk").values()) == [pytest.approx(1024, abs=64)]
        with pytest.raises(BadRequest, match="no source called 'unknown'"):
            client.accept("unknown")
    with run_server(store, tmp_path) as server, Client(server.target) as client:
        assert not find_alert_kinds(client, data_generator.sample_rows(3000, seed=1, from_classes=[0, 1]), "kiosk")
        status = get_statuses(client)["kiosk"]
        assert (status.state, status.own_baseline) == ("ok", True)
        assert "class_mix" in find_alert_kinds(client, data_generator.sample_rows(300), "kiosk")


def test_forget_resolves_alerts_and_discards_the_accepted_baseline(store, data_generator, tmp_path):
    arrays = to_arrays(data_generator.sample_rows(600, from_classes=[0, 1]))
    with (
        run_server(store, tmp_path) as server,
        Client(server.target) as client,
        closing(client.watch()) as subscription,
    ):
        client.score(**arrays, source="kiosk")
        client.accept("kiosk")
        client.forget("kiosk")
        assert client.score(**arrays, source="kiosk").alerts
        assert next(subscription).firing
        client.forget("kiosk")
        assert next(alert for alert in subscription if not alert.firing).source == "kiosk"
        with pytest.raises(BadRequest, match="no source called 'kiosk'"):
            client.forget("kiosk")
    with run_server(store, tmp_path) as server, Client(server.target) as client:
        assert not get_statuses(client)


def test_a_source_with_only_invalid_rows_is_reported(client, server, data_generator):
    rows = data_generator.sample_rows(50)
    client.score(rows.features * 0, rows.probs, source="zeros")
    status = get_statuses(client)["zeros"]
    assert (status.rows_seen, status.invalid_rows) == (0, 50)
    assert server.read_metric("relgraph_source_invalid_rows_total", source="zeros") == 50
    with pytest.raises(BadRequest, match="source must be one name"):
        client.score(rows.features, rows.probs, source=["zeros"] * 50)


def test_a_shift_of_a_constant_feature_can_be_accepted(data_generator, training_rows, tmp_path):
    def append_feature(rows, value):
        return replace(rows, features=np.pad(rows.features, ((0, 0), (0, 1)), constant_values=value))

    calibration_rows = append_feature(data_generator.sample_rows(500, seed=1), 0)
    index(as_dataset(append_feature(training_rows, 0)), tmp_path / "store", as_dataset(calibration_rows))
    with run_server(tmp_path / "store", tmp_path / "state") as server, Client(server.target) as client:
        assert "features" in find_alert_kinds(client, append_feature(data_generator.sample_rows(700, seed=2), 0.1))
        client.accept("default")
        assert get_statuses(client)["default"].state == "ok"


def test_accept_uses_the_rows_since_the_latest_shift_and_keeps_the_label_baseline(client, data_generator):
    for row_count, classes in ((2000, [0, 1]), (400, [4, 5])):
        rows = data_generator.sample_rows(row_count, from_classes=classes)
        client.score(rows.features, rows.probs)
    assert list(client.accept("default").values()) == [pytest.approx(400, abs=20)]
    rows = data_generator.sample_rows(500, seed=1, from_classes=[4, 5])
    assert [alert.kind for alert in client.score(rows.features, rows.probs, rows.labels * 0).alerts] == ["labels"]


def test_a_label_alert_times_out_when_labels_stop(client, data_generator):
    rows = data_generator.sample_rows(17_000)
    assert client.score(rows.features[:300], rows.probs[:300], rows.labels[:300] * 0).alerts
    (resolution,) = client.score(rows.features, rows.probs).alerts
    assert (resolution.kind, resolution.ended_by) == ("labels", "no_labels")
    assert 16_000 <= resolution.rows_seen < 17_000


def test_sources_of_the_calibration_rows_have_their_own_baselines(data_generator, training_rows, tmp_path):
    calibration_rows = data_generator.sample_rows(1500, seed=1)
    sources = np.where(calibration_rows.probs.argmax(1) < 2, "kiosk", "warehouse")
    index(as_dataset(training_rows), tmp_path / "store", as_dataset(calibration_rows, sources=sources))
    rows = data_generator.sample_rows(4000, seed=2)
    kiosk_rows = rows[rows.probs.argmax(1) < 2]
    with run_server(tmp_path / "store", tmp_path / "state") as server, Client(server.target) as client:
        assert not find_alert_kinds(client, kiosk_rows, "kiosk")
        assert find_alert_kinds(client, kiosk_rows, "other")


def test_an_idle_source_becomes_stale_and_then_expires(store, data_generator, tmp_path):
    options = {"stale_seconds": 0, "forget_seconds": 1.5, "snapshot_seconds": 0.05}
    with run_server(store, tmp_path, **options) as server, Client(server.target) as client:
        client.score(**to_arrays(data_generator.sample_ood_rows(100)))
        assert get_statuses(client)["default"].state == "stale"
        wait_until(lambda: not get_statuses(client))
        assert server.read_metric("relgraph_drift_firing") is None
    assert not list(tmp_path.rglob("*.npz"))


def test_any_text_is_a_valid_source_name_and_the_source_count_is_bounded(store, data_generator, tmp_path, caplog):
    names = ['a"b\n{c}\\', "../../x", "\x00\x1b[2J", "ünï 🐈"]
    arrays = to_arrays(data_generator.sample_rows(500))
    with run_server(store, tmp_path / "state", max_sources=4) as server, Client(server.target) as client:
        results = [client.score(**arrays, source=name) for name in [*names, "overflow"]]
        assert [(len(scores), scores.unwatched) for scores in results] == [(500, False)] * 4 + [(500, True)]
        assert [server.read_metric("relgraph_source_rows_total", source=name) for name in names] == [500] * 4
        assert server.read_metric("relgraph_source_rows_total") == 2000
        assert server.read_metric("relgraph_source_overflow_rows_total") == 500
        assert [record.source for record in caplog.records if "too many sources" in record.msg] == ["overflow"]
    with run_server(store, tmp_path / "state") as server, Client(server.target) as client:
        assert sorted(get_statuses(client)) == sorted(names)


def test_single_row_sources_are_evicted_first_and_can_be_deleted_by_pattern(store, data_generator, tmp_path):
    with run_server(store, tmp_path, max_sources=5) as server, Client(server.target) as client:
        for seed in range(12):
            for request_index in range(5):
                client.score(**to_arrays(data_generator.sample_rows(1)), source=f"request-{seed}-{request_index}")
            assert not client.score(**to_arrays(data_generator.sample_rows(50, seed)), source="camera").unwatched
        assert get_statuses(client)["camera"].rows_seen == 600
        client.forget("request-*")
        assert list(get_statuses(client)) == ["camera"]


def test_replicas_have_separate_state_and_admin_calls_reach_all_of_them(store, data_generator, tmp_path):
    with run_server(store, tmp_path) as first_server, run_server(store, tmp_path) as second_server:
        for server, row_count in ((first_server, 300), (second_server, 400)):
            with Client(server.target) as client:
                client.score(**to_arrays(data_generator.sample_rows(row_count, from_classes=[0])))
        with Client(f"{first_server.target},{second_server.target}") as client:
            assert sorted(report.sources[0].rows_seen for report in client.drift()) == [300, 400]
            client.accept("default")
            assert [report.sources[0].own_baseline for report in client.drift()] == [True, True]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "decisions"]


def test_rows_that_differ_only_in_column_order_are_not_retries(client, data_generator):
    feature_count = data_generator.feature_count
    probs = data_generator.sample_rows(1).probs
    for _ in range(2):
        for one_hot_row in np.eye(feature_count, dtype=np.float32):
            client.score(one_hot_row, probs, ids=["reused"])
        assert get_statuses(client)["default"].rows_seen == feature_count


@pytest.mark.parametrize("name", ["cam[1]", "cam[!2]", "cam?"])
def test_forgetting_a_name_twice_does_not_delete_another_source(client, data_generator, name):
    for source in (name, "cam1"):
        client.score(**to_arrays(data_generator.sample_rows(5)), source=source)
    client.forget(name)
    with pytest.raises(BadRequest, match="no source called"):
        client.forget(name)
    assert list(get_statuses(client)) == ["cam1"]


def test_the_asterisk_is_the_only_wildcard_of_a_pattern(store, data_generator, tmp_path):
    with run_server(store, tmp_path) as server, Client(server.target) as client:
        for source in ("cam[1]?-left", "cam[1]?-right", "cam1?-left", "cam[1]x-left"):
            client.score(**to_arrays(data_generator.sample_rows(5)), source=source)
        client.forget("cam[1]?-*")
    with run_server(store, tmp_path) as server, Client(server.target) as client:
        assert list(get_statuses(client)) == ["cam1?-left", "cam[1]x-left"]


def test_accept_after_calibration_rows_without_labels_stores_no_estimated_error_rate(store, data_generator, tmp_path):
    """The recent rows still have error scores, but there is no longer an error model that converts them to rates."""
    store_copy = shutil.copytree(store, tmp_path / "store")
    with run_server(store_copy, tmp_path / "state") as server, Client(server.target) as client:
        client.score(**to_arrays(remove_labels(data_generator.sample_rows(600, seed=1))))
        update(store_copy, calibration=as_dataset(remove_labels(data_generator.sample_rows(500, seed=2))))
        client.reload()
        client.accept("default")
        assert set(server.engine.serving.sources.get_baseline("default").metrics) == {Metric.OOD, Metric.DISAGREEMENT}
