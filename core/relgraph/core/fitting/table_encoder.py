"""Fitting a `TableEncoder` to a table whose column types are known."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from relgraph.common.inputs.tables import Column, FeatureTable, mark_missing
from relgraph.core.model.table_encoder import (
    CategoryEncoder,
    ColumnType,
    NumberEncoder,
    TableColumn,
    TableEncoder,
    TableKind,
    digest_categories,
)
from relgraph.core.search.duplicates import MIN_RADIUS

KNOT_SCORES = np.linspace(-3, 3, 17)
"""The normal scores at whose quantiles a heavy-tailed column has its knots."""
KNOT_QUANTILES = np.array([NormalDist().cdf(score) for score in KNOT_SCORES])
HEAVY_TAIL_RATIO = 6
"""The distance from the median to the 1st or 99th percentile, in units of that to the farther quartile. It is 3.5 for a
normal distribution, and 9.6 for a log-normal one."""
TAIL_SPREAD_RATIO = 3
"""The same for the distance between the outer 2.5% and 0.5% quantiles, which is 0.9 and 6.3 for those distributions. A
class that lies far from the others makes a tail long, but not spread out."""
MIN_SENTINEL_COUNT, MIN_SENTINEL_FRACTION = 3, 0.001
MIN_SENTINEL_DEVIATIONS = 20
"""A sentinel is this many median absolute deviations from the median of the distinct values."""
MIN_SENTINEL_GAP = 3
"""It is also this many times as far from there as the other values."""

MAX_FREQUENT_CATEGORIES = 16
MIN_FREQUENT_FRACTION = 0.005
COMMON_UNSEEN_FRACTION = 0.05
UNSEEN_DISTANCE_PER_DECADE = 2
UNSEEN_DISTANCE_RANGE = (0.1, 5.0)
"""An unseen category's distance grows each time that such categories are ten times rarer than the common fraction."""
MIN_CONTINUOUS_COLUMNS, MIN_CONTINUOUS_FRACTION = 8, 0.75
MAX_CONTINUOUS_TIE_FRACTION = 0.05
MAX_CHANCE_MATCH_RATE = 0.005
"""If more rows than this equal another row by chance, equality does not identify a sample."""


def fit_table_encoder(table: FeatureTable, schema: Sequence[TableColumn]) -> TableEncoder:
    """`schema` describes each column of `table`, and has no encoders yet."""
    missing_masks = [
        mark_missing(values)
        for column, values in zip(schema, table.columns, strict=True)
        if column.type != ColumnType.IGNORED
    ]
    is_empty = np.all(missing_masks, 0)
    if len(missing_masks) > 1 and not is_empty.all():  # One empty row must not permit missing values in every column.
        table = table[~is_empty]
    columns = list(map(_fit_column, schema, table.columns, strict=True))
    encoder = TableEncoder(columns, TableKind.MIXED)
    used_columns = [values for column, values in zip(columns, table.columns, strict=True) if column.width]
    continuous_count = sum(map(_is_continuous, used_columns))
    if continuous_count >= max(MIN_CONTINUOUS_COLUMNS, MIN_CONTINUOUS_FRACTION * len(used_columns)):
        return replace(encoder, kind=TableKind.CONTINUOUS)
    if _estimate_chance_match_rate(encoder, table) > MAX_CHANCE_MATCH_RATE:
        return replace(encoder, kind=TableKind.DISCRETE)
    return encoder


def _is_continuous(column: Column) -> bool:
    """Whether the column holds fractions, of which none is frequent."""
    if not isinstance(column, np.ndarray):
        return False
    values = column[np.isfinite(column)]
    distinct, counts = np.unique(values, return_counts=True)
    return bool((distinct != np.rint(distinct)).any() and counts.max() <= MAX_CONTINUOUS_TIE_FRACTION * len(values))


def _fit_column(column: TableColumn, values: Column) -> TableColumn:
    if column.type == ColumnType.IGNORED:
        return column
    if column.type == ColumnType.CATEGORICAL:
        return replace(column, category_encoder=_fit_category_encoder(values))
    return replace(column, number_encoder=_fit_number_encoder(column.parse_numbers(values)))


