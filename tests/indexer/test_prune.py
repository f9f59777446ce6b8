from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from vendors import (
    ANT,
    BEE,
    CAT,
    DOG,
    VENDOR_FEATURE_COUNT,
    add_outlier_cluster,
    create_vendor_dataset,
    relabel_ants_as_bees,
    relabel_rows,
)

from relgraph.core.classes import UNLABELLED, Classes
from relgraph.core.errors import InputError
from relgraph.indexer.audit import audit
from relgraph.indexer.prune import PruneSettings, prune
from relgraph.indexer.prune_evaluation import evaluate_pruning

CLEAN = create_vendor_dataset()
MISLABELLED, IS_WRONG = relabel_ants_as_bees(CLEAN)
JOINT_SETTINGS = [PruneSettings("joint"), PruneSettings("joint", "kernel")]


def assert_removed(pruning, is_wrong, max_false_positive_rate=0.02):
    assert pruning.is_spurious[is_wrong].mean() > 0.9
    assert pruning.is_spurious[~is_wrong].mean() < max_false_positive_rate


def add_label_noise(data, sources, noise_rate):
    rng = np.random.default_rng(3)
    is_wrong = np.isin(data.sources, list(sources)) & (rng.random(len(data)) < noise_rate)
    wrong_labels = (data.labels + rng.integers(1, 4, len(data))) % 4
    return relabel_rows(data, is_wrong, wrong_labels), is_wrong


def add_covariate_shift(data, source):
    offset = np.resize([0.7, -0.7, 5], VENDOR_FEATURE_COUNT)
    return replace(data, features=data.features + np.outer(data.sources == source, offset))


def set_features(data, index, value):
    features = data.features.copy()
    features[index] = value
    return replace(data, features=features)


def test_removes_contradicted_rows_and_reports_the_reason():
    pruning = prune(MISLABELLED)
    assert_removed(pruning, IS_WRONG)
    assert [source.removed > 0 for source in pruning.sources] == [True, False, False, False]
    largest_group = pruning.sources[0].removals[0]
    assert (largest_group.reason, largest_group.label, largest_group.consensus) == ("contradicted", "bee", "ant")
    assert sorted(pruning.removal_rank[pruning.is_spurious]) == list(range(1, pruning.is_spurious.sum() + 1))
    assert pruning.pairwise_after[0].sum() < 0.2 * pruning.pairwise_before[0].sum()
    assert not pruning.conflicts


@pytest.mark.parametrize(
    ("source_sizes", "wrong_sources", "fraction"),
    [((900, 100, 100), "a", 0.8), ((400, 300, 200, 80), "d", 0.8), ((500, 400, 100, 100, 100), "ab", 1)],
    ids=["the largest source", "the smallest source", "two large sources of five"],
)
def test_votes_do_not_depend_on_source_size(source_sizes, wrong_sources, fraction):
    data, is_wrong = relabel_ants_as_bees(create_vendor_dataset(source_sizes), wrong_sources, fraction)
    assert_removed(prune(data), is_wrong)


def test_removes_a_mislabelled_region_of_a_class():
    is_wrong = (CLEAN.sources == "a") & (CLEAN.labels == ANT) & (CLEAN.features[:, ANT] > 4.3)
    assert_removed(prune(relabel_rows(CLEAN, is_wrong, BEE)), is_wrong)


def test_removes_swapped_binary_labels():
    data = CLEAN[CLEAN.labels <= BEE]
    is_wrong = data.sources == "b"
    assert_removed(prune(relabel_rows(data, is_wrong, 1 - data.labels)), is_wrong)


def test_removes_the_isolated_errors_of_a_noisy_source():
    data, is_wrong = add_label_noise(CLEAN, "b", 0.3)
    assert_removed(prune(data), is_wrong)


def test_columns_may_have_any_units():
    scaled_features = (MISLABELLED.features + 50) * np.logspace(-4, 6, VENDOR_FEATURE_COUNT, dtype=np.float32)
    assert_removed(prune(replace(MISLABELLED, features=scaled_features)), IS_WRONG)


CONSISTENT_DATASETS = {
    "identical distributions": CLEAN,
    "small sources": create_vendor_dataset((600, 15, 12, 10)),
    "equal noise rates": add_label_noise(CLEAN, "abcd", 0.15)[0],
    "a class in one source only": CLEAN[(CLEAN.sources == "a") | (CLEAN.labels != DOG)],
    "skewed class mix": CLEAN[(CLEAN.sources != "a") | (CLEAN.labels == CAT) | (np.arange(len(CLEAN)) % 10 == 0)],
    "covariate shift": add_covariate_shift(CLEAN, "b"),
    "one column": replace(CLEAN, features=CLEAN.features[:, :1]),
    "duplicates": replace(CLEAN, features=(CLEAN.features[:, :2] > 2).astype(np.float32)),
    "one class": CLEAN[CLEAN.labels == ANT],
    "disjoint labels": replace(CLEAN, labels=np.unique(CLEAN.sources, return_inverse=True)[1]),
}


