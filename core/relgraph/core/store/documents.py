"""A store's files. Each one but the FAISS index is a document: a safetensors file with named arrays and a JSON tree."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
import safetensors.numpy

from relgraph.core.search.index import Index
from relgraph.core.store.codecs import Arrays, Codec

TREE_KEY = "tree"
"""The name of the array that holds the JSON."""
SAFETENSORS_DTYPES = {"F32": "<f4", "F64": "<f8", "I64": "<i8", "I32": "<i4", "U8": "u1", "BOOL": "?"}


class Document(NamedTuple):
    """The contents of one file. The tree refers to the arrays by name."""

    tree: Any
    arrays: Arrays


type Documents = dict[str, list[Document]]
"""Keyed by the role of their files."""


def write_document(codec: Codec, value: object, path: Path) -> None:
    arrays: Arrays = {}
    tree = json.dumps(codec.encode(value, path.stem, arrays))
    path.touch()
    default_mode = path.stat().st_mode
    safetensors.numpy.save_file(arrays | {TREE_KEY: np.frombuffer(tree.encode(), np.uint8)}, path)
    path.chmod(default_mode)  # safetensors creates private files, but the server may run as another user.


def write_index(index: Index, path: Path) -> None:
    # FAISS ignores write errors that occur when it closes its own file, so it writes through a Python file.
    with path.open("wb") as file:
        faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))


def read_bytes(path: Path, *, memory_map: bool = False) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r")) if memory_map else np.fromfile(path, np.uint8)


def parse_document(contents: np.ndarray) -> Document:
    """Return views of the file's bytes. The safetensors library would copy them twice, while holding the GIL.

    The format is the length of a JSON header, that header, and the array data.
    """
    data_start = 8 + int.from_bytes(contents[:8].tobytes(), "little")
    data = contents[data_start:]
    arrays = {
        name: data[slice(*entry["data_offsets"])].view(SAFETENSORS_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in json.loads(contents[8:data_start].tobytes()).items()
    }
    return Document(json.loads(arrays.pop(TREE_KEY).tobytes()) if TREE_KEY in arrays else None, arrays)
