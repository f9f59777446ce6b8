"""`relgraph prune`."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from typer.testing import CliRunner
from vendors import VENDOR_CLASS_NAMES, create_vendor_dataset, relabel_ants_as_bees

from relgraph.cli.main import app
from relgraph.core.errors import InputError

NOISY_DATASET, IS_MISLABELLED = relabel_ants_as_bees(create_vendor_dataset((300, 150, 150)))


@pytest.fixture
def run_prune(tmp_path, monkeypatch):
    """Saves a dataset in `tmp_path`, and runs the command on it there."""
    monkeypatch.chdir(tmp_path)

    def run(dataset, *options):
        np.savez(
            "data.npz",
            features=dataset.features,
            labels=dataset.labels,
            ids=dataset.ids.astype(str),
            sources=dataset.sources.astype(str),
            classes=VENDOR_CLASS_NAMES,
        )
        return CliRunner().invoke(app, ["prune", "data.npz", *options], catch_exceptions=False)

    return run


def test_writes_a_record_for_each_row_and_prints_the_reasons(run_prune):
    result = run_prune(NOISY_DATASET, "-o", "rows.csv")
    records = list(csv.DictReader(Path("rows.csv").read_text().splitlines()))
    assert [record["id"] for record in records] == list(NOISY_DATASET.ids)
    is_spurious = np.array([record["is_spurious"] == "true" for record in records])
    assert np.mean(is_spurious == IS_MISLABELLED) > 0.98
    assert "other sources say ant" in result.stdout
    assert "Pairwise divergence after" in result.stdout


def test_joint_method_with_json_report_and_evaluation(run_prune):
    method_options = ["--method", "joint", "--estimator", "kernel", "--order", "2", "--share", "0.1"]
    output_options = ["-o", "rows.parquet", "--json", "--evaluate", "--report", "report.html"]
    summary = json.loads(run_prune(NOISY_DATASET, *method_options, *output_options).stdout)
    assert (summary["method"], summary["order"], summary["removed"]) == ("joint", 2, 60)
    assert np.sum(summary["pairwise_after"]) == pytest.approx(summary["divergence_after"])
    assert len(summary["evaluation"]) == 6
    assert sum(pyarrow.parquet.read_table("rows.parquet")["is_spurious"].to_pylist()) == 60
    assert "Accuracy on a source left out" in Path("report.html").read_text(encoding="utf-8")


def test_prints_conflicts_and_warns_about_a_tiny_source(run_prune):
    dataset, _ = relabel_ants_as_bees(create_vendor_dataset((300, 200, 3)))
    result = run_prune(dataset, "-o", "rows.csv")
    assert "Label conflicts without a majority" in result.stdout
    assert "'c' has 3" in result.stderr


def test_invalid_input_is_reported_before_anything_is_written(run_prune):
    with pytest.raises(InputError, match="two or more sources"):
        run_prune(create_vendor_dataset((50,)), "-o", "rows.csv")
    assert "does not exist" in run_prune(NOISY_DATASET, "-o", "rows.csv", "--report", "missing/report.html").stderr
    assert not Path("rows.csv").exists()
