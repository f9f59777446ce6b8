"""The manifest: a store's identity, its metadata, and the list of its files."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from relgraph.core.errors import StoreError
from relgraph.core.store.migrations import manifests

MANIFEST_NAME = "manifest.json"
FORMAT_NAME = "relgraph-store"
FORMAT_VERSION = 3
SUFFIXES_BY_ROLE = manifests.RETIRED_SUFFIXES_BY_ROLE | {
    "model": ".safetensors",
    "calibration": ".safetensors",
    "lineage": ".safetensors",
    "segment": ".safetensors",
    "labels": ".safetensors",
    "index": ".faiss",
}
STORE_FILE_PATTERN = re.compile(
    "|".join(rf"{role}-[0-9a-f]{{16}}\{suffix}" for role, suffix in SUFFIXES_BY_ROLE.items())
)


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class StoreFile:
    role: str
    sha256: str

    @property
    def name(self) -> str:
        """The name includes the checksum, so that a new store's files can be moved in beside the old store's."""
        return f"{self.role}-{self.sha256[:16]}{SUFFIXES_BY_ROLE[self.role]}"

    def verify_checksum(self, directory: Path) -> None:
        path = directory / self.name
        if not path.is_file():
            raise StoreError(f"{path} is missing")
        if compute_checksum(path) != self.sha256:
            raise StoreError(f"{path} is truncated or altered: it does not match its checksum")


@dataclass(frozen=True)
class Manifest:
    version: int
    id: str
    """A hash of the contents, so copies of a store share it and no other store does."""
    fit_id: str
    """A hash of the model and calibration as first fitted. Updates keep it, and drift state is keyed by it."""
    created: str
    metadata: dict[str, Any]
    """Sizes, settings and summary statistics, for display."""
    files: list[StoreFile]
    """The k-th files with the roles segment, index and labels belong to the k-th segment."""

    @classmethod
    def from_files(cls, metadata: dict[str, Any], files: list[StoreFile], fit_id: str | None = None) -> Self:
        fit_id = fit_id or _hash_json([file.sha256 for file in files if file.role in ("model", "calibration")])
        store_id = _hash_json([metadata, fit_id, list(map(asdict, files))])
        created = datetime.now(UTC).isoformat(timespec="seconds")
        return cls(FORMAT_VERSION, store_id, fit_id, created, metadata, files)

    def to_json(self) -> str:
        tree = {
            "format": FORMAT_NAME,
            "version": self.version,
            "id": self.id,
            "fit_id": self.fit_id,
            "created": self.created,
            "facts": self.metadata,
            "parts": list(map(asdict, self.files)),
        }
        return json.dumps(tree, indent=2) + "\n"

    @classmethod
    def read_from(cls, directory: Path) -> Self:
        path = directory / MANIFEST_NAME
        if not path.is_file():
            reason = f"it has no {MANIFEST_NAME}" if directory.exists() else "it is missing"
            raise StoreError(f"{directory} is not a store: {reason}")
        try:
            tree = json.loads(path.read_bytes())
            if tree["format"] != FORMAT_NAME:
                raise StoreError(f"{directory} is not a store: its {MANIFEST_NAME} belongs to something else")
            if tree["version"] > FORMAT_VERSION:
                raise StoreError(
                    f"{directory} has format {tree['version']}, but this release reads up to format {FORMAT_VERSION}: "
                    "upgrade relgraph"
                )
            tree, hashed_keys = manifests.upgrade_manifest(tree)
            files = [StoreFile(**file) for file in tree["parts"]]
            has_safe_names = tree["fit_id"].isalnum() and all(STORE_FILE_PATTERN.fullmatch(file.name) for file in files)
            if _hash_json([tree[key] for key in hashed_keys]) != tree["id"] or not has_safe_names:
                raise StoreError(f"{path} has been altered: it does not match its id")
            return cls(tree["version"], tree["id"], tree["fit_id"], tree["created"], tree["facts"], files)
        except StoreError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise StoreError(f"{path} is damaged, or not a store's manifest ({error!r})") from error

    def verify_checksums(self, directory: Path) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda file: file.verify_checksum(directory), self.files))


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
