"""The history of a store since it was indexed."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np


def hash_ids(ids: Iterable[str]) -> np.ndarray:
    """Return (n,) int64 digests, which recognize an id without revealing it."""
    digests = (hashlib.blake2b(row_id.strip().encode(errors="replace"), digest_size=8).digest() for row_id in ids)
    return np.frombuffer(b"".join(digests), "<i8")


@dataclass(frozen=True)
class Lineage:
    revision: int
    """The number of updates."""
    received_row_count: int
    """All rows that the store was ever given. New rows are numbered from here."""
    fitted_row_count: int
    """The training rows that the model was fitted on."""
    changed_row_count: int = 0
    """The rows added, removed or relabelled since that fit."""
    added_outlier_count: int = 0
    """The rows added since that fit that were outliers."""
    absent_digests: np.ndarray = field(default_factory=lambda: hash_ids(()))
    """Sorted digests of the ids that were erased or excluded. Servers remove those ids from their own state."""

    @classmethod
    def create_initial(cls, received_row_count: int, fitted_row_count: int, excluded_ids: Iterable[str] = ()) -> Self:
        return cls(0, received_row_count, fitted_row_count, absent_digests=np.unique(hash_ids(excluded_ids)))

    def with_ids(self, present_ids: Iterable[str], absent_ids: Iterable[str]) -> Self:
        still_absent = np.setdiff1d(self.absent_digests, hash_ids(present_ids))
        return replace(self, absent_digests=np.union1d(still_absent, hash_ids(absent_ids)))

    def with_absent_ids_from(self, other: Self) -> Self:
        return replace(self, absent_digests=np.union1d(self.absent_digests, other.absent_digests))

    def match_absent_ids(self, ids: Iterable[str]) -> np.ndarray:
        """Return an (n,) mask of the ids that were erased or excluded."""
        digests = hash_ids(ids)
        return self.absent_digests.searchsorted(digests, "right") > self.absent_digests.searchsorted(digests)
