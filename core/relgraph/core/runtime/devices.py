"""The compute device: the CPU with numpy arrays, or a GPU with torch tensors.

Importing torch takes seconds and most of a gigabyte, so it is only imported if there is a GPU.
"""

import ctypes
import logging
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
lazy import torch

from relgraph.core.errors import InputError
from relgraph.core.runtime.ranks import get_local_rank, reduce_min

type Array = Any
"""A numpy array on the CPU, or a torch tensor on a GPU."""

USABLE_MEMORY_FRACTION = 0.8
"""The fraction of GPU memory that stored rows may use. The rest is for the driver and for temporaries."""
ROW_OVERHEAD_BYTES = 512
"""The GPU memory of a row, apart from its features and probabilities."""
UPLOAD_BLOCK_ELEMENTS = 1 << 24
VECTOR_WIDTH = 8
"""A GPU loads this many float16 values per instruction, if the row stride is a multiple of it."""
TOP_K_GROUP_SIZE = 32
"""`select_top_k` first reduces groups of this many columns to their maximum, which is far cheaper than sorting."""

KERNEL_LAUNCH_LOCK = threading.Lock()
"""Hold this to launch a kernel. Triton compiles a kernel at its first launch, and that is not thread-safe."""

log = logging.getLogger(__name__)
_thread_streams = threading.local()


@dataclass(frozen=True)
class Device:
    name: str
    """cpu or cuda:N."""

    def __str__(self) -> str:
        return self.name

    @cached_property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    def get_row_capacity(self, values_per_row: int) -> int:
        """Return how many float16 rows fit on the GPU. All ranks use the smallest GPU, to execute the same steps."""
        total_bytes = torch.cuda.get_device_properties(self.name).total_memory
        usable_bytes = reduce_min(int(USABLE_MEMORY_FRACTION * total_bytes))
        return usable_bytes // (2 * values_per_row + ROW_OVERHEAD_BYTES)

    def activate(self) -> AbstractContextManager[object]:
        """All work on the device must run inside this block. After it, any thread may use the resulting tensors."""
        return nullcontext() if self.is_cpu else _activate_thread_stream(self.name)

    def upload(self, array: np.ndarray, *, aligned: bool = False) -> Array:
        """Copy an array to the device. `aligned` pads a matrix with zero columns to a multiple of `VECTOR_WIDTH`."""
        if self.is_cpu:
            return array
        if aligned and (padding := -array.shape[1] % VECTOR_WIDTH):
            array = np.pad(array, ((0, 0), (0, padding)))
        return _to_tensor(array).to(self.name, non_blocking=True)

    def upload_float16(self, matrices: Sequence[np.ndarray]) -> Array:
        """Concatenate matrices into one aligned float16 matrix on the GPU.

        The CPU converts each block into pinned memory while the GPU copies the previous block.
        """
        column_count = matrices[0].shape[1]
        shape = sum(map(len, matrices)), column_count + -column_count % VECTOR_WIDTH
        output = torch.zeros(shape, dtype=torch.float16, device=self.name)
        block_size = max(1, UPLOAD_BLOCK_ELEMENTS // column_count)
        offset = 0
        for matrix in matrices:
            for start in range(0, len(matrix), block_size):
                block = matrix[start : start + block_size]
                pinned = torch.empty(block.shape, dtype=torch.float16, pin_memory=True).copy_(_to_tensor(block))
                output[offset : offset + len(block), :column_count].copy_(pinned, non_blocking=True)
                offset += len(block)
        return output

    def download[T](self, results: T) -> T:
        """Convert the tensors in nested lists and named tuples to numpy arrays, with a single synchronization."""
        if self.is_cpu:
            return results
        host_tensors = _map_tensors(lambda tensor: tensor.to("cpu", non_blocking=True), results)
        torch.cuda.current_stream().synchronize()
        return _map_tensors(lambda tensor: tensor.numpy(), host_tensors)


CPU = Device("cpu")


def select_device(requested: object = "auto") -> Device:
    """Parse auto, cpu, cuda or cuda:N. `auto` selects a GPU if there is one, and each rank of a job gets its own."""
    if isinstance(requested, Device):
        return requested
    name = str(requested)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        return CPU
    gpu_count = _count_gpus()
    if name == "auto" and not gpu_count:
        return CPU
    index = int(name.partition(":")[2] or get_local_rank())
    if index >= gpu_count:
        raise InputError(f"there is no device cuda:{index}: torch can use {gpu_count} GPUs")
    return Device(f"cuda:{index}")


def get_aligned_chunk_size(max_row_count: int) -> int:
    """Round down to a power of two. Chunks of that size stay aligned, which cuBLAS and Triton need to be fast."""
    return 1 << max(0, max_row_count.bit_length() - 1)


def select_top_k(matrix: Array, k: int) -> tuple[Array, Array]:
    """Return the `k` largest values in each row of a GPU matrix, in descending order, and their column indices."""
    group_count = matrix.shape[1] // TOP_K_GROUP_SIZE
    if group_count <= 2 * k:
        return matrix.topk(k)
    # The k largest values are in the k groups with the largest maxima, or in the remainder that fills no group.
    grouped_width = group_count * TOP_K_GROUP_SIZE
    group_maxima = matrix[:, :grouped_width].unflatten(1, (TOP_K_GROUP_SIZE, group_count)).amax(1)
    top_groups = group_maxima.topk(k, sorted=False).indices
    members = top_groups[:, :, None] + torch.arange(0, grouped_width, group_count, device=matrix.device)
    remainder = torch.arange(grouped_width, matrix.shape[1], device=matrix.device).expand(len(matrix), -1)
    candidates = torch.cat([members.flatten(1), remainder], 1)
    values, indices = matrix.gather(1, candidates).topk(k)
    return values, candidates.gather(1, indices)


@contextmanager
def _activate_thread_stream(device_name: str) -> Iterator[None]:
    """Each thread has its own CUDA stream, so a single row never queues behind another thread's batch.

    Autocast is disabled because the caller's program may have enabled it, and raw features can overflow float16.
    """
    streams = vars(_thread_streams)
    if device_name not in streams:
        streams[device_name] = torch.cuda.Stream(device_name)
    stream = streams[device_name]
    with torch.cuda.device(device_name), torch.cuda.stream(stream), torch.autocast("cuda", enabled=False):
        yield
        if not stream.query():
            stream.synchronize()


def _map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, list | tuple):
        return function(tree)
    children = [_map_tensors(function, child) for child in tree]
    return getattr(tree, "_make", type(tree))(children)


def _to_tensor(array: np.ndarray) -> Array:
    is_shareable = array.flags.carray and min(array.strides) >= 0
    return torch.from_numpy(array if is_shareable else array.copy())


def _count_gpus() -> int:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # Without the NVIDIA driver, torch need not be imported.
        return 0
    if not torch.cuda.is_available():
        log.warning("The NVIDIA driver is installed, but torch finds no usable GPU. The driver may be too old")
        return 0
    return torch.cuda.device_count()
