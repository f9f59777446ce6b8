"""Input checks that the probabilities are per-class probabilities, with columns in class order and rows in label order.

No check may fail for valid input under any class imbalance, for a weak model, or with up to `MAX_NOISE_RATE` of the
labels wrong.
"""

from collections.abc import Callable, Iterator

import numpy as np
lazy from scipy.optimize import brentq, linear_sum_assignment
lazy from scipy.special import xlogy
lazy from scipy.stats import rankdata

from relgraph.core.classes import Classes
from relgraph.core.errors import InputError
from relgraph.core.numerics import predict_classes
from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import map_blocks

MAX_NOISE_RATE = 0.4
MIN_CHECKED_ROWS = 20
MAX_SAMPLE_ROWS = 5000
MIN_SUPPORT = 5
"""Fewer rows or distinct values than this are treated as isolated errors."""
MIN_DOMINANCE_RATIO = 5
"""A label is displaced if most of its rows are predicted as one other class, this many times as often as its own."""
MIN_LOG_LIKELIHOOD_RATIO = 7
"""The evidence needed to reject the class order, in addition to a penalty for the number of possible permutations."""
MIN_Z_SCORE = 3.5
MAX_COMPARED_CLASSES = 2048
"""The size of a confusion matrix is quadratic in this."""
MAX_BLOCK_ELEMENTS = 1 << 21
MAX_MESSAGE_EXAMPLES = 3
OVERRIDE_HINT = "or pass --trust-class-order if the labels really are that wrong"


def check_probability_range(probs: np.ndarray) -> None:
    """Raise if most rows have values outside [0, 1]. A few such rows are only invalid rows, and are accepted here."""
    sample = _sample_rows(probs)
    sample = sample[(sample < np.inf).all(1)]  # This keeps -inf, the logarithm of 0.
    if len(sample) < MIN_CHECKED_ROWS:
        return
    # A single input column has already been expanded to [1 - p, p].
    is_single_column = sample.shape[1] == 2 and np.allclose(sample[:, 0], 1 - sample[:, 1])
    values = sample[:, 1:] if is_single_column else sample
    is_out_of_range = ((values < 0) | (values > 1)).any(1)
    has_percent_range = values.min() >= 0 and 50 < values.max() <= 100
    # Most percentages of a rare class are below 1, so they need a test of their own.
    is_percent_column = is_single_column and has_percent_range and len(np.unique(values[is_out_of_range])) > MIN_SUPPORT
    if is_out_of_range.mean() <= 1 / 2 and not is_percent_column:
        return

    if has_percent_range and (is_single_column or abs(np.median(values.sum(1)) - 100) < 5):
        hint = "if these are percentages, divide them by 100"
    elif values.min() >= 0 and (values == values.round()).all():
        hint = "if these are votes, divide them by their sum, and if they are predicted classes, omit them"
    else:
        hint = "if these are logits or log-probabilities, give them as logits"
    raise InputError(f"probs must be from 0 to 1, but range from {values.min():g} to {values.max():g}; {hint}")


