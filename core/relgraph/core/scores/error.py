"""`error_score`: the probability that the classifier's prediction is wrong, and the accuracy estimate based on it.

It is a logistic regression, fitted on the labelled calibration rows, with three covariates: the log ratio of the top
two probabilities, the logit of the neighbors' vote for the predicted class, and the outlier score.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.special import expit

from relgraph.core.numerics import solve_logit_offset
from relgraph.core.runtime.jit import Vector, jit
from relgraph.core.scores.row_statistics import RowStatistics

PROBABILITY_FLOOR = 1e-4
VOTE_FLOOR = 0.02
PRIOR_WEIGHTS = np.array([-0.3, -0.4, 0.3, 0])
PRIOR_PRECISIONS = np.array([4, 4, 4, 0.01])
"""An accurate classifier makes few errors to learn from, so the weights have a Gaussian prior at typical values."""
ESTIMATE_SHARPNESS = 3


@jit
def _compute_covariates(statistics: RowStatistics, outlier_scores: Vector) -> np.ndarray:
    """Return (n, 4): the three covariates, and 1 for the intercept."""
    covariates = np.ones((len(statistics), len(PRIOR_WEIGHTS)))
    for i, row in enumerate(statistics):
        vote = row.predicted_class_vote
        covariates[i, 0] = np.log(row.top_probs[0] / (row.top_probs[1] + PROBABILITY_FLOOR))
        covariates[i, 1] = np.log((vote + VOTE_FLOOR) / (1 - vote + VOTE_FLOOR))
        covariates[i, 2] = outlier_scores[i]
    return covariates


@dataclass(frozen=True)
class ErrorModel:
    weights: np.ndarray
    """(4,) float32."""
    estimate_offset: float

    @classmethod
    def fit(cls, statistics: RowStatistics, outlier_scores: np.ndarray) -> Self:
        """Fit on the labelled calibration rows."""
        covariates = _compute_covariates(statistics, outlier_scores)
        is_wrong = statistics["predicted_class"] != statistics["label"]
        # Platt's smoothing: n rows without an error do not show that the error rate is below 1 / n.
        targets = (is_wrong * len(is_wrong) + 0.5) / (len(is_wrong) + 1)

        def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = covariates @ weights
            prior_gradient = PRIOR_PRECISIONS * (weights - PRIOR_WEIGHTS)
            loss = np.logaddexp(0, logits).sum() - targets @ logits + prior_gradient @ (weights - PRIOR_WEIGHTS) / 2
            return loss, covariates.T @ (expit(logits) - targets) + prior_gradient

        weights = minimize(compute_loss, PRIOR_WEIGHTS, jac=True).x
        estimate_offset = solve_logit_offset(ESTIMATE_SHARPNESS * (covariates @ weights), targets.mean())
        return cls(weights.astype(np.float32), estimate_offset)

    def compute_scores(self, statistics: RowStatistics, outlier_scores: np.ndarray) -> np.ndarray:
        """Return (n,) `error_score`."""
        logits = np.vecdot(_compute_covariates(statistics, outlier_scores), self.weights)
        return np.exp(-np.logaddexp(0, -logits))  # The sigmoid. A server need not import scipy.special for it.

    def estimate_errors(self, error_scores: np.ndarray) -> np.ndarray:
        """Return (n,) values from 0 to 1, whose mean over a source's rows estimates its error rate.

        Under drift the mean `error_score` is too low. The fraction of rows above a threshold tracks the error rate much
        better (Garg et al. 2022). This is a soft threshold, set so that the calibration rows get their true error rate.
        """
        wrong, right = np.power([error_scores, 1 - error_scores], ESTIMATE_SHARPNESS, dtype=np.float64)
        return (wrong / (wrong + right * np.exp(-self.estimate_offset))).astype(np.float32)
