"""The experiment of Barnes, Gisolfi, Fiterau and Dubrawski (AAAI 2015), on synthetic sources.

    python benchmarks/prune_paper.py [PLOT.png]

Five sources share two overlapping classes in the plane, and three of them also have a spurious cluster. Rows are
removed at random (the baseline), greedily, or by an oracle that knows the clusters. An SVM is trained on the remaining
rows, and tested on a separate sample of the common distribution.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from prune_scenarios import MultiSourceData
from sklearn.svm import SVC

from relgraph.indexer.prune import PruneSettings, prune

SOURCE_COUNT = 5
COMMON_ROWS_PER_SOURCE = 400
CLUSTER_ROWS = 150
CLUSTERS = (((-1.2, 1.3), 1), ((1.0, -1.3), 0), ((2.0, 1.0), 0))
"""The center and the label of each spurious cluster. All lie on the other class's side of the decision boundary."""
CLUSTER_STD = 0.3
TEST_ROWS = 3000
REMOVED_FRACTIONS = np.linspace(0, 0.36, 19)
SEED_COUNT = 5
ESTIMATORS = ("histogram", "kernel")


class ExperimentResult(NamedTuple):
    curves: dict[str, np.ndarray]
    """Each strategy's accuracy at `REMOVED_FRACTIONS`."""
    stopping_points: dict[str, np.ndarray]
    """Each method's removed fraction and accuracy under its default stopping rule."""


def sample_common_distribution(row_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    labels = rng.integers(2, size=row_count)
    return rng.normal(size=(row_count, 2)) + np.outer(2 * labels - 1, (1.25, 0)), labels


def sample_sources(rng: np.random.Generator) -> MultiSourceData:
    common_points, common_labels = sample_common_distribution(SOURCE_COUNT * COMMON_ROWS_PER_SOURCE, rng)
    cluster_points = [rng.normal(center, CLUSTER_STD, (CLUSTER_ROWS, 2)) for center, _ in CLUSTERS]
    cluster_labels = np.repeat([label for _, label in CLUSTERS], CLUSTER_ROWS)
    cluster_sources = np.repeat(np.arange(len(CLUSTERS)), CLUSTER_ROWS)
    return MultiSourceData(
        features=np.concatenate([common_points, *cluster_points]),
        true_labels=np.concatenate([common_labels, 1 - cluster_labels]),
        labels=np.concatenate([common_labels, cluster_labels]),
        sources=np.concatenate([np.arange(len(common_labels)) % SOURCE_COUNT, cluster_sources]),
    )


def run_experiment(seed: int) -> ExperimentResult:
    rng = np.random.default_rng(seed)
    data = sample_sources(rng)
    test_points, test_labels = sample_common_distribution(TEST_ROWS, rng)

    def measure_accuracy(removed_indices: np.ndarray) -> float:
        kept = data[np.delete(np.arange(len(data)), removed_indices)]
        return SVC().fit(kept.features, kept.labels).score(test_points, test_labels)

    random_order = rng.permutation(len(data))
    removal_orders = {"baseline": random_order, "oracle": random_order[data.is_mislabelled[random_order]]}
    for estimator in ESTIMATORS:
        ranks = prune(data.to_dataset(), PruneSettings("joint", estimator, share=REMOVED_FRACTIONS[-1])).removal_rank
        removal_orders[f"greedy, {estimator}"] = ranks.argsort()[np.count_nonzero(ranks == 0) :]
    removed_counts = [round(fraction * len(data)) for fraction in REMOVED_FRACTIONS]
    curves = {}
    for name, order in removal_orders.items():
        curves[name] = np.array([measure_accuracy(order[:count]) for count in removed_counts])

    methods = {f"greedy, {estimator}": PruneSettings("joint", estimator) for estimator in ESTIMATORS}
    methods["local method"] = PruneSettings()
    stopping_points = {}
    for name, settings in methods.items():
        is_spurious = prune(data.to_dataset(), settings).is_spurious
        stopping_points[name] = np.array([is_spurious.mean(), measure_accuracy(np.flatnonzero(is_spurious))])
    return ExperimentResult(curves, stopping_points)


def compute_means(results: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.mean([result[name] for result in results], axis=0) for name in results[0]}


def plot_data(axes: Axes, data: MultiSourceData) -> None:
    colors = np.where(data.labels, "tab:purple", "tab:cyan")
    is_spurious = data.is_mislabelled
    axes.scatter(*data.features[~is_spurious].T, c=colors[~is_spurious], s=5, alpha=0.4, linewidths=0)
    axes.scatter(*data.features[is_spurious].T, c=colors[is_spurious], s=10, marker="x", linewidths=0.7)
    axes.set(title="Two classes, and three spurious clusters", xticks=[], yticks=[])


def plot_curves(axes: Axes, curves: dict[str, np.ndarray], stopping_points: dict[str, np.ndarray]) -> None:
    for name, accuracies in curves.items():
        (line,) = axes.plot(100 * REMOVED_FRACTIONS, accuracies, "-" if name in stopping_points else "--", label=name)
        if name in stopping_points:
            fraction, accuracy = stopping_points[name]
            axes.plot(100 * fraction, accuracy, "o", color=line.get_color())
    axes.set(title="SVM accuracy on an untouched source (dots: stops)", xlabel="rows removed (%)")
    axes.legend(frameon=False)


def main() -> None:
    plot_path = Path(sys.argv[1] if len(sys.argv) > 1 else "docs/images/prune-paper.png")
    results = [run_experiment(seed) for seed in range(SEED_COUNT)]
    curves = compute_means([result.curves for result in results])
    stopping_points = compute_means([result.stopping_points for result in results])
    data = sample_sources(np.random.default_rng(0))

    print(f"spurious: {data.is_mislabelled.mean():.1%} of the rows")
    max_fraction = REMOVED_FRACTIONS[-1]
    for name, accuracies in curves.items():
        print(f"{name}: {accuracies[0]:.3f} with every row, {accuracies[-1]:.3f} with {max_fraction:.0%} removed")
    for name, (fraction, accuracy) in stopping_points.items():
        print(f"{name}: stops at {fraction:.1%} with {accuracy:.3f}")

    figure = Figure((10, 3.8), layout="constrained")
    data_axes, curve_axes = figure.subplots(1, 2, width_ratios=(2, 3))
    plot_data(data_axes, data)
    plot_curves(curve_axes, curves, stopping_points)
    figure.savefig(plot_path, dpi=110)


if __name__ == "__main__":
    main()
