"""Faults between the model and the service page on a stream and fail a batch."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic import expand_to_clips, to_arrays

from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.service import Scorer

ROW_COUNT = 2000
IS_AFFECTED = np.random.default_rng(0).random(ROW_COUNT) < 0.4


def freeze_rows(rows):
    return rows[np.zeros(len(rows), int)]


def freeze_rows_with_noise(rows):
    frozen = freeze_rows(rows)
    noise = np.random.default_rng(0).normal(0, 0.003, frozen.features.shape).astype(np.float32)
    return replace(frozen, features=frozen.features + noise)


def insert_fallback_row(rows):
    return rows[np.where(IS_AFFECTED, 0, np.arange(len(rows)))]


def insert_nans(rows):
    return replace(rows, features=np.where(IS_AFFECTED[:, None], np.nan, rows.features))


def insert_unknown_labels(rows):
    return replace(rows, labels=np.where(IS_AFFECTED, 99, rows.labels))


def misalign_predictions(rows):
    return replace(rows, probs=np.roll(rows.probs, 1, axis=0))


def set_constant_predictions(rows):
    return replace(rows, probs=np.tile(np.float32([0.995] + [0.001] * 5), (len(rows), 1)))


FAULTS = [
    (freeze_rows, "repeats"),
    (freeze_rows_with_noise, "repeats"),
    (insert_fallback_row, "repeats"),
    (insert_nans, "invalid"),
    (insert_unknown_labels, "unknown_labels"),
]


@pytest.fixture
def scorer(store):
    with Scorer(store) as scorer:
        yield scorer


@pytest.fixture
def rows(data_generator):
    return data_generator.sample_rows(ROW_COUNT, seed=1)


def get_sustained_kinds(scores):
    return {alert.kind for alert in scores.alerts if alert.sustained}


@pytest.mark.parametrize(
    ("inject_fault", "kind"), [*FAULTS, (misalign_predictions, "accuracy"), (set_constant_predictions, "accuracy")]
)
def test_a_fault_pages_from_the_first_row_and_fails_a_batch(inject_fault, kind, scorer, rows):
    arrays = to_arrays(inject_fault(rows)) | {"ids": np.arange(ROW_COUNT)}
    sustained_kinds = get_sustained_kinds(scorer.score(**arrays))
    assert kind in sustained_kinds
    assert "labels" not in sustained_kinds
    assert kind in scorer.assess(**arrays).summaries[0].harms


@pytest.mark.parametrize(("inject_fault", "kind"), FAULTS)
def test_a_fault_has_its_onset_survives_a_restart_and_resolves(inject_fault, kind, store, rows, tmp_path):
    faulty_rows = inject_fault(rows)
    with Scorer(store, state_dir=tmp_path) as scorer:
        scorer.score(**to_arrays(concatenate_rows([rows[:1500], faulty_rows[:200]])))
    with Scorer(store, state_dir=tmp_path) as scorer:
        (alert,) = [alert for alert in scorer.score(**to_arrays(faulty_rows[200:])).alerts if alert.kind == kind]
    assert alert.sustained
    assert alert.onset_row == pytest.approx(1500, abs=300)
    with Scorer(store, state_dir=tmp_path) as scorer:
        assert kind in {reading.kind for reading in scorer.drift()[0].sources[0].readings if reading.sustained}
        alerts = scorer.score(**to_arrays(rows)).alerts
    assert [alert.ended_by for alert in alerts if alert.kind == kind] == ["recovery"]


def test_clips_retries_and_a_short_burst_of_invalid_rows_do_not_page(scorer, rows):
    clips = expand_to_clips(rows[:300], max_length=60)
    assert not get_sustained_kinds(scorer.score(**to_arrays(clips), source="clips"))
    assert scorer.assess(**to_arrays(clips)).summaries[0].harms == []
    assert not scorer.score(**to_arrays(freeze_rows(rows)), ids=["request"] * ROW_COUNT, source="retries").alerts
    burst = concatenate_rows([rows[:256], insert_nans(rows)[256:512], rows[512:]])
    assert not scorer.score(**to_arrays(burst), source="burst").alerts


@pytest.mark.parametrize("inject_fault", [freeze_rows, insert_fallback_row])
def test_a_source_that_repeats_itself_can_be_accepted(inject_fault, store, rows, tmp_path):
    arrays = to_arrays(inject_fault(rows))
    with Scorer(store, state_dir=tmp_path) as scorer:
        assert get_sustained_kinds(scorer.score(**arrays)) == {"repeats"}
        scorer.accept("default")
    with Scorer(store, state_dir=tmp_path) as scorer:
        assert not get_sustained_kinds(scorer.score(**arrays))
        assert "repeats" not in scorer.assess(**arrays).summaries[0].harms
        assert get_sustained_kinds(scorer.score(**to_arrays(insert_nans(rows)))) == {"invalid"}


def test_a_batch_that_is_mostly_training_rows_or_copies_fails(scorer, rows, training_rows):
    assert "training_copies" in scorer.assess(**to_arrays(training_rows[:200])).summaries[0].harms
    assert scorer.assess(**to_arrays(rows[np.arange(600) % 200])).summaries[0].harms == ["repeats"]
