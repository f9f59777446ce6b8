"""A synthetic churn table with the column types of real business data."""

from typing import NamedTuple

import numpy as np
import pandas as pd

FIRST_TIMESTAMP = pd.Timestamp("2026-01-01")
PLANS = ["Basic", "Plus", "Premium"]


class Customers(NamedTuple):
    table: pd.DataFrame
    probs: np.ndarray
    """(n, 2) the true probabilities of the labels."""
    labels: np.ndarray


def sample_customers(row_count, seed=0, first_number=0):
    """`first_number` is where the ids, the counter and the time stamps start."""
    rng = np.random.default_rng(seed)
    numbers = first_number + np.arange(row_count)
    table = pd.DataFrame(
        {
            "customer": [f"C-{number:06}" for number in numbers],
            "position": numbers,
            "seen": FIRST_TIMESTAMP + pd.to_timedelta(numbers * 611, "s"),
            "born": pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.integers(0, 20_000, row_count), "D"),
            "plan": rng.choice(PLANS, row_count, p=[0.5, 0.3, 0.2]),
            "town": [f"Town {number}" for number in rng.zipf(1.3, row_count) % 3000],
            "region": rng.integers(1, 6, row_count),
            "autopay": rng.random(row_count) < 0.4,
            "months": rng.integers(0, 72, row_count),
            "charge": np.round(rng.normal(70, 20, row_count), 2),
            "traffic": np.round(np.exp(rng.normal(24, 2.5, row_count))),
            "rating": np.where(rng.random(row_count) < 0.15, np.nan, np.round(rng.normal(6, 2, row_count), 1)),
        }
    )
    is_new = table["months"] < 18
    logits = (
        5 * (is_new & (table["plan"] == "Basic")) + (table["charge"] - 70) / 8 * is_new - 2 * table["autopay"] - 2.5
    )
    churn_probs = (1 / (1 + np.exp(-2 * logits))).to_numpy()
    return Customers(table, np.c_[1 - churn_probs, churn_probs], (rng.random(row_count) < churn_probs).astype(int))


def flip_labels(labels, rate=0.1):
    """Return binary labels with this fraction flipped, and the mask of those rows."""
    is_flipped = np.random.default_rng(1).random(len(labels)) < rate
    return labels ^ is_flipped, is_flipped
