"""Opens a file of any supported format as named arrays, which the format's own library loads on demand."""

import csv
import json
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from safetensors import SafetensorError, safe_open
lazy import torch
lazy from scipy.sparse import load_npz

from relgraph.core.errors import InputError
from relgraph.indexer.files.text_formats import read_csv, read_json

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".zst", ".lz4")
SPARSE_MATRIX_KEYS = {"format", "shape", "data"}
"""The arrays that `scipy.sparse.save_npz` writes for every sparse format."""
ARROW_FILE_MAGIC = b"ARROW1"
CORRUPT_FILE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    EOFError,
    struct.error,
    OSError,
    RuntimeError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    pa.ArrowException,
    SafetensorError,
)
"""What the libraries raise for a file that is truncated, or whose format does not match its suffix."""

type ArrayLoader = Callable[[Sequence[str]], Mapping[str, Any]]
"""Returns at least the requested arrays. A wide table loads much faster in one call than column by column."""


@dataclass(frozen=True)
class DataFile:
    """The named arrays or columns of a file or directory."""

    path: Path
    names: Sequence[str]
    loader: ArrayLoader
    untyped_names: Collection[str] = ()
    """CSV columns and partition keys, in which 2 and "2" are indistinguishable."""
    class_names: Mapping[str, list[str]] = field(default_factory=dict)
    """The class names of each column that Hugging Face saved as a `ClassLabel`."""

    def load_array(self, name: str) -> Any:
        return self.load_arrays([name])[name]

    def load_arrays(self, names: Sequence[str]) -> dict[str, Any]:
        if len(set(self.names)) < len(self.names):
            for name in names:
                if self.names.count(name) > 1:
                    raise InputError(f"{self.path} has more than one column called {name!r}; rename one of them")
        with wrap_read_errors(self.path, names[0]):
            arrays = self.loader(names)
            return {name: arrays[name] for name in names}


def open_file(path: Path) -> DataFile:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    opener = OPENERS.get(get_format_suffix(path))
    if opener is None:
        raise InputError(
            f"{path} is not in a known format; save it as one of {', '.join(OPENERS)}. "
            f"Text may be compressed as {', '.join(COMPRESSION_SUFFIXES)}"
        )
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    with wrap_read_errors(path):
        return opener(path)


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix, ignoring the compression suffix of a text format: ".csv" for rows.csv.gz."""
    inner_suffix = Path(path.stem).suffix.lower()
    is_compressed_text = path.suffix in COMPRESSION_SUFFIXES and OPENERS.get(inner_suffix) in (_open_csv, _open_json)
    return inner_suffix if is_compressed_text else path.suffix.lower()


@contextmanager
def wrap_read_errors(path: Path, array_name: str | None = None) -> Iterator[None]:
    """Convert a library's exception to an `InputError` that names `path` and, where possible, the remedy."""
    try:
        yield
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; in a spreadsheet, save it as 'CSV UTF-8'") from error
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is corrupt or holds pickled objects, which could run code; save a dict of tensors and lists"
        ) from error
    except CORRUPT_FILE_ERRORS as error:
        if re.search("Object arrays|Python objects", str(error)):
            raise InputError(
                f"{path}: {array_name!r} is an array of pickled objects, which could run code; "
                "save a column of text with .to_numpy(str, na_value=''), vectors with numpy.stack, "
                "and a sparse matrix with scipy.sparse.save_npz"
            ) from error
        type_change = re.search(r"Column\(/?(.+?)\) changed from (\w+) to (\w+)", str(error))
        if type_change:
            column_name, first_type, second_type = type_change.groups()
            raise InputError(
                f"{path}: {column_name!r} is a {first_type} in some rows and a {second_type} in others; "
                "give it one type, and write null for a missing value"
            ) from error
        raise InputError(f"{path} cannot be read as {path.suffix or 'one table'}: {error}") from error


def open_parquet(path: Path, shard_paths: Sequence[Path] = (), partitioning: ds.Partitioning | None = None) -> DataFile:
    """Open the file `path`, or `shard_paths` in the directory `path` as one table."""
    file_names = [str(file) for file in shard_paths or [path]]
    open_dataset = partial(ds.dataset, file_names, format="parquet", partition_base_dir=str(path))
    shard_schemas = [fragment.physical_schema for fragment in open_dataset().get_fragments()]
    check_same_columns(shard_paths, [schema.names for schema in shard_schemas])
    # A column's type differs between shards if all its values are missing in one of them.
    schema = pa.unify_schemas(shard_schemas, promote_options="permissive")
    partition_fields = [key for key in (partitioning.schema if partitioning else ()) if key.name not in schema.names]
    arrow_dataset = open_dataset(
        pa.schema([*schema, *partition_fields]), partitioning=ds.HivePartitioning(pa.schema(partition_fields))
    )
    return DataFile(
        path,
        arrow_dataset.schema.names,
        arrow_dataset.to_table,
        untyped_names=[key.name for key in partition_fields],
        class_names=_parse_hugging_face_classes(shard_schemas[0]),
    )


