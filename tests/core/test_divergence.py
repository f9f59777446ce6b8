import numpy as np
import pytest
from scipy.stats import entropy

from relgraph.core.divergence import (
    compute_global_divergence,
    compute_mean_divergences,
    compute_renyi_divergences,
    compute_renyi_gradient,
    convert_chi_square,
)

HISTOGRAMS = np.random.default_rng(0).dirichlet(np.full(7, 3), size=(2, 4))
"""(2 strata, 4 sources, 7 bins)."""
P, Q = HISTOGRAMS[0, :2]


@pytest.mark.parametrize("order", [0.1, 0.5, 2, 10])
def test_renyi_divergence_matches_its_definition(order):
    expected = np.log(np.sum(P**order * Q ** (1 - order))) / (order - 1)
    assert compute_renyi_divergences(HISTOGRAMS, order)[0, 0, 1] == pytest.approx(expected)


@pytest.mark.parametrize("order", [1, 1 - 1e-4, 1 + 1e-4, 1 + 1e-12])
def test_orders_near_one_give_the_kullback_leibler_divergence(order):
    assert compute_renyi_divergences(HISTOGRAMS, order)[0, 0, 1] == pytest.approx(entropy(P, Q), rel=1e-3)


def test_chi_square_and_means_give_the_divergence_of_order_two():
    histograms = np.stack([P, Q])
    expected = compute_renyi_divergences(histograms, 2)[0, 1]
    assert convert_chi_square(np.sum((P - Q) ** 2 / Q)) == pytest.approx(expected)
    assert compute_mean_divergences(histograms / np.sqrt(Q), np.zeros(2))[0, 1] == pytest.approx(expected)


@pytest.mark.parametrize("order", [0.5, 1, 2])
def test_identical_sources_have_zero_divergence(order):
    pairwise = compute_renyi_divergences(np.stack([P, P, P]), order)
    assert compute_global_divergence(pairwise) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("order", [0.5, 1, 2])
def test_gradient_matches_finite_differences(order):
    rng = np.random.default_rng(1)
    weights = rng.random((2, 4, 4))
    step = 1e-7 * rng.normal(size=HISTOGRAMS.shape)
    step -= step.mean(-1, keepdims=True)
    differences = compute_renyi_divergences(HISTOGRAMS + step, order) - compute_renyi_divergences(HISTOGRAMS, order)
    gradient = compute_renyi_gradient(HISTOGRAMS, weights, order)
    assert (gradient * step).sum() == pytest.approx((weights * differences).sum(), rel=1e-3)
