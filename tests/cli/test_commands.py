"""The commands, run in this process through `main`."""

import csv
import json
import signal
import string
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import safetensors.numpy
import torch
from servers import RELGRAPH_COMMAND, run_server
from synthetic import CLASS_NAMES, save_rows, to_arrays
from vendors import create_vendor_dataset, relabel_ants_as_bees

from relgraph.cli import training_options
from relgraph.cli.main import app, main


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Runs a command and asserts its exit status. Returns its standard output, or its standard error if it fails."""

    def run(*arguments, exit_status=0):
        monkeypatch.setattr(sys, "argv", ["relgraph", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == exit_status, output.err
        return output.err if exit_status else output.out

    interrupt_handler = signal.getsignal(signal.SIGINT)
    yield run
    signal.signal(signal.SIGINT, interrupt_handler)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def to_arrow_table(rows):
    return pa.table({name: array.tolist() for name, array in to_arrays(rows).items()})


def test_demo_detects_the_injected_faults():
    result = subprocess.run([*RELGRAPH_COMMAND, "demo"], capture_output=True, text=True, check=True)
    output = " ".join(result.stdout.split())
    assert "sustained mislabelling labels" in output
    assert "sustained drifting foreign" in output
    assert "firing clean" not in output


def test_help_and_remote_commands_do_not_import_torch():
    script = "import sys, relgraph.cli.main, relgraph.client, relgraph.indexer.files; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_audit_fits_a_head_without_importing_torch(data_generator, tmp_path):
    rows = data_generator.sample_rows(300)
    np.savez(tmp_path / "data.npz", features=rows.features, labels=rows.labels)
    script = (
        "import sys; from relgraph.cli.main import app; app(standalone_mode=False); assert 'torch' not in sys.modules"
    )
    arguments = ["audit", tmp_path / "data.npz", "-o", tmp_path / "scores.csv", "--device", "cpu"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert len(read_csv(tmp_path / "scores.csv")) == 300


def test_resource_estimate_is_printed_only_for_a_long_run(data_generator, tmp_path, monkeypatch, capsys):
    data_path = save_rows(tmp_path / "data.npz", data_generator.sample_rows(300))
    arguments = ["audit", str(data_path), "-o", str(tmp_path / "scores.csv"), "--exact"]
    app(arguments, standalone_mode=False)
    assert "GB of memory" not in capsys.readouterr().err
    monkeypatch.setattr(training_options, "MIN_REPORTED_MINUTES", 0)
    app(arguments, standalone_mode=False)
    assert "GB of memory" in capsys.readouterr().err


def test_every_file_format_gives_the_same_scores(run_command, data_generator, tmp_path):
    rows = data_generator.sample_rows(300)
    arrays = to_arrays(rows)
    save_rows(tmp_path / "data.npz", rows)
    (tmp_path / "data.npy").mkdir()
    for name, array in arrays.items():
        np.save(tmp_path / "data.npy" / name, array)
    safetensors.numpy.save_file(arrays, tmp_path / "data.safetensors")
    torch.save({name: torch.tensor(array) for name, array in arrays.items()}, tmp_path / "data.pt")
    table = to_arrow_table(rows)
    pyarrow.parquet.write_table(table, tmp_path / "data.parquet")
    with pa.ipc.new_file(tmp_path / "data.arrow", table.schema) as writer:
        writer.write(table)
    feature_names = [f"feature_{column}" for column in range(24)]
    probability_names = [f"prob_{column}" for column in range(6)]
    header = ",".join([*feature_names, *probability_names, "label"])
    matrix = np.column_stack(list(arrays.values()))
    np.savetxt(tmp_path / "data.csv", matrix, fmt="%.9g", delimiter=",", header=header, comments="")

    results = []
    for data_path in sorted(tmp_path.glob("data.*")):
        run_command("audit", data_path, "-o", tmp_path / "out.csv", "--device", "cpu")
        results.append(read_csv(tmp_path / "out.csv"))
    assert results == [results[0]] * 7
    assert {record["is_label_error"] for record in results[0]} == {"true", "false"}


def test_info_reports_the_options_of_index(run_command, data_generator, tmp_path):
    training_path = save_rows(tmp_path / "train.npz", data_generator.sample_rows(500))
    calibration_path = save_rows(tmp_path / "calibration.npz", data_generator.sample_rows(200, seed=1))
    store_directory = tmp_path / "store"
    kernel_options = ["--similarity", "rbf", "--no-use-probs", "--temperature", 3]
    options = ["--calibration", calibration_path, "--reference-size", 99, "--model-id", "m", *kernel_options]

    summary = json.loads(run_command("index", training_path, "-o", store_directory, "--json", *options))

    assert json.loads(run_command("info", store_directory, "--json")) == summary
    assert (summary["rows"], summary["reference_rows"], summary["model_id"]) == (500, 99, "m")
    assert {"similarity": "rbf", "use_probs": False, "temperature": 3}.items() <= summary["settings"].items()
    assert summary["store_id"] in run_command("info", store_directory)


def test_score_matches_the_client_and_tracks_drift_only_with_a_source(
    run_command, client, server, data_generator, tmp_path
):
    rows = data_generator.sample_rows(100)
    rows.features[1] = np.nan
    labels = ["yak", "ant", ""] + [CLASS_NAMES[label] for label in rows.labels[3:]]
    data_path = save_rows(tmp_path / "data.npz", rows, labels=labels)
    expected = client.score(rows.features, rows.probs, labels, conflicts=2, observe=False)

    run_command("score", data_path, "--server", server.target, "-o", tmp_path / "out.csv", "--conflicts", 2)

    records = read_csv(tmp_path / "out.csv")
    assert [record["status"] for record in records[:3]] == ["unknown_label", "non_finite_features", "ok"]
    assert [record["label"] for record in records] == labels
    np.testing.assert_allclose([float(record["label_score"]) for record in records], expected.label_score, rtol=1e-4)
    expected_conflict_ids = [conflicts[0].id if conflicts else "" for conflicts in expected.conflicts]
    assert [record["conflict_1_id"] for record in records] == expected_conflict_ids
    assert not client.drift()[0].sources

    run_command("score", data_path, "--server", server.target, "-o", tmp_path / "out.parquet", "--source", "file")

    assert client.drift()[0].sources[0].rows_seen == 99
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert table["is_outlier"].to_pylist() == expected.is_outlier.tolist()


def test_score_against_a_store_matches_the_server_and_writes_no_state(
    run_command, store, server, data_generator, tmp_path
):
    data_path = save_rows(tmp_path / "data.npz", data_generator.sample_rows(100))
    original_paths = list(store.parent.iterdir())
    options = ["--conflicts", 2, "--source", "file"]
    run_command("score", data_path, "--server", server.target, "-o", tmp_path / "remote.csv", *options)
    run_command("score", data_path, "--store", store, "-o", tmp_path / "local.csv", *options)
    assert read_csv(tmp_path / "local.csv") == read_csv(tmp_path / "remote.csv")
    assert list(store.parent.iterdir()) == original_paths


def test_score_rejects_a_store_with_another_model_id(run_command, store, data_generator, tmp_path):
    data_path = save_rows(tmp_path / "data.npz", data_generator.sample_rows(100))
    options = ["--store", store, "-o", tmp_path / "out.csv", "--model-id", 2]
    assert "is for 'v1'" in run_command("score", data_path, *options, exit_status=1)


def test_score_rejects_one_based_labels(run_command, server, data_generator, tmp_path):
    rows = data_generator.sample_rows(100)
    data_path = save_rows(tmp_path / "data.npz", rows, labels=rows.labels + 1)
    message = run_command("score", data_path, "--server", server.target, "-o", tmp_path / "out.csv", exit_status=1)
    assert "'6' is not a class. The labels seem to be numbered from 1, but the training data's from 0" in message


def test_feature_columns_are_matched_by_name_across_files(run_command, data_generator, tmp_path):
    def write_parquet(name, rows, *, reverse_columns=False):
        columns = list(zip(string.ascii_uppercase, rows.features.T.tolist(), strict=False))
        if reverse_columns:
            columns.reverse()
        path = tmp_path / f"{name}.parquet"
        pyarrow.parquet.write_table(pa.table(dict(columns) | {"label": rows.labels.tolist()}), path)
        return path

    column_options = ["--column", "features=*"]
    training_path = write_parquet("train", data_generator.sample_rows(500))
    calibration_path = write_parquet("calibration", data_generator.sample_rows(200, seed=1), reverse_columns=True)
    run_command("index", training_path, "--calibration", calibration_path, "-o", tmp_path / "store", *column_options)
    new_rows = data_generator.sample_rows(100, seed=2)
    with run_server(tmp_path / "store", tmp_path / "state") as server:
        for name in ("original", "reversed"):
            data_path = write_parquet(name, new_rows, reverse_columns=name == "reversed")
            run_command("score", data_path, "--server", server.target, "-o", tmp_path / f"{name}.csv", *column_options)
    records = read_csv(tmp_path / "original.csv")
    assert len(records) == 100
    assert read_csv(tmp_path / "reversed.csv") == records
    assert sum(record["is_outlier"] == "true" for record in records) < 10


def test_drift_escapes_source_names_and_admin_commands_reset_sources(run_command, client, server, data_generator):
    source = "[red]cam\x1b[2J"
    server_options = ["--server", server.target]
    assert "no alerts" in run_command("drift", "--history", *server_options)
    client.score(**to_arrays(data_generator.sample_rows(600, from_classes=[2])), source=source)
    for options in ([], ["--history"]):
        output = run_command("drift", *options, *server_options)
        assert r"firing  [red]cam\x1b[2J  class_mix" in output
        assert "Classes: cat" in " ".join(output.split())

    run_command("accept", source, *server_options)
    (report,) = json.loads(run_command("drift", "--json", *server_options))
    assert report["sources"][0]["state"] == "ok"
    run_command("forget", source, *server_options)
    assert not client.drift()[0].sources
    assert client.info().store_id in run_command("reload", *server_options)


@pytest.mark.parametrize("command", ["audit", "score", "prune"])
def test_output_never_overwrites_the_input(run_command, data_generator, tmp_path, command):
    data_path = tmp_path / "data.parquet"
    pyarrow.parquet.write_table(to_arrow_table(data_generator.sample_rows(50)), data_path)
    original_bytes = data_path.read_bytes()
    for input_path in (data_path, tmp_path):
        assert "will not overwrite" in run_command(command, input_path, "-o", data_path, exit_status=1)
    message = run_command(command, data_path, "-o", tmp_path / "out.csv", "--report", data_path, exit_status=2)
    assert "--report" in message
    assert data_path.read_bytes() == original_bytes


def test_user_errors_give_a_message_and_an_exit_status(run_command, data_generator, tmp_path):
    rows = data_generator.sample_rows(50)
    data_path = save_rows(tmp_path / "data.npz", rows, probs=np.log(rows.probs))
    output_options = ["-o", tmp_path / "out.csv"]
    assert "if these are logits" in run_command("audit", data_path, *output_options, exit_status=1)
    assert "is not a store" in run_command("serve", tmp_path, exit_status=1)
    assert "HOST:PORT" in run_command("drift", "--server", "http://127.0.0.1", exit_status=1)
    assert "does not exist" in run_command("audit", tmp_path / "absent.npz", *output_options, exit_status=2)
    assert "ROLE=NAME" in run_command("audit", data_path, *output_options, "--column", "embedding", exit_status=2)
    np.savez(data_path, features=rows.features, gt=rows.labels)
    assert "'gt'. Name the labels with --column" in run_command("audit", data_path, *output_options, exit_status=1)
    assert list(tmp_path.iterdir()) == [data_path]


def test_output_is_rejected_where_it_would_be_read_as_a_shard(run_command, data_generator, tmp_path):
    rows = data_generator.sample_rows(200)
    table = pa.table({"features": list(rows.features), "probs": list(rows.probs), "labels": rows.labels})
    pyarrow.parquet.write_table(table, tmp_path / "part-0.parquet")
    assert "would be read as data" in run_command("audit", tmp_path, "-o", tmp_path / "scores.parquet", exit_status=1)
    for _ in range(2):
        run_command("audit", tmp_path, "-o", tmp_path / "scores.csv")
    assert len(read_csv(tmp_path / "scores.csv")) == 200


def test_calibration_data_may_lack_the_named_label_column(run_command, data_generator, tmp_path):
    rows = data_generator.sample_rows(300)
    calibration_rows = data_generator.sample_rows(200, seed=1)
    np.savez(tmp_path / "train.npz", features=rows.features, probs=rows.probs, intent=rows.labels)
    np.savez(tmp_path / "calibration.npz", features=calibration_rows.features, probs=calibration_rows.probs)
    options = ["--calibration", tmp_path / "calibration.npz", "--column", "labels=intent", "--json"]
    summary = json.loads(run_command("index", tmp_path / "train.npz", "-o", tmp_path / "store", *options))
    assert summary["labelled_rows"] == 300


def test_audit_rejects_data_without_any_label(run_command, data_generator, tmp_path):
    np.savez(tmp_path / "train.npz", features=data_generator.sample_rows(50).features, labels=np.full(50, -1))
    message = run_command("audit", tmp_path / "train.npz", "-o", tmp_path / "out.csv", exit_status=1)
    assert "no row has a label" in message


def test_audit_of_a_store_defaults_to_its_settings(run_command, data_generator, tmp_path):
    def compute_cut_scores(*arguments):
        run_command("audit", *arguments, "-o", tmp_path / "out.csv")
        return [float(record["cut_score"]) for record in read_csv(tmp_path / "out.csv")]

    training_path = save_rows(tmp_path / "train.npz", data_generator.sample_rows(300))
    calibration_path = save_rows(tmp_path / "calibration.npz", data_generator.sample_rows(200, seed=1))
    options = ["--calibration", calibration_path, "--temperature", 2, "--cutoff", 0.2]
    run_command("index", training_path, "-o", tmp_path / "store", *options)
    expected = compute_cut_scores(training_path, "--cutoff", 0.2)
    assert compute_cut_scores(tmp_path / "store", "--temperature", 4) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("command", ["audit", "index", "update"])
def test_text_summary_has_every_key_of_the_json_summary(run_command, data_generator, tmp_path, command):
    data_path = save_rows(tmp_path / "data.npz", data_generator.sample_rows(600))
    arguments_by_command = {
        "audit": [data_path, "-o", tmp_path / "out.csv"],
        "index": [data_path, "--hold-out", 0.3, "-o", tmp_path / "store"],
        "update": [tmp_path / "store", "--add", save_rows(tmp_path / "new.npz", data_generator.sample_rows(5, seed=1))],
    }
    if command == "update":
        run_command("index", *arguments_by_command["index"])
    summary = json.loads(run_command(command, *arguments_by_command[command], "--json"))
    lines = run_command(command, *arguments_by_command[command]).splitlines()
    printed_keys = {line.split("  ")[0].replace(" ", "_") for line in lines}
    assert "rows" in summary
    assert summary.keys() - {"warnings"} <= printed_keys


def test_rows_excluded_by_drop_spurious_can_still_be_erased(run_command, tmp_path):
    dataset, is_mislabelled = relabel_ants_as_bees(create_vendor_dataset((300, 150, 150)))
    ids = dataset.ids.astype(str)
    arrays = {"features": dataset.features, "labels": dataset.labels, "sources": dataset.sources.astype(str)}
    np.savez(tmp_path / "data.npz", ids=ids, **arrays)
    options = ["--drop-spurious", "-o", tmp_path / "store", "--json"]
    summary = json.loads(run_command("index", tmp_path / "data.npz", *options))
    assert summary["rows"] + summary["calibration_rows"] < len(dataset) - 0.9 * is_mislabelled.sum()
    (tmp_path / "ids.csv").write_text("\n".join(["id", *ids[is_mislabelled][:3]]))
    summary = json.loads(run_command("update", tmp_path / "store", "--remove", tmp_path / "ids.csv", "--json"))
    assert summary["removed"] == 0
