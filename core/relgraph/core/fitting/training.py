"""Fitting a model and building a corpus from the training rows, which also scores each of them leave-one-out."""

import math
from dataclasses import dataclass, replace

import numpy as np

from relgraph.core.classes import Classes
from relgraph.core.errors import InputError
from relgraph.core.fitting.memorization import estimate_memorization, fit_vote_weight
from relgraph.core.graph.approximate_cut import compute_approximate_cut, should_approximate_cut
from relgraph.core.graph.graph import RelationGraph
from relgraph.core.graph.maxcut import Cut, compute_max_cut
from relgraph.core.graph.nodes import Nodes
from relgraph.core.graph.tiles import compute_tile_order
from relgraph.core.model.calibration import ScoreCalibration
from relgraph.core.model.model import Model, Settings
from relgraph.core.model.noise import NoiseModel
from relgraph.core.model.projection import Projection
from relgraph.core.model.table_encoder import TableEncoder
from relgraph.core.model.whitening import Whitening
from relgraph.core.numerics import predict_classes, rank_within_class
from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import gather_rows
from relgraph.core.runtime.devices import Device
from relgraph.core.runtime.vectors import normalize_rows_in_parallel
from relgraph.core.scores.columns import ScoreColumns
from relgraph.core.scores.duplicate import find_first_duplicates, find_minority_labels
from relgraph.core.scores.label import LABEL_ERROR_THRESHOLD, VOTE_WEIGHT, scale_classifier_weight
from relgraph.core.scores.outlier import OutlierModel, compute_outlier_scores
from relgraph.core.scores.row_statistics import RowStatistics
from relgraph.core.scoring import compute_scores, compute_training_statistics
from relgraph.core.search.corpus import Corpus
from relgraph.core.search.duplicates import select_representatives
from relgraph.core.search.segment import Segment, SegmentRows, build_segment

MIN_LABELLED_ROWS = 2
REFERENCE_FRACTION = 0.01
"""The fraction of ImageNet that the paper found sufficient."""
MIN_REFERENCE_ROWS = 4000
MIN_REFERENCE_ROWS_PER_CLASS = 20


@dataclass(frozen=True)
class FitResult:
    model: Model
    corpus: Corpus
    scores: ScoreColumns
    """The leave-one-out scores of the training rows, in input order."""
    memorization: float
    """How much the classifier's probabilities have memorized the training labels, from 0 to 1."""
    is_cut_approximate: bool


def fit_model(
    rows: Rows,
    ids: np.ndarray,
    settings: Settings,
    device: Device,
    *,
    encoder: TableEncoder | None = None,
    is_confirmed: np.ndarray | None = None,
    overwrite_probs: bool = False,
) -> FitResult:
    """Labels marked in `is_confirmed` count as correct. `overwrite_probs` lets the corpus reuse `rows.probs`."""
    labelled_count = int(rows.is_labelled.sum())
    if labelled_count < MIN_LABELLED_ROWS:
        raise InputError(f"training data needs at least {MIN_LABELLED_ROWS} labelled rows, but has {labelled_count}")
    # Of a table's equal rows, the first ones are every query's neighbors. A file may be sorted by label.
    order = compute_tile_order(rows, shuffle_ties=encoder is not None)
    nodes = Nodes.from_reordered_rows(rows, order, overwrite_probs=overwrite_probs)

    is_cut_approximate = should_approximate_cut(labelled_count) and not settings.exact
    if is_cut_approximate:
        cut = compute_approximate_cut(nodes[:labelled_count], device, settings.kernel, settings.penalty)
    else:
        cut = compute_max_cut(RelationGraph(nodes[:labelled_count], device), settings.kernel, settings.penalty)

    projection, segment = _fit_projection_and_segment(rows.features, ids, nodes, order, cut, device, encoder)
    if is_confirmed is not None:
        segment = replace(segment, is_confirmed=is_confirmed[order])

    statistics = compute_training_statistics(settings, projection, Corpus([segment], device), rows.features)
    distinct = segment.entry_positions
    distinct_labelled = distinct[distinct < labelled_count]
    outlier_model = OutlierModel.fit(statistics[distinct], rows.class_count, rows.features.shape[1])
    memorization = estimate_memorization(statistics[distinct_labelled])
    vote_weight = VOTE_WEIGHT
    if encoder:  # Memorized probabilities predict the labels best, and must not gain weight by that.
        vote_weight += (1 - memorization.degree) * (fit_vote_weight(statistics[distinct_labelled]) - VOTE_WEIGHT)
    statistics = scale_classifier_weight(statistics, memorization.classifier_weight)
    noise_model = NoiseModel.fit(statistics[distinct_labelled], rows.class_count, memorization.degree, vote_weight)
    outlier_scores = np.sort(compute_outlier_scores(statistics, outlier_model)[distinct])
    calibration = ScoreCalibration(outlier_scores, noise_model, confident_margins=np.empty(0))

    # The reference set excludes label errors, and the final scores need the kernel sums over it: hence two passes.
    is_label_error = _score_training_rows(statistics, outlier_model, calibration, segment)["is_label_error"]
    reference = _select_reference_set(statistics["label"], is_label_error, settings)
    statistics["kernel_sum"] = RelationGraph(nodes, device).sum_subset_edges(
        settings.outlier_kernel, reference, np.ones(len(reference), np.float32), "Scoring outliers", signed=False
    )
    statistics["cut_score"][:labelled_count] = cut.gains / cut.scale
    scores = _score_training_rows(statistics, outlier_model, calibration, segment)

    return FitResult(
        model=Model(settings, projection, outlier_model, noise_model, Classes(rows.class_count), encoder=encoder),
        corpus=Corpus([replace(segment, reference_positions=reference)], device),
        scores=scores[order.argsort()],
        memorization=memorization.degree,
        is_cut_approximate=is_cut_approximate,
    )


