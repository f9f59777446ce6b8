"""Data as other programs save it: JSON, compressed text, directories, Spark and Polars types, and Python reprs."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from relgraph.core.errors import InputError
from relgraph.indexer.files import read

ROW_COUNT = 24
FEATURES = (np.random.default_rng(0).integers(-3, 4, (ROW_COUNT, 40)) / 8).astype(np.float32)
LABELS = np.arange(ROW_COUNT) // 2
IDS = [f"2031-05-{row + 1:02}" for row in range(ROW_COUNT)]
FRAME = pd.DataFrame({"id": IDS, "label": LABELS, "embedding": FEATURES.tolist()})
TABLE = pa.table(FRAME).replace_schema_metadata()


def assert_expected_data(data):
    np.testing.assert_array_equal(data.features, FEATURES, strict=True)
    assert (data.labels.tolist(), data.classes.labels.tolist()) == (LABELS.tolist(), list(range(12)))


def create_text_writer(text):
    def write_data(path):
        with pa.output_stream(path) as file:
            file.write(text.encode())

    return write_data


def create_partition_writer(suffix):
    def write_data(path):
        for label, rows in FRAME.groupby("label"):
            directory = path / "site=a%2Fb" / f"label={label}"
            directory.mkdir(parents=True)
            rows = rows.drop(columns="label")
            file = directory / f"part-0000-{label * 7919:x}.c000.{suffix}"
            if suffix == "json":
                rows.to_json(file, orient="records", lines=True)
            else:
                (rows.to_parquet if suffix == "parquet" else rows.to_csv)(file, index=False)
            (directory / f"part-0001.{suffix}").touch()
        (path / "_SUCCESS").touch()

    return write_data


def create_shard_writer(*names):
    def write_data(path):
        for name, start in zip(names, (0, 12), strict=True):
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(TABLE[start : start + 12], path / name)

    return write_data


def write_spark_vectors(path):
    def encode_vector(row, values):
        nonzero_indices = np.flatnonzero(values)
        sparse = {
            "type": 0,
            "size": len(values),
            "indices": nonzero_indices.tolist(),
            "values": values[nonzero_indices].tolist(),
        }
        return sparse if row % 2 else {"type": 1, "size": None, "indices": None, "values": values.tolist()}

    rows = [
        {"id": IDS[row], "label": LABELS[row] * 1.0, "features": encode_vector(row, FEATURES[row])}
        for row in range(ROW_COUNT)
    ]
    if path.suffix == ".json":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        pq.write_table(pa.Table.from_pylist(rows), path)


def write_polars_types(path):
    """Polars stores strings as Arrow string views, also in categorical columns."""
    labels = pa.DictionaryArray.from_arrays(
        pa.array(LABELS, pa.uint32()), pa.array(map(str, range(12)), pa.string_view())
    )
    vectors = TABLE["embedding"].cast(pa.large_list(pa.float32()))
    pyarrow.feather.write_feather(
        pa.table({"id": pa.array(IDS, pa.string_view()), "label": labels, "embedding": vectors}), path
    )


def write_sparse_directory(path):
    path.mkdir()
    scipy.sparse.save_npz(path / "features.npz", scipy.sparse.csc_array(FEATURES))
    np.save(path / "labels.npy", LABELS)
    np.save(path / "ids.npy", FRAME["id"].to_numpy(str, na_value=""))


JSON_LINES = FRAME.to_json(orient="records", lines=True)
TENSORS = list(torch.tensor(FEATURES).bfloat16())
WRITERS = {
    "rows.jsonl": create_text_writer(JSON_LINES),
    "windows.ndjson": create_text_writer("\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n")),
    "lines.json": create_text_writer(JSON_LINES),
    "array.json": create_text_writer(FRAME.to_json(orient="records", indent=2)),
    **{f"rows.jsonl.{codec}": create_text_writer(JSON_LINES) for codec in ("gz", "zst")},
    **{f"rows.csv.{codec}": create_text_writer(FRAME.to_csv()) for codec in ("gz", "bz2", "zst", "lz4")},
    **{f"partitions-{suffix}": create_partition_writer(suffix) for suffix in ("parquet", "csv.gz", "json")},
    "by-arrow": lambda path: pq.write_to_dataset(TABLE, path, ["label"]),
    "named-shards": create_shard_writer("april.parquet", "may.parquet"),
    "nested-shards": create_shard_writer("2031/9/rows.parquet", "2031/10/rows.parquet"),
    "bare-shards": create_shard_writer("000000_0", "000001_0"),
    "spark.parquet": write_spark_vectors,
    "spark.json": write_spark_vectors,
    "polars.arrow": write_polars_types,
    "sparse": write_sparse_directory,
    "tensors.pt": lambda path: torch.save(
        {"features": TENSORS, "labels": list(torch.tensor(LABELS)), "ids": IDS}, path
    ),
    "records.pt": lambda path: torch.save(FRAME.assign(embedding=pd.Series(TENSORS)).to_dict("records"), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_way_of_saving_gives_the_same_data(name, tmp_path):
    WRITERS[name](tmp_path / name)
    data = read(tmp_path / name)
    assert_expected_data(data)
    assert data.ids.tolist() == IDS


@pytest.mark.parametrize("suffix", ["parquet", "json"])
def test_a_partitions_key_is_a_column(suffix, tmp_path):
    create_partition_writer(suffix)(tmp_path)
    (tmp_path / "site=a%2Fb" / "label=3").rename(tmp_path / "site=a%2Fb" / "label=__HIVE_DEFAULT_PARTITION__")
    data = read(tmp_path, columns={"sources": "site"})
    assert set(data.sources) == {"a/b"}
    assert data.ids[data.labels < 0].tolist() == IDS[6:8]


def test_a_sparse_file_takes_its_labels_from_a_table(tmp_path):
    scipy.sparse.save_npz(tmp_path / "tfidf.npz", scipy.sparse.coo_matrix(FEATURES))
    FRAME[["label"]].to_csv(tmp_path / "labels.csv", index_label="id")
    assert_expected_data(read(tmp_path / "tfidf.npz", labels_table=tmp_path / "labels.csv"))


def format_spark_vector(row):
    nonzero_indices = np.flatnonzero(row)
    return f"({len(row)},{nonzero_indices.tolist()},{row[nonzero_indices].tolist()})".replace(" ", "")


@pytest.mark.parametrize(
    ("format_vector", "format_label"),
    [
        (str, str),
        (repr, repr),
        (lambda row: str(list(row)), lambda label: str([label.item()])),
        (lambda row: str(tuple(row.tolist())), lambda label: f"{label:.18e}"),
        (lambda row: str(row[None]), lambda label: str(np.eye(12)[label])),
        (lambda row: str(torch.tensor(row, requires_grad=True) + 0), lambda label: str(torch.tensor(label))),
        (lambda row: str(list(torch.tensor(row).bfloat16())), lambda label: str(torch.tensor([label]))),
        (lambda row: str(torch.tensor(row).half())[:-1] + ", device='cuda:0')", lambda label: str(b"%d" % label)),
        (lambda row: " ".join(map(str, row)), lambda label: str(np.eye(12, dtype=int)[label].tolist())),
        (lambda row: "{" + ",".join(map(str, row)) + "}", lambda label: str([str(label)])),
        (format_spark_vector, float),
    ],
)
def test_python_reprs_in_cells_are_parsed(format_vector, format_label, tmp_path):
    pd.DataFrame({"label": map(format_label, LABELS), "embedding": map(format_vector, FEATURES)}).to_csv(
        tmp_path / "rows.csv"
    )
    assert_expected_data(read(tmp_path / "rows.csv"))


def test_scalar_reprs_and_booleans_are_parsed_as_features(tmp_path):
    (tmp_path / "rows.csv").write_text("f0,f1,f2\nnp.float32(0.5),True,tensor(2.)\nnp.float32(nan),False,\n")
    np.testing.assert_array_equal(read(tmp_path / "rows.csv").features, [[0.5, 1, 2], [np.nan, 0, np.nan]])


def test_a_file_of_one_column_of_very_long_vectors(tmp_path):
    pd.DataFrame({"embedding": [list(np.ones(9000, np.float32))] * 2}).to_csv(tmp_path / "rows.csv", index=False)
    np.testing.assert_array_equal(read(tmp_path / "rows.csv").features, np.ones((2, 9000)))


def test_nan_and_infinity_literals_are_accepted_in_json(tmp_path):
    row = {"text": 'a "NaN" or Infinity', "embedding": [1, np.nan, -np.inf], "probs": {"no": 0.25, "yes": 0.75}}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    data = read(tmp_path / "rows.jsonl")
    np.testing.assert_array_equal(data.features, [[1, np.nan, -np.inf]])
    assert (data.previews[0], data.classes.names) == (row["text"], ["no", "yes"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"label": 1}\n{"label": "cat"}', "'label' is a number in some rows and a string in others"),
        ("a.jsonl", '{"embedding": [1, 2]}\n{"embedding": [1]}', "row 1: has 1 values, but earlier rows have 2"),
        ("a.jsonl", '{"embedding": [1, 2]}\n{"embedding": [1', "cannot be read as"),
        ("a.json", FRAME.to_json(), "orient='records'"),
        ("a.jsonl", '{"f0": 1}\n\n{"f0": 2,}\n{"f0": 3}', "a.jsonl cannot be read as .* line 3 column"),
        ("a.json", '[\n{"f0": 1},\n{"f0": 2}\n{"f0": 3}]', "a.json cannot be read as .* line 4 column"),
        ("a.jsonl", '{"f0": 1}\n2', "an object for each row: line 2"),
        ("a.jsonl", '{"embedding": {"type": [], "values": []}}', "a Spark vector's type"),
        ("a.json", "[1, 2]", "cannot be read as"),
        ("a.csv", 'id,embedding\na,"[[1, 2], [3, 4]]"', "several vectors; pool"),
        ("a.csv", 'id,embedding\na,"(2,[5],[1.0])"', "size, indices and values are inconsistent"),
        ("a.csv", 'id,embedding,probs\na,"[1, 2]",', "outputs are empty in every row"),
        ("a.jsonl", '{"label": "caf\xe9"}', "not UTF-8"),
        ("a.csv.gz", "not compressed", "cannot be read as"),
        ("a.csv.xz", "unknown", "may be compressed as .gz"),
    ],
)
def test_invalid_text_raises_a_specific_error(name, text, message, tmp_path):
    (tmp_path / name).write_text(text, "latin-1")
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl", "shards"])
@pytest.mark.parametrize("large_id", [2**63 + 1, 2**64 - 1, 2**128 - 1])
def test_large_integer_ids_in_json_keep_every_digit(large_id, name, tmp_path):
    ids = [-3, 2**62 + 1, large_id, None]
    records = [{"id": row_id, "embedding": [1.5, 2]} for row_id in ids]
    lines = list(map(json.dumps, records))
    (tmp_path / "rows.json").write_text(json.dumps(records, indent=1))
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards" / "0.jsonl").write_text("\n".join(lines[:2]))
    (tmp_path / "shards" / "1.jsonl").write_text("\n".join(lines[2:]))
    data = read(tmp_path / name)
    assert data.ids.tolist() == ["-3", str(2**62 + 1), str(large_id), ""]
    assert data.features.tolist() == [[1.5, 2]] * 4


@pytest.mark.parametrize("shape", [(3000, 100), (2, 200_000)])
def test_a_json_array_may_exceed_one_megabyte(shape, tmp_path):
    features = np.random.default_rng(0).random(shape, np.float32)
    (tmp_path / "rows.json").write_text(json.dumps([{"embedding": row} for row in features.tolist()]))
    np.testing.assert_array_equal(read(tmp_path / "rows.json").features, features)


def test_directories_that_are_not_one_set_are_rejected(tmp_path):
    create_shard_writer("train/0.parquet", "validation/0.parquet")(tmp_path / "splits")
    create_shard_writer("a.parquet", "b.parquet")(tmp_path / "mixed")
    pq.write_table(TABLE.drop_columns("id"), tmp_path / "mixed" / "c.parquet")
    create_shard_writer("a.parquet", "_delta_log/0.parquet")(tmp_path / "delta")
    for name, message in {"splits": "not shards of one set", "mixed": "c.parquet has 'id'", "delta": "Delta"}.items():
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)


def test_the_advice_on_saving_text_works(tmp_path):
    names = pd.Series(["heron", None, "ox"])
    np.savez(tmp_path / "rows.npz", features=FEATURES[:3], labels=names)
    with pytest.raises(InputError, match=r"\.to_numpy\(str, na_value=''\)"):
        read(tmp_path / "rows.npz")
    np.savez(tmp_path / "rows.npz", features=FEATURES[:3], labels=names.to_numpy(str, na_value=""))
    data = read(tmp_path / "rows.npz")
    assert (data.labels.tolist(), data.classes.names) == ([0, -1, 1], ["heron", "ox"])


CELL_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats(width=16) | st.text("01.,[]( )'e-a", max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "type", "values"]), inner),
    max_leaves=4,
)
COLUMN_NAMES = st.sampled_from(["id", "label", "probs", "logits", "prob_a", "prob_b", "classes", "text"])


@settings(max_examples=150)
@given(
    st.lists(
        st.builds(
            lambda vector, rest: {"embedding": vector} | rest, CELL_VALUES, st.dictionaries(COLUMN_NAMES, CELL_VALUES)
        )
    )
)
def test_any_table_is_read_completely_or_rejected(tmp_path_factory, rows):
    directory = tmp_path_factory.mktemp("any")
    (directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_csv(directory / "rows.csv")
    for path in directory.iterdir():
        try:
            assert len(read(path)) == len(rows)
        except InputError as error:
            assert path.name in str(error)
