"""Renyi divergences between sources (Barnes, Gisolfi, Fiterau and Dubrawski, AAAI 2015).

    D_a(P || Q) = log(sum of p^a q^(1 - a)) / (a - 1), which tends to the Kullback-Leibler divergence as a tends to 1

At order 2 this is log(1 + chi-square). For any statistic x, chi-square is at least (E_P x - E_Q x)^2 / Var_Q x, with
equality for a histogram, so the order-2 divergence can be tracked with running means alone.
"""

import numpy as np

KL_ORDER_TOLERANCE = 1e-6
"""Orders this close to 1 use the Kullback-Leibler limit. The general formula would divide rounding error by a - 1."""


def convert_chi_square(chi_square: np.ndarray | float) -> np.ndarray:
    """Convert chi-square statistics to order-2 divergences."""
    return np.log1p(chi_square)


def compute_mean_divergences(means: np.ndarray, sampling_noise: np.ndarray) -> np.ndarray:
    """Return (s, s) order-2 divergences between s sources, given their (s, m) means of unit-variance statistics.

    `sampling_noise` (s,) is the expected squared norm of each source's means without any shift, which is subtracted.
    """
    squared_norms = np.square(means).sum(1) - sampling_noise
    chi_square = (squared_norms[:, None] + squared_norms - 2 * means @ means.T).clip(min=0)
    np.fill_diagonal(chi_square, 0)
    return convert_chi_square(chi_square)


def compute_global_divergence(pairwise: np.ndarray) -> float:
    """Return the sum of D(X_i || X_j) over all ordered pairs of sources."""
    return float(pairwise.sum())


def compute_renyi_divergences(histograms: np.ndarray, order: float) -> np.ndarray:
    """Return (..., s, s) D(P_i || P_j) between (..., s, bins) histograms, which must be positive and sum to 1."""
    if abs(order - 1) < KL_ORDER_TOLERANCE:
        log_histograms = np.log(histograms)
        pairwise = (histograms * log_histograms).sum(-1, keepdims=True) - histograms @ log_histograms.mT
    else:
        pairwise = np.log(histograms**order @ (histograms ** (1 - order)).mT) / (order - 1)
    return pairwise.clip(min=0) * (1 - np.eye(histograms.shape[-2]))


def compute_renyi_gradient(histograms: np.ndarray, weights: np.ndarray, order: float) -> np.ndarray:
    """Return (..., s, bins) the gradient of sum(weights * compute_renyi_divergences(histograms)) in each bin.

    A histogram is the P of some pairs and the Q of others, which gives the two terms.
    """
    if abs(order - 1) < KL_ORDER_TOLERANCE:
        log_histograms = np.log(histograms)
        p_term = weights.sum(-1, keepdims=True) * (log_histograms + 1) - weights @ log_histograms
        return p_term - weights.mT @ histograms / histograms
    p_powers = histograms**order
    q_powers = histograms ** (1 - order)
    scaled_weights = weights / (p_powers @ q_powers.mT)
    p_term = order / (order - 1) * p_powers * (scaled_weights @ q_powers)
    q_term = q_powers * (scaled_weights.mT @ p_powers)
    return (p_term - q_term) / histograms
