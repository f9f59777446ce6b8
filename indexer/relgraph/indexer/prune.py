"""Finding the common structure of several sources, and the rows that deviate from it."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from relgraph.core.classes import UNLABELLED
from relgraph.core.errors import InputError
from relgraph.core.pruning.densities import Densities, SamplingNoise, estimate_sampling_noise
from relgraph.core.pruning.greedy import RemovalCurve, remove_greedily
from relgraph.core.pruning.methods import DensityEstimator, SourceComparison, compare_jointly, compare_locally
from relgraph.core.rows import get_invalid_row_limit
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.encoding import encode_training_data, impute_training_data
from relgraph.indexer.prune_result import (
    Label,
    LabelConflict,
    PrunedSource,
    PruneResult,
    PruneStatus,
    RemovalGroup,
    RemovalReason,
)

MIN_SOURCE_ROWS = 10
"""No test can distinguish a smaller source from sampling noise."""
MAX_SOURCES = 100
"""Every pair of sources is compared, and every source votes at every row."""
MAX_TABLE_SIZE = 50_000_000
"""Sources x labels x labels, the size of the dense contingency tables."""
MAX_REMOVED_FRACTION = 0.5
"""Unless `share` is larger. A minority of the rows could hardly be called the common structure."""
MIN_RENYI_ORDER, MAX_RENYI_ORDER = 0.1, 10
"""Outside this range, powers of small probabilities lose precision."""


@dataclass(frozen=True)
class PruneSettings:
    method: Literal["local", "joint"] = "local"
    """`local` removes labels that other sources contradict. `joint` also removes source-specific clusters."""
    estimator: DensityEstimator = "histogram"
    """The density estimator of the joint method."""
    order: float = 1.0
    """The order of the Renyi divergence. 1 is the Kullback-Leibler divergence."""
    divergence: float | None = None
    """Stop at this global divergence instead of at the change point."""
    share: float | None = None
    """Stop after removing this fraction of the compared rows instead of at the change point."""

    def __post_init__(self) -> None:
        if self.method not in ("local", "joint"):
            raise InputError(f"method must be local or joint, but is {self.method!r}")
        if self.estimator not in ("histogram", "kernel"):
            raise InputError(f"estimator must be histogram or kernel, but is {self.estimator!r}")
        if self.estimator == "kernel" and self.method == "local":
            raise InputError("estimator 'kernel' needs the joint method, since method 'local' estimates no densities")
        if not MIN_RENYI_ORDER <= self.order <= MAX_RENYI_ORDER:
            raise InputError(f"order must be from {MIN_RENYI_ORDER} to {MAX_RENYI_ORDER}, but is {self.order}")
        if self.divergence is not None and self.share is not None:
            raise InputError(f"give either divergence ({self.divergence}) or share ({self.share}), not both")
        if self.divergence is not None and not 0 <= self.divergence < np.inf:
            raise InputError(f"divergence must be finite and at least 0, but is {self.divergence}")
        if self.share is not None and not 0 <= self.share < 1:
            raise InputError(f"share must be at least 0 and below 1, but is {self.share}")


DEFAULT_SETTINGS = PruneSettings()


def prune(dataset: Dataset, settings: PruneSettings = DEFAULT_SETTINGS) -> PruneResult:
    """Compare the sources and remove rows greedily. The features are encoded as in `audit` and `index`.

    Invalid rows, unlabelled rows and small sources are kept without being compared.
    """
    dataset = encode_pruning_data(dataset)
    statuses, notes = _assign_statuses(dataset)
    is_compared = statuses == PruneStatus.OK
    compared = dataset if is_compared.all() else dataset[is_compared]
    source_names, sources = _encode_sources(compared)
    class_indices, labels = np.unique(compared.labels, return_inverse=True)
    class_labels = dataset.classes.labels[class_indices].tolist()
    _check_table_size(len(source_names), len(class_indices))

    rng = np.random.default_rng(0)
    if settings.method == "local":
        comparison = compare_locally(compared.features, labels, sources, rng)
    else:
        comparison = compare_jointly(compared.features, labels, sources, settings.estimator, rng)
    max_removed_count = round(len(compared) * max(MAX_REMOVED_FRACTION, settings.share or 0))
    curve = remove_greedily(Densities(comparison.binning, settings.order), comparison.candidates, max_removed_count)
    noise = estimate_sampling_noise(comparison.binning, settings.order, rng)
    removed_count, stop_reason = _choose_stopping_point(settings, curve, noise, len(compared), max_removed_count)
    removed_indices = curve.row_indices[:removed_count]

    densities = Densities(comparison.binning, settings.order)
    pairwise_before = densities.pairwise_divergences
    densities.remove_rows(removed_indices)

    removal_ranks = np.zeros(len(compared), np.int64)
    removal_ranks[removed_indices] = np.arange(1, removed_count + 1)
    in_conflict = np.zeros(len(compared), bool)
    for disagreement in comparison.disagreements:
        in_conflict[disagreement.row_indices] = not disagreement.has_majority
    consensus = np.full(len(compared), UNLABELLED)
    if comparison.consensus is not None:
        consensus = class_indices[comparison.consensus]
    # A one-dimensional projection gets a second axis of zeros.
    points = np.pad(comparison.rows.points[:, :2], ((0, 0), (0, 1)))[:, :2]

    return PruneResult(
        statuses=statuses,
        removal_rank=_expand_rows(removal_ranks, is_compared, 0),
        consensus=_expand_rows(consensus, is_compared, UNLABELLED),
        in_conflict=_expand_rows(in_conflict, is_compared, False),
        in_own_cluster=_expand_rows(comparison.in_own_cluster, is_compared, False),
        source_indices=_expand_rows(sources, is_compared, -1),
        points=_expand_rows(points, is_compared, np.nan),
        sources=_summarize_sources(comparison, removed_indices, source_names, class_labels),
        conflicts=_list_conflicts(comparison, source_names, class_labels),
        pairwise_before=pairwise_before,
        pairwise_after=densities.pairwise_divergences,
        curve_removed_counts=curve.removed_counts,
        curve_divergences=curve.divergences,
        noise_bound=noise.upper_bound if settings.method == "joint" else None,
        method=settings.method,
        order=settings.order,
        stop_reason=stop_reason,
        notes=notes,
    )


def encode_pruning_data(dataset: Dataset) -> Dataset:
    dataset, _ = impute_training_data(encode_training_data(dataset))
    # Euclidean distances do not need a table's constant feature.
    return replace(dataset, features=dataset.features[:, :-1]) if dataset.encoder else dataset


def _encode_sources(dataset: Dataset) -> tuple[list[str], np.ndarray]:
    """Return the sorted source names, and (n,) each row's index among them."""
    if dataset.sources is None:
        raise InputError("pruning compares sources, but the data has no sources column")
    source_names = sorted(set(dataset.sources))
    index_by_name = {name: index for index, name in enumerate(source_names)}
    return source_names, np.array([index_by_name[name] for name in dataset.sources], np.int64)


