"""The same data in every format gives the same `Dataset`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import scipy.sparse
import torch

from relgraph.core.classes import Classes
from relgraph.core.errors import InputError
from relgraph.indexer.files import dataset, read, read_head

ROW_COUNT = 24
CLASS_NAMES = ["bird", "café", "sea dog"]
RNG = np.random.default_rng(0)
# Eighths are exact in every float type, bfloat16 included.
FEATURES = (RNG.integers(-40, 40, (ROW_COUNT, 12)) / 8).astype(np.float32)
PROBS = (RNG.multinomial(8, [1 / 3] * 3, ROW_COUNT) / 8).astype(np.float32)
CLASS_INDICES = np.where(np.arange(ROW_COUNT) == 5, -1, np.arange(ROW_COUNT) % 3)
STRING_COLUMNS = {
    "ids": [f"{row // 2:03}" for row in range(ROW_COUNT)],
    "sources": ["north", "south"] * (ROW_COUNT // 2),
    "previews": [f'row {row}, "quoted";\nand wrapped' for row in range(ROW_COUNT)],
}
ARRAYS = {"features": FEATURES, "probs": PROBS, "labels": CLASS_INDICES, "classes": CLASS_NAMES, **STRING_COLUMNS}
LABELS = [CLASS_NAMES[column] if column >= 0 else None for column in CLASS_INDICES]
VECTOR_FRAME = pd.DataFrame(
    {**STRING_COLUMNS, "label": LABELS, "embedding": FEATURES.tolist(), "probs": PROBS.tolist()}
)
WIDE_FRAME = pd.concat(
    [VECTOR_FRAME.iloc[:, :4], pd.DataFrame(FEATURES).add_prefix("f"), pd.DataFrame(PROBS).add_prefix("prob_")], axis=1
)


def assert_expected_data(data, string_columns=STRING_COLUMNS):
    assert data.features.dtype == data.probs.dtype == np.float32
    assert data.features.flags.writeable and data.features.flags.c_contiguous
    np.testing.assert_array_equal(data.features, FEATURES)
    np.testing.assert_array_equal(data.probs, PROBS)
    np.testing.assert_array_equal(data.labels, CLASS_INDICES, strict=True)
    assert data.classes == Classes(3, CLASS_NAMES)
    assert {role: getattr(data, role).tolist() for role in string_columns} == string_columns


def write_npy_directory(path):
    path.mkdir()
    for name, values in ARRAYS.items():
        np.save(path / name, values)
    (path / "scores.csv").write_text("id,score\n0,1\n")


def write_parquet_shards(path):
    path.mkdir()
    for row in range(ROW_COUNT):
        pq.write_table(
            pa.Table.from_pylist(pa.table(VECTOR_FRAME)[row : row + 1].to_pylist()), path / f"part-{row}.parquet"
        )
    (path / "_SUCCESS").touch()


def write_npz_shards(path):
    path.mkdir()
    for start in (0, 12):
        shard = {name: values[start : start + 12] for name, values in ARRAYS.items()}
        np.savez(path / f"part-{start}", **shard | {"classes": CLASS_NAMES})


def write_hugging_face_stream(path):
    info = {"info": {"features": {"label": {"names": CLASS_NAMES, "_type": "ClassLabel"}}}}
    table = pa.table(VECTOR_FRAME.assign(label=CLASS_INDICES)).replace_schema_metadata(
        {"huggingface": json.dumps(info)}
    )
    with pa.ipc.new_stream(path, table.schema) as stream:
        stream.write_table(table, 7)


def create_csv_writer(frame=WIDE_FRAME, prefix="", suffix="", **options):
    return lambda path: path.write_text(
        prefix + frame.to_csv(**{"index": False} | options) + suffix, "utf-8", newline=""
    )


WRITERS = {
    "plain.npz": lambda path: np.savez(path, **ARRAYS),
    "half.npz": lambda path: np.savez_compressed(path, **ARRAYS | {"features": FEATURES.astype(">f2", order="F")}),
    "bytes.npz": lambda path: np.savez(path, **ARRAYS | {"classes": np.char.encode(CLASS_NAMES, "utf-8")}),
    "unused-pickle.npz": lambda path: np.savez(path, **ARRAYS, settings=np.array({})),
    "npy": write_npy_directory,
    "npz-shards": write_npz_shards,
    "bfloat16.pt": lambda path: torch.save(
        {**ARRAYS, **{name: torch.tensor(ARRAYS[name]).bfloat16() for name in ("features", "probs", "labels")}}, path
    ),
    "lists.parquet": VECTOR_FRAME.to_parquet,
    "wide.parquet": WIDE_FRAME.astype({"label": "category", "sources": "category"}).to_parquet,
    "parquet-shards": write_parquet_shards,
    "feather.arrow": lambda path: pyarrow.feather.write_feather(VECTOR_FRAME, path),
    "stream.arrow": write_hugging_face_stream,
    "plain.csv": create_csv_writer(),
    "lists.csv": create_csv_writer(VECTOR_FRAME),
    "indexed.csv": create_csv_writer(index=True, na_rep="NA"),
    "sorted-columns.csv": create_csv_writer(WIDE_FRAME.sort_index(axis=1)),
    "typed-header.csv": create_csv_writer(WIDE_FRAME.rename(columns=lambda name: f" {name.upper()} ")),
    "windows.CSV": create_csv_writer(prefix="\ufeff", suffix=",,,\r\n\r\n", lineterminator="\r\n"),
    "european.csv": create_csv_writer(prefix="sep=;\n", sep=";", decimal=","),
    "titled.csv": create_csv_writer(prefix="Export, March" + "," * 17 + "\n\n", suffix="," * 18 + "\n"),
    "tabs.tsv": create_csv_writer(sep="\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_data(name, tmp_path):
    WRITERS[name](tmp_path / name)
    data = read(tmp_path / name)
    assert_expected_data(data)
    assert data[2:4].folder == (tmp_path if "." in name else tmp_path / name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_safetensors(dtype, tmp_path):
    tensors = {name: torch.tensor(ARRAYS[name]).to(dtype) for name in ("features", "probs", "labels")}
    safetensors.torch.save_file(tensors, tmp_path / "data.safetensors")
    data = read(tmp_path / "data.safetensors", columns={"classes": ",".join(CLASS_NAMES)})
    assert_expected_data(data, {"ids": [str(row) for row in range(ROW_COUNT)]})


@pytest.mark.parametrize(
    "to_container",
    [
        lambda values: values.tolist(),
        lambda values: np.broadcast_to(values, values.shape),
        lambda values: np.repeat(values.astype(np.float64), 2, axis=1)[:, ::2],
        lambda values: values[:, :, None, None],
        lambda values: values.astype(object),
        lambda values: torch.tensor(values, requires_grad=True).bfloat16(),
        scipy.sparse.csr_array,
        pd.DataFrame,
        lambda values: pd.DataFrame(values).astype("Float64"),
        lambda values: pd.Series(list(values)),
        lambda values: pa.table(pd.DataFrame(values).add_prefix("c")),
        lambda values: pa.array([[0.0], *values.tolist()])[1:],
        lambda values: pa.FixedSizeListArray.from_arrays(values.ravel().astype(np.float16), values.shape[1]),
        pa.FixedShapeTensorArray.from_numpy_ndarray,
    ],
)
def test_every_container_gives_the_same_data(to_container):
    assert_expected_data(dataset(to_container(FEATURES), to_container(PROBS), pd.Series(LABELS), **STRING_COLUMNS))


def test_a_mapped_array_is_not_copied_and_its_file_cannot_change(tmp_path):
    write_npy_directory(tmp_path / "data")
    features = read(tmp_path / "data").features
    assert isinstance(features.base.base, np.memmap)
    features[:] = 0
    assert_expected_data(read(tmp_path / "data"))


def test_reading_imports_neither_torch_nor_scipy(tmp_path):
    np.savez(tmp_path / "data.npz", features=FEATURES, logits=FEATURES)
    script = (
        "import sys, pathlib, relgraph.indexer.files as files; files.read(pathlib.Path(sys.argv[1]));"
        "assert not {'torch', 'scipy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "data.npz"], check=True)


@pytest.mark.parametrize("pattern", ["*", "p*", ",".join(f"p{column}" for column in range(12))])
def test_columns_are_named_by_glob_or_list(pattern, tmp_path):
    frame = pd.DataFrame(FEATURES).add_prefix("p").assign(kind=LABELS, site=STRING_COLUMNS["sources"])
    frame.add_prefix("raw" if pattern == "*" else "").to_csv(tmp_path / "raw.csv")
    data = read(tmp_path / "raw.csv", columns={"features": pattern, "labels": "*kind", "sources": "*site"})
    np.testing.assert_array_equal(data.features, FEATURES)
    assert (data.probs, data.labels.tolist(), data.sources.tolist()) == (
        None,
        CLASS_INDICES.tolist(),
        STRING_COLUMNS["sources"],
    )


def test_headers_give_the_order_of_the_classes(tmp_path):
    (tmp_path / "data.csv").write_text("label,f0,prob_cow,prob_cat\ncat,1,0.25,0.75\n")
    data = read(tmp_path / "data.csv")
    assert (data.classes.names, data.labels.tolist()) == (["cow", "cat"], [1])
    data = read(tmp_path / "data.csv", classes=Classes(2, ["cat", "cow"]))
    assert (data.probs.tolist(), data.labels.tolist()) == ([[0.75, 0.25]], [0])


def test_invalid_values_are_passed_on_to_scoring():
    data = dataset(pa.array([[1.0, None], None, [1e300, 2.0]]), logits=[[0, -np.inf], [np.nan, 1], [1e4, 1e4]])
    np.testing.assert_array_equal(data.features, [[1, np.nan], [np.nan, np.nan], [np.inf, 2]])
    np.testing.assert_array_equal(data.probs, [[1, 0], [np.nan, np.nan], [0.5, 0.5]])


def test_a_single_column_is_the_second_class():
    expected = [[0.75, 0.25], [0.25, 0.75]]
    np.testing.assert_allclose(dataset(FEATURES[:2], [0.25, 0.75]).probs, expected)
    np.testing.assert_allclose(dataset(FEATURES[:2], logits=np.log([[1 / 3], [3]])).probs, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"logits": PROBS.round(1)}, "pass them as probs"),
        ({"probs": PROBS, "logits": FEATURES}, "not both"),
        ({"probs": PROBS[1:]}, r"probs has the shape \(23, 3\), but there are 24 rows"),
        ({"ids": [1, 2]}, "features have 24 rows, but ids have 2"),
        ({"sources": PROBS}, "one value for each row"),
        ({"features": np.zeros((0, 4))}, "features are empty"),
        ({"features": np.zeros((5, 4, 3))}, r"shape \(5, 4, 3\)"),
        ({"features": [[1, 2], [3]]}, "row 1: has 1 values, but earlier rows have 2"),
        ({"features": pd.DataFrame({"f0": [1, 2], "f1": ["red", 3]})}, "row 0, column 'f1': 'red' is not a number"),
    ],
)
def test_invalid_arrays_raise_a_specific_error(arrays, message):
    with pytest.raises(InputError, match=message):
        dataset(**{"features": FEATURES} | arrays)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"label,f0\n", "features are empty"),
        (b"label,height\na,1\n", "has no features; it holds 'label', 'height'. Name the features with --column"),
        (b"label,f0,f2\na,1,2\n", "none numbered 1"),
        (b"label,f0,f0\na,1,2\n", "more than one column called 'f0'"),
        (b"label,f0\na,1\nb,2\nb,2,3\n", "Expected 2 columns, got 3"),
        (b"label;f0\na;1,234\n", "'1,234' is not a plain number"),
        (b"label;f0\na;1,5\nb;1.234\n", "one decimal separator"),
        (b"label,f0\na,1\nb,2\nTotal,3\n", "summary row"),
        (b"label,features\na,[1. 2. ... 9.]\n", "truncated"),
        ("label,f0\ncafé,1\n".encode("cp1252"), "not UTF-8"),
        ("label,f0\na,1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_csv_raises_a_specific_error(content, message, tmp_path):
    (tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "data.csv")


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".pt", ".parquet", ".arrow", ".xlsx"])
@pytest.mark.parametrize("content", [b"x", b"hello world\n" * 9, b"PK\x03\x04 cut short"])
def test_the_error_names_a_corrupt_file(suffix, content, tmp_path):
    (tmp_path / f"features{suffix}").write_bytes(content)
    with pytest.raises(InputError, match=f"features{suffix}"):
        read(tmp_path / f"features{suffix}")


def test_pickles_are_never_loaded(tmp_path):
    np.savez(tmp_path / "data.npz", features=FEATURES, labels=np.array(LABELS, object))
    np.save(tmp_path / "features.npy", FEATURES.astype(object))
    torch.save({"features": FEATURES, "model": Path()}, tmp_path / "data.pt")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="pickled objects"):
            read(path)


def test_different_splits_are_not_read_as_shards(tmp_path):
    for split in ("train-0", "test-0"):
        VECTOR_FRAME.to_parquet(tmp_path / f"{split}.parquet")
    with pytest.raises(InputError, match="not shards of one set"):
        read(tmp_path)


@pytest.mark.parametrize("class_count", [1, 3])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_last_layer_gives_the_models_probabilities(class_count, has_bias, tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.Linear(12, class_count, has_bias).requires_grad_(False)
    np.savez(tmp_path / "head.npz", **{name: tensor.numpy() for name, tensor in layer.state_dict().items()})
    torch.save(layer.state_dict(prefix="fc."), tmp_path / "head.pt")
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "head.safetensors")
    features = torch.tensor(FEATURES)
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(
            read_head(path).predict_probs(FEATURES), dataset(features, logits=layer(features)).probs, atol=1e-6
        )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"0.weight": PROBS, "1.weight": PROBS}, "has 2 weights"),
        ({"weight": np.ones((12, 3)), "bias": np.ones(3)}, r"shapes \(C, d\) and \(C,\)"),
        ({"weight": np.ones((3, 12)), "b": np.ones(3)}, "call it 'bias'"),
        ({"weight": np.full((3, 12), np.nan)}, "not finite"),
    ],
)
def test_an_invalid_layer_raises_a_specific_error(arrays, message, tmp_path):
    np.savez(tmp_path / "head.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_head(tmp_path / "head.npz")
