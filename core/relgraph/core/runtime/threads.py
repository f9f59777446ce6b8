"""Multithreading.

Each thread processes whole tasks, such as blocks of rows, with single-threaded BLAS. That is faster than letting BLAS
and FAISS parallelize every small operation, because waking their threads takes longer than the operation itself.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import cache

import numpy as np
import scipy.linalg  # noqa: F401 (compiled code calls scipy's BLAS, which must be loaded before it can be limited)
from threadpoolctl import ThreadpoolController


@cache
def get_thread_count() -> int:
    """Return OMP_NUM_THREADS if it is set, and otherwise the number of cores available to this process."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return (int(requested) if requested.isdecimal() else 0) or os.process_cpu_count() or 1


def run_in_parallel[T](function: Callable[[T], object], tasks: Iterable[T], thread_count: int) -> None:
    """Call `function` on each task. The calling thread participates; an exception or Ctrl-C stops further tasks."""
    remaining_tasks = iter(tasks)
    iterator_lock = threading.Lock()
    stop_event = threading.Event()

    def run_worker() -> None:
        try:
            while not stop_event.is_set():
                with iterator_lock:
                    task = next(remaining_tasks, None)
                if task is None:
                    return
                function(task)
        finally:
            stop_event.set()

    with limit_blas_threads():
        pool = _get_thread_pool(os.getpid())
        futures = [pool.submit(copy_context().run, run_worker) for _ in range(thread_count - 1)]
        try:
            run_worker()
        finally:
            # A future that can still be cancelled was queued behind another caller's work, and is no longer needed.
            started_futures = [future for future in futures if not future.cancel()]
            wait(started_futures)
    for future in started_futures:
        future.result()


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Starting a thread costs as much as scoring a few rows, so threads are reused. A forked process needs its own."""
    return ThreadPoolExecutor(get_thread_count(), "worker")


def sum_in_parallel[T](compute_term: Callable[[T], np.ndarray], tasks: Iterable[T]) -> np.ndarray:
    """Return the float64 sum of the terms. They are added in order, so it does not depend on the thread count."""
    with limit_blas_threads(), ThreadPoolExecutor(get_thread_count()) as pool:
        return sum(pool.map(compute_term, tasks), np.zeros(()))


class _BlasThreadLimiter:
    """BLAS has one process-wide thread count, so the first caller lowers it and the last one restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._caller_count = 0
        self._active_limit = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._caller_count:
                self._active_limit.enter_context(_get_blas_controller().limit(limits=1))
            self._caller_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._caller_count -= 1
                if not self._caller_count:
                    self._active_limit.close()


@cache
def _get_blas_controller() -> ThreadpoolController:
    """Libraries built on OpenMP, such as FAISS's BLAS, are excluded: their thread count is per calling thread."""
    controller = ThreadpoolController().select(user_api="blas")
    paths = [library["filepath"] for library in controller.info() if library.get("threading_layer") != "openmp"]
    return controller.select(filepath=paths)


limit_blas_threads = _BlasThreadLimiter()
"""Inside `with limit_blas_threads():`, BLAS runs only on the calling thread."""
