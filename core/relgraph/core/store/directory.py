"""Atomic writes of a store directory. Replacing the manifest is the single step that commits a change."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from relgraph.core.errors import StoreError
from relgraph.core.store.manifest import MANIFEST_NAME, STORE_FILE_PATTERN, Manifest

STAGING_NAME = ".partial"


def check_destination(directory: Path) -> None:
    """Raise unless the path is absent, an empty directory, or an existing store."""
    if not directory.exists():
        return
    if directory.is_dir():
        other_names = [path.name for path in directory.iterdir() if not _is_store_remnant(path)]
        has_store_files = any(STORE_FILE_PATTERN.fullmatch(path.name) for path in directory.iterdir())
        if not other_names or (other_names == [MANIFEST_NAME] and has_store_files):
            return  # It holds only a store's files, so even a damaged manifest may be overwritten.
    try:
        Manifest.read_from(directory)
    except StoreError as error:
        raise StoreError(f"will not overwrite {directory}. {error}") from error


@contextmanager
def lock_store(directory: Path) -> Iterator[None]:
    """Hold the writer lock of an existing store, waiting for any other process on this machine that has it."""
    with ExitStack() as cleanup:
        if directory.is_dir():
            descriptor = os.open(directory, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def open_staging_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory on the store's file system. On success, its contents become the store."""
    check_destination(directory)
    workspace = (
        directory / STAGING_NAME if directory.exists() else directory.with_name(f".{directory.name}{STAGING_NAME}")
    )
    workspace.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(workspace / "lock").acquire(blocking=False)
    except Timeout as error:
        raise StoreError(f"another process is writing {directory}") from error
    staging_directory = workspace / "store"
    try:
        with lock:
            shutil.rmtree(staging_directory, ignore_errors=True)  # A killed process may have left one.
            staging_directory.mkdir()
            yield staging_directory
            for path in staging_directory.iterdir():
                sync_to_disk(path)
            _publish_store(staging_directory, directory)
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def sync_to_disk(path: Path) -> None:
    """fsync a file, or the entries of a directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _publish_store(staging_directory: Path, directory: Path) -> None:
    if not directory.exists():
        sync_to_disk(staging_directory)
        staging_directory.rename(directory)
        sync_to_disk(directory.parent)
        return
    current_names = {file.name for file in Manifest.read_from(staging_directory).files}
    new_names = [name for name in current_names if (staging_directory / name).exists()]
    for name in (*new_names, MANIFEST_NAME):
        (staging_directory / name).replace(directory / name)
        sync_to_disk(directory)
    for path in directory.iterdir():
        if STORE_FILE_PATTERN.fullmatch(path.name) and path.name not in current_names:
            path.unlink()


def _is_store_remnant(path: Path) -> bool:
    return path.name in (STAGING_NAME, "lost+found") or bool(STORE_FILE_PATTERN.fullmatch(path.name))
