"""Reads a directory as one data set: one array per file, or shards of rows, with or without Hive partitions."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds

from relgraph.common.inputs.arrays import parse_strings
from relgraph.common.inputs.containers import to_array
from relgraph.core.errors import InputError
from relgraph.indexer.files.formats import (
    OPENERS,
    DataFile,
    check_same_columns,
    get_format_suffix,
    load_individually,
    open_file,
    open_parquet,
    wrap_read_errors,
)

HIDDEN_PREFIXES = (".", "_")
SPLIT_NAME_PATTERN = re.compile(
    r"(?i)(?<![a-z=])(train|test|val|dev|calib|eval|h[eo]ld.?out)(?:ing|id|idation|ration)?(?![a-z])"
)
PARTITION_KEY_PATTERN = re.compile(r"([^/=]+)=[^/]*/")
SPARSE_FEATURES_FILE_NAME = "features.npz"


def open_path(path: Path) -> DataFile:
    """Open a file, or the data files of a directory as if they were one."""
    if not path.is_dir():
        return open_file(path)
    if (path / "_delta_log").exists():
        raise InputError(f"{path} is a Delta table, whose files also contain deleted rows; export it as Parquet")
    all_files = sorted(_list_files(path), key=_get_natural_sort_key)
    suffix = _choose_format_suffix(all_files)
    if suffix is None:
        raise InputError(f"{path} has no file in a known format: {', '.join(OPENERS)}")
    data_files = [file for file in all_files if get_format_suffix(file) == suffix]
    relative_paths = [file.relative_to(path).as_posix() for file in data_files]
    if suffix != ".npy" or "/" in relative_paths[0]:
        _check_single_split(path, relative_paths)

    partition_keys = [key for relative_path in relative_paths for key in PARTITION_KEY_PATTERN.findall(relative_path)]
    partitioning = ds.HivePartitioning(pa.schema(dict.fromkeys(partition_keys, pa.string())))
    if OPENERS.get(suffix, open_parquet) is open_parquet:
        with wrap_read_errors(path):
            return open_parquet(path, data_files, partitioning)

    shards = [open_file(file) for file in data_files]
    if suffix == ".npy":
        shards += [open_file(file) for file in all_files if file.name == SPARSE_FEATURES_FILE_NAME]
    elif any(list(shard.names) != [shard.path.stem] for shard in shards):
        check_same_columns(data_files, [shard.names for shard in shards])
    return _combine_shards(path, shards, relative_paths, partitioning)


def is_read_as_data(file: Path, directory: Path) -> bool:
    """Whether `file`, once it is written, would be read as part of the data in `directory`."""
    file = file.resolve()
    directory = directory.resolve()
    existing_files = _list_files(directory)
    scanned_directories = {directory, *(existing_file.parent for existing_file in existing_files)}
    if file.parent not in scanned_directories or file.name.startswith(HIDDEN_PREFIXES):
        return False
    return _choose_format_suffix([*existing_files, file]) == get_format_suffix(file)


def _check_single_split(directory: Path, relative_paths: Sequence[str]) -> None:
    """Files that are named for different splits look like shards, but belong to different data sets."""
    path_by_split = {"".join(SPLIT_NAME_PATTERN.findall(path)).lower(): path for path in relative_paths}
    if len(path_by_split) > 1:
        first_path, second_path, *_ = path_by_split.values()
        raise InputError(f"{directory}: {first_path} and {second_path} are not shards of one set; name one file")


def _combine_shards(
    directory: Path, shards: Sequence[DataFile], relative_paths: Sequence[str], partitioning: ds.Partitioning
) -> DataFile:
    """Concatenate the shards' arrays by name, and add a column for each partition key."""

    def load_array(name: str) -> Any:
        shard_arrays = [shard.load_array(name) for shard in shards if name in shard.names]
        if shard_arrays:
            return _concatenate_arrays(shard_arrays, name, directory)
        partition_values = [ds.get_partition_keys(partitioning.parse(path)).get(name) for path in relative_paths]
        row_counts = [len(shard.load_array(shard.names[0])) for shard in shards]
        return np.repeat(np.array(partition_values, object), row_counts)

    partition_keys = partitioning.schema.names
    array_names = [name for shard in shards for name in shard.names]
    return DataFile(
        directory,
        names=list(dict.fromkeys([*array_names, *partition_keys])),
        loader=load_individually(load_array),
        untyped_names={*shards[0].untyped_names, *partition_keys},
        class_names=shards[0].class_names,
    )


def _concatenate_arrays(shard_arrays: Sequence[Any], name: str, directory: Path) -> Any:
    first_array = shard_arrays[0]
    if name == "classes":
        if any(parse_strings(array, name) != parse_strings(first_array, name) for array in shard_arrays):
            raise InputError(f"the shards in {directory} have different classes")
        return first_array
    if len(shard_arrays) == 1:
        return first_array
    if all(isinstance(array, pa.ChunkedArray) for array in shard_arrays):
        shard_types = {array.type for array in shard_arrays}
        if pa.string() in shard_types and pa.int64() in shard_types:  # JSON integers beyond int64 are read as text.
            shard_arrays = [array.cast(pa.string()) for array in shard_arrays]
        tables = [pa.table({name: array}) for array in shard_arrays]
        return pa.concat_tables(tables, promote_options="permissive").column(0)
    return np.concatenate([to_array(array) for array in shard_arrays])


def _choose_format_suffix(files: Sequence[Path]) -> str | None:
    """Return the first suffix of `OPENERS` that occurs, or "", since Hive and Athena give Parquet files no suffix."""
    present_suffixes = set(map(get_format_suffix, files))
    return next((suffix for suffix in (*OPENERS, "") if suffix in present_suffixes), None)


def _list_files(directory: Path) -> list[Path]:
    """List non-empty files recursively. Next to data files, subdirectories other than partitions are skipped.

    They may hold images or other data sets.
    """
    visible_paths = [path for path in directory.iterdir() if not path.name.startswith(HIDDEN_PREFIXES)]
    files = [path for path in visible_paths if path.is_file() and path.stat().st_size]
    has_data_files = any(get_format_suffix(file) in OPENERS for file in files)
    for path in visible_paths:
        if path.is_dir() and ("=" in path.name or not has_data_files):
            files += _list_files(path)
    return files


def _get_natural_sort_key(path: Path) -> list[str | int]:
    """Sort part-2 before part-10."""
    tokens = re.split(r"(\d+)", str(path))
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]
