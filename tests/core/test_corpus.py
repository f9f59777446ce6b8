"""A corpus of several segments gives the same scores as one segment."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic import score_with_store

from relgraph.common.messages import COLUMN_FIELDS
from relgraph.core.runtime.arrays import select_rows
from relgraph.core.scores.columns import COLUMNS
from relgraph.core.search.corpus import Corpus
from relgraph.core.search.segment import SegmentRows, build_segment
from relgraph.core.store.store import load_store, save_store


def extract_segment(store, positions):
    rows = select_rows(SegmentRows.from_segment(store.corpus.segments[0]), np.sort(positions))
    return build_segment(rows, store.model.projection.whitening.transform(rows.features), np.arange(len(positions)))


@pytest.mark.parametrize("on_accelerator", [False, True])
def test_several_segments_give_the_scores_of_one(store, data_generator, tmp_path, request, on_accelerator):
    original, _ = load_store(store)
    rows = data_generator.sample_rows(12)
    rows.labels[::3] = -1
    partitions = np.split(np.random.default_rng(0).permutation(len(original.corpus)), [1, 40, 1000])
    segments = [extract_segment(original, positions) for positions in partitions]
    save_store(replace(original, corpus=Corpus(segments)), {}, tmp_path / "store")
    split, _ = load_store(tmp_path / "store")
    if on_accelerator:
        split = replace(split, corpus=Corpus(split.corpus.segments, request.getfixturevalue("accelerator")))

    actual, expected = (score_with_store(loaded, rows, 3, 0.01) for loaded in (split, original))

    assert len(split.corpus.segments) == 4
    tolerance = 0.03 if on_accelerator else 1e-3
    for name in COLUMNS:
        np.testing.assert_allclose(actual.scores[name], expected.scores[name], atol=tolerance, err_msg=name)
    np.testing.assert_array_equal(
        split.corpus.ids[actual.conflicts.positions[:, 0]], original.corpus.ids[expected.conflicts.positions[:, 0]]
    )


def test_the_column_table_the_formulas_and_the_proto_agree(store, data_generator):
    scores = score_with_store(load_store(store).store, data_generator.sample_rows(200, seed=2), alpha=0.1).scores
    assert set(COLUMNS) == {name for name in COLUMNS if scores[name].any()} == set(COLUMN_FIELDS)


def test_a_segment_without_labels_does_not_change_the_cut_scale(store):
    (segment,) = load_store(store).store.corpus.segments
    segments = [replace(segment, cut=replace(segment.cut, gains=np.float32(gains))) for gains in ([0.25], [])]
    assert Corpus(segments).cut_scale == 0.25
