from dataclasses import replace

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

from relgraph.core.pruning import votes
from relgraph.core.pruning.cells import CellAssignment, assign_histogram_cells, assign_kernel_cells
from relgraph.core.pruning.densities import Binning, Densities, estimate_sampling_noise
from relgraph.core.pruning.greedy import RemovalCurve, remove_greedily
from relgraph.core.pruning.projection import LabelledPoints, project_features
from relgraph.core.pruning.votes import compute_votes

ROW_COUNT = 1500
CLUSTER_SIZE = 100
MEDIAN_SOURCE_SIZE = 200
ALL_TRUSTED = np.ones(ROW_COUNT, bool)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def iid_rows(rng):
    """Three identically distributed sources."""
    points = rng.normal(size=(ROW_COUNT, 2)).astype(np.float32)
    labels = (points[:, 0] > 0).astype(np.int64)
    return LabelledPoints(points, labels, sources=np.arange(ROW_COUNT) * 3 // ROW_COUNT)


@pytest.fixture
def clustered_rows(iid_rows):
    """The first `CLUSTER_SIZE` rows, all of source 0, are far from the others."""
    is_in_cluster = np.arange(ROW_COUNT) < CLUSTER_SIZE
    return replace(iid_rows, points=iid_rows.points + 8 * is_in_cluster[:, None])


def create_joint_binning(rows, rng, assign_cells=assign_histogram_cells):
    return Binning.create_joint(rows, assign_cells(rows.points, MEDIAN_SOURCE_SIZE, rng))


def test_projection_finds_an_informative_column_despite_scales_and_extreme_values(rng):
    labels = rng.integers(2, size=ROW_COUNT)
    features = rng.normal(size=(ROW_COUNT, 40)) * 1000
    features[:, 7] = (rng.normal(size=ROW_COUNT) + 5 * labels) / 1000
    features[0, 7] = 1e9
    features[:, 8] = 3
    points = project_features(features.astype(np.float32), labels, ALL_TRUSTED, 2, rng)
    assert points.shape == (ROW_COUNT, 2)
    assert abs(np.corrcoef(points[:, 0], labels)[0, 1]) > 0.9


def test_projection_preserves_classes_with_equal_means(rng):
    features = rng.normal(size=(ROW_COUNT, 3)).astype(np.float32)
    labels = (features[:, 0] * features[:, 1] > 0).astype(np.int64)
    points = project_features(features, labels, ALL_TRUSTED, 6, rng)
    classifier = KNeighborsClassifier().fit(points[500:], labels[500:])
    assert classifier.score(points[:500], labels[:500]) > 0.9


def test_a_row_does_not_vote_for_itself(iid_rows, rng):
    mislabelled_index = iid_rows.points[:, 0].argmin()
    labels = iid_rows.labels.copy()
    labels[mislabelled_index] = 1
    result = compute_votes(replace(iid_rows, labels=labels), ALL_TRUSTED, rng)
    assert result.consensus[mislabelled_index] == 0
    assert not result.for_label[mislabelled_index].any()


def test_votes_do_not_depend_on_the_block_size(iid_rows, monkeypatch):
    expected = compute_votes(iid_rows, ALL_TRUSTED, np.random.default_rng(0))
    monkeypatch.setattr(votes, "MAX_BLOCK_VOTES", 1000)
    actual = compute_votes(iid_rows, ALL_TRUSTED, np.random.default_rng(0))
    np.testing.assert_array_equal(actual.consensus, expected.consensus)
    np.testing.assert_allclose(actual.confusion, expected.confusion, rtol=1e-4)


def test_subsampling_the_reference_rows_preserves_a_rare_class(clustered_rows, rng, monkeypatch):
    is_rare = np.arange(ROW_COUNT) % 50 == 0
    points = np.where(is_rare[:, None], clustered_rows.points - 20, clustered_rows.points)
    labels = np.where(is_rare, 2, clustered_rows.labels)
    monkeypatch.setattr(votes, "MAX_REFERENCE_ROWS", 60)
    result = compute_votes(LabelledPoints(points, labels, clustered_rows.sources), ALL_TRUSTED, rng)
    assert (result.consensus[is_rare] == 2).all()


def test_kernel_weights_sum_to_one_and_peak_at_the_nearest_cell(iid_rows, rng):
    cells = assign_kernel_cells(iid_rows.points, MEDIAN_SOURCE_SIZE, rng)
    np.testing.assert_allclose(cells.weights.sum(1), 1)
    assert (cells.weights.argmax(1) == 0).all()
    assert 0.3 < cells.weights[:, 0].mean() < 0.9


@pytest.mark.parametrize("order", [0.5, 1, 2])
@pytest.mark.parametrize("assign_cells", [assign_histogram_cells, assign_kernel_cells])
def test_gains_approximate_the_effect_of_removal(clustered_rows, rng, assign_cells, order):
    binning = create_joint_binning(clustered_rows, rng, assign_cells)
    row_indices = np.arange(0, ROW_COUNT, 50)
    initial = Densities(binning, order)
    expected_gains = []
    for row_index in row_indices:
        densities = Densities(binning, order)
        densities.remove_rows(np.array([row_index]))
        expected_gains.append(initial.global_divergence - densities.global_divergence)
    np.testing.assert_allclose(initial.estimate_gains(row_indices), expected_gains, atol=0.1 * max(expected_gains))


def test_incremental_removal_matches_batch_removal(iid_rows, rng):
    binning = Binning.create_conditional(iid_rows, assign_histogram_cells(iid_rows.points, MEDIAN_SOURCE_SIZE, rng))
    removed_indices = rng.permutation(ROW_COUNT)[:60]
    actual = Densities(binning, 2)
    for row_index in removed_indices:
        actual.remove_rows(np.array([row_index]))
    expected = Densities(binning, 2)
    expected.remove_rows(removed_indices)
    all_indices = np.arange(ROW_COUNT)
    np.testing.assert_allclose(actual.pairwise_divergences, expected.pairwise_divergences)
    np.testing.assert_allclose(actual.estimate_gains(all_indices), expected.estimate_gains(all_indices))


def test_conditional_densities_ignore_the_class_mix():
    labels = np.repeat([0, 1, 0, 1], [90, 10, 10, 90])
    rows = LabelledPoints(np.zeros((200, 1), np.float32), labels, sources=np.repeat([0, 1], 100))
    cells = CellAssignment.from_indices(2, labels)
    assert Densities(Binning.create_conditional(rows, cells), 1).global_divergence == pytest.approx(0, abs=1e-9)
    assert Densities(Binning.create_joint(rows, cells), 1).global_divergence > 1


def test_only_different_sources_exceed_the_sampling_noise(iid_rows, clustered_rows, rng):
    for rows, expected in ((iid_rows, False), (clustered_rows, True)):
        binning = create_joint_binning(rows, rng)
        noise = estimate_sampling_noise(binning, 1, rng)
        assert (Densities(binning, 1).global_divergence > noise.upper_bound) == expected


@pytest.mark.parametrize("order", [0.5, 1, 2])
def test_greedy_removal_starts_with_the_cluster(clustered_rows, rng, order):
    binning = create_joint_binning(clustered_rows, rng)
    curve = remove_greedily(Densities(binning, order), np.arange(ROW_COUNT), ROW_COUNT // 2)
    assert len(set(curve.row_indices)) == len(curve.row_indices) <= ROW_COUNT // 2
    assert (curve.row_indices[:CLUSTER_SIZE] < CLUSTER_SIZE).mean() > 0.85
    removed_count = curve.find_divergence(estimate_sampling_noise(binning, order, rng).mean)
    assert 0.85 * CLUSTER_SIZE <= removed_count <= 1.4 * CLUSTER_SIZE


def test_greedy_removal_is_limited_to_the_candidates(clustered_rows, rng):
    densities = Densities(create_joint_binning(clustered_rows, rng), 1)
    curve = remove_greedily(densities, np.arange(20), ROW_COUNT)
    assert sorted(curve.row_indices) == list(range(20))


def test_the_change_point_is_at_the_end_of_a_quadratic_decay():
    removed_counts = np.arange(501)
    divergences = 10 * (1 - removed_counts / 100).clip(min=0) ** 2 + 0.05 * (1 - removed_counts / 1000)
    curve = RemovalCurve(np.arange(500), removed_counts, divergences)
    assert 95 <= curve.find_change_point(noise_bound=0.05, max_removed_count=500) <= 100


@pytest.mark.parametrize(("target", "expected_count"), [(9, 0), (2, 10), (1.5, 20), (0, 20)])
def test_find_divergence_stops_at_the_target_or_the_minimum(target, expected_count):
    curve = RemovalCurve(np.arange(30), np.array([0, 10, 20, 30]), np.array([4, 2, 1, 1.2]))
    assert curve.find_divergence(target) == expected_count