def _fit_number_encoder(values: np.ndarray) -> NumberEncoder:
    """Only a heavy-tailed column is transformed by rank, since that also closes the gaps between classes."""
    allows_missing = bool(np.isnan(values).any())
    values = np.sort(values[np.isfinite(values)])
    sentinels = find_sentinels(values)
    values = values[~np.isin(values, sentinels)]
    if not len(values) or values[0] == values[-1]:
        constant = values[0] if len(values) else 0.0
        knots = constant + np.array([-1, 1]) * (abs(constant) or 1)
        return NumberEncoder(knots, np.array([-1.0, 1.0]), sentinels, allows_missing)

    knots = np.unique(np.quantile(values, KNOT_QUANTILES, method="nearest"))
    if len(knots) < 2:
        knots = values[[0, -1]]
    if has_heavy_tail(values):
        midranks = (values.searchsorted(knots, "left") + values.searchsorted(knots, "right")) / 2
        knot_outputs = np.array([NormalDist().inv_cdf(rank / len(values)) for rank in midranks])
    else:
        knots = knots[[0, -1]]
        fractions = (values.clip(*knots) - knots[0]) / (knots[1] - knots[0])
        knot_outputs = (np.array([0, 1]) - fractions.mean()) / fractions.std()
    return NumberEncoder(knots, knot_outputs, sentinels, allows_missing)


def has_heavy_tail(values: np.ndarray) -> bool:
    """`values` is finite and not empty."""
    levels = np.array([0.75, 0.975, 0.99, 0.995])
    distances = abs(np.quantile(values, [levels, 1 - levels]) - np.median(values))
    quartile_distances, tail_starts, tail_lengths, tail_ends = distances.T
    is_long = tail_lengths > HEAVY_TAIL_RATIO * quartile_distances.max()
    return bool((is_long & (tail_ends - tail_starts > TAIL_SPREAD_RATIO * quartile_distances.max())).any())


def find_sentinels(values: np.ndarray) -> np.ndarray:
    """Return the values that recur, and are far from all others. `values` is finite."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 3:
        return distinct[:0]
    deviations = abs(distinct - np.median(distinct))
    is_recurring = counts >= max(MIN_SENTINEL_COUNT, MIN_SENTINEL_FRACTION * len(values))
    is_candidate = is_recurring & (deviations > MIN_SENTINEL_DEVIATIONS * np.median(deviations))
    return distinct[is_candidate & (deviations > MIN_SENTINEL_GAP * np.quantile(deviations[~is_candidate], 0.999))]


def _fit_category_encoder(column: Column) -> CategoryEncoder:
    digests, codes = digest_categories(column)
    counts: Counter[int] = Counter()
    for digest, count in zip(digests, np.bincount(codes, minlength=len(digests)).tolist(), strict=True):
        counts[digest] += count
    ranked_digests = np.array(sorted(counts, key=lambda digest: (-counts[digest], digest)), np.int64)
    frequent_count = sum(count >= MIN_FREQUENT_FRACTION * len(codes) for count in counts.values())
    frequent_count = min(max(frequent_count, 1), MAX_FREQUENT_CATEGORIES)

    # By the Good-Turing estimate, unseen categories are as frequent in new rows as singletons are in these.
    unseen_fraction = (sum(count == 1 for count in counts.values()) + 1) / len(codes)
    decades = np.log10(COMMON_UNSEEN_FRACTION / unseen_fraction)
    unseen_distance = float(np.clip(UNSEEN_DISTANCE_PER_DECADE * decades, *UNSEEN_DISTANCE_RANGE))
    return CategoryEncoder(ranked_digests[:frequent_count], ranked_digests[frequent_count:], unseen_distance)


def _estimate_chance_match_rate(encoder: TableEncoder, table: FeatureTable) -> float:
    """Return the fraction of rows that equal another, once the most diverse column has been shuffled.

    Shuffling separates the copies of one sample, but keeps about as many chance matches. Values are rounded to the
    resolution at which near-duplicates are found.
    """
    rng = np.random.default_rng(0)
    rounded = np.rint(np.nan_to_num(encoder.encode_features(table)[:, :-1], posinf=0, neginf=0) / (2 * MIN_RADIUS))
    column_hashes = []
    for column_index in np.unique(encoder.column_indices):
        features = rounded[:, encoder.column_indices == column_index].astype(np.int64)
        column_hashes.append(features @ rng.integers(1 << 62, size=features.shape[1]))  # Overflow is intended.
    rng.shuffle(max(column_hashes, key=lambda hashes: len(np.unique(hashes))))
    _, counts = np.unique(np.sum(column_hashes, 0), return_counts=True)
    return float(counts[counts > 1].sum() / len(table))
