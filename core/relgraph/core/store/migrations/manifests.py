"""Reading the manifests of older formats."""

from typing import Any

RETIRED_SUFFIXES_BY_ROLE = {"contents": ".json", "arrays": ".safetensors"}
"""The files of format 1."""


def upgrade_manifest(tree: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the manifest with the keys of the current format, and the keys whose hash is its id."""
    if tree["version"] > 1:
        return tree, ["facts", "fit_id", "parts"]
    files = [{"role": role, "sha256": checksum} for role, checksum in tree["checksums"].items()]
    return tree | {"fit_id": tree["id"], "parts": files}, ["facts", "checksums"]
