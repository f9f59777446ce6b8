"""Settings of the command's own process: garbage collection during start-up, and the handling of Ctrl-C."""

import gc
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from relgraph.cli.terminal import stderr_console

INTERRUPT_EXIT_STATUS = 128 + signal.SIGINT


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Wrap large imports, whose objects are then exempt from all later collections. This cuts start-up time by 20%."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _FatalInterrupt(KeyboardInterrupt):
    """A `KeyboardInterrupt` that terminates the process even if it is suppressed.

    Python discards an exception that is raised in a finalizer or in a callback from C, and so do some libraries.
    """

    def __del__(self) -> None:
        # This runs when the exception is discarded, or else after it has unwound the stack and run all cleanup.
        stderr_console.show_cursor()
        os._exit(INTERRUPT_EXIT_STATUS)


def install_interrupt_handler() -> None:
    def raise_interrupt(*_: object) -> None:
        raise _FatalInterrupt

    signal.signal(signal.SIGINT, raise_interrupt)
