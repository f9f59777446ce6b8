"""Improving the outlier score with examples of out-of-distribution (OOD) rows.

The examples provide two more signals: a row's projection on Fisher's discriminant between examples and training rows,
and its mean cosine to the three nearest examples. A logistic regression with non-negative weights decides how much each
signal adds to the outlier score. An example's own signals are computed leave-one-out, so examples that have nothing in
common get the weight 0.

No calibration row is used here, so the p-values remain valid.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
lazy from scipy.optimize import minimize

from relgraph.core.rows import Rows
from relgraph.core.runtime.vectors import normalize_rows

MAX_OOD_EXAMPLES = 5000
"""Every scored row is compared with all of them."""
NEIGHBOR_COUNT = 3
RIDGE = 0.5
"""This fraction of the mean variance is added to the diagonal of the discriminant's covariance."""
PRIOR_WEIGHTS = np.array([1.5, 0, 0])
MIN_OUTLIER_SCORE_WEIGHT = 0.5
"""Only the outlier score can detect OOD rows unlike the examples, so it always keeps some weight."""


@dataclass(frozen=True)
class OodExamples:
    rows: Rows
    ids: np.ndarray


@dataclass(frozen=True)
class OodExampleModel:
    examples: OodExamples
    example_vectors: np.ndarray
    """(k, d) the distinct examples, whitened and normalized."""
    discriminant: np.ndarray
    """(d,)."""
    signal_means: np.ndarray
    """(2,) over the training rows. Only the excess over these counts, so the examples never lower a score."""
    weights: np.ndarray
    """(2,)."""

    @classmethod
    def fit(
        cls,
        examples: OodExamples,
        ood_whitened: np.ndarray,
        ood_scores: np.ndarray,
        training_whitened: np.ndarray,
        training_scores: np.ndarray,
    ) -> Self:
        """Fit on the distinct examples and a sample of training rows, with their outlier scores before any offset."""
        ood_vectors, training_vectors = _to_unit_vectors(ood_whitened), _to_unit_vectors(training_whitened)
        ood_count = len(ood_vectors)
        training_mean = training_vectors.sum(0) / max(1, len(training_vectors))
        covariance = np.atleast_2d(np.cov(np.concatenate([training_vectors, ood_vectors]).T))
        ridge = RIDGE * covariance.diagonal().mean() + 1e-9
        precision = np.linalg.inv(covariance + ridge * np.eye(len(covariance)))
        discriminant = (precision @ (ood_vectors.mean(0) - training_mean)).astype(np.float32)
        model = cls(examples, ood_vectors, discriminant, np.zeros(2, np.float32), np.zeros(2, np.float32))
        if ood_count <= NEIGHBOR_COUNT or not len(training_vectors):
            return model

        leave_one_out_means = (ood_vectors.sum(0) - ood_vectors) / (ood_count - 1)
        leave_one_out_discriminants = (leave_one_out_means - training_mean) @ precision
        projections = np.vecdot(leave_one_out_discriminants, ood_vectors - training_mean) + training_mean @ discriminant
        cosines_to_others = ood_vectors @ ood_vectors.T - 2 * np.eye(ood_count)
        ood_signals = np.c_[projections, _compute_top_k_mean(cosines_to_others)]
        training_signals = model._compute_signals(training_vectors)

        signal_means = training_signals.mean(0)
        signal_stds = training_signals.std(0) + 1e-6
        excess = ((np.concatenate([training_signals, ood_signals]) - signal_means) / signal_stds).clip(min=0)
        weights = _fit_signal_weights(np.c_[np.r_[training_scores, ood_scores], excess], ood_count)
        return replace(model, signal_means=signal_means, weights=(weights / signal_stds).astype(np.float32))

    @np.errstate(over="ignore", invalid="ignore")  # A row that overflows already has an extreme outlier score.
    def compute_score_offsets(self, whitened: np.ndarray) -> np.ndarray:
        """Return (n,) the non-negative amount to add to each row's outlier score."""
        return np.fmax(self._compute_signals(_to_unit_vectors(whitened)) - self.signal_means, 0) @ self.weights

    def _compute_signals(self, vectors: np.ndarray) -> np.ndarray:
        return np.stack([vectors @ self.discriminant, _compute_top_k_mean(vectors @ self.example_vectors.T)], 1)


def _fit_signal_weights(covariates: np.ndarray, ood_count: int) -> np.ndarray:
    """Return the weights of the two signals relative to the outlier score's. The last `ood_count` rows are OOD."""
    training_count = len(covariates) - ood_count
    targets = np.repeat([-1, 1], [training_count, ood_count])
    sample_weights = np.where(targets > 0, 1, ood_count / training_count)

    def compute_loss(parameters: np.ndarray) -> float:
        weights, intercept = parameters[:-1], parameters[-1]
        margins = targets * (covariates @ weights + intercept)
        return sample_weights @ np.logaddexp(0, -margins) + np.square(weights - PRIOR_WEIGHTS).sum()

    bounds = [(MIN_OUTLIER_SCORE_WEIGHT, None), (0, None), (0, None), (None, None)]
    parameters = minimize(compute_loss, [*PRIOR_WEIGHTS, 0], bounds=bounds).x
    return parameters[1:3] / parameters[0]


def _to_unit_vectors(vectors: np.ndarray) -> np.ndarray:
    normalized = np.array(vectors, np.float32, order="C")
    normalize_rows(normalized)
    return normalized


def _compute_top_k_mean(cosines: np.ndarray) -> np.ndarray:
    k = min(NEIGHBOR_COUNT, cosines.shape[1])
    return np.partition(cosines, -k)[:, -k:].mean(1)
