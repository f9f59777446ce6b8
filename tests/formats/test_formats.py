"""Every version opens the files of all earlier releases. The fixture directories must never be regenerated.

A fixture has a store, the drift state of a server that was stopped during an alert, and that server's next response.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from relgraph.core.store.manifest import Manifest
from relgraph.core.store.store import load_store, save_store
from relgraph.service import Scorer

FIXTURE_DIRECTORIES = sorted(Path(__file__).parent.glob("[0-9]*"))
pytestmark = pytest.mark.parametrize("fixture_directory", FIXTURE_DIRECTORIES, ids=lambda path: path.name)


def read_files(fixture_directory):
    return {path: path.read_bytes() for path in fixture_directory.rglob("*") if path.is_file()}


@pytest.fixture
def expected(fixture_directory, monkeypatch):
    monkeypatch.setattr("relgraph.service.sources.registry.SourceRegistry.delete_expired_sources", lambda sources: None)
    return json.loads((fixture_directory / "expected.json").read_text())


def test_an_old_store_gives_its_old_scores_and_is_not_modified(fixture_directory, expected):
    before = read_files(fixture_directory)
    with Scorer(fixture_directory / "store") as scorer:
        assert_scores_match(scorer.score(**expected["request"]), expected)
        assert scorer.info().store_id == json.loads((fixture_directory / "store/manifest.json").read_text())["id"]
    assert read_files(fixture_directory) == before


def test_an_upgraded_store_can_be_saved_in_the_current_format(fixture_directory, expected, tmp_path):
    store, manifest = load_store(fixture_directory / "store")
    copy = shutil.copytree(fixture_directory / "store", tmp_path / "store")
    save_store(store, manifest.metadata, copy)
    assert sorted(path.name for path in copy.iterdir() if path.name != "manifest.json") == sorted(
        file.name for file in Manifest.read_from(copy).files
    )
    with Scorer(copy) as scorer:
        assert_scores_match(scorer.score(**expected["request"]), expected)


def test_old_drift_state_opens_completely_and_resumes(fixture_directory, expected, tmp_path):
    state = shutil.copytree(fixture_directory / "state", tmp_path / "state")
    with Scorer(fixture_directory / "store", state_dir=state) as scorer:
        assert_source_matches(scorer.drift()[0].sources[0], expected)
        history = [[alert.kind, alert.firing, alert.sustained, alert.ended_by] for alert in scorer.history()]
        assert history == expected.get("history", history)
        scorer.score(**expected["request"] | {"observe": True, "source": "gate"})
        (resumed,) = scorer.drift()[0].sources
    assert resumed.rows_seen == expected["source"][1] + len(expected["request"]["features"])
    with Scorer(fixture_directory / "store", state_dir=state) as scorer:
        assert scorer.drift()[0].sources == [resumed]


def assert_source_matches(source, expected):
    assert [source.source, source.rows_seen, source.own_baseline] == expected["source"]
    assert [[alert.kind, alert.onset_row, alert.ids] for alert in source.alerts] == expected["alerts"] != []
    assert [reading.divergence for reading in source.readings] == pytest.approx(expected["divergences"])
    assert [alert.sustained for alert in source.alerts] == expected.get("sustained", [False] * len(source.alerts))
    assert {reading.kind for reading in source.readings if reading.firing} == {alert.kind for alert in source.alerts}
    for name, rate in expected.get("rates", {}).items():
        assert getattr(source, name) == pytest.approx(rate), name


def assert_scores_match(scores, expected):
    for name, column in expected["scores"].items():
        np.testing.assert_allclose(getattr(scores, name), column, rtol=0.02, atol=0.02, err_msg=name)
    assert scores.suggested_label.tolist() == expected["suggested_label"]
    assert [row[0].id for row in scores.conflicts] == expected["conflicts"]
