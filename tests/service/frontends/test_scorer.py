"""`Scorer` must behave like a `Client`, without a server."""

import asyncio
import inspect
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict

import numpy as np
import pytest
from servers import get_statuses
from synthetic import to_arrays

from relgraph.client import BadRequest, Client, TimedOut, Unavailable
from relgraph.core.errors import StoreError
from relgraph.service import Scorer

MIN_TIMESTAMP = 1e9


@pytest.fixture
def scorer(store):
    with Scorer(store) as scorer:
        yield scorer


def normalize_report(report):
    """Return plain values, with timestamps zeroed and other floats rounded, since a server batches differently."""

    def parse_float(text):
        return round(float(text), 2) if float(text) < MIN_TIMESTAMP else 0

    return json.loads(json.dumps(asdict(report)), parse_float=parse_float)


def get_conflict_rows(scores):
    return [[(conflict.id, conflict.label) for conflict in row_conflicts] for row_conflicts in scores.conflicts]


def test_its_methods_have_the_signatures_of_the_client():
    for name in ("score", "stream", "info", "drift", "watch", "accept", "forget", "reload", "close"):
        assert inspect.signature(getattr(Scorer, name)) == inspect.signature(getattr(Client, name))


def test_its_results_equal_those_of_a_server(scorer, client, data_generator):
    rows = data_generator.sample_rows(5000)
    rows.features[4700:] = data_generator.sample_ood_rows(300).features
    rows.features[3] = np.nan
    rows.labels[4] = 17
    actual = scorer.score(**to_arrays(rows), conflicts=2, source="camera")
    expected = client.score(**to_arrays(rows), conflicts=2, source="camera")

    assert list(actual.columns()) == list(expected.columns())
    for name, expected_column in expected.columns().items():
        actual_column = getattr(actual, name)
        assert actual_column.dtype.kind == expected_column.dtype.kind
        assert actual_column.tolist() == pytest.approx(expected_column.tolist(), abs=1e-3, nan_ok=True), name
    assert get_conflict_rows(actual) == get_conflict_rows(expected)
    assert actual.store_ids == expected.store_ids
    assert list(map(normalize_report, actual.alerts)) == list(map(normalize_report, expected.alerts)) != []
    for scores in (actual, expected):
        assert (pickle.loads(pickle.dumps(scores)).is_outlier == scores.is_outlier).all()

    assert scorer.info() == client.info()
    assert normalize_report(get_statuses(scorer)["camera"]) == normalize_report(get_statuses(client)["camera"])
    assert scorer.accept("camera") == client.accept("camera")
    assert scorer.forget("camera") == client.forget("camera")


def test_pickled_scores_do_not_contain_all_training_ids(scorer, data_generator):
    scores = scorer.score(**to_arrays(data_generator.sample_rows(2, seed=2)))
    assert len(pickle.dumps(scores)) < len(pickle.dumps(scores.columns())) + 500


def test_it_raises_the_errors_of_the_client(scorer, data_generator, tmp_path):
    rows = data_generator.sample_rows(5)
    with pytest.raises(BadRequest, match="features has 3 columns"):
        scorer.score(rows.features[:, :3], rows.probs)
    with pytest.raises(BadRequest, match="no source called 'unknown'"):
        scorer.forget("unknown")
    with pytest.raises(TimedOut):
        scorer.score(**to_arrays(rows), timeout=-1)
    scorer.close()
    with pytest.raises(Unavailable, match="closed"):
        scorer.score(**to_arrays(rows))
    with pytest.raises(StoreError, match="is not a store"):
        Scorer(tmp_path)


def test_it_is_thread_safe(scorer, data_generator):
    rows = data_generator.sample_rows(400)
    expected_scores = scorer.score(**to_arrays(rows), observe=False).label_score

    def score_block(start):
        return scorer.score(**to_arrays(rows[start : start + 20])).label_score

    with ThreadPoolExecutor(8) as pool:
        actual_scores = np.concatenate(list(pool.map(score_block, range(0, 400, 20))))
    np.testing.assert_allclose(actual_scores, expected_scores, rtol=1e-3)
    assert get_statuses(scorer)["default"].rows_seen == 400


def test_it_works_inside_a_running_event_loop(store, data_generator):
    batches = [to_arrays(data_generator.sample_rows(30)), to_arrays(data_generator.sample_ood_rows(100))]

    async def run_notebook_cell():
        with Scorer(store) as scorer, closing(scorer.watch()) as subscription:
            healthy_scores, ood_scores = scorer.stream(batches, source="notebook")
            alert = ood_scores.alerts[0]
            assert next(subscription).rows_seen == alert.rows_seen
            assert min(map(int, alert.ids)) >= len(healthy_scores) - 3

    asyncio.run(run_notebook_cell())


def test_close_ends_a_subscription(scorer, data_generator):
    scorer.score(**to_arrays(data_generator.sample_ood_rows(100)))
    subscription = scorer.watch()
    next(subscription)
    scorer.close()
    with pytest.raises(Unavailable):
        list(subscription)


def test_it_saves_state_only_with_a_state_dir(store, data_generator, tmp_path):
    store_copy = shutil.copytree(store, tmp_path / "store")

    def run_session(state_dir, seed):
        """Return the rows that the source has seen."""
        with Scorer(store_copy, state_dir=state_dir) as scorer:
            scorer.score(**to_arrays(data_generator.sample_rows(200, seed)))
            scorer.accept("default")
            return get_statuses(scorer)["default"].rows_seen

    initial_paths = sorted(tmp_path.rglob("*"))
    assert [run_session(None, seed) for seed in (1, 2)] == [200, 200]
    assert sorted(tmp_path.rglob("*")) == initial_paths
    assert [run_session(tmp_path / "state", seed) for seed in (1, 2)] == [200, 400]
