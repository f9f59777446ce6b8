"""Outliers, label errors, duplicates and drift on tables."""

import shutil

import numpy as np
import pandas as pd
import pytest
from customers import flip_labels, sample_customers
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import average_precision_score

from relgraph.core.errors import InputError
from relgraph.core.fitting.trees import export_trees
from relgraph.core.model.trees import TreeHead
from relgraph.core.store.store import load_store
from relgraph.indexer.audit import audit
from relgraph.indexer.files import dataset
from relgraph.indexer.index import index
from relgraph.indexer.prune import prune
from relgraph.indexer.update import load_training_data, update
from relgraph.service import Scorer


@pytest.fixture
def scorer(table_store):
    with Scorer(table_store) as scorer:
        yield scorer


def sample_discrete_rows(row_count, seed, level_counts):
    rng = np.random.default_rng(seed)
    features = rng.integers(0, level_counts, (row_count, len(level_counts)))
    positive_probs = np.where(features[:, 0] % 2 == features[:, 1] % 2, 0.97, 0.03)
    return features, np.c_[1 - positive_probs, positive_probs], (rng.random(row_count) < positive_probs).astype(int)


def sample_one_feature(row_count, seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, 1))
    positive_probs = 1 / (1 + np.exp(-4 * features[:, 0]))
    return features, np.c_[1 - positive_probs, positive_probs], (rng.random(row_count) < positive_probs).astype(int)


def test_later_rows_are_neither_outliers_nor_duplicates_nor_drift(scorer, later_customers):
    scores = scorer.score(*later_customers)
    assert set(scores.status) == {"ok"}
    assert scores.is_outlier.mean() < 0.025
    assert set(scores.duplicate_of) == {""}
    assert scores.alerts == []


@pytest.mark.parametrize(
    ("name", "value"), [("plan", "Trial"), ("region", 9), ("charge", 7000), ("charge", -999), ("traffic", 1e300)]
)
def test_an_abnormal_value_makes_outliers_and_its_column_is_named(name, value, scorer, later_customers):
    scores = scorer.score(later_customers.table.assign(**{name: value}), later_customers.probs)
    assert set(scores.status) <= {"ok", "low_support"}
    assert scores.is_outlier.mean() > 0.8
    assert name in [alert.columns[0] for alert in scores.alerts if alert.sustained and alert.columns]


def test_a_new_category_is_no_outlier_where_new_ones_are_common(scorer, later_customers):
    table = later_customers.table.assign(town=[f"Village {number}" for number in range(1000)])
    assert scorer.score(table, later_customers.probs).is_outlier.mean() < 0.05


@pytest.mark.parametrize(
    ("name", "is_allowed"), [("rating", True), ("charge", False), ("plan", False), ("born", False)]
)
def test_a_missing_value_fails_closed_unless_training_had_some(name, is_allowed, scorer, later_customers):
    scores = scorer.score(later_customers.table[:20].assign(**{name: None}), later_customers.probs[:20])
    assert set(scores.status) == {"ok" if is_allowed else "non_finite_features"}


def test_only_an_equal_row_is_a_duplicate(scorer, table_store):
    customers = sample_customers(6000)
    rows = np.sort(load_store(table_store).store.corpus.ids.astype(int))[:50]
    table, probs = customers.table.iloc[rows], customers.probs[rows]
    assert scorer.score(table, probs).duplicate_of.tolist() == list(map(str, rows))
    assert set(scorer.score(table.assign(charge=table["charge"] + 0.5), probs).duplicate_of) == {""}


def test_returning_customers_do_not_count_as_drift(scorer, table_store):
    customers, new_customers = sample_customers(6000), sample_customers(1000, seed=2)
    is_stored = np.isin(np.arange(6000), load_store(table_store).store.corpus.ids.astype(int))
    is_returning = is_stored & (customers.table["plan"] == "Premium")
    table = pd.concat([customers.table[is_returning], new_customers.table])
    scores = scorer.assess(table, np.r_[customers.probs[is_returning], new_customers.probs], observe=True)
    assert scores.summaries[0].training_copies == is_returning.sum()
    assert (scores.alerts, scores.summaries[0].columns) == ([], [])