def _assign_statuses(dataset: Dataset) -> tuple[np.ndarray, list[str]]:
    """Validate the imputed data. Returns (n,) each row's `PruneStatus`, and warnings about the rows not compared."""
    source_names, sources = _encode_sources(dataset)
    is_valid = _validate_features(dataset.features)
    _check_labels(dataset)
    if len(source_names) == 1:
        raise InputError(f"pruning compares two or more sources, but every row comes from {source_names[0]!r}")
    _check_table_size(len(source_names), class_count=1)

    is_labelled = dataset.labels != UNLABELLED
    source_sizes = np.bincount(sources[is_valid & is_labelled], minlength=len(source_names))
    is_large = source_sizes >= MIN_SOURCE_ROWS
    small_sources = ", ".join(
        f"{source_names[source]!r} has {source_sizes[source]}" for source in np.flatnonzero(~is_large)
    )
    if is_large.sum() < 2:
        raise InputError(
            f"pruning needs two sources with at least {MIN_SOURCE_ROWS} valid labelled rows, but {small_sources}"
        )

    statuses = np.select(
        [~is_valid, ~is_labelled, ~is_large[sources]],
        [PruneStatus.NON_FINITE_FEATURES, PruneStatus.UNLABELLED, PruneStatus.SMALL_SOURCE],
        default=PruneStatus.OK,
    )
    notes = []
    if small_sources:
        notes.append(
            f"A source needs {MIN_SOURCE_ROWS} valid labelled rows to be compared, but {small_sources}. "
            "Those rows are kept."
        )
    for status, description in (
        (PruneStatus.UNLABELLED, "without a label"),
        (PruneStatus.NON_FINITE_FEATURES, "with non-finite features"),
    ):
        if row_count := np.count_nonzero(statuses == status):
            notes.append(f"Rows {description} are kept and not compared: {row_count:,} of {len(dataset):,}.")
    return statuses, notes


