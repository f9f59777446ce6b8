"""A fake GPU that runs on the CPU. It rejects mixed devices as CUDA does, and counts host synchronizations."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from relgraph.core.graph import triton_executor
from relgraph.core.runtime import threads
from relgraph.core.runtime.devices import Device
from relgraph.core.search import triton_search

CPU, META = torch.device("cpu"), torch.device("meta")
KERNELS = (triton_executor, "plan_kernel"), (triton_executor, "edge_sum_kernel"), (triton_search, "search_kernel")
aten = torch.ops.aten

synchronization_counts = Counter()
"""Keyed by the operation that caused them."""
stream_state = threading.local()


class FakeGpuTensor(torch.Tensor):
    """Reports the meta device, and keeps its values in a CPU tensor."""

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype, device=META)
        tensor.cpu_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, options):
        return FakeGpuMode().__torch_dispatch__(function, types, arguments, options)

    __torch_function__ = torch._C._disabled_torch_function_impl


def unwrap_tensors(tree):
    return tree_map_only(FakeGpuTensor, lambda tensor: tensor.cpu_values, tree)


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class FakeGpuMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments, options):
        tensors = list_tensors((arguments, options))
        is_input_on_gpu = any(isinstance(tensor, FakeGpuTensor) for tensor in tensors)
        if is_input_on_gpu and function != aten.copy_.default:
            is_single_device = all(isinstance(tensor, FakeGpuTensor) or not tensor.dim() for tensor in tensors)
            assert is_single_device, f"{function} mixes devices"
        is_output_on_gpu = is_input_on_gpu
        if options.get("device"):
            is_output_on_gpu = options["device"] == META
            options = options | {"device": CPU}
        if is_input_on_gpu or is_output_on_gpu:
            stream_state.is_busy = True
        is_blocking_copy = tensors and is_output_on_gpu != is_input_on_gpu and not options.get("non_blocking")
        if is_blocking_copy or (is_input_on_gpu and is_data_dependent(function, tensors)):
            synchronization_counts[function.name()] += 1
        result = function(*unwrap_tensors(arguments), **unwrap_tensors(options))
        return tree_map_only(torch.Tensor, FakeGpuTensor, result) if is_output_on_gpu else result


def is_data_dependent(function, tensors):
    """Whether the host must read values to get the result or its shape."""
    if function in (aten.index.Tensor, aten.index_put_.default):
        return any(tensor.dtype == torch.bool for tensor in tensors[1:])
    return torch.Tag.dynamic_output_shape in function.tags or torch.Tag.data_dependent_output in function.tags


class FakeStream:
    """Work runs immediately, but counts as queued until the stream is synchronized."""

    def __init__(self, device=None):
        pass

    def query(self):
        return not vars(stream_state).get("is_busy")

    def synchronize(self):
        stream_state.is_busy = False
        synchronization_counts["stream"] += 1


class InterpretedKernel:
    interpreter_lock = threading.Lock()

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def launch_kernel(*arguments, **options):
            assert all(isinstance(tensor, FakeGpuTensor) for tensor in list_tensors((arguments, options)))
            arguments, options = unwrap_tensors((arguments, options))
            assert all(tensor.is_contiguous() for tensor in list_tensors((arguments, options)))
            with self.interpreter_lock, _disable_current_modes():
                self.kernel[grid](*arguments, **options)

        return launch_kernel


@contextmanager
def create_fake_gpu():
    run_thread, create_empty = threading.Thread.run, torch.empty
    properties = SimpleNamespace(total_memory=80 << 30, major=9, minor=0)

    def run_thread_in_mode(thread):
        with FakeGpuMode():  # A dispatch mode is thread-local.
            run_thread(thread)

    with pytest.MonkeyPatch.context() as patch, FakeGpuMode(), ThreadPoolExecutor(2) as pool:
        patch.setattr(threads, "_get_thread_pool", lambda process_id: pool)  # Existing threads lack the mode.
        for module, name in KERNELS:
            patch.setattr(module, name, InterpretedKernel(getattr(module, name)))
        patch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        patch.setattr(triton_search, "BLOCK_VECTORS", 512)  # The interpreter's time grows with the number of steps.
        patch.setattr(triton_search, "PROGRAMS_PER_LIST", 1)
        patch.setattr(torch.cuda, "Stream", FakeStream)
        patch.setattr(torch.cuda, "current_stream", FakeStream)
        patch.setattr(torch.cuda, "stream", nullcontext)
        patch.setattr(torch.cuda, "device", nullcontext)
        patch.setattr(torch, "empty", lambda *shape, pin_memory=False, **options: create_empty(*shape, **options))
        patch.setattr(threading.Thread, "run", run_thread_in_mode)
        yield Device("meta")
