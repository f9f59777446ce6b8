"""The scores that a server returns, and its validation of requests."""

import json
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection

import dense
import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import get_statuses, run_server
from synthetic import CLASS_NAMES, SyntheticClassifier, as_dataset, to_arrays

from relgraph.client import BadRequest, Client
from relgraph.core import cut_scores
from relgraph.core.classes import UNLABELLED, Classes
from relgraph.indexer.files import dataset
from relgraph.indexer.index import index
from relgraph.service import Scorer
from relgraph.service.config import Config
from relgraph.service.engine.engine import Engine
from relgraph.service.engine.metrics import ServiceMetrics
from relgraph.service.errors import ServiceError
from relgraph.service.frontends.grpc.messages import decode_request, encode_response
from relgraph.v1 import limits
from relgraph.v1 import relgraph_pb2 as pb
from relgraph.v1.relgraph_pb2_grpc import RelgraphServiceStub


def get_conflict_ids(scores):
    return [[conflict.id for conflict in row_conflicts] for row_conflicts in scores.conflicts]


def test_cut_scores_and_conflicts_match_the_dense_reference(client, data_generator, training_rows):
    rows = data_generator.sample_rows(300)
    scores = client.score(**to_arrays(rows), conflicts=3)

    is_noisy = cut_scores(training_rows.features, training_rows.probs, training_rows.labels) > 0.05
    max_training_gain = abs(dense.compute_gains(training_rows, training_rows, is_noisy)).max()
    expected_cut_scores = dense.compute_gains(rows, training_rows, is_noisy) / max_training_gain
    np.testing.assert_allclose(scores.cut_score, expected_cut_scores, atol=2e-3)

    relations = -dense.compute_weights(rows, training_rows)
    assert any(scores.conflicts)
    for row_relations, conflicts in zip(relations, scores.conflicts, strict=True):
        lowest_relations = np.sort(row_relations)[:3]
        expected_relations = lowest_relations[lowest_relations < 0].tolist()
        assert [conflict.relation for conflict in conflicts] == pytest.approx(expected_relations, abs=2e-3)
        for conflict in conflicts:
            training_index = int(conflict.id.removeprefix("t"))
            assert row_relations[training_index] == pytest.approx(conflict.relation, abs=2e-3)
            assert conflict.label == CLASS_NAMES[training_rows.labels[training_index]]


def test_the_scores_of_a_row_do_not_depend_on_its_batch(client, data_generator):
    rows = data_generator.sample_rows(500)
    batch_columns = client.score(**to_arrays(rows), conflicts=2).columns()
    for row_index in range(0, 500, 50):
        row_slice = slice(row_index, row_index + 1)
        for name, column in client.score(**to_arrays(rows[row_slice])).columns().items():
            if column.dtype.kind == "f":
                np.testing.assert_allclose(batch_columns[name][row_slice], column, rtol=2e-3, atol=2e-3, err_msg=name)
            else:
                np.testing.assert_array_equal(batch_columns[name][row_slice], column, err_msg=name)


def test_an_unlabelled_row_gets_a_suggested_label_and_the_conflicts_of_its_prediction(client, data_generator):
    rows, true_labels = data_generator.sample_with_true_labels(200)
    scores = client.score(rows.features, rows.probs, conflicts=2)
    assert np.isnan(scores.label_score).all()
    assert np.isnan(scores.cut_score).all()
    assert not scores.is_label_error.any()
    assert (scores.suggested_label == np.array(CLASS_NAMES)[true_labels]).mean() > 0.9

    scores_as_predicted = client.score(rows.features, rows.probs, rows.probs.argmax(1), conflicts=2)
    assert any(scores.conflicts)
    assert get_conflict_ids(scores) == get_conflict_ids(scores_as_predicted)


