"""The scoring pipeline: validate, project, search and sum, compute row statistics, compute scores.

This is the only module that combines the model with the corpus. `score_rows` is the entry point.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from relgraph.core.classes import UNLABELLED
from relgraph.core.drift.deduplication import compute_sketches
from relgraph.core.drift.observations import Observations, Traffic, create_observations
from relgraph.core.graph.nodes import Nodes
from relgraph.core.model.calibration import ScoreCalibration
from relgraph.core.model.model import Model, Settings
from relgraph.core.model.projection import Projection, write_residuals
from relgraph.core.model.whitening import Whitening
from relgraph.core.numerics import predict_classes
from relgraph.core.rows import FIRST_INVALID_STATUS, Rows, Status, validate_rows
from relgraph.core.runtime.arrays import allocate_records, compute_in_blocks, select_rows, split_into_blocks
from relgraph.core.runtime.ranks import iter_claimed_steps, reduce_sum
from relgraph.core.runtime.threads import get_thread_count
from relgraph.core.scores import label, outlier
from relgraph.core.scores.columns import SCORE_DTYPE, ScoreColumns, fill_invalid_rows
from relgraph.core.scores.duplicate import NO_DUPLICATE
from relgraph.core.scores.ood_examples import OodExampleModel
from relgraph.core.scores.row_statistics import ROW_STATISTICS_DTYPE, RowStatistics
from relgraph.core.search.corpus import ConflictEdges, Corpus
from relgraph.core.search.neighbors import Neighbors

MIN_CPU_BLOCK_ROWS = 16
"""A smaller block does not repay the cost of waking a thread."""
MIN_GPU_BLOCK_ROWS = 256
MAX_BLOCK_ROWS = 1024
MAX_GPU_THREADS = 12
"""With a GPU, most of a row's time is spent on the host. Each thread holds one block's temporaries on the GPU."""


class ScoredBatch(Struct, frozen=True):
    """Every array has one element per row."""

    scores: ScoreColumns
    conflicts: ConflictEdges | None
    """None unless they were requested."""
    observations: Observations
    sketches: np.ndarray
    features: np.ndarray
    """These three are the input of drift detection. The features are encoded, and missing values have been imputed."""
    is_observable: np.ndarray
    """The rows that drift detection takes: the valid ones, except for a table's duplicates of training rows.

    Calibration excludes those too, so a source that often sends them would otherwise differ from its baseline.
    """

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return select_rows(self, index)

    def to_traffic(self, first_row_number: int = 0, ids: Sequence[str] = ()) -> Traffic:
        row_numbers = np.arange(first_row_number, first_row_number + len(self.scores))
        statuses = self.scores["status"].astype(np.int64)
        return Traffic(statuses, self.is_observable, self.observations, self.sketches, self.features, row_numbers, ids)

    @property
    def is_valid(self) -> np.ndarray:
        return self.scores["status"] < FIRST_INVALID_STATUS


class _QueryContext(NamedTuple):
    """The part of a model that row statistics depend on. The rest is fitted on those statistics."""

    settings: Settings
    projection: Projection
    ood_example_model: OodExampleModel | None
    corpus: Corpus


class _QueryResult(NamedTuple):
    statistics: RowStatistics
    sketches: np.ndarray
    conflicts: ConflictEdges | None


def score_rows(
    model: Model, corpus: Corpus, calibration: ScoreCalibration, rows: Rows, conflict_count: int, alpha: float
) -> ScoredBatch:
    """Score rows from `Model.encode_rows`. An invalid row fails closed, and does not affect the other rows."""
    statuses = validate_rows(rows)
    is_all_ok = statuses.max(initial=0) <= Status.OK
    valid_rows = rows if is_all_ok else _replace_invalid_rows(rows, statuses)

    statistics, sketches, conflicts = _query_rows(model, corpus, valid_rows, conflict_count)
    scores = compute_scores(statistics, model.outlier_model, calibration, alpha)
    observations = create_observations(statistics, scores, calibration.confident_margins)

    if not is_all_ok:
        is_invalid = statuses >= FIRST_INVALID_STATUS
        scores["status"] = np.maximum(statuses, scores["status"])
        fill_invalid_rows(scores, is_invalid)
        if conflicts:
            conflicts.weights[is_invalid] = 0
    is_observable = statuses < FIRST_INVALID_STATUS
    if model.encoder:
        is_observable &= scores["duplicate_of"] == NO_DUPLICATE
    return ScoredBatch(scores, conflicts, observations, sketches, rows.features, is_observable)


def _query_block(
    context: _QueryContext, rows: Rows, conflict_count: int | None, self_positions: np.ndarray | None = None
) -> _QueryResult:
    """Compute the statistics of one block of valid rows. With `conflict_count=None`, cut scores are skipped too."""
    settings, projection, ood_example_model, corpus = context
    whitening, device = projection.whitening, corpus.device
    statistics = allocate_records(len(rows), ROW_STATISTICS_DTYPE)
    nodes = Nodes.from_rows(rows)
    label.write_predictions(statistics, nodes.probs, rows.labels)
    nodes = Nodes(nodes.features, nodes.probs, statistics["label"].copy())
    # Edges to all training rows are the most expensive step. Unlabelled rows need them only for conflicts.
    needs_edges = statistics["is_labelled"] if conflict_count == 0 else np.full(len(rows), conflict_count is not None)
    (edge_rows,) = needs_edges.nonzero()

    # Project, search and sum on the device. The host waits only once, for the download.
    with device.activate():
        device_nodes = nodes.to_device(device)
        projected = projection.project_rows(device.upload(rows.features), device_nodes.probs, device)
        hits = corpus.search_index(projected.whitened)
        kernel_sums = corpus.sum_reference_kernel(device_nodes, settings.outlier_kernel)
        edge_sums = []
        if len(edge_rows):
            edge_nodes = device_nodes if len(edge_rows) == len(rows) else device_nodes[device.upload(edge_rows)]
            edge_sums = corpus.sum_labelled_edges(edge_nodes, settings.kernel, conflict_count or 0)
        projected, hits, kernel_sums, edge_sums = device.download((projected, hits, kernel_sums, edge_sums))

    # Reduce the results to row statistics on the host.
    neighbors = corpus.resolve_neighbors(hits, projected.whitened, whitening.duplicate_radius, self_positions)
    statistics["nearest_neighbor"] = neighbors.positions[:, 0]
    statistics["duplicate_of"] = _resolve_duplicates(rows.features, neighbors, whitening, corpus)
    label.write_margins(statistics, nodes.probs, neighbors.cosines, neighbors.labels)

    geometry = projection.compute_class_geometry(rows.features, nodes.probs, projected)
    standardized_distances = corpus.compute_cosine_distances(
        rows.features,
        neighbors.positions,
        outlier.STANDARDIZED_NEIGHBOR_COUNT,
        projection.origin,
        whitening.scaler.factors,
    )
    outlier.write_outlier_signals(statistics, geometry, neighbors.cosines, standardized_distances)
    if ood_example_model:
        statistics["ood_score_offset"] = ood_example_model.compute_score_offsets(projected.whitened)
    write_residuals(statistics, projected.whitened, projected.explained)

    statistics["kernel_sum"] = kernel_sums
    statistics["cut_score"] = np.nan
    conflicts = None
    if edge_sums:
        cut_scores, conflicts = corpus.merge_edge_sums(edge_sums)
        statistics["cut_score"][edge_rows] = np.where(statistics["is_labelled"][edge_rows], cut_scores, np.nan)
    return _QueryResult(statistics, compute_sketches(projected.whitened), conflicts if conflict_count else None)


def compute_scores(
    statistics: RowStatistics, outlier_model: outlier.OutlierModel, calibration: ScoreCalibration, alpha: float
) -> ScoreColumns:
    """Compute the result columns, by the same rules for training rows and new rows."""
    scores = allocate_records(len(statistics), SCORE_DTYPE)
    noise_model, error_model = calibration.noise_model, calibration.error_model

    outlier_scores = outlier.compute_outlier_scores(statistics, outlier_model)
    p_values = outlier.compute_p_values(outlier_scores, calibration.outlier_scores)
    scores["outlier_score"] = outlier_scores
    scores["outlier_p"] = p_values
    scores["is_outlier"] = p_values <= alpha
    scores["error_score"] = error_model.compute_scores(statistics, outlier_scores) if error_model else np.nan

    # No class fits an OOD row, and the neighbors cannot support a class that has almost no training rows.
    has_min_support = noise_model.has_min_support[statistics["label"]]
    is_checkable = has_min_support & (outlier_scores <= calibration.ood_threshold)
    label_scores, scores["suggested_label"] = label.compute_label_scores(
        label.apply_vote_weight(statistics, noise_model.vote_weight),
        is_checkable,
        noise_model.confusion,
        noise_model.logit_offset,
    )
    scores["label_score"] = label_scores
    scores["is_label_error"] = (label_scores > label.LABEL_ERROR_THRESHOLD) & (p_values > alpha)

    scores["relation_outlier"] = outlier.compute_relation_outlier(statistics["kernel_sum"])
    scores["cut_score"] = statistics["cut_score"]
    scores["duplicate_of"] = statistics["duplicate_of"]
    is_supported = (statistics["kernel_sum"] > 0) & (has_min_support | ~statistics["is_labelled"])
    scores["status"] = np.where(is_supported, Status.OK.value, Status.LOW_SUPPORT.value)
    return scores


def compute_row_statistics(model: Model, corpus: Corpus, rows: Rows) -> RowStatistics:
    """Compute the statistics of valid new rows, without their cut scores."""
    return _query_rows(model, corpus, rows, conflict_count=None).statistics


def find_conflicts(model: Model, corpus: Corpus, rows: Rows, conflict_count: int) -> ConflictEdges | None:
    """Return the conflicts of valid rows, or None if there are no rows or `conflict_count` is 0."""
    return _query_rows(model, corpus, rows, conflict_count).conflicts


def compute_training_statistics(
    settings: Settings, projection: Projection, corpus: Corpus, features: np.ndarray
) -> RowStatistics:
    """Compute the leave-one-out statistics of a single-segment corpus, distributed among the ranks.

    `features` holds the original features, indexed by row number.
    """
    context = _QueryContext(settings, projection, None, corpus)
    (segment,) = corpus.segments

    def query_block(positions: np.ndarray) -> _QueryResult:
        nodes = segment.nodes
        rows = Rows(features[segment.row_numbers[positions]], nodes.probs[positions], nodes.labels[positions])
        return _query_block(context, rows, None, self_positions=positions)

    blocks = split_into_blocks(len(segment), MAX_BLOCK_ROWS)  # Every rank must use the same blocks.
    thread_count = min(_choose_thread_count(corpus), len(blocks))
    claimed_blocks = iter_claimed_steps(blocks, "Searching neighbors")
    return reduce_sum(compute_in_blocks(query_block, np.arange(len(segment)), claimed_blocks, thread_count).statistics)


def _query_rows(model: Model, corpus: Corpus, rows: Rows, conflict_count: int | None) -> _QueryResult:
    context = _QueryContext(model.settings, model.projection, model.ood_example_model, corpus)
    if len(rows) < 2 * MIN_CPU_BLOCK_ROWS:
        return _query_block(context, rows, conflict_count)
    thread_count = _choose_thread_count(corpus)
    min_block_size = MIN_CPU_BLOCK_ROWS if corpus.device.is_cpu else MIN_GPU_BLOCK_ROWS
    blocks = split_into_blocks(len(rows), min(max(min_block_size, -(-len(rows) // thread_count)), MAX_BLOCK_ROWS))
    # Rows of one predicted class read the same tiles and inverted lists, which then stay in cache.
    order = predict_classes(rows.probs).argsort(kind="stable")
    return compute_in_blocks(
        lambda indices: _query_block(context, rows[indices], conflict_count),
        order,
        blocks,
        min(thread_count, len(blocks)),
    )


def _choose_thread_count(corpus: Corpus) -> int:
    return get_thread_count() if corpus.device.is_cpu else min(get_thread_count(), MAX_GPU_THREADS)


def _replace_invalid_rows(rows: Rows, statuses: np.ndarray) -> Rows:
    """Replace invalid rows with placeholder values that are safe to score, and remove unknown labels."""
    is_valid = (statuses < FIRST_INVALID_STATUS)[:, None]
    return Rows(
        features=np.where(is_valid, rows.features, 1),
        probs=np.where(is_valid, rows.probs, 1 / rows.class_count),
        labels=np.where(statuses == Status.OK, rows.labels, UNLABELLED),
    )


def _resolve_duplicates(features: np.ndarray, neighbors: Neighbors, whitening: Whitening, corpus: Corpus) -> np.ndarray:
    """Return (n,) `duplicate_of`, after comparing the duplicate candidates feature by feature."""
    duplicate_of = neighbors.duplicate_of
    for candidates in neighbors.duplicate_candidates:
        rows = np.flatnonzero((duplicate_of < 0) & (candidates >= 0))
        matches = rows[whitening.match_duplicates(features[rows], corpus.get_features(candidates[rows]))]
        duplicate_of[matches] = candidates[matches]
    return duplicate_of
