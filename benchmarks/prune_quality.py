"""What `prune` removes with its default settings, from sources with and without injected label errors.

    python benchmarks/prune_quality.py [FIRST_SEED]

Prints Markdown tables of means over the seeds, with a column for each dataset.
"""

import sys
from collections.abc import Callable, Mapping

import numpy as np
from harness import print_table
from prune_scenarios import CONTROL_SCENARIOS, DATASET_FACTORIES, ERROR_SCENARIOS, MultiSourceData, Scenario
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from relgraph.indexer.prune import PruneSettings, prune

SEED_COUNT = 3
DEFAULT_FIRST_SEED = 100
"""Lower seeds were used to tune the defaults."""
TEST_FRACTION = 0.3

type MetricsFunction = Callable[[MultiSourceData, MultiSourceData], dict[str, float]]
"""Computes named metrics from the training rows and the test rows."""


def measure_removed_fractions(train: MultiSourceData, test: MultiSourceData) -> dict[str, float]:
    dataset = train.to_dataset()
    return {method: prune(dataset, PruneSettings(method)).is_spurious.mean() for method in ("local", "joint")}


def measure_error_removal(train: MultiSourceData, test: MultiSourceData) -> dict[str, float]:
    def measure_accuracy(rows: MultiSourceData) -> float:
        model = make_pipeline(StandardScaler(), LogisticRegression(alpha=10, max_iter=500))
        return model.fit(rows.features, rows.labels).score(test.features, test.true_labels)

    is_spurious = prune(train.to_dataset()).is_spurious
    return {
        "recall": is_spurious[train.is_mislabelled].mean(),
        "false_positive_rate": is_spurious[~train.is_mislabelled].mean(),
        "all rows": measure_accuracy(train),
        "pruned": measure_accuracy(train[~is_spurious]),
        "oracle": measure_accuracy(train[~train.is_mislabelled]),
    }


def compute_mean_metrics(results: list[dict[str, float]]) -> dict[str, float]:
    return {name: np.mean([result[name] for result in results]) for name in results[0]}


def run_scenario(scenario: Scenario, measure_metrics: MetricsFunction, first_seed: int) -> list[dict[str, float]]:
    """Return each dataset's metrics, averaged over the seeds."""
    dataset_results = []
    for create_dataset in DATASET_FACTORIES.values():
        seed_results = []
        for seed in range(first_seed, first_seed + SEED_COUNT):
            rng = np.random.default_rng(seed)
            data = create_dataset(rng)
            is_test = rng.random(len(data)) < TEST_FRACTION
            seed_results.append(measure_metrics(scenario(data[~is_test], rng), data[is_test]))
        dataset_results.append(compute_mean_metrics(seed_results))
    return dataset_results


def print_results(title: str, results: Mapping[str, list[dict[str, float]]], cell_format: str) -> None:
    table_rows = ([name, *map(cell_format.format_map, metrics)] for name, metrics in results.items())
    print_table([title, *DATASET_FACTORIES], table_rows)


def main() -> None:
    first_seed = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_FIRST_SEED
    control_results = {
        name: run_scenario(scenario, measure_removed_fractions, first_seed)
        for name, scenario in CONTROL_SCENARIOS.items()
    }
    print_results("rows removed, local / joint", control_results, "{local:.1%} / {joint:.0%}")

    error_results = {
        name: run_scenario(scenario, measure_error_removal, first_seed) for name, scenario in ERROR_SCENARIOS.items()
    }
    print_results("wrong / right rows removed", error_results, "{recall:.0%} / {false_positive_rate:.1%}")

    dataset_means = [compute_mean_metrics(list(results)) for results in zip(*error_results.values(), strict=True)]
    accuracy_rows = []
    for training_set in ("all rows", "pruned", "oracle"):
        accuracy_rows.append([training_set, *(f"{means[training_set]:.3f}" for means in dataset_means)])
    print_table(["accuracy", *DATASET_FACTORIES], accuracy_rows)


if __name__ == "__main__":
    main()