def _validate_features(features: np.ndarray) -> np.ndarray:
    """Return (n,) whether each row is finite. Raises if more rows are invalid than `audit` and `index` accept.

    Unlike scoring, pruning standardizes the columns and uses no cosines, so all-zero and very large rows are valid.
    """
    is_valid = np.isfinite(features).all(1)
    invalid_count = np.count_nonzero(~is_valid)
    max_invalid_count = int(get_invalid_row_limit(len(features)))
    if invalid_count > max_invalid_count:
        row = is_valid.argmin()
        column = np.isfinite(features[row]).argmin()
        raise InputError(
            f"features, row {row}, column {column}: {features[row, column]} is not a finite number "
            f"({invalid_count:,} rows are invalid in total, and the limit is {max_invalid_count:,}); "
            "correct or remove those rows"
        )
    first_valid_row = features[np.flatnonzero(is_valid)[:1]]
    if (features == first_valid_row).all(1)[is_valid].all():
        raise InputError("every row has the same features, so the sources cannot be compared")
    return is_valid


def _check_labels(dataset: Dataset) -> None:
    is_unknown = dataset.labels >= dataset.classes.count
    if is_unknown.any():
        raise InputError(f"labels, row {is_unknown.argmax()}: not one of the {dataset.classes.count} classes")
    if (dataset.labels == UNLABELLED).all():
        raise InputError("pruning compares labels, but no row has one")


def _check_table_size(source_count: int, class_count: int) -> None:
    if source_count > MAX_SOURCES:
        raise InputError(
            f"there are {source_count:,} sources, but pruning supports at most {MAX_SOURCES}; merge some of them"
        )
    if source_count * class_count**2 > MAX_TABLE_SIZE:
        max_class_count = int(np.sqrt(MAX_TABLE_SIZE / source_count))
        raise InputError(
            f"there are {class_count:,} distinct labels, but with {source_count} sources pruning supports at most "
            f"{max_class_count:,}"
        )


def _choose_stopping_point(
    settings: PruneSettings, curve: RemovalCurve, noise: SamplingNoise, row_count: int, max_removed_count: int
) -> tuple[int, str]:
    """Return the number of rows to remove, and the reason for stopping there."""
    if settings.method == "joint" and curve.divergences[0] <= noise.upper_bound:
        return 0, "the sources differ only by sampling noise"
    # The local method has tested each group instead: among many classes, the global noise would mask one error.
    if settings.method == "local" and not len(curve.row_indices):
        return 0, "no majority of sources contradicts any labels beyond sampling noise"

    if settings.share is not None:
        requested_count = round(settings.share * row_count)
        if requested_count > len(curve.row_indices):
            return len(curve.row_indices), "nothing more could be removed, short of the share asked for"
        return requested_count, "the share asked for was reached"
    if settings.divergence is not None:
        removed_count = curve.find_divergence(settings.divergence)
        if curve.divergences.min() > settings.divergence:
            return removed_count, "nothing more could be removed, short of the divergence asked for"
        return removed_count, "the divergence asked for was reached"

    change_point = curve.find_change_point(noise.upper_bound, max_removed_count)
    noise_point = curve.find_divergence(noise.mean)
    if settings.method == "joint" and noise_point < change_point:
        return noise_point, "the sources came to differ only by sampling noise"
    return change_point, "the divergence curve flattened"


def _expand_rows(values: np.ndarray, is_compared: np.ndarray, fill_value: float) -> np.ndarray:
    """Expand values of the compared rows to all rows of the dataset."""
    expanded = np.full((len(is_compared), *values.shape[1:]), fill_value, values.dtype)
    expanded[is_compared] = values
    return expanded


def _summarize_sources(
    comparison: SourceComparison, removed_indices: np.ndarray, source_names: list[str], class_labels: list[Label]
) -> list[PrunedSource]:
    rows = comparison.rows

    def get_group_key(row: int) -> tuple[RemovalReason, Label, Label | None]:
        label = class_labels[rows.labels[row]]
        if comparison.consensus is not None:
            return "contradicted", label, class_labels[comparison.consensus[row]]
        return "own cluster" if comparison.in_own_cluster[row] else "surplus", label, None

    summaries = []
    for source, name in enumerate(source_names):
        is_in_source = rows.sources == source
        group_sizes = Counter(map(get_group_key, removed_indices[is_in_source[removed_indices]]))
        summary = PrunedSource(
            name=name,
            rows=int(is_in_source.sum()),
            removed=group_sizes.total(),
            in_own_clusters=int(comparison.in_own_cluster[is_in_source].sum()),
            removals=[RemovalGroup(*key, size) for key, size in group_sizes.most_common()],
        )
        summaries.append(summary)
    return summaries


def _list_conflicts(
    comparison: SourceComparison, source_names: list[str], class_labels: list[Label]
) -> list[LabelConflict]:
    return [
        LabelConflict(
            source=source_names[disagreement.source],
            label=class_labels[disagreement.label],
            opponents=[source_names[source] for source in disagreement.disagreeing_sources],
            their_label=class_labels[disagreement.consensus],
            rows=len(disagreement.row_indices),
        )
        for disagreement in comparison.disagreements
        if not disagreement.has_majority
    ]
