"""Assigns a file's arrays or columns to roles, such as features, labels and ids."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from relgraph.common.inputs.headers import normalize_name, parse_numeric_suffixes
from relgraph.core.errors import InputError
from relgraph.indexer.files.formats import DataFile

DEFAULT_NAMES = {
    "ids": ("ids", "id"),
    "labels": ("labels", "label", "targets", "target", "class", "y"),
    "classes": ("classes", "class_names"),
    "sources": ("sources", "source"),
    "previews": ("previews", "preview", "text"),
    "confirmed": ("confirmed",),
    "probs": ("probs", "prob", "probabilities", "probability", "proba", "pred_probs"),
    "logits": ("logits", "logit"),
    "features": ("features", "feature", "embeddings", "embedding"),
}
"""Roles are assigned in this order, and a column has only one. So "*" for `features` means all remaining columns."""
DEFAULT_SERIES_PATTERNS = {
    "labels": re.compile(r"(labels?)[_ .-]?\d+", re.IGNORECASE),
    "probs": re.compile(r"(p(?=[_ .-]?\d+$)|prob(?:s|a|ability)?(?=[_ .:(\d-])).+", re.IGNORECASE),
    "logits": re.compile(r"(logits?)[_ .:(\d-].*", re.IGNORECASE),
    "features": re.compile(r"(f|x|feat|features?|emb|embeddings?)[_ .-]?\d+", re.IGNORECASE),
}
"""The headers of a role that spans several columns of a wide table. Group 1 is their common stem."""
PANDAS_INDEX_PATTERN = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
"""The header of the index column that pandas saves by default."""
MAX_LISTED_COLUMN_COUNT = 12


def assign_roles(file: DataFile, columns: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the array names of each role that `file` has. `columns` maps a role to a name, a comma list or a glob."""
    unknown_roles = columns.keys() - DEFAULT_NAMES.keys()
    if unknown_roles:
        raise InputError(f"{min(unknown_roles)!r} is not a role; the roles are {', '.join(DEFAULT_NAMES)}")
    unassigned_names = [name for name in file.names if not PANDAS_INDEX_PATTERN.fullmatch(name)]
    # A name that the user selected explicitly is not available for the role that it has by default.
    explicit_patterns = {pattern for selector in columns.values() for pattern in _split_selector(selector)} - {"*"}
    reserved_names = {name for pattern in explicit_patterns for name in _match_pattern(unassigned_names, pattern)}

    names_by_role = {}
    for role in DEFAULT_NAMES:
        if role in columns:
            names = _select_names(file, unassigned_names, role, columns[role])
        else:
            candidates = [name for name in unassigned_names if name not in reserved_names]
            names = _find_default_names(candidates, role) or _find_default_series(file, candidates, role)
        if names:
            names_by_role[role] = names
            unassigned_names = [name for name in unassigned_names if name not in names]

    output_roles = {"probs", "logits"}
    if output_roles <= names_by_role.keys() and not output_roles <= columns.keys():
        del names_by_role["probs" if "logits" in columns else "logits"]
    return names_by_role


def load_role(file: DataFile, names: Sequence[str], role: str) -> Any:
    """Return one array, or a dict of columns. A single probability column keeps its header, which may name a class."""
    if len(names) > 1 or role in ("probs", "logits"):
        return file.load_arrays(names)
    return file.load_array(names[0])


def has_columns(file: DataFile, selector: str) -> bool:
    """Whether `file` has a match for every element of `selector`: a name, a comma list or a glob."""
    return selector in file.names or all(_match_pattern(file.names, pattern) for pattern in _split_selector(selector))


def create_missing_role_error(file: DataFile, role: str, requested_name: str | None = None) -> InputError:
    subject = f"{requested_name!r} for {role}" if requested_name else role
    available_names = ", ".join(map(repr, file.names[:MAX_LISTED_COLUMN_COUNT])) or "nothing"
    if len(file.names) > MAX_LISTED_COLUMN_COUNT:
        available_names += f" and {len(file.names) - MAX_LISTED_COLUMN_COUNT:,} more"
    advice = f"Name the {role} with --column {role}=NAME"
    if role in DEFAULT_SERIES_PATTERNS:
        advice += ", a list such as a,b,c or a pattern such as 'dim_*'"
    if role == "features":
        advice += ". For a table, --column 'features=*' takes all columns that have no other role"
    return InputError(f"{file.path} has no {subject}; it holds {available_names}. {advice}")


def _split_selector(selector: str) -> list[str]:
    return [pattern.strip() for pattern in selector.split(",")]


def _select_names(file: DataFile, candidates: list[str], role: str, selector: str) -> list[str]:
    patterns = [selector] if selector in file.names else _split_selector(selector)
    names = []
    for pattern in patterns:
        matches = [pattern] if pattern in file.names else _match_pattern(candidates, pattern)
        if not matches:
            raise create_missing_role_error(file, role, pattern)
        names += _sort_by_numeric_suffix(matches)
    return names


def _match_pattern(names: Sequence[str], pattern: str) -> list[str]:
    return [name for name in names if name == pattern or fnmatchcase(name.lower(), pattern.lower())]


def _find_default_names(candidates: list[str], role: str) -> list[str]:
    keys = list(map(normalize_name, candidates))
    for default_key in map(normalize_name, DEFAULT_NAMES[role]):
        names = [name for name, key in zip(candidates, keys, strict=True) if key == default_key]
        if names:
            return names
    return []


def _find_default_series(file: DataFile, candidates: list[str], role: str) -> list[str]:
    if role not in DEFAULT_SERIES_PATTERNS:
        return []
    matches = list(filter(None, map(DEFAULT_SERIES_PATTERNS[role].fullmatch, candidates)))
    stems = {match[1].lower() for match in matches}
    if len(stems) > 1:
        raise create_missing_role_error(file, role, "single series of columns")
    names = _sort_by_numeric_suffix([match.group() for match in matches])
    numbers = parse_numeric_suffixes(names)
    if role == "features" and numbers:
        missing_numbers = set(range(1, max(numbers))) - set(numbers)
        if missing_numbers:
            raise InputError(
                f"{file.path} has features up to {names[-1]!r}, but none numbered {min(missing_numbers)}; "
                "if that is intended, name them with --column features=PATTERN"
            )
    return names


def _sort_by_numeric_suffix(names: list[str]) -> list[str]:
    """Sort f9 before f10, regardless of the file's column order. Names that are not numbered keep their order."""
    numbers = parse_numeric_suffixes(names)
    if not numbers:
        return names
    return [name for _, name in sorted(zip(numbers, names, strict=True))]
