"""Compilation of array loops with numba.

A function's annotations are its numba signature. It is therefore compiled once, at import, and never during a request
because an array happens to be read-only. Compiled code releases the GIL.
"""

import zlib
from collections.abc import Callable
from functools import partial, wraps
from inspect import ismodule, signature
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

import numba
import numpy as np
from numba.types import Array, BaseTuple, boolean, float32, float64, int32, int64, voidptr

Vector = Annotated[np.ndarray, Array(float32, 1, "C", readonly=True)]
DoubleVector = Annotated[np.ndarray, Array(float64, 1, "C", readonly=True)]
Matrix = Annotated[np.ndarray, Array(float32, 2, "C", readonly=True)]
IntVector = Annotated[np.ndarray, Array(int64, 1, "C", readonly=True)]
Int32Vector = Annotated[np.ndarray, Array(int32, 1, "C", readonly=True)]
IntMatrix = Annotated[np.ndarray, Array(int64, 2, "C", readonly=True)]
BoolVector = Annotated[np.ndarray, Array(boolean, 1, "C", readonly=True)]
MutableVector = Annotated[np.ndarray, Array(float32, 1, "C")]
MutableMatrix = Annotated[np.ndarray, Array(float32, 2, "C")]
MutableMatrixView = Annotated[np.ndarray, Array(float32, 2, "A")]
MutableIntVector = Annotated[np.ndarray, Array(int64, 1, "C")]

SCALAR_TYPES = {bool: boolean, int: int64, float: float64}
OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    # These flags let sums be vectorized, and preserve the semantics of NaN and infinity.
    "fastmath": {"reassoc", "contract", "nsz", "afn"},
}


def create_record_array_type(dtype: np.dtype) -> Array:
    """Return the numba type of a writable structured array.

    Allocate such arrays in Python: numba recognizes the identical dtype object quickly, but compares a copy by field.
    """
    return Array(numba.from_dtype(dtype), 1, "C")


def jit[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that is called from Python, with positional arguments.

    Each parameter is annotated with a scalar type, an array type as above, or a `NamedTuple` of scalars and read-only
    arrays.
    """
    annotations = [parameter.annotation for parameter in signature(function).parameters.values()]
    argument_types = tuple(map(_to_numba_type, annotations))
    try:
        function.__qualname__ += f"_{_compute_fingerprint(function, argument_types):x}"  # Names the cache files.
        dispatcher = numba.njit(argument_types, cache=True, **OPTIONS)(function)
    except RuntimeError, OSError:  # No cache directory is writable, as in a read-only container without a home.
        dispatcher = numba.njit(argument_types, **OPTIONS)(function)
    converters = {
        index: _create_tuple_converter(annotation)
        for index, annotation in enumerate(annotations)
        if _is_named_tuple(annotation)
    }
    if not converters:
        return dispatcher

    @wraps(function)
    def wrapper(*arguments: Any) -> Any:
        converted = list(arguments)
        for index, convert in converters.items():
            converted[index] = convert(arguments[index])
        return dispatcher(*converted)

    return wrapper  # type: ignore[return-value]


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that is only called from compiled code, by inlining it into each caller."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)(function)


@partial(numba.njit, locals={"pointer": voidptr})
def wrap_address(address: np.uint64, row_count: int, column_count: int) -> np.ndarray:
    """Return a float32 matrix view of memory that another library owns."""
    pointer = address
    return numba.carray(pointer, (row_count, column_count), np.float32)


def _is_named_tuple(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, tuple)


def _get_field_annotations(tuple_class: type) -> list[Any]:
    return list(get_type_hints(tuple_class, include_extras=True).values())


def _to_numba_type(annotation: Any) -> Any:
    if _is_named_tuple(annotation):
        return BaseTuple.from_types(list(map(_to_numba_type, _get_field_annotations(annotation))), annotation)
    return SCALAR_TYPES.get(annotation) or get_args(annotation)[1]


def _create_tuple_converter(tuple_class: Any) -> Callable[[Any], Any]:
    """numba casts plain arguments to the declared types, but the fields of a named tuple must match exactly."""
    casts = [field if field in SCALAR_TYPES else _to_readonly_view for field in _get_field_annotations(tuple_class)]
    return lambda values: tuple_class._make([cast(value) for cast, value in zip(casts, values, strict=True)])


def _to_readonly_view(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.setflags(write=False)
    return view


def _compute_fingerprint(function: Any, argument_types: tuple[Any, ...] = ()) -> int:
    """Return a checksum of the function's file, its global constants, and the compiled functions that it calls.

    numba's cache only detects changes to the file, so after an upgrade it could keep returning stale code.
    """
    referenced = [function.__globals__.get(name) for name in function.__code__.co_names]
    callees = [_compute_fingerprint(value.py_func) for value in referenced if hasattr(value, "py_func")]
    constants = [value for value in referenced if not (callable(value) or ismodule(value))]
    field_names = [argument.fields for argument in argument_types if hasattr(argument, "instance_class")]
    source = Path(function.__code__.co_filename).read_bytes()
    return zlib.crc32(source + repr([callees, constants, field_names]).encode())
