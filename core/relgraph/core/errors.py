"""Errors that the user can fix. Their messages name the cause, so they are shown without a traceback."""

OUT_OF_MEMORY_MESSAGES = ("out of memory", "allocate memory", "bad_alloc", "can't start new thread")


class InputError(ValueError):
    """Invalid data or settings."""


class StoreError(InputError):
    """A store or drift state that cannot be read or written."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch and FAISS raise a plain `RuntimeError` for a failed allocation, so only its message identifies it."""
    if isinstance(error, RuntimeError):
        return any(message in str(error) for message in OUT_OF_MEMORY_MESSAGES)
    return isinstance(error, MemoryError)
