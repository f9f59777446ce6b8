"""The code blocks in the docs, run verbatim."""

import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from customers import sample_customers
from servers import RELGRAPH_COMMAND
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from synthetic import CLASS_NAMES, save_rows

from relgraph.core.store.manifest import Manifest

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def read_code_blocks(page_name):
    """Return (language, code) for each shell or Python block of a page."""
    return re.findall(r"```(sh|python)\n(.*?)```", (DOCS_DIRECTORY / page_name).read_text(), re.DOTALL)


def save_features_and_labels(name, rows):
    ids = [f"{name}-{row_index}" for row_index in range(len(rows))]
    np.savez(name, features=rows.features, labels=np.array(CLASS_NAMES)[rows.labels], ids=ids)


def test_updating_recipes(data_generator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clean_generator = replace(data_generator, label_noise_rate=0)
    save_features_and_labels("train", clean_generator.sample_rows(1500, from_classes=range(5)))
    save_features_and_labels("today", clean_generator.sample_rows(200, seed=1, from_classes=range(5)))
    save_features_and_labels("new-class", clean_generator.sample_rows(100, seed=2, from_classes=[5]))
    save_rows("rejected.npz", data_generator.sample_ood_rows(100))
    Path("decisions.csv").write_text("id,label,confirmed\ntrain-1,cat,yes\ntrain-2,,\n")
    Path("customer-ids.csv").write_text("id\ntrain-3\ntoday-4\n")
    subprocess.run([*RELGRAPH_COMMAND, "index", "train.npz", "-o", "store"], check=True)

    for language, code in read_code_blocks("updating.md"):
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            arguments = shlex.split(line)[1:]
            subprocess.run([*RELGRAPH_COMMAND, *arguments], check=True)

    metadata = Manifest.read_from(Path("store")).metadata
    assert (metadata["revision"], metadata["classes"], metadata["foreign_examples"]) == (5, 6, 100)
    assert metadata["rows"] + metadata["calibration_rows"] == pytest.approx(1795, abs=8)


def test_tabular_model_recipe(later_customers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    customers = sample_customers(1500)
    encoder = make_column_transformer((OneHotEncoder(), ["plan"]), ("passthrough", ["months", "charge", "autopay"]))
    namespace = {
        "pipeline": make_pipeline(encoder, HistGradientBoostingClassifier(max_iter=10)),
        "table": customers.table,
        "labels": customers.labels,
        "new_table": later_customers.table.assign(charge=0),
    }
    _, code = read_code_blocks("tables.md")[0]

    exec(code, namespace)

    scores = namespace["scores"]
    assert set(scores.status) == {"ok"}
    assert "charge" in [alert.columns[0] for alert in scores.alerts if alert.sustained and alert.columns]
