"""The published formulas of the relation graph, dense and in float64: the reference for tests and benchmarks."""

import numpy as np
import torch

from relgraph.core.graph.kernel import Kernel


def _compute_kernel_tensor(rows, columns, kernel, dtype):
    """It uses torch, so that the benchmark can time it on all cores or on a GPU."""
    row_features, column_features, row_probs, column_probs = (
        torch.as_tensor(array, dtype=dtype) for array in (rows.features, columns.features, rows.probs, columns.probs)
    )
    cosine = torch.nn.functional.normalize(row_features) @ torch.nn.functional.normalize(column_features).T
    base = cosine.clamp(min=0) if kernel.similarity == "cosine" else torch.exp(-kernel.gamma * (2 - 2 * cosine))
    if kernel.use_probs:
        base = base * (row_probs @ column_probs.T)
    return torch.where(base > kernel.cutoff, base, 0) ** kernel.temperature


def compute_signed_weights(rows, columns, kernel=Kernel(), dtype=torch.float64):
    """Return w as a tensor."""
    kernel_values = _compute_kernel_tensor(rows, columns, kernel, dtype)
    return torch.where(torch.as_tensor(rows.labels[:, None] == columns.labels), -kernel_values, kernel_values)


def compute_kernel_matrix(rows, columns, kernel=Kernel()):
    return _compute_kernel_tensor(rows, columns, kernel, torch.float64).numpy()


def compute_weights(rows, columns, kernel=Kernel()):
    return compute_signed_weights(rows, columns, kernel).numpy()


def compute_gains(rows, training_rows, is_noisy, kernel=Kernel()):
    """Return each row's edge weight to the training rows outside the noisy set, minus that to those inside it."""
    return compute_weights(rows, training_rows, kernel) @ np.where(is_noisy, -1, 1)


def compute_published_cut_scores(rows, kernel=Kernel(), penalty=0.05):
    """Run one round of the max-cut."""
    initial_gains = compute_weights(rows, rows, kernel).sum(1)
    final_gains = compute_gains(rows, rows, initial_gains / abs(initial_gains).max() > penalty, kernel)
    return final_gains / abs(final_gains).max()