@pytest.mark.parametrize("data", CONSISTENT_DATASETS.values(), ids=list(CONSISTENT_DATASETS))
def test_removes_nothing_from_consistent_sources(data):
    pruning = prune(data)
    assert not pruning.is_spurious.any()
    assert not pruning.conflicts
    assert np.isfinite(pruning.pairwise_before).all()


@pytest.mark.parametrize(("source_sizes", "wrong_sources"), [((500, 200), "a"), ((300, 300, 300, 300), "ab")])
def test_reports_a_conflict_if_there_is_no_majority(source_sizes, wrong_sources):
    data, is_wrong = relabel_ants_as_bees(create_vendor_dataset(source_sizes), wrong_sources, 1)
    pruning = prune(data)
    assert not pruning.is_spurious.any()
    conflicts = {(conflict.source, conflict.label, conflict.their_label) for conflict in pruning.conflicts}
    assert ("a", "bee", "ant") in conflicts
    assert pruning.in_conflict[is_wrong].mean() > 0.8


def test_the_local_method_only_reports_a_source_specific_cluster():
    data, is_in_cluster = add_outlier_cluster(CLEAN)
    pruning = prune(data)
    assert not pruning.is_spurious.any()
    np.testing.assert_array_equal(pruning.in_own_cluster, is_in_cluster)


@pytest.mark.parametrize("settings", JOINT_SETTINGS)
def test_the_joint_method_removes_clusters_and_contradicted_rows(settings):
    data, is_in_cluster = add_outlier_cluster(create_vendor_dataset((500,) * 4))
    data, is_wrong = relabel_ants_as_bees(data)
    pruning = prune(data, settings)
    assert_removed(pruning, is_in_cluster | is_wrong, max_false_positive_rate=0.1)
    assert pruning.sources[1].removals[0].reason == "own cluster"


@pytest.mark.parametrize(
    "settings", [*JOINT_SETTINGS, PruneSettings("joint", order=2), PruneSettings("joint", share=0.2)]
)
def test_the_joint_method_ignores_sampling_noise(settings):
    pruning = prune(CLEAN, settings)
    assert not pruning.is_spurious.any()
    assert "sampling noise" in pruning.stop_reason


@pytest.mark.parametrize("method", ["local", "joint"])
def test_stops_at_the_requested_fraction_or_divergence(method):
    pruning = prune(MISLABELLED, PruneSettings(method, share=0.05))
    assert pruning.is_spurious.sum() == round(0.05 * len(MISLABELLED))
    target_divergence = 0.7 * pruning.pairwise_before.sum()
    pruning = prune(MISLABELLED, PruneSettings(method, divergence=target_divergence))
    assert 0.9 * target_divergence < pruning.pairwise_after.sum() <= target_divergence


@pytest.mark.parametrize("settings", [PruneSettings(share=0.6), PruneSettings(divergence=0)])
def test_reports_an_unreachable_stopping_point(settings):
    pruning = prune(MISLABELLED, settings)
    assert_removed(pruning, IS_WRONG)
    assert "short of" in pruning.stop_reason


def test_keeps_unlabelled_rows_and_small_sources_at_their_indices():
    data, is_wrong = relabel_ants_as_bees(create_vendor_dataset((400, 300, 200, 3)))
    is_unlabelled = (np.arange(len(data)) % 10 == 0) & (data.sources != "d")
    pruning = prune(relabel_rows(data, is_unlabelled, UNLABELLED))
    assert_removed(pruning, is_wrong & ~is_unlabelled)
    assert not pruning.is_spurious[is_unlabelled | (data.sources == "d")].any()
    assert [source.name for source in pruning.sources] == ["a", "b", "c"]
    assert "'d' has 3" in pruning.notes[0]
    assert "without a label" in pruning.notes[1]


@pytest.mark.parametrize("method", ["local", "joint"])
@pytest.mark.parametrize(
    ("index", "value", "expected_invalid_count"),
    [
        (np.s_[::4, 1], np.nan, 0),
        (np.s_[:, 5], np.nan, 0),
        (np.s_[:2, 1], np.nan, 2),
        (np.s_[:49], np.nan, 49),
        (np.s_[:9, 1], -np.inf, 9),
    ],
    ids=["often missing", "always missing", "rarely missing", "empty rows up to the limit", "infinite"],
)
def test_handles_missing_values_like_audit(method, index, value, expected_invalid_count):
    data = set_features(MISLABELLED, index, value)
    pruning = prune(data, PruneSettings(method))
    audit_result = audit(data, device="cpu")
    assert pruning.to_summary()["invalid_rows"] == audit_result.to_summary()["invalid_rows"] == expected_invalid_count
    is_invalid = np.array(pruning.table(data)["status"]) == "non_finite_features"
    np.testing.assert_array_equal(np.flatnonzero(~is_invalid), audit_result.valid_indices)
    assert not pruning.is_spurious[is_invalid].any()

    imputed_data = replace(data[audit_result.valid_indices], features=audit_result.rows.features)
    expected = prune(imputed_data, PruneSettings(method))
    assert expected.is_spurious.any()
    np.testing.assert_array_equal(pruning.removal_rank[~is_invalid], expected.removal_rank)
    np.testing.assert_array_equal(data.features[index], value)  # The input is not modified.


