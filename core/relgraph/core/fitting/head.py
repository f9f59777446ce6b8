"""Fitting a linear classifier on the features, for users who provide no probabilities.

It is a multinomial logistic regression on standardized features z, with the logits

    log prior + s * (W z + b),    where W and b minimize the mean log loss + penalty / 2 * |W, b|^2 at s = 1.

Noisy labels need a strong penalty, which makes the probabilities too flat. The inverse temperature s corrects that, and
both are chosen on held-out rows. The prior is a separate term, so that neither of them distorts the class frequencies.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from relgraph.core.classes import UNLABELLED
from relgraph.core.errors import InputError
from relgraph.core.model.model import Head
from relgraph.core.runtime.arrays import split_into_blocks
from relgraph.core.runtime.progress import track_progress
from relgraph.core.runtime.threads import limit_blas_threads, sum_in_parallel

FOLD_COUNT = 5
PENALTIES = tuple(4.0**-exponent for exponent in range(-1, 11))
"""Strongest first, in units of 1 / C, which is about the curvature of the loss at zero weights."""
MIN_TUNING_ROWS = 2000
"""The penalty is evaluated on as many folds as it takes to hold out this many rows."""
MIN_TUNING_CHANGE = 0.005
"""Relative, in held-out loss. The search continues through smaller ones, since a faint signal needs a weak penalty."""
INVERSE_TEMPERATURE_RANGE = (0.05, 50.0)
MAX_TEMPERATURE_ROWS = 20_000
BLOCK_ROWS = 2048
"""A block's logits stay in cache between the two matrix products that use them."""
MIN_LOG_PROBABILITY = -40.0
"""Smaller probabilities lead to denormal numbers, which are slow to multiply."""
MIN_RELATIVE_IMPROVEMENT = 1e-3
"""L-BFGS stops when an iteration lowers the loss by less than this fraction."""
MAX_ITERATIONS = 100


class _Examples(NamedTuple):
    inputs: np.ndarray
    """(m, d + 1) coordinates along the principal axes, followed by 1 for the bias."""
    labels: np.ndarray


def fit_head(features: np.ndarray, labels: np.ndarray, class_count: int) -> tuple[Head, np.ndarray]:
    """Return the head fitted on all labelled rows, and (n, C) out-of-fold probabilities.

    `features` is (n, d). `labels` (n,) holds class indices or `UNLABELLED`.
    """
    _validate_inputs(features, labels)
    fold_indices = split_stratified_folds(labels)
    labelled_indices = np.concatenate(fold_indices)
    mean, axes, variances = _fit_principal_axes(features, labelled_indices)
    folds = [
        _Examples(np.pad((features[indices] - mean) @ axes, ((0, 0), (0, 1)), constant_values=1), labels[indices])
        for indices in fold_indices
    ]
    class_sizes = np.bincount(labels[labelled_indices], minlength=class_count) + 0.5
    log_prior = np.log(class_sizes / class_sizes.sum()).astype(np.float32)
    problem = _CrossValidation(folds, log_prior, np.append(variances, 1))

    with limit_blas_threads():
        penalty, fold_weights = problem.search_penalty()
        for held_out_fold in track_progress(range(len(fold_weights), len(folds)), "Fitting a linear head"):
            # A warm start from another fold's weights would be faster, but those have seen this fold's labels.
            fold_weights.append(problem.fit_weights(penalty, held_out_fold, np.zeros_like(fold_weights[0])))
        logits = problem.predict_held_out(fold_weights)
        inverse_temperature, _ = problem.fit_temperature(logits)
        weights = inverse_temperature * problem.fit_weights(penalty, None, np.mean(fold_weights, 0))

    weight = weights[:, :-1] @ axes.T
    head = Head(weight, log_prior + weights[:, -1] - weight @ mean, is_fitted=True)
    probs = head.predict_probs(features)
    logits *= inverse_temperature
    logits += log_prior
    _apply_softmax(logits)
    probs[labelled_indices] = logits
    return head, probs


