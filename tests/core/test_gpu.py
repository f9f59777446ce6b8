"""The GPU code path end to end: on a GPU if there is one, and otherwise on a fake one."""

import os
import subprocess
import sys
from copy import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from synthetic import add_jitter, as_dataset, score_with_store, to_arrays

from relgraph.core import device_check
from relgraph.core.errors import InputError
from relgraph.core.graph.nodes import Nodes
from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.core.runtime.devices import CPU, select_top_k
from relgraph.core.store.store import load_store
from relgraph.indexer.audit import audit
from relgraph.indexer.index import index
from relgraph.service import Scorer

COMPILE_FOR_HOPPER = """
import triton
from triton.backends.compiler import GPUTarget
from relgraph.core.graph.triton_executor import edge_sum_kernel, plan_kernel
from relgraph.core.search.triton_search import search_kernel

TYPES = dict(
    row_arrays=("*fp32", "*fp32", "*i64", "*fp32", "*i64"),
    column_arrays=("*fp16", "*fp16", "*i64", "*fp32"),
    plan=("*i32", "*i32"),
    outputs=("*fp32", "*fp32", "*fp32"),
    kernel_parameters=("fp32", "fp32", "fp32"),
    threshold="fp32",
    **dict.fromkeys(["upper_bounds", "vectors"], "*fp16"),
    **dict.fromkeys(["planned_rows", "planned_counts"], "*i32"),
    **dict.fromkeys(["queries", "products"], "*fp32"),
    **dict.fromkeys(["probed_lists", "entries", "list_offsets", "candidate_entries"], "*i64"),
)
SIZES = dict(FEATURES=1024, CLASSES=1000, TILE=128, BLOCK=64, STEP=256, DIMENSION=1001, STRIDE=1008, PROBES=8)

for kernel in (plan_kernel, edge_sum_kernel, search_kernel):
    signature = {name: "constexpr" if name.isupper() else TYPES.get(name, "i32") for name in kernel.arg_names}
    constants = {name: SIZES.get(name, True) for name in kernel.arg_names if name.isupper()}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    print(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8}).asm["ptx"])
"""
ALPHA = 0.05
MAX_ERRORS = {
    "outlier_score": 0.2,
    "outlier_p": 0.06,
    "label_score": 0.06,
    "error_score": 0.03,
    "cut_score": 0.005,
    "relation_outlier": 0.005,
}
"""For any row. Rounding to float16 can swap a row's last neighbor for the next one, which moves its scores."""


def assert_same_scores(actual, expected):
    for name, max_error in MAX_ERRORS.items():
        actual_column, expected_column = actual.scores[name], expected.scores[name]
        np.testing.assert_allclose(actual_column, expected_column, rtol=0.01, atol=max_error, err_msg=name)
        assert np.isclose(actual_column, expected_column, 0.01, max_error / 10, equal_nan=True).mean() > 0.95, name
    np.testing.assert_allclose(actual.conflicts.weights, expected.conflicts.weights, atol=0.005)
    for name in ("status", "duplicate_of"):
        np.testing.assert_array_equal(actual.scores[name], expected.scores[name], err_msg=name)

    # A flag may differ only if the row's score is within rounding of the threshold.
    is_borderline = (abs(expected.scores["outlier_p"] - ALPHA) < 0.011) | (
        abs(expected.scores["label_score"] - 0.5) < 0.01
    )
    assert is_borderline.mean() < 0.05
    for name in ("is_outlier", "is_label_error", "suggested_label"):
        np.testing.assert_array_equal(actual.scores[name][~is_borderline], expected.scores[name][~is_borderline], name)


def test_a_store_gives_the_same_scores_wherever_it_is_built_and_served(accelerator, data_generator, tmp_path):
    training_rows = data_generator.sample_rows(500)
    calibration = as_dataset(data_generator.sample_rows(200, seed=1))
    rows = concatenate_rows(
        [data_generator.sample_rows(150, seed=2), data_generator.sample_ood_rows(10), add_jitter(training_rows[:5])]
    )
    rows.labels[::4] = -1
    rows.features[1] = np.nan

    results = []
    for build_device in (CPU, accelerator):
        index(as_dataset(training_rows), tmp_path / build_device.name, calibration, device=build_device)
        for serving_device in (CPU, accelerator):
            store, _ = load_store(tmp_path / build_device.name, serving_device)
            assert store.corpus.device == serving_device
            results.append(score_with_store(store, rows, conflict_count=3, alpha=ALPHA))

    expected, *other_results = results
    assert expected.scores["is_outlier"].sum() > 10 and expected.scores["is_label_error"].sum() > 5
    assert (expected.scores["duplicate_of"] >= 0).sum() == 5
    for actual in other_results:
        assert_same_scores(actual, expected)


