"""Progress reporting for long computations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

ProgressListener = Callable[[str, float], None]
"""Receives the name of a stage and its completed fraction."""

_listener: ContextVar[ProgressListener] = ContextVar("progress_listener", default=lambda stage, fraction: None)


@contextmanager
def report_progress_to(listener: ProgressListener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def create_progress_callback(stage: str) -> Callable[[float], None]:
    """Return a callback that takes the completed fraction of `stage`. Any thread may call it."""
    return partial(_listener.get(), stage)


def track_progress[T](steps: Sequence[T], stage: str) -> Iterator[T]:
    report_progress = create_progress_callback(stage)
    for completed_count, step in enumerate(steps):
        report_progress(completed_count / len(steps))
        yield step
    report_progress(1)