@dataclass(frozen=True)
class _CrossValidation:
    folds: Sequence[_Examples]
    log_prior: np.ndarray
    input_variances: np.ndarray
    """(d + 1,) the mean square of each input."""

    def search_penalty(self) -> tuple[float, list[np.ndarray]]:
        """Return the penalty with the lowest held-out loss, and its weights for the first folds."""
        fold_count = min(len(self.folds), math.ceil(MIN_TUNING_ROWS / len(self.folds[0].labels)))
        fold_weights = [np.zeros((len(self.log_prior), len(self.input_variances)), np.float32)] * fold_count
        best_penalty, best_weights, best_loss = 0.0, fold_weights, math.inf
        for penalty in PENALTIES:
            fold_weights = [self.fit_weights(penalty, fold, weights) for fold, weights in enumerate(fold_weights)]
            _, loss = self.fit_temperature(self.predict_held_out(fold_weights))
            if loss < best_loss * (1 - MIN_TUNING_CHANGE):
                best_penalty, best_weights, best_loss = penalty, fold_weights, loss
            elif loss > best_loss * (1 + MIN_TUNING_CHANGE):
                break
        return best_penalty, best_weights

    def fit_weights(self, penalty: float, held_out_fold: int | None, initial_weights: np.ndarray) -> np.ndarray:
        """Return (C, d + 1) weights, fitted on all folds but one."""
        blocks = [
            _Examples(fold.inputs[block], fold.labels[block])
            for index, fold in enumerate(self.folds)
            if index != held_out_fold
            for block in split_into_blocks(len(fold.labels), BLOCK_ROWS)
        ]
        weight_decay = penalty / len(self.log_prior)
        previous_loss, initial_gradient, class_variances = self._compute_loss(blocks, initial_weights, weight_decay)

        # The inputs are uncorrelated, so the Hessian is nearly diagonal. Scaling the variables by that diagonal saves
        # most iterations. scipy's first step has unit length, so the scale also makes it equal to the Newton step.
        scales = 1 / np.sqrt(np.outer(class_variances, self.input_variances) + weight_decay)
        scales *= np.linalg.norm(initial_gradient * scales)
        initial_loss = previous_loss

        def compute_objective(step: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = initial_loss, initial_gradient
            if step.any():
                weights = initial_weights + scales * step.reshape(scales.shape)
                loss, gradient, _ = self._compute_loss(blocks, weights.astype(np.float32), weight_decay)
            return loss, (gradient * scales).ravel()

        def stop_if_converged(intermediate_result: Any) -> None:
            nonlocal previous_loss
            if intermediate_result.fun > previous_loss * (1 - MIN_RELATIVE_IMPROVEMENT):
                raise StopIteration
            previous_loss = intermediate_result.fun

        options = {"maxiter": MAX_ITERATIONS, "gtol": 0}
        result = minimize(
            compute_objective,
            np.zeros(scales.size),
            method="L-BFGS-B",
            jac=True,
            callback=stop_if_converged,
            options=options,
        )
        return (initial_weights + scales * result.x.reshape(scales.shape)).astype(np.float32)

    def _compute_loss(
        self, blocks: Sequence[_Examples], weights: np.ndarray, weight_decay: float
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the penalized mean log loss, its gradient, and (C,) the mean of p (1 - p) for each class."""

        def sum_block(block: _Examples) -> np.ndarray:
            probs = block.inputs @ weights.T
            probs += self.log_prior
            at_labels = np.arange(len(probs)), block.labels
            label_logits = probs[at_labels]
            loss = (_apply_softmax(probs) - label_logits).sum()
            variances = probs.sum(0) - np.einsum("nc,nc->c", probs, probs)
            probs[at_labels] -= 1
            return np.concatenate([[loss], variances, (probs.T @ block.inputs).ravel()])

        means = sum_in_parallel(sum_block, blocks) / sum(len(block.labels) for block in blocks)
        (loss,), class_variances, gradient = np.split(means, [1, 1 + len(weights)])
        loss += weight_decay / 2 * np.square(weights).sum()
        return float(loss), gradient.reshape(weights.shape) + weight_decay * weights, class_variances.clip(min=0)

    def predict_held_out(self, fold_weights: Sequence[np.ndarray]) -> np.ndarray:
        """Return W z + b for the rows of the first folds, each with the weights that did not see them."""
        return np.concatenate(
            [fold.inputs @ weights.T for fold, weights in zip(self.folds, fold_weights, strict=False)]
        )

    def fit_temperature(self, logits: np.ndarray) -> tuple[float, float]:
        """Return the inverse temperature with the lowest log loss on the result of `predict_held_out`, and the loss."""
        stride = math.ceil(len(logits) / MAX_TEMPERATURE_ROWS)
        labels = np.concatenate([fold.labels for fold in self.folds])[: len(logits) : stride]
        logits = logits[::stride]
        # Platt's smoothing: m rows without an error do not show that the error rate is below 1 / m.
        smoothing = 1 / (len(logits) + 1)
        target_logit = (1 - smoothing) * logits[np.arange(len(labels)), labels].mean() + smoothing * logits.mean()
        target_log_prior = (1 - smoothing) * self.log_prior[labels].mean() + smoothing * self.log_prior.mean()

        def compute_loss(log_inverse_temperature: float) -> float:
            inverse_temperature = math.exp(log_inverse_temperature)
            log_normalizers = _apply_softmax(inverse_temperature * logits + self.log_prior)
            return log_normalizers.mean(dtype=np.float64) - inverse_temperature * float(target_logit) - target_log_prior

        result = minimize_scalar(compute_loss, bounds=np.log(INVERSE_TEMPERATURE_RANGE), options={"xatol": 0.005})
        return math.exp(result.x), float(result.fun)


def _apply_softmax(logits: np.ndarray) -> np.ndarray:
    """Overwrite (n, C) logits with probabilities, and return their (n,) log-sum-exp."""
    max_logits = logits.max(1, keepdims=True)
    logits -= max_logits
    np.exp(np.maximum(logits, MIN_LOG_PROBABILITY, out=logits), out=logits)
    normalizers = logits.sum(1, keepdims=True)
    logits /= normalizers
    return (max_logits + np.log(normalizers))[:, 0]


def _validate_inputs(features: np.ndarray, labels: np.ndarray) -> None:
    class_count = len(np.unique(labels[labels != UNLABELLED]))
    if class_count < 2:
        raise InputError(
            f"fitting a classifier needs labelled rows of at least two classes, but there are {class_count}"
        )
    is_finite = np.isfinite(features).all(1)
    if not is_finite.all():
        raise InputError(f"features, row {is_finite.argmin()}: has a value that is not a finite number")


def split_stratified_folds(labels: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each fold's labelled rows. Classes that are smaller than the fold count are allowed."""
    indices = np.random.default_rng(0).permutation(len(labels))
    indices = indices[labels[indices] != UNLABELLED]
    indices = indices[labels[indices].argsort(kind="stable")]
    return [indices[fold::FOLD_COUNT] for fold in range(min(FOLD_COUNT, len(indices)))]


def _fit_principal_axes(features: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (d,) mean, a (d, d) matrix that standardizes and decorrelates the features, and the (d,) variances.

    The penalty is isotropic, so the rotation changes only the speed of convergence.
    """
    blocks = [indices[block] for block in split_into_blocks(len(indices), BLOCK_ROWS)]
    sums = sum_in_parallel(lambda block: features[block].sum(0, np.float64), blocks)
    mean = (sums / len(indices)).astype(np.float32)

    def compute_scatter(block: np.ndarray) -> np.ndarray:
        centered = features[block] - mean
        return centered.T @ centered

    covariance = sum_in_parallel(compute_scatter, blocks) / len(indices)
    stds = np.sqrt(covariance.diagonal())
    is_varying = stds > 10 * np.finfo(np.float32).eps * abs(mean)  # Anything less is rounding error.
    scales = np.divide(1, stds, out=np.zeros_like(stds), where=is_varying)
    variances, axes = np.linalg.eigh(covariance * np.outer(scales, scales))
    return mean, (scales[:, None] * axes).astype(np.float32), variances.clip(min=0)