def test_invalid_rows_fail_closed_and_do_not_affect_other_rows(client, server, data_generator):
    rows = data_generator.sample_rows(40)
    clean_scores = client.score(**to_arrays(rows), observe=False)
    rows.features[0, 3] = np.nan
    rows.features[1, 0] = -np.inf
    rows.features[2] = 0
    rows.probs[3] *= 2
    rows.probs[4, 0] = np.nan
    rows.labels[5] = data_generator.class_count

    scores = client.score(**to_arrays(rows), conflicts=2)

    invalid_statuses = ["non_finite_features"] * 2 + ["zero_features"] + ["invalid_probs"] * 2
    assert scores.status[:7].tolist() == [*invalid_statuses, "unknown_label", "ok"]
    assert scores.is_outlier[:5].all()
    assert not scores.outlier_p[:5].any()
    assert scores.suggested_label[:5].tolist() == [""] * 5
    assert scores.conflicts[:5] == [[]] * 5
    assert np.isnan(scores.label_score[:6]).all()
    assert scores.outlier_score[5:] == pytest.approx(clean_scores.outlier_score[5:], abs=1e-3)
    assert get_statuses(client)["default"].rows_seen == 35
    assert server.read_metric("relgraph_rows_total", status="invalid_probs") == 2


def test_alpha_sets_the_false_positive_rate(client, data_generator):
    scores = client.score(**to_arrays(data_generator.sample_rows(3000)), alpha=0.2)
    assert scores.is_outlier.mean() == pytest.approx(0.2, abs=0.04)
    assert (scores.is_outlier == (scores.outlier_p <= 0.2)).all()
    assert not (scores.is_outlier & scores.is_label_error).any()


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"features": np.ones((5, 23))}, "features has 23 columns, but the store's have 24"),
        ({"probs": np.ones((5, 2)) / 2}, "probs has 2 columns, but the store's have 6"),
        ({"probs": None}, "no probs, and the store has no head"),
        ({"model_id": "v2"}, "for the model 'v2', but the store is for 'v1'"),
        ({"alpha": 1e-5}, "needs 99,999 calibration rows"),
        ({"alpha": np.nan}, "alpha must be above 0"),
        ({"source": "é" * 200}, "400 bytes in the source's name are more than the limit of 256"),
        ({"ids": ["x" * 2000] * 5}, "2,000 bytes in an id"),
    ],
)
def test_an_invalid_request_is_rejected_with_its_cause(client, server, data_generator, overrides, expected_message):
    arrays = to_arrays(data_generator.sample_rows(5))
    with pytest.raises(BadRequest, match=expected_message):
        client.score(**arrays | overrides)
    assert server.read_metric("relgraph_requests_total", code="OK") is None
    assert len(client.score(**arrays, model_id="v1")) == 5


def test_a_message_above_the_size_limit_is_rejected(server):
    request = pb.ScoreRequest(features=pb.Matrix(data=bytes(limits.MAX_MESSAGE_BYTES)))
    with grpc.insecure_channel(server.target) as channel, pytest.raises(grpc.RpcError) as error_info:
        list(RelgraphServiceStub(channel).ScoreStream(iter([pb.ScoreStreamRequest(request=request)])))
    assert error_info.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_labels_use_the_class_numbers_of_the_training_set(tmp_path):
    generator = SyntheticClassifier(class_count=2)
    training_rows = generator.sample_rows(800)
    training_data = as_dataset(training_rows, labels=training_rows.labels * 2 - 1)
    index(training_data, tmp_path / "store", as_dataset(generator.sample_rows(300, seed=1)))
    rows, true_indices = generator.sample_with_true_labels(200, seed=2)
    signed_labels = true_indices * 2 - 1

    with run_server(tmp_path / "store", tmp_path / "state") as server, Client(server.target) as client:
        scores = client.score(rows.features, rows.probs[:, 1], [None, *signed_labels[1:].tolist()])
        one_hot_scores = client.score(rows.features, rows.probs, np.eye(2)[true_indices])
    assert np.isnan(scores.label_score).tolist() == [True] + [False] * 199
    assert one_hot_scores.label_score[1:] == pytest.approx(scores.label_score[1:], abs=1e-3)
    assert (scores.suggested_label == signed_labels).mean() > 0.95