def _fit_projection_and_segment(
    features: np.ndarray,
    ids: np.ndarray,
    nodes: Nodes,
    order: np.ndarray,
    cut: Cut,
    device: Device,
    encoder: TableEncoder | None,
) -> tuple[Projection, Segment]:
    """`nodes` are the rows `order` of `features` and `ids`. The segment has no reference set yet."""
    ordered_features = gather_rows(features, order)
    whitening, whitened, groups = Whitening.fit_transform(ordered_features, predict_classes(nodes.probs), encoder)
    norms = normalize_rows_in_parallel(ordered_features)
    del ordered_features
    distinct = np.unique(select_representatives(groups, nodes.labels))
    projection = Projection.fit(whitening, whitened, nodes.probs, distinct)
    segment_rows = SegmentRows.from_nodes(nodes, norms, ids[order], row_numbers=order).with_cut(cut)
    return projection, build_segment(segment_rows, whitened, groups, device=device)


def _score_training_rows(
    statistics: RowStatistics, outlier_model: OutlierModel, calibration: ScoreCalibration, segment: Segment
) -> ScoreColumns:
    """Compute the scores, then apply what is known only of training rows: duplicate groups and confirmed labels."""
    scores = compute_scores(statistics, outlier_model, calibration, alpha=0)
    label_scores, suggested_labels = scores["label_score"], scores["suggested_label"]

    minority = find_minority_labels(segment.row_entries, segment.nodes.labels, label_scores)
    is_newly_flagged = ~scores["is_label_error"][minority.rows]
    suggested_labels[minority.rows[is_newly_flagged]] = minority.majority_labels[is_newly_flagged]
    label_scores[minority.rows] = np.maximum(label_scores[minority.rows], minority.error_probabilities)

    confirmed = np.flatnonzero(segment.is_confirmed[: segment.labelled_count])
    label_scores[confirmed] = 0
    suggested_labels[confirmed] = segment.nodes.labels[confirmed]
    scores["is_label_error"] = label_scores > LABEL_ERROR_THRESHOLD
    scores["duplicate_of"] = find_first_duplicates(segment.row_entries, segment.row_numbers)
    return scores


def _select_reference_set(classes: np.ndarray, is_label_error: np.ndarray, settings: Settings) -> np.ndarray:
    if settings.keep_flagged or is_label_error.all():
        eligible = np.arange(len(classes))
    else:
        eligible = np.flatnonzero(~is_label_error)
    return eligible[sample_reference_set(classes[eligible], get_reference_size(settings, len(classes)))]


def get_reference_size(settings: Settings, row_count: int) -> int:
    return settings.reference_size or max(MIN_REFERENCE_ROWS, math.ceil(row_count * REFERENCE_FRACTION))


def sample_reference_set(classes: np.ndarray, size: int) -> np.ndarray:
    """Return `size` ascending indices: a minimum from each class first, and the rest in proportion to class size."""
    ranks, class_sizes = rank_within_class(np.random.default_rng(0).random(len(classes)), classes)
    is_guaranteed = ranks < MIN_REFERENCE_ROWS_PER_CLASS
    priorities = np.where(is_guaranteed, ranks - MIN_REFERENCE_ROWS_PER_CLASS, ranks / class_sizes)
    return np.sort(priorities.argsort(kind="stable")[:size])