@pytest.mark.parametrize(
    "sample_rows",
    [lambda row_count, seed: sample_discrete_rows(row_count, seed, [2, 2, 4, 7]), sample_one_feature],
    ids=["112 distinct rows", "one feature"],
)
def test_a_table_whose_rows_coincide_by_chance_stays_quiet(sample_rows, tmp_path):
    index(dataset(*sample_rows(5000, 0)), tmp_path, dataset(*sample_rows(2000, 1)))
    with Scorer(tmp_path) as scorer:
        results = [scorer.score(*sample_rows(2000, seed), source=str(seed)) for seed in range(2, 10)]
        features, probs, _ = sample_rows(1, 10)
        assert scorer.score(features + 30, probs).is_outlier.all()
    assert [scores.alerts for scores in results] == [[]] * 8
    assert np.mean([scores.is_outlier for scores in results]) < 0.02
    assert {row_id for scores in results for row_id in scores.duplicate_of} == {""}


def test_equal_rows_are_checked_fairly_in_a_file_that_is_sorted_by_label():
    features, probs, labels = sample_discrete_rows(20_000, 0, [2, 2, 4])
    noisy_labels, _ = flip_labels(labels)
    order = noisy_labels.argsort(kind="stable")
    result = audit(dataset(features[order], probs[order], noisy_labels[order]))
    assert (result.is_label_error == (noisy_labels != probs.argmax(1))[order]).mean() > 0.97


@pytest.mark.parametrize(
    "sample_rows",
    [sample_customers, lambda row_count, seed: sample_discrete_rows(row_count, seed, [2, 2, 4, 7, 8, 9])],
    ids=["unique rows", "discrete"],
)
def test_leaked_calibration_rows_are_rejected_and_chance_matches_are_not(sample_rows, tmp_path):
    training_data = dataset(*sample_rows(4000, 0))
    assert index(training_data, tmp_path, dataset(*sample_rows(1000, 1))).metadata["calibration_rows"] == 1000
    with pytest.raises(InputError, match="calibration rows are training rows"):
        index(training_data, tmp_path, training_data[:1000])


def test_wrong_labels_are_ranked_as_well_as_by_the_models_probabilities(scorer, later_customers):
    labels, is_flipped = flip_labels(later_customers.labels)
    label_scores = scorer.score(later_customers.table, later_customers.probs, labels).label_score
    expected_precision = average_precision_score(is_flipped, -later_customers.probs[np.arange(1000), labels])
    assert average_precision_score(is_flipped, label_scores) > expected_precision - 0.02


def test_without_a_model_trees_are_fitted_saved_and_refitted(later_customers, tmp_path):
    customers = sample_customers(3000)
    index(dataset(customers.table, labels=flip_labels(customers.labels)[0]), tmp_path)
    assert isinstance(load_store(tmp_path).store.model.head, TreeHead)
    added = sample_customers(4000, seed=5)
    assert update(tmp_path, add=dataset(added.table, labels=added.labels)).summary["refitted"]

    labels, is_flipped = flip_labels(later_customers.labels)
    with Scorer(tmp_path) as scorer:
        assert average_precision_score(is_flipped, scorer.score(later_customers.table, labels=labels).label_score) > 0.8


@pytest.mark.parametrize("classes", [[0, 1], [1, 3], [0, 2, 3]])
def test_exported_trees_predict_like_scikit_learn(classes):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(600, 5)).astype(np.float32)
    labels = np.array(classes)[(features[:, :3] > 0).sum(1) % len(classes)]
    classifier = HistGradientBoostingClassifier(max_iter=20).fit(features, labels)
    probs = export_trees(classifier, class_count=4).predict_probs(features)
    np.testing.assert_allclose(probs[:, classes], classifier.predict_proba(features), atol=1e-3)


def test_an_update_takes_a_table_with_new_categories(table_store, later_customers, tmp_path):
    store = shutil.copytree(table_store, tmp_path / "store")
    table = later_customers.table[:100].assign(town="Newtown").drop(columns="seen").iloc[:, ::-1]
    probs, ids = later_customers.probs[:100], table["customer"].tolist()

    assert update(store, add=dataset(table, probs, later_customers.labels[:100], ids=ids)).summary["added"] == 100

    with Scorer(store) as scorer:
        assert scorer.score(table, probs).duplicate_of.tolist() == ids
    assert audit(load_training_data(store)[0]).to_summary()["features"] == 12
    assert not any(b"Town " in path.read_bytes() for path in store.iterdir())


def test_prune_finds_the_source_that_mislabels_a_category():
    rng = np.random.default_rng(0)
    table = sample_customers(3000).table
    sources = rng.choice(["north", "south", "east"], 3000)
    is_wrong = (sources == "east") & (table["plan"] == "Premium").to_numpy()
    labels = ((table["plan"] == "Basic") & (rng.random(3000) < 0.99)) | is_wrong
    is_spurious = prune(dataset(table, labels=labels.astype(int), sources=sources)).is_spurious
    assert is_spurious[is_wrong].mean() > 0.7
    assert is_spurious[~is_wrong].mean() < 0.02
