"""Calibrating a model on rows that the classifier was not trained on, and rejecting rows that are unsuitable."""

from collections import Counter
from dataclasses import replace

import numpy as np

from relgraph.core.drift.baseline import MIN_BASELINE_ROWS, Baseline, DriftContext
from relgraph.core.drift.columns import ColumnProfile
from relgraph.core.drift.observations import create_observations
from relgraph.core.errors import InputError
from relgraph.core.fitting.memorization import fit_vote_weight
from relgraph.core.model.calibration import Calibration, CalibrationSet, ScoreCalibration
from relgraph.core.model.model import Model
from relgraph.core.model.noise import NoiseModel, compute_confident_margins, estimate_noise_rate
from relgraph.core.model.table_encoder import TableKind
from relgraph.core.numerics import predict_classes
from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.core.runtime.progress import track_progress
from relgraph.core.scores.duplicate import NO_DUPLICATE
from relgraph.core.scores.error import ErrorModel
from relgraph.core.scores.label import apply_vote_weight
from relgraph.core.scores.outlier import STANDARDIZED_KNN, compute_outlier_scores
from relgraph.core.scores.row_statistics import RowStatistics
from relgraph.core.scoring import compute_row_statistics, compute_scores
from relgraph.core.search.corpus import Corpus
from relgraph.core.search.duplicates import MIN_RADIUS, group_duplicates, select_representatives

CALIBRATION_METHOD = "faiss/2"
"""Increment this with any change to a formula or constant that calibration depends on. Stores then recalibrate."""
MAX_LEAKED_FRACTION = 0.5
MIN_EXPECTED_NOVEL_ROWS = 30
"""If even unseen rows nearly all equal a training row, a leak cannot be detected, and hardly matters."""
TRAINING_SAMPLE_ROWS = 1000
MAX_NORM_RATIO = 1.5
MAX_NOISE_OFFSET_ROWS = 10_000
LABEL_SAMPLING_SHARPNESS = 4
"""Probabilities that were fitted to noisy labels overstate the uncertainty about the true class."""


def calibrate_model(
    model: Model,
    corpus: Corpus,
    calibration_set: CalibrationSet,
    statistics: RowStatistics | None = None,
    noise_model: NoiseModel | None = None,
    previous: Calibration | None = None,
) -> Calibration:
    """Pass the calibration rows' `statistics`, or the `noise_model` for new rows, if they are already known.

    After an update, the `previous` column profile is kept, because the sources' drift state depends on it. If the
    calibration set is unchanged, so are the shift thresholds, which are slow to simulate and barely change.
    """
    rows = calibration_set.rows
    if statistics is None:
        statistics = compute_row_statistics(model, corpus, rows)
    # The outlier model is not refitted: fitting it to these rows would make the p-values too small.
    outlier_scores = compute_outlier_scores(statistics, model.outlier_model)
    is_labelled = statistics["is_labelled"]
    error_model = None
    if is_labelled.sum() >= MIN_BASELINE_ROWS:
        error_model = ErrorModel.fit(statistics[is_labelled], outlier_scores[is_labelled])
    score_calibration = ScoreCalibration(
        outlier_scores=np.sort(outlier_scores),
        noise_model=noise_model or _fit_noise_model_for_new_rows(model, corpus, rows, statistics),
        confident_margins=compute_confident_margins(statistics, rows.class_count),
        error_model=error_model,
    )

    scores = compute_scores(statistics, model.outlier_model, score_calibration, alpha=0)
    observations = create_observations(statistics, scores, score_calibration.confident_margins)
    whitening = model.projection.whitening
    if previous:
        profile = previous.column_profile
    else:
        training_range = whitening.scaler.low, whitening.scaler.high
        profile = ColumnProfile.fit(rows.features, statistics["predicted_class"], rows.class_count, *training_range)
    context = DriftContext(whitening.duplicate_radius, profile, error_model, calibration_set.false_alarm_rows)
    reusable = previous if previous and previous.calibration_set is calibration_set else None
    baseline, source_baselines = _fit_baselines(context, calibration_set, observations, reusable)
    return Calibration(calibration_set, CALIBRATION_METHOD, score_calibration, profile, baseline, source_baselines)


def _fit_baselines(
    context: DriftContext, calibration_set: CalibrationSet, observations: np.ndarray, previous: Calibration | None
) -> tuple[Baseline, dict[str, Baseline]]:
    """Return the default baseline, and one for each source that has enough rows or had one before."""

    def fit_baseline(index: np.ndarray | slice, default: Baseline | None, earlier: Baseline | None) -> Baseline:
        column_sums = context.column_profile.sum_columns(calibration_set.rows.features[index], observations[index])
        return Baseline.fit(context, observations[index], column_sums, default, earlier)

    default = fit_baseline(slice(None), None, previous.baseline if previous else None)
    source_baselines = dict(previous.source_baselines) if previous else {}
    row_counts = Counter(calibration_set.sources)
    sources = sorted(source for source, count in row_counts.items() if source and count >= MIN_BASELINE_ROWS)
    for source in track_progress(sources, "Fitting source baselines"):
        source_baselines[source] = fit_baseline(
            calibration_set.sources == source, default, source_baselines.get(source)
        )
    return default, source_baselines


