"""The examples, run as their docstrings describe, with tiny untrained models instead of downloaded ones."""

import csv
import io
import json
import runpy
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from servers import run_server

from relgraph.core.store.store import load_store
from relgraph.indexer.files import read
from relgraph.indexer.index import index

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
WORDS_BY_CLASS = {"fruit": ["apple", "pear", "plum", "fig"], "tool": ["saw", "drill", "file", "vice"]}
OOD_TEXT = "moon moon"
TINY_MODEL_CONFIG = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    """Runs an example in `tmp_path`, and returns the lines of its standard output."""
    monkeypatch.chdir(tmp_path)

    def run(file_name, *arguments, stdin=""):
        monkeypatch.setattr("sys.argv", [file_name, *map(str, arguments)])
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        capsys.readouterr()
        runpy.run_path(str(EXAMPLES_DIRECTORY / file_name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("model")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "moon", *WORDS_BY_CLASS["fruit"], *WORDS_BY_CLASS["tool"]]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary).save_pretrained(model_directory)
    config = transformers.BertConfig(
        vocab_size=len(tokens), id2label=dict(enumerate(WORDS_BY_CLASS)), initializer_range=0.2, **TINY_MODEL_CONFIG
    )
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(model_directory)
    return model_directory


@pytest.fixture(params=["down", "slow"])
def unavailable_target(request):
    """The address of a port that refuses connections, or of one that accepts them and never responds."""
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if request.param == "slow":
            server_socket.listen()
        yield f"127.0.0.1:{server_socket.getsockname()[1]}"


def create_records(record_count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(list(WORDS_BY_CLASS), record_count)
    return [
        {"id": f"r{row_index}", "text": " ".join(rng.choice(WORDS_BY_CLASS[label], 8)), "label": label}
        for row_index, label in enumerate(labels)
    ]


def write_csv(file_name, records):
    with Path(file_name).open("w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "text", "label"])
        writer.writeheader()
        writer.writerows(records)
    return file_name


def test_gate_text_rejects_ood_text(run_example, text_model, tmp_path):
    for seed, name in enumerate(["train", "held_out"]):
        table = write_csv(f"{name}.csv", create_records(300, seed))
        run_example("gate_text.py", "--model", text_model, "prepare", table, f"{name}.npz")
    index(read(Path("train.npz")), "store", read(Path("held_out.npz")), trust_class_order=True)
    texts = [record["text"] for record in create_records(5, seed=2)] + [OOD_TEXT]
    with run_server(tmp_path / "store", tmp_path / "state") as server:
        arguments = ["--model", text_model, "gate", "--server", server.target, "--timeout", 60]
        lines = run_example("gate_text.py", *arguments, stdin="\n".join(texts))
    assert len(lines) == len(texts)
    for line in lines[:-1]:
        prediction, status, _ = line.split("\t")
        assert prediction in WORDS_BY_CLASS
        assert status == "in-distribution"
    assert lines[-1].split("\t") == ["REJECTED", "ood", OOD_TEXT]


@pytest.mark.parametrize(
    ("options", "allowed_predictions"), [([], set(WORDS_BY_CLASS)), (["--fail-closed"], {"REJECTED"})]
)
def test_gate_text_calls_an_unavailable_server_once_and_continues(
    run_example, text_model, unavailable_target, options, allowed_predictions, caplog, monkeypatch
):
    monkeypatch.setattr("time.monotonic", lambda: 1.0)
    arguments = ["--model", text_model, "gate", "--server", unavailable_target, "--timeout", 0.04, *options]
    lines = run_example("gate_text.py", *arguments, stdin="fig\nsaw\nmoon")
    assert len(lines) == 3
    for line in lines:
        prediction, status, _ = line.split("\t")
        assert prediction in allowed_predictions
        assert status == "unchecked"
    assert caplog.text.count("The server is unavailable") == 1


def test_check_labels_excludes_mislabelled_unknown_and_ood_rows(run_example, text_model, tmp_path):
    training_records = create_records(800, seed=0)
    for record in training_records[::20]:
        record["label"] = "tool" if record["label"] == "fruit" else "fruit"
    training_table = write_csv("train.csv", training_records)
    run_example("check_labels.py", "--model", text_model, "prepare", training_table, "train.npz")
    index(read(Path("train.npz")), "store")
    fruit_text = " ".join(WORDS_BY_CLASS["fruit"] * 2)
    batch_records = [
        {"id": "a", "text": fruit_text, "label": "fruit"},
        {"id": "b", "text": fruit_text, "label": "tool"},
        {"id": "c", "text": fruit_text, "label": "friut"},
        {"id": "d", "text": OOD_TEXT, "label": "tool"},
    ]
    batch_table = write_csv("batch.csv", batch_records)
    with run_server(tmp_path / "store", tmp_path / "state") as server:
        options = ["--source", "vendor", "--server", server.target, "--add-to", "store"]
        lines = run_example("check_labels.py", "--model", text_model, "check", batch_table, *options)

    decisions = [json.loads(line) for line in lines]
    assert set(load_store(Path("store")).store.corpus.ids) & set("abcd") == {"a"}
    assert [decision.get("reason") for decision in decisions] == [None, "label", "unknown_label", "outlier"]
    assert decisions[1]["suggested_label"] == "fruit"
    conflict_ids = decisions[1]["contradicted_by"]
    assert [record["label"] for record in training_records if record["id"] in conflict_ids] == ["fruit"] * 3


def test_audit_images_finds_images_in_the_wrong_directory(run_example):
    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=28, **TINY_MODEL_CONFIG)).save_pretrained("model")
    Path("model/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 28}')
    rng = np.random.default_rng(0)
    colors = ["red", "green", "blue"]
    mislabelled_ids = {"green/0.png", "blue/1.png", "red/2.png"}
    for image_index in range(150):
        channel = image_index % 3
        pixels = rng.integers(0, 100, (8, 8, 3), np.uint8)
        pixels[..., channel] += 150
        label_index = (channel + 1) % 3 if image_index < len(mislabelled_ids) else channel
        class_directory = Path("photos", colors[label_index])
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(class_directory / f"{image_index}.png")

    run_example("audit_images.py", "photos", "--model", "model")

    records = csv.DictReader(Path("scores.csv").read_text().splitlines())
    assert {record["id"] for record in records if record["is_label_error"] == "true"} == mislabelled_ids
    assert "data:image/webp" in Path("report.html").read_text()
