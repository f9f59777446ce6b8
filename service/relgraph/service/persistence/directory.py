"""The layout of the state directory, and the locks that divide it among replicas.

    <slot>/<fit id>/<hash of a source name>.npz           one replica's windows and alerts for a source
    <slot>/history.json                                   that replica's alert history
    decisions/<fit id>/<hash of a name or pattern>.npz    an operator's decision, which applies to all replicas

A running replica holds the lock of one numbered slot. Files are replaced atomically, so any replica may read any file.
"""

import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from relgraph.core.errors import StoreError
from relgraph.core.store.directory import sync_to_disk

LOCK_NAME = "lock"
HISTORY_NAME = "history.json"
STATE_FILE_SUFFIX = ".npz"
CORRUPT_FILE_SUFFIX = ".damaged"
TEMPORARY_FILE_PREFIX = "draft-"


class StateSlot:
    """This replica's subdirectory of the state directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.decisions_directory = directory.parent / "decisions"
        self.write_lock = threading.RLock()
        """Serializes this replica's threads. Otherwise an older snapshot, with erased ids, could be written last."""
        self._last_locked_slots = self._find_locked_slots()

    def list_all_slots(self) -> list[Path]:
        return sorted(path for path in self.directory.parent.iterdir() if path.name.isdecimal())

    def list_writable_slots(self) -> list[Path]:
        """Return this slot, and those that no replica holds."""
        return sorted(set(self.list_all_slots()) - self._find_locked_slots())

    def poll_released_slots(self) -> set[Path]:
        """Return the slots whose replicas have stopped since the previous call."""
        previously_locked_slots = self._last_locked_slots
        self._last_locked_slots = self._find_locked_slots()
        return previously_locked_slots - self._last_locked_slots

    def _find_locked_slots(self) -> set[Path]:
        """Return the slots that other replicas hold."""
        return {path for path in self.list_all_slots() if path != self.directory and _is_locked(path)}


@contextmanager
def acquire_slot(state_directory: Path) -> Iterator[StateSlot]:
    """Lock the lowest-numbered slot that no running replica holds."""
    for slot_number in count():
        directory = state_directory / str(slot_number)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            lock = FileLock(directory / LOCK_NAME, thread_local=False).acquire(blocking=False)
        except Timeout:
            continue
        except OSError as error:
            raise StoreError(
                f"cannot write drift state to {state_directory} ({error}); pass another --state-dir"
            ) from error
        with lock:
            yield StateSlot(directory)
        return


def _is_locked(slot_directory: Path) -> bool:
    try:
        with FileLock(slot_directory / LOCK_NAME).acquire(blocking=False):
            return False
    except Timeout:
        return True


def get_file_name(name: str) -> str:
    """Hash a source name, which can be any text, into a safe file name."""
    return hashlib.sha256(name.encode()).hexdigest()[:32] + STATE_FILE_SUFFIX


def list_state_files(directory: Path) -> list[Path]:
    if not directory.exists():
        return []
    return sorted(path for path in directory.iterdir() if path.suffix == STATE_FILE_SUFFIX)


def write_atomically(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_FILE_PREFIX}{os.getpid()}-{id(contents)}")
    try:
        temporary_path.write_bytes(contents)
        sync_to_disk(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def mark_corrupt(path: Path) -> Path:
    """Rename the file so that it is not read again, and return its new path."""
    return path.replace(path.with_suffix(CORRUPT_FILE_SUFFIX))