def _fit_noise_model_for_new_rows(model: Model, corpus: Corpus, rows: Rows, statistics: RowStatistics) -> NoiseModel:
    """New labels are assumed to be as noisy as the training labels or the calibration labels, whichever are noisier.

    The classifier has not seen new rows, so their logit offset must be fitted on the calibration rows. If those have
    cleaner labels, as a reviewed test set does, wrong labels are injected to reach the rate. If they have no labels,
    labels are sampled from the probabilities.
    """
    is_labelled = statistics["is_labelled"]
    vote_weight = model.noise_model.vote_weight
    if is_labelled.sum() >= MIN_BASELINE_ROWS:
        rows = rows[is_labelled]
        if model.encoder:
            vote_weight = fit_vote_weight(statistics[is_labelled])
        calibration_rate, standard_error = estimate_noise_rate(apply_vote_weight(statistics[is_labelled], vote_weight))
    else:
        gumbel_noise = np.random.default_rng(0).gumbel(size=rows.probs.shape)
        rows = replace(rows, labels=(LABEL_SAMPLING_SHARPNESS * np.log(rows.probs + 1e-12) + gumbel_noise).argmax(1))
        calibration_rate = standard_error = 0
    rows = rows[np.sort(np.random.default_rng(0).permutation(len(rows))[:MAX_NOISE_OFFSET_ROWS])]

    # Hard rows can only inflate the calibration rows' rate, so its lower bound is used.
    rate = max(calibration_rate - standard_error, model.noise_model.rate)
    injected_fraction = max(rate - calibration_rate, 0) / (1 - calibration_rate)
    mislabelled_rows = replace(rows, labels=model.noise_model.confusion.sample_wrong_labels(rows.labels))
    mixture = compute_row_statistics(model, corpus, concatenate_rows([rows, mislabelled_rows]))
    sample_weights = np.repeat([1 - injected_fraction, injected_fraction], len(rows))
    return replace(model.noise_model, rate=rate, vote_weight=vote_weight).fit_offset(mixture, sample_weights)


def select_calibration_rows(model: Model, corpus: Corpus, rows: Rows) -> tuple[np.ndarray, RowStatistics]:
    """Return the indices of the usable rows, and the statistics of all rows. Raises if the p-values would be invalid.

    Near-duplicates of training rows are excluded, and each near-duplicate group among the rest counts once.
    """
    statistics = compute_row_statistics(model, corpus, rows)
    unseen = np.flatnonzero(statistics["duplicate_of"] == NO_DUPLICATE)
    leaked_count = len(rows) - len(unseen)
    if model.encoder and model.encoder.kind == TableKind.DISCRETE:
        leaked_count = _estimate_leaked_count(model, corpus, rows)
    if leaked_count > MAX_LEAKED_FRACTION * len(rows):
        raise InputError(
            f"{leaked_count:,} of the {len(rows):,} calibration rows are training rows, or near-duplicates of them. "
            "Calibrate on rows that the model never trained on, or clean traffic will be rejected far too often"
        )
    groups = model.projection.whitening.group_duplicates(rows.features[unseen])
    selected = unseen[np.unique(select_representatives(groups, rows.labels[unseen]))]
    if len(selected) < MIN_BASELINE_ROWS:
        excluded = f", not counting {len(rows) - len(selected):,} near-duplicates" if len(selected) < len(rows) else ""
        raise InputError(
            f"calibration needs at least {MIN_BASELINE_ROWS} unseen rows, but has {len(selected)}{excluded}"
        )
    _check_same_model(model, corpus, rows.features[selected], statistics[selected])
    return selected, statistics


def _estimate_leaked_count(model: Model, corpus: Corpus, rows: Rows) -> int:
    """For a discrete table, compare how often the rows equal a training row with how often training rows do."""
    features = np.concatenate([corpus.get_features(np.arange(len(corpus))), rows.features])
    groups = group_duplicates(model.projection.whitening.transform(features), MIN_RADIUS)
    training_counts = np.bincount(groups[: len(corpus)], minlength=len(groups))[groups]
    expected_novel_count = len(rows) * np.count_nonzero(training_counts[: len(corpus)] == 1) / max(1, len(corpus))
    if expected_novel_count < MIN_EXPECTED_NOVEL_ROWS:
        return 0
    novel_count = np.count_nonzero(training_counts[len(corpus) :] == 0)
    return round(len(rows) * max(0, 1 - novel_count / expected_novel_count))


def _check_same_model(model: Model, corpus: Corpus, features: np.ndarray, statistics: RowStatistics) -> None:
    """Compare the rows with a sample of training rows, by three statistics that are insensitive to overfitting."""
    segment = corpus.segments[0]
    sample = segment.entry_positions[:: max(1, len(segment.entry_positions) // TRAINING_SAMPLE_ROWS)]
    training_statistics = compute_row_statistics(model, corpus, segment.get_rows(sample))
    predictions = np.concatenate([predict_classes(segment.nodes.probs) for segment in corpus.segments])

    agreement, training_agreement = (
        (predictions[records["nearest_neighbor"]] == records["predicted_class"]).mean()
        for records in (statistics, training_statistics)
    )
    median_distance = np.median(statistics["outlier_signals"][:, STANDARDIZED_KNN])
    max_distance = np.quantile(training_statistics["outlier_signals"][:, STANDARDIZED_KNN], 0.99)
    norm_ratio = np.median(np.linalg.norm(features, axis=1)) / np.median(segment.norms[sample])
    if agreement < training_agreement / 2:
        reason = (
            f"{agreement:.0%} have the same prediction as their nearest training row, "
            f"against {training_agreement:.0%} of the training rows"
        )
    elif median_distance > max_distance:
        reason = "most are farther from the training rows than 99% of those are from each other"
    elif not 1 / MAX_NORM_RATIO < norm_ratio < MAX_NORM_RATIO:
        reason = f"their median feature norm is {norm_ratio:.2g} times that of the training rows"
    else:
        return
    raise InputError(f"the calibration rows seem to come from another model or another kind of data: {reason}")
