"""Recovery of the real final status of a grpc.aio stream.

When a write races with the end of a stream, grpc.aio sets the call's status twice, in either order: to the real status,
and to an INTERNAL status of its own. A rejection would then lose its message, and a lost replica would not be retried.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from typing import Any

from grpc import StatusCode, aio

FAILED_WRITE_STATUS = (StatusCode.INTERNAL, "Internal error from Core")
FALLBACK_STATUS = (StatusCode.UNAVAILABLE, "the stream ended without a status")
STATUS_TIMEOUT_SECONDS = 1
"""How long to wait for the real status, which normally arrives within two iterations of the event loop."""


async def read_stream_messages[T](rpc: aio.StreamStreamCall[Any, T]) -> AsyncIterator[T]:
    """Iterate over `rpc`, but raise its real status instead of `FAILED_WRITE_STATUS`."""
    real_status = FALLBACK_STATUS
    has_real_status = asyncio.Event()

    def record_status(_: object) -> None:
        nonlocal real_status
        status = (_run_without_suspending(rpc.code()), _run_without_suspending(rpc.details()))
        if status != FAILED_WRITE_STATUS:
            real_status = status
            has_real_status.set()

    rpc.add_done_callback(record_status)
    try:
        async for message in rpc:
            yield message
    except aio.AioRpcError as error:
        if (error.code(), error.details()) != FAILED_WRITE_STATUS:
            raise
        with suppress(TimeoutError):
            await asyncio.wait_for(has_real_status.wait(), STATUS_TIMEOUT_SECONDS)
        code, details = real_status
        raise aio.AioRpcError(code, aio.Metadata(), aio.Metadata(), details) from error


def _run_without_suspending[T](getter: Coroutine[Any, Any, T]) -> T:
    """A finished RPC's getters never suspend. By the event loop's next iteration, the status may be overwritten."""
    try:
        getter.send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("cannot read the status of an RPC that has not finished")
