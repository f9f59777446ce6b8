"""Batch assessment through the clients, `Scorer` and `relgraph score`."""

import asyncio
import json
import subprocess
from dataclasses import asdict, replace

import numpy as np
import pytest
from servers import RELGRAPH_COMMAND, run_server
from synthetic import add_jitter, save_rows, to_arrays

from relgraph.client import AsyncClient, BadRequest, Client
from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.service import Scorer


@pytest.fixture(scope="module")
def batch(data_generator, training_rows):
    """More rows than fit in one request, and the source of each row."""
    distinct_rows = data_generator.sample_rows(1500, seed=1)
    duplicate_rows = [add_jitter(distinct_rows[:200]), add_jitter(training_rows[:300])]
    half_invalid_rows = data_generator.sample_rows(300, seed=4)
    half_invalid_rows.features[::2] = 0
    rows_by_source = {
        "clean": data_generator.sample_rows(3000),
        "duplicated": concatenate_rows([distinct_rows, *duplicate_rows]),
        "noisy": replace(data_generator, label_noise_rate=0.25).sample_rows(2000, seed=2),
        "broken": half_invalid_rows,
    }
    row_counts = [len(rows) for rows in rows_by_source.values()]
    return concatenate_rows(list(rows_by_source.values())), np.repeat(list(rows_by_source), row_counts)


def test_every_source_gets_its_own_summary(client, batch):
    rows, sources = batch
    scores = client.assess(**to_arrays(rows), sources=sources)
    broken, clean, duplicated, noisy = scores.summaries
    assert [summary.harms for summary in scores.summaries] == [["invalid"], [], [], ["labels"]]
    assert (clean.source, clean.rows, clean.expected_outliers) == ("clean", 3000, pytest.approx(30))
    assert clean.outliers == scores.is_outlier[:3000].sum()
    assert (duplicated.training_copies, duplicated.repeats) == (300, 200)
    assert (clean.training_copies, clean.repeats) == (0, 0)
    assert (clean.wrong_label_rate, noisy.wrong_label_rate) == pytest.approx((0.1, 0.25), abs=0.025)
    assert broken.invalid_rows == 150
    assert not client.drift()[0].sources


def test_summaries_depend_on_neither_row_order_nor_interface(store, server, batch):
    rows, sources = batch
    order = rows.labels.argsort()

    async def assess_sorted_rows():
        async with AsyncClient(server.target) as client:
            return await client.assess(**to_arrays(rows[order]), sources=sources[order])

    with Scorer(store) as scorer:
        expected_summaries = scorer.assess(**to_arrays(rows), sources=sources).summaries
    actual_summaries = asyncio.run(assess_sorted_rows()).summaries
    assert len(expected_summaries) == 4
    for expected, actual in zip(expected_summaries, actual_summaries, strict=True):
        for name, value in asdict(expected).items():
            assert getattr(actual, name) == pytest.approx(value, abs=0.01)


def test_a_tiny_batch_is_degraded_by_several_ood_rows_but_not_by_one(client, data_generator):
    one_ood_row = concatenate_rows([data_generator.sample_rows(3), data_generator.sample_ood_rows(1)])
    assert client.assess(**to_arrays(one_ood_row)).summaries[0].harms == []
    assert "foreign" in client.assess(**to_arrays(data_generator.sample_ood_rows(8))).summaries[0].harms


def test_sources_must_be_within_the_limit_and_match_the_rows(client, data_generator):
    with pytest.raises(BadRequest, match="at most 1,000 sources"):
        client.assess(**to_arrays(data_generator.sample_rows(1001)), sources=range(1001))
    with pytest.raises(BadRequest, match="2 sources for 5 rows"):
        client.assess(**to_arrays(data_generator.sample_rows(5)), sources=["a", "b"])


def test_the_score_command_fails_on_degradation_only_with_its_flag(store, batch, tmp_path):
    rows, sources = batch

    def run_score(row_count, option):
        input_path = save_rows(tmp_path / "a.npz", rows[:row_count], sources=sources[:row_count])
        command = [*RELGRAPH_COMMAND, "score", input_path, "-o", tmp_path / "a.csv", "--store", store, option]
        return subprocess.run(command, capture_output=True, text=True)

    assert run_score(5000, "--fail-on-harm").returncode == 0

    result = run_score(7000, "--fail-on-harm")
    assert result.returncode == 3
    assert any("noisy" in line and "wrong labels" in line for line in result.stdout.splitlines())

    result = run_score(7000, "--json")
    assert result.returncode == 0
    assert [summary["harms"] for summary in json.loads(result.stdout)["sources"]] == [[], [], ["labels"]]


def test_an_assessment_of_several_requests_succeeds_with_the_smallest_queue(store, data_generator, tmp_path):
    with run_server(store, tmp_path, queue_megabytes=1) as server, Client(server.target) as client:
        assert client.assess(**to_arrays(data_generator.sample_rows(9000))).summaries[0].rows == 9000
