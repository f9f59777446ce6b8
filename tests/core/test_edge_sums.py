"""Both executors against the dense formulas. Without a GPU, the Triton kernel runs in its interpreter."""

import dense
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import SyntheticClassifier

from relgraph.core.graph import graph
from relgraph.core.graph.edge_sums import EdgeSumTask
from relgraph.core.graph.graph import RelationGraph, get_executor
from relgraph.core.graph.kernel import Kernel
from relgraph.core.graph.nodes import Nodes
from relgraph.core.graph.tiles import Tiles, compute_tile_order, plan_tiles
from relgraph.core.runtime.devices import CPU

kernels = st.builds(
    Kernel,
    temperature=st.sampled_from([1, 2.5, 4, 6]),
    cutoff=st.sampled_from([0, 0.03, 0.3]),
    similarity=st.sampled_from(["cosine", "rbf"]),
    gamma=st.sampled_from([0.5, 2]),
    use_probs=st.booleans(),
)
classifiers = st.builds(
    SyntheticClassifier,
    class_count=st.sampled_from([2, 3, 17, 70]),
    feature_count=st.sampled_from([1, 5, 16, 67]),
    logit_scale=st.sampled_from([0.05, 1]),
    seed=st.integers(0, 9),
)
sizes = st.sampled_from([1, 2, 7, 63, 129, 300])


@pytest.fixture(scope="module", params=["cpu", "accelerator"])
def backend(request):
    """A device, and the relative error that its precision allows."""
    return (CPU, 2e-5) if request.param == "cpu" else (request.getfixturevalue("accelerator"), 6e-3)


def sort_into_tiles(rows):
    return rows[compute_tile_order(rows)]


def sum_edges(device, kernel, rows, columns, factors, **options):
    tiles = Tiles.from_nodes(Nodes.from_rows(columns)).to_device(device)
    nodes = Nodes.from_rows(rows).to_device(device)
    task = EdgeSumTask(kernel, nodes, tiles, device.upload(np.float32(factors)), **options)
    return device.download(get_executor(device)(task))


def compute_tolerances(rows, columns, kernel, error):
    """Return (n,) each row's summed tolerance: an edge's rounding, or all of it if it could cross the cutoff."""
    base = dense.compute_kernel_matrix(rows, columns, Kernel(1, 0, kernel.similarity, kernel.gamma, kernel.use_probs))
    is_borderline = abs(base - kernel.cutoff) < error
    return (base**kernel.temperature * (error * kernel.temperature + is_borderline) + error / 10).sum(1)


@settings(max_examples=25)
@given(classifier=classifiers, kernel=kernels, row_count=sizes, column_count=sizes, signed=st.booleans())
def test_sums_between_two_sets(backend, classifier, kernel, row_count, column_count, signed):
    device, error = backend
    rows = classifier.sample_rows(row_count, seed=1)
    columns = sort_into_tiles(classifier.sample_rows(column_count, seed=2))
    factors = np.linspace(-1, 1, column_count)

    actual = sum_edges(device, kernel, rows, columns, factors, signed=signed).row_sums

    expected = (dense.compute_weights if signed else dense.compute_kernel_matrix)(rows, columns, kernel) @ factors
    assert (abs(actual - expected) <= compute_tolerances(rows, columns, kernel, error)).all()


@settings(max_examples=20)
@given(classifier=classifiers, kernel=kernels, row_count=sizes, signed=st.booleans())
def test_sums_within_one_set(backend, classifier, kernel, row_count, signed):
    device, error = backend
    rows = sort_into_tiles(classifier.sample_rows(row_count))
    subset = np.arange(0, row_count, 2)
    factors = np.linspace(-1, 1, len(subset), dtype=np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph, "CPU_BLOCK_ROWS", 100)
        patch.setattr(graph, "GPU_BLOCK_ROWS", 100)
        relation_graph = RelationGraph(Nodes.from_rows(rows), device)
        totals = relation_graph.sum_all_edges(kernel, "")
        subset_sums = relation_graph.sum_subset_edges(kernel, subset, factors, "", signed=signed)

    weights = dense.compute_weights(rows, rows, kernel)
    tolerances = compute_tolerances(rows, rows, kernel, error)
    assert (abs(totals - weights.sum(1)) <= tolerances).all()
    edges = weights if signed else abs(weights) * (1 - np.eye(row_count))
    assert (abs(subset_sums - edges[:, subset] @ factors) <= tolerances).all()


@settings(max_examples=15)
@given(classifier=classifiers, row_count=sizes, column_count=st.sampled_from([1, 63, 700]), k=st.sampled_from([1, 5]))
def test_top_k_returns_the_largest_edge_weights(backend, classifier, row_count, column_count, k):
    device, error = backend
    rows = classifier.sample_rows(row_count, seed=1)
    columns = sort_into_tiles(classifier.sample_rows(column_count, seed=2))

    sums = sum_edges(device, Kernel(), rows, columns, np.ones(column_count), top_k=k)

    weights = dense.compute_weights(rows, columns).clip(min=0)
    expected = -np.sort(-np.pad(weights, ((0, 0), (0, k))))[:, :k]
    np.testing.assert_allclose(sums.top_weights, expected, atol=error, rtol=0)
    weights_at_columns = np.take_along_axis(weights, sums.top_columns, 1) * (sums.top_weights > 0)
    np.testing.assert_allclose(sums.top_weights, weights_at_columns, atol=error, rtol=0)


def test_a_gpu_processes_many_rows_in_chunks(accelerator, data_generator, monkeypatch):
    monkeypatch.setattr("relgraph.core.graph.triton_executor.MAX_CHUNK_ELEMENTS", 2000)
    rows = data_generator.sample_rows(50, seed=1)
    columns = sort_into_tiles(data_generator.sample_rows(100))
    actual, expected = (
        sum_edges(device, Kernel(), rows, columns, np.ones(100), top_k=2) for device in (accelerator, CPU)
    )
    np.testing.assert_allclose(actual.row_sums, expected.row_sums, atol=0.02)
    np.testing.assert_allclose(actual.top_weights, expected.top_weights, atol=0.005)


@pytest.mark.parametrize("logit_scale", [0.1, 0.3, 1])
def test_skipping_tiles_loses_no_edge(backend, logit_scale):
    device, error = backend
    kernel = Kernel(temperature=1)
    rows = sort_into_tiles(
        SyntheticClassifier(class_count=300, logit_scale=logit_scale, smoothing=0.5).sample_rows(600)
    )
    actual = RelationGraph(Nodes.from_rows(rows), device).sum_all_edges(kernel, "")
    expected = dense.compute_weights(rows, rows, kernel).sum(1)
    assert (abs(actual - expected) <= compute_tolerances(rows, rows, kernel, error)).all()


def test_most_pairs_are_skipped_when_there_are_many_classes():
    nodes = Nodes.from_rows(sort_into_tiles(SyntheticClassifier(class_count=100, feature_count=64).sample_rows(12_800)))
    tiles = Tiles.from_nodes(nodes)
    _, row_counts = plan_tiles.py_func(nodes.probs[::100], tiles.max_probs, tiles.size, Kernel.cutoff, -1)
    assert 0 < row_counts.sum() * tiles.size < 0.1 * 128 * len(nodes)