def check_same_columns(shard_paths: Sequence[Path], shard_columns: Sequence[Sequence[str]]) -> None:
    for shard_path, columns in zip(shard_paths, shard_columns, strict=False):
        unshared_columns = set(columns) ^ set(shard_columns[0])
        if unshared_columns:
            raise InputError(
                f"only one of {shard_paths[0]} and {shard_path} has {min(unshared_columns)!r}; "
                "a directory must hold the shards of a single data set"
            )


def load_individually(load_array: Callable[[str], Any]) -> ArrayLoader:
    """Return a loader that calls `load_array` once for each name."""
    return lambda names: {name: load_array(name) for name in names}


def _open_npy(path: Path) -> DataFile:
    # The mapping is copy-on-write, because torch requires writable memory and the file must not change.
    return DataFile(path, [path.stem], load_individually(lambda _: np.lib.format.open_memmap(path, "c")))


def _open_npz(path: Path) -> DataFile:
    def load_arrays(names: Sequence[str]) -> dict[str, np.ndarray]:
        with np.load(path) as archive:
            return {name: archive[name] for name in names}

    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
    if not SPARSE_MATRIX_KEYS.issubset(names):
        return DataFile(path, names, load_arrays)
    matrix_name = path.stem if re.fullmatch("(?i)(labels?|probs?)", path.stem) else "features"
    return DataFile(path, [matrix_name], load_individually(lambda _: load_npz(path)))


def _open_safetensors(path: Path) -> DataFile:
    numpy_file = safe_open(path, "numpy")

    def load_tensor(name: str) -> Any:
        needs_torch = numpy_file.get_slice(name).get_dtype().startswith(("BF", "F8"))  # numpy lacks these dtypes.
        file = safe_open(path, "pt") if needs_torch else numpy_file
        return file.get_tensor(name)

    return DataFile(path, numpy_file.keys(), load_individually(load_tensor))


def _open_torch(path: Path) -> DataFile:
    content = torch.load(path, map_location="cpu", weights_only=True)
    if isinstance(content, list) and content and all(isinstance(record, dict) for record in content):
        content = {name: [record.get(name) for record in content] for name in content[0]}
    if isinstance(content, torch.Tensor | list):
        content = {path.stem: content}
    if not isinstance(content, dict):
        raise InputError(
            f"{path} holds a {type(content).__name__}; save a dict such as {{'features': ..., 'labels': ...}}"
        )
    arrays = {str(name): values for name, values in content.items()}
    return DataFile(path, list(arrays), lambda _: arrays)


def _open_arrow(path: Path) -> DataFile:
    source = pa.memory_map(str(path))
    # Hugging Face saves the IPC stream format under the same suffix as the file format (Feather).
    is_file_format = source.read_at(len(ARROW_FILE_MAGIC), 0) == ARROW_FILE_MAGIC
    reader = pa.ipc.open_file(source) if is_file_format else pa.ipc.open_stream(source)
    table = reader.read_all()
    return DataFile(path, table.column_names, lambda _: table, class_names=_parse_hugging_face_classes(table.schema))


def _open_csv(path: Path) -> DataFile:
    table = read_csv(path)
    return DataFile(path, table.column_names, lambda _: table, untyped_names=table.column_names)


def _open_json(path: Path) -> DataFile:
    table = read_json(path)
    return DataFile(path, table.column_names, lambda _: table)


def _parse_hugging_face_classes(schema: pa.Schema) -> dict[str, list[str]]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    column_specs = metadata.get("info", {}).get("features", {})
    return {name: spec["names"] for name, spec in column_specs.items() if "names" in spec and "_type" in spec}


OPENERS: dict[str, Callable[[Path], DataFile]] = {
    ".npy": _open_npy,
    ".npz": _open_npz,
    ".safetensors": _open_safetensors,
    ".pt": _open_torch,
    ".pth": _open_torch,
    ".parquet": open_parquet,
    ".pq": open_parquet,
    ".arrow": _open_arrow,
    ".feather": _open_arrow,
    ".ipc": _open_arrow,
    ".jsonl": _open_json,
    ".ndjson": _open_json,
    ".csv": _open_csv,
    ".tsv": _open_csv,
    ".json": _open_json,
}
"""In order of priority. A directory is read in one format only, so a result table next to the data is ignored."""
