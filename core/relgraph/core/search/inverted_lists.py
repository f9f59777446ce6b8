"""Zero-copy access to the inverted lists of FAISS indexes, which both the CPU and the GPU searcher scan."""

from collections.abc import Sequence
from ctypes import POINTER, c_float, cast
from typing import NamedTuple

import faiss
import numpy as np

from relgraph.core.runtime.devices import Array


class SearchHits(NamedTuple):
    products: Array
    """(n, k) inner products with the query, in descending order."""
    entries: Array
    """(n, k) index entries, numbered through all indexes in order, and padded with -1."""


class InvertedLists:
    """Several indexes with the same centroids, viewed as one.

    A run is the part of a list that belongs to one index. The runs of a list are adjacent in `entries`.
    """

    def __init__(self, indexes: Sequence[faiss.Index]) -> None:
        self._indexes = indexes  # The addresses are valid only while the indexes are alive.
        first_entries = np.cumsum([0, *(index.ntotal for index in indexes[:-1])])
        runs_by_index = map(_get_runs, indexes, first_entries, strict=True)
        runs = [run for list_runs in zip(*runs_by_index, strict=True) for run in list_runs]

        self.centroids = get_centroids(indexes[0])
        self.probe_count = min(getattr(indexes[0], "nprobe", 1), len(self.centroids))
        """The number of lists scanned for each query."""
        self.addresses = np.array([address for address, _ in runs]).reshape(-1, len(indexes))
        """(lists, indexes) the address of each run's vectors."""
        self.entries = np.concatenate([entries for _, entries in runs])
        self.run_offsets = np.cumsum([0, *(len(entries) for _, entries in runs)])
        self.list_offsets = self.run_offsets[:: len(indexes)]
        """The boundaries of the runs, and of the lists, in `entries`."""
        self.max_candidate_count = int(np.sort(np.diff(self.list_offsets))[-self.probe_count :].sum())
        """The number of entries that a query scans if it probes the longest lists."""

    def get_vectors(self) -> list[np.ndarray]:
        """Return a view of the vectors of each non-empty run."""
        dimension = self.centroids.shape[1]
        return [
            np.ctypeslib.as_array(cast(int(address), POINTER(c_float)), (size, dimension))
            for address, size in zip(self.addresses.flat, np.diff(self.run_offsets), strict=True)
            if size
        ]


def get_centroids(index: faiss.Index) -> np.ndarray:
    """Return (lists, d). A flat index counts as a single list."""
    if isinstance(index, faiss.IndexIVF):
        return index.quantizer.reconstruct_n(0, index.nlist)
    return np.zeros((1, index.d), np.float32)


def _get_runs(index: faiss.Index, first_entry: int) -> list[tuple[int, np.ndarray]]:
    """Return for each list the address of its vectors, and their entries numbered from `first_entry`."""
    if not isinstance(index, faiss.IndexIVF):
        return [(int(index.get_xb() or 0), first_entry + np.arange(index.ntotal))]
    runs = []
    for list_index in range(index.nlist):
        if size := index.invlists.list_size(list_index):
            entries = faiss.rev_swig_ptr(index.invlists.get_ids(list_index), size)
            runs.append((int(index.invlists.get_codes(list_index)), first_entry + entries))
        else:
            runs.append((0, np.empty(0, np.int64)))
    return runs
