"""Work distribution among the processes (ranks) of a `torchrun` job. A single process does all the work itself.

Every rank runs the same code on the same rows. An idle rank claims the next step, which balances the load by each
step's real cost. The ranks then all-reduce their partial results.
"""

import os
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from typing import Any

import numpy as np
lazy import torch
lazy import torch.distributed as dist
lazy from torch.distributed.rendezvous import rendezvous

from relgraph.core.errors import InputError
from relgraph.core.runtime.progress import track_progress

RANK_TIMEOUT = timedelta(hours=2)
"""How long a rank waits for a slow rank. A dead rank closes its connections, which is detected at once."""
HANDSHAKE_POLL_SECONDS = 0.01
CHECKSUM_ROW_COUNT = 1024
"""`verify_same_input` reads at least this many evenly spaced rows of a matrix, which may be memory-mapped."""


@dataclass(frozen=True)
class _StageRecord:
    name: str
    run_counts: np.ndarray
    """(step count,) int64: how many times this rank ran each step."""


@dataclass(frozen=True)
class _DistributedJob:
    key_value_store: Any
    """A view of the rendezvous store whose keys belong to this run alone."""
    stage_numbers: Iterator[int] = field(default_factory=count)
    unverified_stages: list[_StageRecord] = field(default_factory=list)


_job: ContextVar[_DistributedJob | None] = ContextVar("distributed_job", default=None)


def is_leader() -> bool:
    """Whether this process writes the results."""
    return _is_single_process() or os.environ.get("RANK", "0") == "0"


def get_local_rank() -> int:
    """Return this process's index among the ranks on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) if _job.get() else 0


@contextmanager
def join_process_group() -> Iterator[None]:
    """Distribute the work inside this block among the ranks, if there are several.

    No rank leaves the block before all have finished it, so the job's next command can read the leader's output.
    """
    if _is_single_process():
        yield
        return
    store, rank, world_size = next(rendezvous("env://", timeout=RANK_TIMEOUT))
    # The rendezvous store outlives a command and a restart, and keeps their gloo addresses and step counters.
    run_id = _publish_run_id(store, world_size) if rank == 0 else _request_run_id(store, rank)
    run_store = dist.PrefixStore(f"relgraph/run/{run_id}", store)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=run_store, rank=rank, world_size=world_size, timeout=RANK_TIMEOUT)
    token = _job.set(_DistributedJob(run_store))
    try:
        yield
        reduce_min(0)  # A barrier.
    finally:
        _job.reset(token)
        dist.destroy_process_group()


@contextmanager
def suspend_process_group() -> Iterator[None]:
    """Run this block as a single process, for work that the other ranks do not take part in."""
    token = _job.set(None)
    try:
        yield
    finally:
        _job.reset(token)


def _publish_run_id(store: Any, world_size: int) -> str:
    """Create an id for this run, and return it once every other rank has acknowledged it.

    A rank receives the id under a random key of its own choice, so it cannot read that of an earlier run. A count of
    commands or restarts would not do: it differs between ranks after a crash, or after a machine joins the job.
    """
    run_id = uuid.uuid4().hex
    deadline = time.monotonic() + RANK_TIMEOUT.total_seconds()
    for rank in range(1, world_size):
        while not store.check([f"relgraph/acknowledgment/{run_id}/{rank}"]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {rank} did not join within {RANK_TIMEOUT}; every rank must run the command")
            # This may still be the request of an earlier run, whose reply nobody reads.
            reply_key = store.get(f"relgraph/request/{rank}").decode()
            store.set(reply_key, run_id)
            time.sleep(HANDSHAKE_POLL_SECONDS)
    return run_id


def _request_run_id(store: Any, rank: int) -> str:
    reply_key = f"relgraph/reply/{uuid.uuid4().hex}"
    store.set(f"relgraph/request/{rank}", reply_key)
    run_id = store.get(reply_key).decode()
    store.set(f"relgraph/acknowledgment/{run_id}/{rank}", "1")
    return run_id


def verify_same_input(features: np.ndarray, labels: np.ndarray, settings: object) -> None:
    """Raise unless all ranks have the same `labels`, `settings` and sample of `features`."""
    if not _job.get():
        return
    sampled_features = features[:: max(1, len(features) // CHECKSUM_ROW_COUNT)]
    checksum = zlib.crc32(repr((features.shape, settings)).encode())
    checksum = zlib.crc32(sampled_features.tobytes(), checksum)
    checksum = zlib.crc32(labels.tobytes(), checksum)
    if not _is_same_on_all_ranks(checksum):
        raise InputError("the ranks have different data or settings; every rank must run the same command")


def iter_claimed_steps[S](steps: Sequence[S], stage: str) -> Iterator[S]:
    """Yield the steps that this process claims, and report the progress of `stage`.

    The caller must pass its results to `reduce_sum`, which verifies that each step ran exactly once.
    """
    job = _job.get()
    if job is None:
        yield from track_progress(steps, stage)
        return
    counter_key = f"step_counter/{next(job.stage_numbers)}"
    record = _StageRecord(stage, np.zeros(len(steps), np.int64))
    job.unverified_stages.append(record)
    claimed_index = -1
    for index, step in enumerate(track_progress(steps, stage)):
        if claimed_index < index:
            claimed_index = job.key_value_store.add(counter_key, 1) - 1
        if claimed_index == index:
            record.run_counts[index] += 1
            yield step


def reduce_sum(array: np.ndarray) -> np.ndarray:
    """Sum `array` over all ranks in place. In a structured array, each record must be zero in all ranks but one."""
    _verify_stages(array.nbytes)
    _reduce_over_ranks(array.view(np.uint8) if array.dtype.names else array, "SUM")
    return array


def reduce_min(value: int) -> int:
    """Return the minimum of `value` over all ranks."""
    array = np.array([value])
    _reduce_over_ranks(array, "MIN")
    return int(array[0])


def _verify_stages(result_bytes: int) -> None:
    """Raise on every rank unless each step since the previous call ran on exactly one rank."""
    job = _job.get()
    if job is None:
        return
    records = job.unverified_stages.copy()
    job.unverified_stages.clear()
    # gloo aborts the process if the ranks reduce arrays of different sizes, so the sizes are compared first.
    plan = [(record.name, len(record.run_counts)) for record in records]
    if not _is_same_on_all_ranks(zlib.crc32(repr((plan, result_bytes)).encode())):
        raise InputError(
            f"the ranks planned different work (here, stages and step counts {plan}); "
            "every rank must run the same command, with the same version of relgraph and the same kind of device"
        )
    for record in records:
        _reduce_over_ranks(record.run_counts, "SUM")
        skipped_count = np.count_nonzero(record.run_counts == 0)
        repeated_count = np.count_nonzero(record.run_counts > 1)
        if skipped_count or repeated_count:
            raise InputError(
                f"the ranks skipped {skipped_count} and repeated {repeated_count} of the {len(record.run_counts)} "
                f"steps of stage {record.name!r}, so no results were written; run the job again"
            )


def _is_same_on_all_ranks(value: int) -> bool:
    extremes = np.array([value, -value])
    _reduce_over_ranks(extremes, "MIN")
    return bool(extremes[0] == -extremes[1])


def _reduce_over_ranks(array: np.ndarray, operation: str) -> None:
    if not _job.get():
        return
    try:
        dist.all_reduce(torch.from_numpy(array), getattr(dist.ReduceOp, operation))
    except RuntimeError as error:
        raise ConnectionError(f"another rank failed or timed out; its own output has the cause ({error})") from error


def _is_single_process() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == "1"