def test_a_store_with_a_head_needs_no_probs(data_generator, training_rows, tmp_path):
    index(dataset(training_rows.features, labels=training_rows.labels), tmp_path / "store")
    rows, true_labels = data_generator.sample_with_true_labels(500)
    with run_server(tmp_path / "store", tmp_path / "state") as server, Client(server.target) as client:
        scores = client.score(rows.features, labels=rows.labels)
    assert (scores.is_label_error == (rows.labels != true_labels)).mean() > 0.96


def generate_matrices(column_count):
    """Mostly well-formed `Matrix` messages of 0 or 2 rows, and some arbitrary ones."""
    row_values = st.lists(st.floats(width=32), min_size=column_count, max_size=column_count)
    row_counts = st.sampled_from([0, 2, 2, 2])
    data = st.builds(lambda row, row_count: np.tile(np.float32(row), row_count).tobytes(), row_values, row_counts)
    well_formed = st.builds(pb.Matrix, data=data, columns=st.just(column_count))
    arbitrary = st.builds(
        pb.Matrix, data=st.binary(max_size=9), values=row_values | st.just([]), columns=st.integers(0, 30)
    )
    return st.one_of(well_formed, well_formed, well_formed, arbitrary)


def generate_short_lists(elements):
    return st.just([]) | st.lists(elements, min_size=1, max_size=3)


NUMBER_LABELS = st.builds(
    pb.Labels,
    numbers=generate_short_lists(st.integers(-(2**63), 2**63 - 1)),
    missing=generate_short_lists(st.integers(0, 2)),
)
SCORE_REQUESTS = st.builds(
    pb.ScoreRequest,
    features=generate_matrices(24),
    probs=generate_matrices(6),
    labels=st.none() | NUMBER_LABELS | st.builds(pb.Labels, names=generate_short_lists(st.text())),
    ids=generate_short_lists(st.text()),
    conflicts=st.sampled_from([0, 1, 100, 2**32 - 1]),
    alpha=st.none() | st.floats(),
)


@pytest.fixture(scope="module")
def engine(store):
    return Engine(Config(store), None, ServiceMetrics())


@settings(max_examples=300)
@given(SCORE_REQUESTS)
def test_any_request_is_rejected_or_gets_scores_for_every_row(engine, message):
    try:
        job = engine.create_job(decode_request(message))
    except ServiceError as error:
        assert error.status == "INVALID_ARGUMENT"
        return
    response = encode_response(engine.process_job(job))
    is_valid = np.array(response.status) < pb.ROW_STATUS_NON_FINITE_FEATURES
    assert len(is_valid) == job.row_count
    assert np.isfinite(np.array(response.outlier_score)[is_valid]).all()
    assert ((np.array(response.outlier_p) > 0) == is_valid).all()
    assert response.suggested_label.missing == np.flatnonzero(~is_valid).tolist()


@pytest.mark.parametrize(("class_numbers", "expected_label"), [([0, 1], -1), ([-1, 1], -100), ([-100, -1], -101)])
def test_the_suggested_label_of_an_invalid_row_is_not_a_class(tmp_path, class_numbers, expected_label):
    generator = SyntheticClassifier(class_count=2)
    training_rows = generator.sample_rows(800)
    training_data = dataset(training_rows.features, labels=training_rows.labels)
    index(replace(training_data, classes=Classes.from_numbers(class_numbers)), tmp_path / "store")
    features = generator.sample_rows(3, seed=2).features
    features[0] = 0

    with Scorer(tmp_path / "store") as scorer:
        results = [scorer.score(features).suggested_label.tolist()]
    with run_server(tmp_path / "store", tmp_path / "state", http_port=0) as server, Client(server.target) as client:
        results.append([record["suggested_label"] for record in client.score(features).records()])
        with closing(HTTPConnection("127.0.0.1", server.http_port, timeout=30)) as connection:
            body = json.dumps({"features": features.tolist()})
            connection.request("POST", "/v1/score", body, {"Content-Type": "application/json"})
            results.append(json.load(connection.getresponse())["suggested_label"])

    for invalid_label, *valid_labels in results:
        assert invalid_label == expected_label
        assert set(valid_labels) <= set(class_numbers)
    assert Classes.from_numbers(class_numbers).encode_labels(np.array([expected_label])).tolist() == [UNLABELLED]
