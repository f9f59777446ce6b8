"""Quality and speed on tables: label checks against the model's own probabilities, false alarms, and throughput."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import customers, measure_seconds, print_table, servers
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict

from relgraph.client import Client
from relgraph.common.inputs.tables import parse_features
from relgraph.core.store.store import load_store
from relgraph.indexer.audit import audit
from relgraph.indexer.files import dataset
from relgraph.indexer.index import index
from relgraph.service import Scorer

NOISE_RATE = 0.1
SPEED_ROW_COUNT = 20_000
EXTRA_COLUMN_COUNT = 18
"""These widen the customer table to 30 columns."""
SINGLE_ROW_CALL_COUNT = 200


def generate_tables(directory: Path | None) -> Iterator[tuple[str, pd.DataFrame, np.ndarray]]:
    table, _, labels = customers.sample_customers(8000)
    yield "customers", table.drop(columns=["customer", "position", "seen", "born"]), labels
    features = np.random.default_rng(0).normal(size=(5000, 20))
    yield "XOR of 2 in 20 columns", name_columns(features), ((features[:, 0] > 0) ^ (features[:, 1] > 0.3)).astype(int)
    features, labels = make_classification(5000, 15, n_informative=6, n_classes=4, flip_y=0, random_state=0)
    yield "8 clusters, 4 classes", name_columns(features), labels
    table, labels = load_breast_cancer(return_X_y=True, as_frame=True)
    yield "Wisconsin breast cancer", table, labels.to_numpy()
    for path in sorted(directory.glob("*.parquet")) if directory else ():
        table = pd.read_parquet(path)
        yield path.stem, table, pd.factorize(table.pop("label"))[0]


def name_columns(features: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(features, columns=[chr(ord("a") + index) for index in range(features.shape[1])])


def measure_quality(name: str, table: pd.DataFrame, true_labels: np.ndarray) -> list[str]:
    rng = np.random.default_rng(0)
    class_count = true_labels.max() + 1
    is_wrong = rng.random(len(table)) < NOISE_RATE
    labels = (true_labels + is_wrong * rng.integers(1, class_count, len(table))) % class_count
    model = HistGradientBoostingClassifier(max_iter=60, max_depth=5, random_state=0)
    probs = cross_val_predict(model, pd.get_dummies(table), labels, method="predict_proba")
    rankings = [
        -probs[np.arange(len(labels)), labels],
        audit(dataset(table, probs, labels)).scores["label_score"],
        audit(dataset(table, labels=labels)).scores["label_score"],
    ]
    return [name, f"{len(table):,}", *(f"{average_precision_score(is_wrong, scores):.3f}" for scores in rankings)]


def sample_wide_customers(row_count: int, seed: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    table, probs, labels = customers.sample_customers(row_count, seed)
    rng = np.random.default_rng(seed + 1000)
    for number in range(EXTRA_COLUMN_COUNT // 2):
        table[f"amount {number}"] = np.exp(rng.normal(size=row_count))
        table[f"choice {number}"] = rng.choice(["red", "green", "blue", "white", "black"], row_count)
    return table, probs, labels


def measure_speed(directory: Path) -> Iterator[list[str]]:
    store = directory / "store"
    index(dataset(*sample_wide_customers(SPEED_ROW_COUNT, seed=0)), store, hold_out=0.2)
    table, probs, labels = sample_wide_customers(SPEED_ROW_COUNT, seed=1)
    records = table[:SINGLE_ROW_CALL_COUNT].to_dict("records")
    model = load_store(store).store.model

    def format_rate(function: Callable[[], object]) -> str:
        return f"{SPEED_ROW_COUNT / min(measure_seconds(function) for _ in range(3)):,.0f}"

    yield ["Parsing and encoding alone", format_rate(lambda: model.encode_features(parse_features(table)[0])), "", ""]
    with (
        Scorer(store) as scorer,
        servers.run_server_process(store, directory) as server,
        Client(server.target) as client,
    ):
        for name, interface in (("`Scorer`", scorer), ("gRPC", client)):
            latencies = [measure_seconds(partial(interface.score, *row)) for row in zip(records, probs, strict=False)]
            yield [
                name,
                format_rate(partial(interface.score, table, probs)),
                format_rate(partial(interface.score, table, probs, labels)),
                f"{np.median(latencies) * 1e3:.1f} ms",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="A directory of further Parquet tables, each with a column `label`.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print_table(["", "rows/s", "labelled rows/s", "one row"], measure_speed(Path(directory)))
    print_table(
        ["table", "rows", "the model's probability", "relgraph", "relgraph without a model"],
        (measure_quality(*table) for table in generate_tables(options.data)),
    )


if __name__ == "__main__":
    main()
