"""Reading and writing the files of the state directory.

A state file is an .npz archive with named arrays, and a JSON tree that refers to them. The history is plain JSON.
A corrupt file is renamed and skipped, since one source's state does not justify an outage. An I/O error is raised
instead, because it may be transient, and the file is left for the next attempt.
"""

import io
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from relgraph.common.reports import DriftAlert
from relgraph.core.errors import StoreError
from relgraph.core.store.codecs import Arrays, Codec
from relgraph.service.persistence.directory import HISTORY_NAME, mark_corrupt, write_atomically
from relgraph.service.persistence.migrations import upgrade_tree
from relgraph.service.persistence.schema import FORMAT_VERSION

log = logging.getLogger(__name__)


def encode_state_file(codec: Codec, value: object) -> bytes:
    arrays: Arrays = {}
    tree = codec.encode(value, "source", arrays)
    header = json.dumps({"version": FORMAT_VERSION, "source": tree, "arrays": list(arrays)})
    buffer = io.BytesIO()
    np.savez(buffer, contents=np.frombuffer(header.encode(), np.uint8), allow_pickle=False, **arrays)
    return buffer.getvalue()


def read_state_file(codec: Codec, path: Path) -> Any:
    """Return the decoded value, or None if the file is missing or corrupt."""
    try:
        contents = path.read_bytes()
    except FileNotFoundError:
        return None
    try:
        header, arrays = _parse_archive(contents)
    except MemoryError:
        raise
    except Exception:  # No I/O is involved, so the contents are at fault. A corrupt archive can raise almost anything.
        log.exception("corrupt drift state skipped", extra={"file": str(mark_corrupt(path))})
        return None
    version = header["version"]
    if version > FORMAT_VERSION:
        raise StoreError(f"{path} has format {version}, but this release reads up to format {FORMAT_VERSION}")
    return codec.decode(upgrade_tree(header["source"], arrays, version), arrays)


def _parse_archive(contents: bytes) -> tuple[dict[str, Any], Arrays]:
    with np.load(io.BytesIO(contents)) as archive:
        corrupt_name = archive.zip.testzip()
        if corrupt_name is not None:
            raise ValueError(f"the array {corrupt_name} does not match its checksum")
        arrays = dict(archive)
    header = json.loads(arrays["contents"].tobytes())
    missing_names = set(header.get("arrays", ())) - set(arrays)
    if missing_names:
        raise ValueError(f"the array {min(missing_names)} is missing")
    return header, arrays


def write_history(slot_directory: Path, alerts: list[DriftAlert]) -> None:
    contents = json.dumps({"alerts": [asdict(alert) for alert in alerts]})
    write_atomically(slot_directory / HISTORY_NAME, contents.encode())


def read_history(slot_directory: Path) -> list[DriftAlert]:
    """Return no alerts if the file is missing or corrupt."""
    path = slot_directory / HISTORY_NAME
    if not path.exists():
        return []
    contents = path.read_bytes()
    try:
        return [DriftAlert(**fields) for fields in json.loads(contents)["alerts"]]
    except ValueError, TypeError, KeyError:
        log.exception("corrupt alert history skipped", extra={"file": str(mark_corrupt(path))})
        return []