@np.errstate(invalid="ignore", over="ignore")
def check_class_order(rows: Rows, classes: Classes) -> None:
    """Raise if the probabilities contradict the labels. Rows without a label or with invalid probs are ignored."""
    probability_sums = np.concatenate(map_blocks(lambda block: rows.probs[block].sum(1), len(rows)))
    has_known_label = rows.is_labelled & (rows.labels < rows.class_count)
    row_indices = np.flatnonzero(has_known_label & (abs(probability_sums - 1) < 1 / 2))
    if not len(row_indices):
        return

    def map_probs(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        block_size = 1 + MAX_BLOCK_ELEMENTS // rows.class_count
        blocks = map_blocks(lambda block: function(rows.probs[row_indices[block]]), len(row_indices), block_size)
        return np.concatenate(blocks)

    labels = rows.labels[row_indices]
    predictions = predict_classes(rows.probs)[row_indices]
    column_means = map_probs(lambda probs: probs.sum(0, np.float64, keepdims=True)).sum(0) / len(row_indices)
    top_column = int(np.argmax(column_means))
    is_always_top = (rows.probs[row_indices, top_column] == rows.probs[row_indices, predictions]).all()
    if len(row_indices) >= MIN_CHECKED_ROWS and is_always_top:
        _check_top_column(rows, row_indices, top_column)

    # Divided by its mean, a rare class's column is the largest on that class's rows even if it is never predicted.
    column_weights = np.float32(1) / np.maximum(column_means, 1e-30).astype(np.float32)
    balanced_predictions = map_probs(lambda probs: (probs * column_weights).argmax(1))
    _check_column_order(labels, predictions, balanced_predictions, column_means, classes)
    _check_row_order(rows, _sample_rows(row_indices))


def _sample_rows(array: np.ndarray) -> np.ndarray:
    return array[:: 1 + len(array) // MAX_SAMPLE_ROWS]


def _check_column_order(
    labels: np.ndarray,
    predictions: np.ndarray,
    balanced_predictions: np.ndarray,
    column_means: np.ndarray,
    classes: Classes,
) -> None:
    class_count = len(column_means)
    compared = _select_compared_classes(labels, predictions, class_count)
    confusion = _build_confusion_matrix(labels, predictions, compared, class_count)
    balanced_confusion = _build_confusion_matrix(labels, balanced_predictions, compared, class_count)
    displaced = _find_displaced_labels(confusion, balanced_confusion, column_means[compared])
    column_by_label = displaced or _find_better_permutation(balanced_confusion)
    if not column_by_label:
        return

    names = classes.labels[compared].tolist()
    counts = confusion if displaced else balanced_confusion
    relation = "are predicted as" if displaced else "favor"
    examples = "; ".join(
        f"{counts[label, column] / counts[label].sum():.0%} of the rows labelled {names[label]!r} {relation} "
        f"column {compared[column]}, {names[column]!r}"
        for label, column in list(column_by_label.items())[:MAX_MESSAGE_EXAMPLES]
    )
    binary_hint = " (a single column must be the second class's, or name its class)" if class_count == 2 else ""
    raise InputError(
        f"the classes seem to be in another order than the model's columns: {examples}. "
        f"Give `classes` in column order{binary_hint}, {OVERRIDE_HINT}"
    )


def _select_compared_classes(labels: np.ndarray, predictions: np.ndarray, class_count: int) -> np.ndarray:
    """Return all classes or, if there are too many, the most frequent labels and their most frequent predictions."""
    if class_count <= MAX_COMPARED_CLASSES:
        return np.arange(class_count)

    def select_frequent_values(values: np.ndarray) -> np.ndarray:
        return np.bincount(values).argsort()[-MAX_COMPARED_CLASSES // 2 :]

    frequent_labels = select_frequent_values(labels)
    return np.union1d(frequent_labels, select_frequent_values(predictions[np.isin(labels, frequent_labels)]))


def _build_confusion_matrix(
    labels: np.ndarray, predictions: np.ndarray, compared: np.ndarray, class_count: int
) -> np.ndarray:
    """Count rows by label and prediction among the `compared` classes. Any other prediction counts as correct."""
    size = len(compared)
    index_by_class = np.full(class_count, -1)
    index_by_class[compared] = np.arange(size)
    label_indices = index_by_class[labels]
    column_indices = np.where(index_by_class[predictions] < 0, label_indices, index_by_class[predictions])
    flat_indices = (label_indices * size + column_indices)[label_indices >= 0]
    return np.bincount(flat_indices, minlength=size**2).reshape(size, size)


def _find_displaced_labels(
    confusion: np.ndarray, balanced_confusion: np.ndarray, column_means: np.ndarray
) -> dict[int, int]:
    """Map each label whose rows are predominantly predicted as another class to that class's column.

    A valid model can also mistake a rare class for a frequent one, but the frequent class then dominates that column.
    """
    labels = np.arange(len(confusion))
    top_columns = confusion.argmax(1)
    top_counts = confusion[labels, top_columns]
    displaced = np.flatnonzero(
        (top_counts >= np.maximum(MIN_SUPPORT, MIN_DOMINANCE_RATIO * confusion.diagonal()))
        & (2 * top_counts > confusion.sum(1))
        & (confusion.argmax(0)[top_columns] == labels)
    )
    if len(displaced) == 1:
        label = displaced[0]
        if not _is_swapped_with_rare_class(balanced_confusion, column_means, label, top_columns[label]):
            return {}
    return dict(zip(displaced.tolist(), top_columns[displaced].tolist(), strict=True))


def _is_swapped_with_rare_class(
    balanced_confusion: np.ndarray, column_means: np.ndarray, label: int, column: int
) -> bool:
    """If a model never predicts a rare class, a swap with that class displaces only the frequent `label`.

    A model that is tuned for recall displaces it too, but has an odds ratio above 1 between the two classes.
    """
    pair_confusion = balanced_confusion[np.ix_([label, column], [label, column])].astype(float)
    frequent_count, rare_count = pair_confusion.sum(1)
    min_frequent_count = max(MIN_CHECKED_ROWS, MIN_DOMINANCE_RATIO * rare_count, balanced_confusion.sum() / 2)
    is_imbalanced = frequent_count >= min_frequent_count and rare_count > 0
    is_inverted = pair_confusion[0, 1] * pair_confusion[1, 0] >= pair_confusion[0, 0] * pair_confusion[1, 1]
    return bool(is_imbalanced and is_inverted and column_means[column] > 2 * column_means[label])


def _find_better_permutation(confusion: np.ndarray) -> dict[int, int]:
    """Map labels to other columns, for each cycle of a permutation that fits significantly better than the identity.

    A permutation is scored by the product of its counts. The maximum does not depend on the class sizes or the model's
    bias towards some columns, nor on label noise while most rows of each class keep their label.
    """
    diagonal = confusion.diagonal()
    if (diagonal >= confusion.max(0)).all() or (diagonal >= confusion.max(1)).all():
        return {}
    _, permutation = linear_sum_assignment(np.log(confusion + 1 / 2), maximize=True)
    label_totals = confusion.sum(1)
    column_totals = confusion.sum(0)
    row_count = label_totals.sum()

    column_by_label: dict[int, int] = {}
    for labels in _iter_cycles(permutation):
        columns = permutation[labels]
        permuted_counts = confusion[labels, columns]
        # Rows of a third class with these labels can increase the product too. But they do not raise every permuted
        # count above its expectation under independence.
        expected_counts = label_totals[labels] * column_totals[columns] / row_count
        variances = expected_counts * (1 - label_totals[labels] / row_count) * (1 - column_totals[columns] / row_count)
        is_associated = (permuted_counts > expected_counts + 2 * np.sqrt(variances)).all()
        threshold = MIN_LOG_LIKELIHOOD_RATIO + len(labels) * np.log(len(confusion))
        if is_associated and _compute_log_likelihood_ratio(permuted_counts, diagonal[labels]) > threshold:
            column_by_label.update(zip(labels, columns.tolist(), strict=True))
    return dict(sorted(column_by_label.items()))


def _iter_cycles(permutation: np.ndarray) -> Iterator[list[int]]:
    successors = dict(enumerate(permutation.tolist()))
    while successors:
        start, index = successors.popitem()
        cycle = [start]
        while index != start:
            cycle.append(index)
            index = successors.pop(index)
        yield cycle


def _compute_log_likelihood_ratio(permuted_counts: np.ndarray, diagonal_counts: np.ndarray) -> float:
    """Test the observed counts against the maximum-likelihood expected counts under which both products are equal."""

    def compute_log_product_ratio(shift: float) -> float:
        return np.log(permuted_counts - shift).sum() - np.log(diagonal_counts + shift).sum()

    min_shift = 1e-9
    max_shift = permuted_counts.min() - 1e-9
    if max_shift <= 0 or compute_log_product_ratio(min_shift) <= 0:
        return 0
    has_root = compute_log_product_ratio(max_shift) < 0
    shift = brentq(compute_log_product_ratio, min_shift, max_shift) if has_root else max_shift
    permuted_terms = xlogy(permuted_counts, permuted_counts / (permuted_counts - shift))
    diagonal_terms = xlogy(diagonal_counts, diagonal_counts / (diagonal_counts + shift))
    return (permuted_terms + diagonal_terms).sum()


def _check_top_column(rows: Rows, row_indices: np.ndarray, top_column: int) -> None:
    """Raise if `top_column`, which is the largest in every row, holds the confidence of the predicted class.

    It can instead belong to a class so frequent that no other is ever predicted. In that case most rows have its label,
    and among the other rows it decreases with their distance from that class.
    """
    has_top_label = rows.labels[row_indices] == top_column
    top_indices = _sample_rows(row_indices[has_top_label])
    other_indices = _sample_rows(row_indices[~has_top_label])
    column_steps = np.diff(rows.probs[other_indices], axis=1)
    are_columns_sorted = (column_steps <= 0).all() or (column_steps >= 0).all()
    if not (len(top_indices) and len(other_indices) and are_columns_sorted):
        return

    top_fraction = has_top_label.mean()
    top_probs = rows.probs[row_indices, top_column]
    # A confidence falls to about 1/2 at the decision boundary. The probability of an always predicted class does not.
    reaches_boundary = top_probs.min() < 1 - MAX_NOISE_RATE
    min_top_fraction = (1 - MAX_NOISE_RATE if reaches_boundary else MAX_NOISE_RATE) * top_probs.mean()
    is_label_too_rare = np.ptp(top_probs) > 0 and top_fraction + 1 / np.sqrt(len(row_indices)) < min_top_fraction
    if is_label_too_rare or _is_increasing_with_distance(
        rows.features[top_indices], rows.features[other_indices], rows.probs[other_indices, top_column]
    ):
        is_binary = rows.class_count == 2
        alternative = "the classes are in another order than the columns" if is_binary else "rows are sorted"
        raise InputError(
            f"column {top_column} of the probabilities is the largest in every row, though {1 - top_fraction:.0%} of "
            f"the rows have another label. Either it is the confidence of the predicted class, or {alternative}. "
            f"Give each class's probability, in class order, {OVERRIDE_HINT}"
        )


def _is_increasing_with_distance(near_features: np.ndarray, far_features: np.ndarray, far_values: np.ndarray) -> bool:
    """Whether `far_values` increase along the direction from the mean of `near_features` to that of `far_features`."""
    near = np.nan_to_num(near_features, posinf=0, neginf=0).astype(float)
    far = np.nan_to_num(far_features, posinf=0, neginf=0).astype(float)
    variances = far.var(0) + near.var(0) + 1e-30
    centered_ranks = rankdata(far_values) - (len(far_values) + 1) / 2
    mean_difference = far.mean(0) - near.mean(0)
    difference_axis = mean_difference / variances
    trend_axis = centered_ranks @ far / len(far) / variances
    # Both directions are estimates, so their inner product must be significant against the standard error of either.
    difference_error = np.sqrt((far @ trend_axis).var() / len(far) + (near @ trend_axis).var() / len(near))
    trend_error = (far @ difference_axis).std() * centered_ranks.std() / np.sqrt(len(far))
    return bool(mean_difference @ trend_axis > MIN_Z_SCORE * max(difference_error, trend_error) > 0)


def _check_row_order(rows: Rows, row_indices: np.ndarray) -> None:
    """A confident model correlates with even very noisy labels, unless its rows are in a different order."""
    probs = rows.probs[row_indices]
    labels = rows.labels[row_indices]
    column_means = probs.mean(0, dtype=np.float64)
    centered_probs = probs - column_means.astype(np.float32)
    variances = np.square(centered_probs).mean(0, dtype=np.float64)
    max_variances = column_means * (1 - column_means)
    is_confident = variances.sum() > max_variances.sum() / 2
    is_one_hot = probs.max(1).min() == 1  # Hard predictions carry no information about confidence.
    if len(row_indices) < MIN_CHECKED_ROWS or not is_confident or is_one_hot:
        return

    # The covariance of labels and probabilities, its standard error under independence, and its minimum under noise.
    frequencies = np.bincount(labels, minlength=rows.class_count) / len(labels)
    covariance = centered_probs[np.arange(len(labels)), labels].mean(dtype=np.float64)
    null_variance = variances @ frequencies - np.square(centered_probs @ frequencies).mean()
    standard_error = np.sqrt(max(null_variance, 0) / len(labels))
    variance_ratios = frequencies * (1 - frequencies) / np.maximum(max_variances, 1e-30)
    min_covariance = (1 - 2 * MAX_NOISE_RATE) * variances @ np.minimum(1, variance_ratios)
    is_near_zero = abs(covariance) < (MIN_Z_SCORE - 1) * standard_error
    if is_near_zero and covariance + MIN_Z_SCORE * standard_error < min_covariance:
        raise InputError(
            "the probabilities are confident, but uncorrelated with the labels. Their rows may be in another order, "
            f"as after a data loader that shuffles. Give both in the same order, {OVERRIDE_HINT}"
        )
