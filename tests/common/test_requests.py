"""Validation of the arguments of `score` and `stream`, and the forms in which their results can be read."""

import json

import numpy as np
import pandas as pd
import pytest
from synthetic import to_arrays

from relgraph.client import BadRequest
from relgraph.common.messages import COLUMN_FIELDS


def test_one_row_can_be_passed_as_vectors_and_scalars(client, data_generator):
    rows = data_generator.sample_rows(1)
    scores = client.score(rows.features[0], rows.probs[0], "cat", ids=7, conflicts=1)
    expected = client.score(rows.features, rows.probs, np.array([2]))
    assert scores.outlier_p.tolist() == expected.outlier_p.tolist()
    assert scores.label_score.tolist() == pytest.approx(expected.label_score.tolist(), rel=1e-3)


def test_call_without_rows_returns_empty_results(client, data_generator):
    scores = client.score(**to_arrays(data_generator.sample_rows(1)[:0]), conflicts=1)
    assert len(scores) == 0
    assert scores.conflicts == []
    assert {name: len(column) for name, column in scores.columns().items()} == dict.fromkeys(COLUMN_FIELDS, 0)
    assert scores.records() == []
    assert len(scores.table()) == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"logits": np.zeros((40, 6))}, "not both"),
        ({"probs": None, "logits": np.full((40, 6), 1 / 6)}, "look like probabilities"),
        ({"probs": np.ones((9, 6))}, r"probs has the shape \(9, 6\), but there are 40 rows"),
        ({"labels": [1, 2]}, "2 labels for 40 rows"),
        ({"labels": np.array([1, 2])}, "2 labels for 40 rows"),
        ({"labels": np.ones((40, 6))}, "multi-label"),
        ({"features": [["a"] * 24] * 40}, "features, column 0: 'a' is not a number"),
        ({"features": [["a"] * 24] + [[1] * 24] * 39}, "features, row 0, column 0: 'a' is not a number"),
        ({"conflicts": -1}, "from 0 to 100"),
    ],
)
def test_invalid_arguments_are_rejected_with_the_cause(client, data_generator, overrides, message):
    with pytest.raises(BadRequest, match=message):
        client.score(**to_arrays(data_generator.sample_rows(40)) | overrides)


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ({"features": np.ones(24), "label": 1}, {}, "not accept 'label'; a batch's keys are features, probs, labels"),
        ({"features": np.ones(24), "timeout": 1}, {}, "does not accept 'timeout'"),
        ({"features": np.ones(24)}, {"sources": "a"}, "does not accept 'sources'"),
        ({"probs": np.ones(6)}, {}, "has no features"),
        (np.ones((20, 24)).tolist(), {}, "too long for a tuple of arguments"),
        ({"features": np.ones(24), "alpha": "low"}, {}, "must each be one number"),
    ],
)
def test_invalid_stream_batch_is_rejected_with_the_cause(client, batch, options, message):
    with pytest.raises(BadRequest, match=message):
        list(client.stream([batch], **options))


def test_scores_convert_to_json_records_and_to_a_table(client, data_generator):
    rows = data_generator.sample_rows(3)
    rows.features[0] = np.nan
    rows.labels[1] = -1
    scores = client.score(**to_arrays(rows), conflicts=2)
    invalid_record, unlabelled_record, valid_record = json.loads(json.dumps(scores.records(), allow_nan=False))
    assert invalid_record["outlier_score"] is None
    assert invalid_record["is_outlier"] is True
    assert unlabelled_record["label_score"] is None
    assert valid_record["label_score"] == scores.label_score[2]
    assert valid_record["conflicts"] == [conflict._asdict() for conflict in scores.conflicts[2]] != []
    assert "conflicts" not in client.score(**to_arrays(rows)).records()[0]
    pd.testing.assert_frame_equal(pd.DataFrame(scores.table()), pd.DataFrame(scores.columns()))
