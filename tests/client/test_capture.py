"""Extraction of features and logits from a torch model."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from relgraph.client.capture import capture, recording
from relgraph.indexer.files import read, read_head

INPUTS = torch.linspace(-2, 2, 40).reshape(10, 4)
LABELS = torch.arange(10) % 2


class ToyModel(nn.Module):
    """The last linear layer that it runs is neither the first nor the last that it defines."""

    def __init__(self, output_count=3):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout())
        self.classifier = nn.Linear(6, output_count)
        self.unused = nn.Linear(6, 9)

    def forward(self, inputs, mask=1):
        return {"logits": self.classifier(self.body(inputs * mask))}


@pytest.mark.parametrize(
    "samples",
    [
        TensorDataset(INPUTS, LABELS),
        [{"image": row, "label": label, "path": "a.png"} for row, label in zip(INPUTS, LABELS, strict=True)],
        [{"mask": torch.ones(4), "inputs": row, "labels": label} for row, label in zip(INPUTS, LABELS, strict=True)],
    ],
    ids=["tuples", "dicts with one tensor", "dicts of keyword arguments"],
)
def test_capture_runs_in_evaluation_mode_and_restores_the_model(samples):
    model = ToyModel()
    model.unused.eval()
    captured = capture(model, DataLoader(samples, batch_size=4))
    assert model.body.training
    assert not model.unused.training
    assert not any(module._forward_hooks for module in model.modules())
    model.eval()
    with torch.no_grad():
        np.testing.assert_allclose(captured.features, model.body(INPUTS), atol=1e-6)
        np.testing.assert_allclose(captured.logits, model(INPUTS)["logits"], atol=1e-6)
    np.testing.assert_array_equal(captured.labels, LABELS)


def test_take_returns_the_rows_since_the_previous_take():
    model = ToyModel().bfloat16()
    with recording(model) as recorder:
        for row_count in (3, 5):
            logits = model(INPUTS[:row_count].bfloat16())["logits"]
            np.testing.assert_allclose(recorder.take().probs, logits.detach().float().softmax(1), atol=1e-6)
        with pytest.raises(ValueError, match="nothing was recorded"):
            recorder.take()


def test_layer_can_be_selected_by_name():
    captured = capture(ToyModel(), [INPUTS], layer="body.0")
    np.testing.assert_array_equal(captured.features, INPUTS)
    assert captured.labels is None


@pytest.mark.parametrize(
    ("layer", "inputs", "message"),
    [
        ("head", INPUTS, "no nn.Linear named 'head'"),
        ("unused", INPUTS, "without running"),
        (None, INPUTS.reshape(2, 5, 4), "not one vector for each sample"),
    ],
)
def test_unsuitable_layer_raises_with_the_cause(layer, inputs, message):
    with pytest.raises(ValueError, match=message):
        capture(ToyModel(), [inputs], layer)


@pytest.mark.parametrize("output_count", [1, 2])
def test_indexer_reads_the_saved_rows_and_head(output_count, tmp_path):
    captured = capture(ToyModel(output_count), [(INPUTS, LABELS)])
    previews = [Path(f"{row_index}.png") for row_index in range(10)]
    captured.save(tmp_path / "data.npz", classes=["no", "yes"], previews=previews)
    captured.save_head(tmp_path / "head.npz")
    data = read(tmp_path / "data.npz")
    assert data.labels.tolist() == LABELS.tolist()
    assert data.classes.names == ["no", "yes"]
    assert data.previews[3] == "3.png"
    np.testing.assert_allclose(data.probs, captured.probs, atol=1e-6)
    np.testing.assert_allclose(read_head(tmp_path / "head.npz").predict_probs(data.features), data.probs, 1e-5)


def test_importing_capture_does_not_import_torch():
    script = "import sys, relgraph.client.capture; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
