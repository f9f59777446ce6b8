"""Neighbor search returns what FAISS's own search does."""

import numpy as np
import pytest
from sklearn.preprocessing import normalize
from synthetic import SyntheticClassifier

from relgraph.core.runtime.devices import CPU
from relgraph.core.search.index import MAX_FLAT_INDEX_ROWS, build_index, create_searcher


def search_indexes(device, indexes, queries, k):
    return device.download(create_searcher(indexes, device).search_neighbors(device.upload(queries), k))


@pytest.mark.parametrize("row_count", [30, 3000, 9000])
@pytest.mark.parametrize("query_count", [0, 1, 5, 700])
def test_indexes_with_the_same_centroids_are_searched_as_faiss_searches_one(data_generator, row_count, query_count):
    vectors = normalize(data_generator.sample_rows(row_count).features)
    queries = 40 * data_generator.sample_rows(query_count, seed=1).features
    full_index = build_index(vectors, 50)
    indexes = [build_index(chunk, 50, full_index) for chunk in np.split(vectors, [row_count - 20, row_count - 1])]
    if row_count > MAX_FLAT_INDEX_ROWS:
        indexes[0].nprobe = full_index.nprobe

    products, entries = search_indexes(CPU, indexes, queries, 50)

    expected_products, expected_entries = full_index.search(queries, 50)
    is_hit = entries >= 0
    assert products.shape == (query_count, 50)
    np.testing.assert_array_equal(is_hit, expected_entries >= 0)
    np.testing.assert_allclose(products[is_hit], expected_products[is_hit], atol=1e-4)
    np.testing.assert_allclose(np.vecdot(vectors[entries], queries[:, None])[is_hit], products[is_hit], atol=1e-4)


def test_the_inverted_file_has_high_recall(data_generator):
    vectors = normalize(data_generator.sample_rows(6000).features)
    _, entries = search_indexes(CPU, [build_index(vectors, 100)], vectors[:200], 10)
    exact_entries = np.argsort(-vectors[:200] @ vectors.T)[:, :10]
    assert (entries[:, :, None] == exact_entries[:, None]).any(1).mean() > 0.9


@pytest.mark.parametrize(("row_count", "feature_count"), [(30, 5), (700, 300), (6000, 21)])
def test_a_gpu_finds_the_same_neighbors_as_the_cpu(accelerator, monkeypatch, row_count, feature_count):
    for name, value in {"MAX_CHUNK_ELEMENTS": 2000, "BLOCK_VECTORS": 16, "PROGRAMS_PER_LIST": 2}.items():
        monkeypatch.setattr(f"relgraph.core.search.triton_search.{name}", value)
    classifier = SyntheticClassifier(feature_count=feature_count)
    vectors = normalize(classifier.sample_rows(row_count).features)
    queries = 40 * classifier.sample_rows(5, seed=1).features
    queries[0] = 40 * vectors[-1]
    first_index = build_index(vectors[:-9], 50, device=accelerator)
    indexes = [first_index, build_index(vectors[-9:], 50, first_index)]

    actual, expected = (search_indexes(device, indexes, queries, 50) for device in (accelerator, CPU))

    is_hit = expected.entries >= 0
    np.testing.assert_array_equal(actual.entries >= 0, is_hit)
    np.testing.assert_allclose(actual.products, expected.products, atol=0.05)
    exact_products = np.vecdot(vectors[actual.entries], queries[:, None])
    np.testing.assert_allclose(exact_products[is_hit], expected.products[is_hit], atol=0.05)
    assert actual.entries[0, 0] == row_count - 1
    assert actual.products[0, 0] == pytest.approx(40, rel=1e-6), "a duplicate must be distinguishable from a neighbor"


@pytest.mark.parametrize("row_count", [300, 6000])
@pytest.mark.parametrize("value", [0, np.nan, np.inf, 3e38])
@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_a_degenerate_query_does_not_affect_the_others(data_generator, accelerator, row_count, value, on_gpu):
    device = accelerator if on_gpu else CPU
    indexes = [build_index(normalize(data_generator.sample_rows(row_count).features), 20)]
    queries = data_generator.sample_rows(3, seed=1).features
    _, expected_entries = search_indexes(device, indexes, queries, 20)
    queries[1] = value

    _, entries = search_indexes(device, indexes, queries, 20)

    np.testing.assert_array_equal(entries[::2], expected_entries[::2])
    degenerate_hits = entries[1][entries[1] >= 0]
    assert len(set(degenerate_hits)) == len(degenerate_hits) and (degenerate_hits < row_count).all()
