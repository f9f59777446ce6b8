"""Matching of a table's headers to the training data's feature names and to class names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

from relgraph.common.errors import BadRequest

MAX_LISTED_NAME_COUNT = 8
MAX_LISTED_NAME_LENGTH = 40
"""These two bound an error message, which gRPC sends in a trailer that is limited to a few kilobytes."""
TOKEN_BOUNDARY_PATTERN = re.compile(r"(?<![^\W_])|(?![^\W_])|(?<=\d)(?!\d)|(?<!\d)(?=\d)|(?<=[a-z])(?=[A-Z])")
"""The start or end of a word or a number, in snake_case or camelCase."""
MAX_AFFIX_COUNT = 8
"""A class name is assumed to start and end within this many token boundaries of where the headers differ."""
GENERIC_AFFIX_PATTERN = re.compile(
    r"(p|probs?|proba|probability|probabilities|scores?|logits?|pred|predicted|conf|confidence|output"
    r"|of|is|class|label|y|\W|_){0,16}",
    re.IGNORECASE,
)
"""What may surround the class name in a single header. Other text, as in prob_not_fraud, may invert its meaning."""


def normalize_name(name: str) -> str:
    """Return a key that ignores case, separators and leading zeros: "Feat 01" and "feat_1" have the same key."""
    name = unicodedata.normalize("NFKC", name).casefold()
    name = re.sub(r"0*(\d+)", r"\1#", name)  # The "#" keeps "1_1" distinct from "11".
    return re.sub(r"[\s_.-]+", "", name)


def format_names(names: Sequence[str]) -> str:
    """Join names for an error message, truncating long names and long lists."""
    labels = []
    for name in names:
        truncated_name = name[:MAX_LISTED_NAME_LENGTH]
        labels.append(truncated_name if name.isprintable() else repr(truncated_name))
    if len(labels) > MAX_LISTED_NAME_COUNT:
        labels = [*labels[: MAX_LISTED_NAME_COUNT - 1], "...", labels[-1]]
    return ", ".join(labels)


def match_names(names: Sequence[str], candidates: Sequence[str]) -> list[int | None]:
    """Return each name's index in `candidates`, or None.

    An exact match takes precedence. The remaining names are matched by `normalize_name`, if that match is unique.
    """
    exact_indices = {candidate: index for index, candidate in enumerate(candidates)}
    name_set = set(names)
    name_keys = {name: normalize_name(name) for name in names if name not in exact_indices}
    candidate_keys = {
        index: normalize_name(candidate) for index, candidate in enumerate(candidates) if candidate not in name_set
    }
    key_counts = Counter([*name_keys.values(), *candidate_keys.values()])
    # A key is unique if it occurs twice: once among the names and once among the candidates.
    fuzzy_indices = {key: index for index, key in candidate_keys.items() if key_counts[key] == 2}
    return [exact_indices[name] if name in exact_indices else fuzzy_indices.get(name_keys[name]) for name in names]


def parse_numeric_suffixes(names: Sequence[str]) -> list[int]:
    """Return the number that ends each name, as in f0, f1, f2, or an empty list if the names differ in other ways."""
    prefixes = set()
    numbers = []
    for name in names:
        match = re.fullmatch(r"(?P<prefix>.*\D|)(?P<number>\d{1,18})", name)
        if match is None:
            return []
        prefixes.add(normalize_name(match["prefix"]))
        numbers.append(int(match["number"]))
    return numbers if len(prefixes) == 1 else []


@lru_cache(maxsize=16)
def match_feature_columns(headers: tuple[str, ...], feature_names: tuple[str, ...]) -> list[int] | None:
    """Return the column indices that put `headers` in the order of `feature_names`, or None to keep their order."""
    if not headers or not feature_names or headers == feature_names:
        return None
    column_indices = match_names(feature_names, headers)
    matched_indices = [index for index in column_indices if index is not None]
    matched_set = set(matched_indices)
    if len(matched_set) == len(feature_names) == len(headers):
        return matched_indices
    if not matched_indices:
        # Headers such as f0, f1 give only positions, so they cannot contradict the names on the other side.
        header_numbers = parse_numeric_suffixes(headers)
        if header_numbers:
            return sorted(range(len(headers)), key=header_numbers.__getitem__)
        if parse_numeric_suffixes(feature_names):
            return None

    missing_names = [name for name, index in zip(feature_names, column_indices, strict=True) if index is None]
    unknown_headers = [header for index, header in enumerate(headers) if index not in matched_set]
    problems = []
    if missing_names:
        problems.append(f"missing ({format_names(missing_names)})")
    if unknown_headers:
        problems.append(f"unknown ({format_names(unknown_headers)})")
    raise BadRequest(
        f"some features are {' and some are '.join(problems or ['repeated'])}; "
        "pass exactly the training data's columns, with the same names"
    )


def extract_class_names(headers: Sequence[str], known_names: Sequence[str]) -> list[str] | None:
    """Return the class name in each header, such as "cat" in "prob_cat", or None if none is in `known_names`.

    A name that matches one of `known_names` is returned in that form.
    """
    best_names = None
    best_quality = (0, 0, False)
    for stems in _iterate_header_stems(headers):
        name_indices = match_names(stems, known_names)
        match_count = len(name_indices) - name_indices.count(None)
        exact_match_count = len(set(stems).intersection(known_names))
        # As a tie-break, stems without a leftover separator give the best names to classes not in `known_names`.
        is_trimmed = (stems[0][0] + stems[0][-1]).isalnum()
        quality = (match_count, exact_match_count, is_trimmed)
        if match_count > 0 and quality > best_quality:
            best_quality = quality
            best_names = [
                stem if index is None else known_names[index] for stem, index in zip(stems, name_indices, strict=True)
            ]
    return best_names


@lru_cache(maxsize=16)
def match_class_columns(
    headers: tuple[str, ...], class_names: tuple[str, ...], class_numbers: tuple[int, ...]
) -> list[int] | None:
    """Return the class index of each header, or None if the headers do not identify classes.

    The first of two headers may be empty: it belongs to the column that was added to a binary model's single column.
    """
    class_count = len(class_numbers)
    if len(headers) == class_count == 2 and not headers[0]:
        class_indices = match_class_columns(headers[1:], class_names, class_numbers)
        return [1 - class_indices[0], class_indices[0]] if class_indices else None

    header_numbers = parse_numeric_suffixes(headers) if len(headers) > 1 else []
    has_numeric_names = bool(class_names) and all(map(str.isdecimal, class_names))
    if has_numeric_names and header_numbers == list(range(class_count)):
        return None  # Like integer labels, these headers are class indices, even though the names are numeric too.

    number_names = list(map(str, class_numbers))
    boolean_names = [str(bool(number)) for number in class_numbers] if set(class_numbers) == {0, 1} else []
    for known_names in (class_names, number_names, boolean_names):
        header_names = extract_class_names(headers, known_names)
        index_by_name = {name: index for index, name in enumerate(known_names)}
        if header_names and len(index_by_name.keys() & header_names) == len(headers):
            return [index_by_name[name] for name in header_names]

    if header_numbers:
        rank_by_number = {number: rank for rank, number in enumerate(sorted(header_numbers))}
        is_one_per_class = len(rank_by_number) == len(header_numbers) == class_count
        return [rank_by_number[number] for number in header_numbers] if is_one_per_class else None

    header_names = extract_class_names(headers, class_names)
    if header_names is None:
        return None
    unmatched_headers = [header for header, name in zip(headers, header_names, strict=True) if name not in class_names]
    raise BadRequest(
        f"the headers {format_names(unmatched_headers or headers)} do not each name one of the classes "
        f"({format_names(class_names)}); rename them"
    )


def strip_common_prefix(headers: Sequence[str]) -> list[str]:
    """Remove the common prefix up to its last separator: prob_cat and prob_cow become cat and cow."""
    prefix = headers[0][: _get_common_prefix_length(headers)]
    start = max((separator.end() for separator in re.finditer(r"[_ .:(-]", prefix)), default=0)
    closing_bracket = ")" if "(" in prefix else ""
    return [header[start:].removesuffix(closing_bracket) for header in headers]


def _iterate_header_stems(headers: Sequence[str]) -> Iterator[list[str]]:
    """Yield the headers with each combination of a common prefix and a common suffix removed, the longest first."""
    first_header = headers[0]
    header_length = len(first_header)
    boundaries = [match.start() for match in TOKEN_BOUNDARY_PATTERN.finditer(first_header)]
    max_prefix_length = _get_common_prefix_length(headers)
    max_suffix_length = _get_common_prefix_length([header[::-1] for header in headers])
    prefix_lengths = [boundary for boundary in boundaries if boundary <= max_prefix_length]
    suffix_lengths = [
        header_length - boundary for boundary in reversed(boundaries) if header_length - boundary <= max_suffix_length
    ]
    if len(headers) == 1:  # All of a single header is common, so only generic text may be removed.
        prefix_lengths = [
            length for length in prefix_lengths[: 2 * MAX_AFFIX_COUNT] if _is_generic_affix(first_header[:length])
        ]
        suffix_lengths = [
            length
            for length in suffix_lengths[: 2 * MAX_AFFIX_COUNT]
            if _is_generic_affix(first_header[header_length - length :])
        ]
    for prefix_length in dict.fromkeys([0, *prefix_lengths[-MAX_AFFIX_COUNT:]]):
        for suffix_length in dict.fromkeys([0, *suffix_lengths[-MAX_AFFIX_COUNT:]]):
            if len(headers) == 1 and prefix_length == suffix_length == 0 and _is_generic_affix(first_header):
                continue  # A header such as "score" names no class.
            stems = [header[prefix_length : len(header) - suffix_length] for header in headers]
            if all(stems):
                yield stems


def _is_generic_affix(text: str) -> bool:
    return GENERIC_AFFIX_PATTERN.fullmatch(text) is not None


def _get_common_prefix_length(texts: Sequence[str]) -> int:
    """The comparison ignores case."""
    length = 0
    for characters in zip(*texts, strict=False):
        if len(set(map(str.lower, characters))) > 1:
            break
        length += 1
    return length
