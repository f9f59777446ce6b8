"""Which stored rows an id refers to. This is the one definition, for training rows, calibration rows and OOD examples.

- Surrounding spaces are not part of an id, and an empty id refers to no row. Several rows may share an id.
- The training set consists of the training rows and the calibration rows that were held out of the same file. Adding,
  relabelling and dropping an id affect only the training set, if the id is in it.
- Erasing an id removes every row that has it, since a person can have rows in several files.
- Ids that merely count the rows of a file identify nothing outside that file. Where they collide with the training
  set's ids, the calibration row or OOD example is renamed, so that `7` becomes `calibration-7` or `foreign-7`.
- A generated id is never one that the store has, or has had.
"""

from collections.abc import Collection, Iterable
from itertools import compress

import numpy as np

from relgraph.core.store.store import Store

CALIBRATION_PREFIX = "calibration-"
OOD_EXAMPLE_PREFIX = "foreign-"
MAX_INTEGER_ID_DIGITS = 18
MIN_COUNTER_DENSITY = 0.5
"""A row counter may have gaps from rows that were filtered out."""


def normalize_ids(ids: Iterable[str]) -> set[str]:
    return set(map(str.strip, ids)) - {""}


def match_ids(ids: np.ndarray, selected_ids: Collection[str]) -> np.ndarray:
    """Return an (n,) mask of the `ids` that are among the normalized `selected_ids`."""
    if not selected_ids:
        return np.zeros(len(ids), bool)
    return np.fromiter(map(selected_ids.__contains__, map(str.strip, ids)), bool, len(ids))


def rename_colliding_ids(ids: np.ndarray, training_ids: set[str], prefix: str) -> np.ndarray:
    """Prefix the `ids` that equal a training id only because one of the two files numbers its rows.

    Returns the same array object if there are none.
    """
    is_colliding = match_ids(ids, training_ids)
    if not is_colliding.any():
        return ids
    original_ids = {row_id.removeprefix(prefix) for row_id in normalize_ids(ids)}
    if not (_is_row_counter(original_ids) or _is_row_counter(training_ids)):
        return ids
    renamed = ids.copy()
    renamed[is_colliding] = [prefix + row_id.strip() for row_id in ids[is_colliding]]
    return renamed


def generate_ids(store: Store, count: int, prefix: str = "", reserved_ids: Collection[str] = ()) -> np.ndarray:
    """Return (count,) unused ids: `prefix` and consecutive numbers, which continue those of the store."""
    used_ids = normalize_ids(store.iter_ids()).union(reserved_ids)
    numbers = (row_id.removeprefix(prefix) for row_id in used_ids)
    max_number = max((int(number) for number in numbers if _is_integer(number)), default=-1)
    start = max(store.lineage.received_row_count, max_number + 1)
    ids: list[str] = []
    while len(ids) < count:
        candidates = [f"{prefix}{number}" for number in range(start, start + count)]
        ids += compress(candidates, ~store.lineage.match_absent_ids(candidates))
        start += count
    return np.array(ids[:count], object)


def _is_integer(row_id: str) -> bool:
    return row_id.isdecimal() and len(row_id) <= MAX_INTEGER_ID_DIGITS


def _is_row_counter(ids: set[str]) -> bool:
    return all(map(_is_integer, ids)) and len(ids) >= MIN_COUNTER_DENSITY * max(map(int, ids))