@pytest.mark.parametrize("options", [{"labels": None}, {"conflicts": 5}], ids=["unlabelled", "labelled"])
def test_a_one_row_call_synchronizes_with_the_device_once(accelerator, store, data_generator, options):
    if accelerator.name != "meta":
        pytest.skip("only the fake GPU counts synchronizations")
    from fake_gpu import synchronization_counts

    with Scorer(store, device=accelerator) as scorer:
        synchronization_counts.clear()
        assert scorer.score(**to_arrays(data_generator.sample_rows(1)) | options).status == "ok"
    assert synchronization_counts.total() == 1, synchronization_counts
    mask = accelerator.upload(np.array([True, False]))
    assert mask[mask].sum().item() + len(mask.nonzero()) == 2
    assert synchronization_counts.total() == 4, "the fake GPU must count masks, scalar reads and dynamic shapes"


def test_data_larger_than_the_gpu_streams_through_it(accelerator, data_generator, tmp_path, monkeypatch):
    training = as_dataset(data_generator.sample_rows(500))
    expected = audit(training, device=CPU).scores
    upload_sizes, to_device = [], Nodes.to_device

    def record_upload(nodes, device, **options):
        if device == accelerator:
            upload_sizes.append(len(nodes))
        return to_device(nodes, device, **options)

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=300_000))
    monkeypatch.setattr(Nodes, "to_device", record_upload)

    actual = audit(training, device=accelerator).scores

    assert 3 * max(upload_sizes) <= accelerator.get_row_capacity(30) < 500
    np.testing.assert_allclose(actual["cut_score"], expected["cut_score"], atol=0.01)
    np.testing.assert_allclose(actual["relation_outlier"], expected["relation_outlier"], rtol=0.01)
    index(training, tmp_path, as_dataset(data_generator.sample_rows(200, seed=1)), device=CPU)
    assert load_store(tmp_path, accelerator).store.corpus.device == CPU


@pytest.mark.parametrize("column_count", [5, 700, 1031])
def test_grouped_top_k_returns_the_largest_values(accelerator, column_count):
    matrix = np.random.default_rng(0).standard_normal((9, column_count), np.float32)
    matrix[0, -1] = 9
    values, indices = accelerator.download(list(select_top_k(accelerator.upload(matrix), 5)))
    np.testing.assert_array_equal(indices, np.argsort(-matrix)[:, :5])
    np.testing.assert_array_equal(values, np.take_along_axis(matrix, indices, 1))


def test_float16_preserves_the_outlier_scores_of_features_with_a_large_offset(accelerator, data_generator):
    rows = data_generator.sample_rows(400)
    data = as_dataset(replace(rows, features=rows.features + 5))
    actual, expected = (audit(data, device=device).scores["outlier_score"] for device in (accelerator, CPU))
    errors = abs(actual - expected)
    assert np.quantile(errors, 0.9) < 0.02
    assert errors.max() < MAX_ERRORS["outlier_score"]


def test_the_kernels_compile_and_use_the_tensor_cores(tmp_path):
    """The interpreter accepts much that the compiler rejects, and compiling needs no GPU."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert "wgmma" in subprocess.check_output([sys.executable, "-c", COMPILE_FOR_HOPPER], env=environment, text=True)


def fail_without_compiler(sum_edge_weights, task):
    raise RuntimeError("Failed to find C compiler")


def drop_edge_signs(sum_edge_weights, task):
    return sum_edge_weights(replace(task, signed=False))


@pytest.mark.parametrize(
    ("broken_executor", "reason"), [(fail_without_compiler, "C compiler"), (drop_edge_signs, "differs from the CPU's")]
)
def test_a_gpu_that_fails_its_self_check_is_not_used(accelerator, monkeypatch, caplog, broken_executor, reason):
    from relgraph.core.graph import triton_executor

    monkeypatch.setattr(device_check, "select_device", lambda requested: accelerator)
    assert device_check.select_verified_device("cuda") == accelerator
    monkeypatch.setattr(device_check, "_run_self_check", device_check._run_self_check.__wrapped__)
    monkeypatch.setattr(triton_executor, "sum_edge_weights", partial(broken_executor, triton_executor.sum_edge_weights))
    assert device_check.select_verified_device("auto") == CPU
    assert reason in caplog.text
    with pytest.raises(InputError, match=reason):
        device_check.select_verified_device("cuda")