@pytest.mark.parametrize("function", [prune, audit])
def test_the_limit_on_invalid_rows_is_that_of_audit(function):
    with pytest.raises(InputError, match=r"row 0, column 1: inf .*\(50 rows are invalid"):
        function(set_features(MISLABELLED, np.s_[:50, 1], np.inf))


def test_all_zero_rows_and_very_large_values_are_valid():
    data = set_features(set_features(CLEAN, np.s_[:100], 0), np.s_[100:, 5], 1e15)
    assert prune(data).to_summary()["compared_rows"] == len(data)


def test_the_summary_counts_every_row_once():
    data, _ = relabel_ants_as_bees(create_vendor_dataset((400, 300, 200, 12)))
    indices_in_a = np.flatnonzero(data.sources == "a")
    indices_in_d = np.flatnonzero(data.sources == "d")
    # Source d is too small only without its invalid rows, and one invalid row is also unlabelled.
    data = set_features(data, [*indices_in_a[:2], *indices_in_d[:3]], np.nan)
    data = relabel_rows(data, np.isin(np.arange(len(data)), indices_in_a[1:21]), UNLABELLED)
    pruning = prune(data)

    summary = pruning.to_summary()
    counts = [summary[key] for key in ("compared_rows", "invalid_rows", "unlabelled_rows", "small_source_rows")]
    assert counts == [879, 5, 19, 9]
    assert sum(counts) == summary["rows"] == len(data)
    assert sum(source["rows"] for source in summary["sources"]) == summary["compared_rows"]
    status_counts = Counter(pruning.table(data)["status"].to_pylist())
    assert status_counts == {"ok": 879, "non_finite_features": 5, "unlabelled": 19, "small_source": 9}
    small_source_note, unlabelled_note, invalid_note = summary["notes"]
    assert "'d' has 9" in small_source_note
    assert "19 of 912" in unlabelled_note
    assert "5 of 912" in invalid_note


def test_the_table_has_correct_class_names_if_a_class_is_unused():
    classes = Classes(5, ("unused", "ant", "bee", "cat", "dog"))
    data = replace(MISLABELLED, labels=MISLABELLED.labels + 1, classes=classes)
    records = prune(data).table(data).to_pylist()
    assert [record["id"] for record in records] == list(data.ids)
    first_removed = next(record for record in records if record["removal_rank"] == 1)
    assert first_removed["suggested_label"] == "ant"
    kept_records = [record for record in records if not record["is_spurious"]]
    assert {(record["removal_rank"], record["suggested_label"]) for record in kept_records} == {(None, None)}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (replace(CLEAN, sources=None), "no sources"),
        (create_vendor_dataset((50,)), "every row comes from 'a'"),
        (create_vendor_dataset((50, 3)), "'b' has 3"),
        (replace(CLEAN, sources=CLEAN.ids), "980 sources"),
        (relabel_rows(CLEAN, CLEAN.labels >= 0, UNLABELLED), "no row has one"),
        (relabel_rows(CLEAN, CLEAN.ids == "row5", 4), "labels, row 5"),
        (set_features(CLEAN, np.s_[7:57], np.nan), r"row 7, column 0: nan .*\(50 rows are invalid"),
        (set_features(CLEAN, np.s_[:], 1), "same features"),
        (set_features(set_features(CLEAN, np.s_[:], 1), np.s_[0], np.nan), "same features"),
        (
            replace(create_vendor_dataset((3000, 3000)), labels=np.arange(6000), classes=Classes(6000)),
            "6,000 distinct labels",
        ),
    ],
)
def test_rejects_unusable_data(data, message):
    with pytest.raises(InputError, match=message):
        prune(data)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "best"}, "local or joint"),
        ({"estimator": "spline"}, "histogram or kernel"),
        ({"estimator": "kernel"}, "needs the joint method"),
        ({"order": np.nan}, "order"),
        ({"share": 1}, "share"),
        ({"divergence": -1}, "divergence"),
        ({"share": 0.1, "divergence": 1}, "not both"),
    ],
)
def test_rejects_invalid_settings(settings, message):
    with pytest.raises(InputError, match=message):
        PruneSettings(**settings)


@pytest.mark.parametrize("has_missing_values", [False, True])
def test_evaluation_shows_higher_accuracy_on_correctly_labelled_sources(has_missing_values):
    data, _ = relabel_ants_as_bees(create_vendor_dataset((500, 100, 100)), fraction=1)
    if has_missing_values:
        data = set_features(data, np.s_[::4, 5], np.nan)
        data = set_features(data, np.s_[1], np.nan)
    trials = evaluate_pruning(data, prune(data))
    assert [(trial.source, trial.model) for trial in trials] == list(product("abc", ("SVM", "random forest")))
    for trial in trials:
        if trial.source == "a":
            assert trial.after < 0.8
            assert trial.kept_after > 0.95
        else:
            assert trial.after > trial.before + 0.1
