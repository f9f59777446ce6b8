"""Combinators for declaring a file format. A codec converts a value to JSON plus named arrays, and back.

Types come from the declaration and never from the file, so reading a file cannot execute code.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Codec:
    encode: Callable[[Any, str, Arrays], Any]
    """Takes a value, its path within the file, and the arrays to add to. Returns the value's JSON."""
    decode: Callable[[Any, Mapping[str, np.ndarray]], Any]
    """Takes that JSON and the file's arrays."""


def as_json(
    decode: Callable[[Any], Any] = lambda stored: stored, encode: Callable[[Any], Any] = lambda value: value
) -> Codec:
    return Codec(lambda value, path, arrays: encode(value), lambda stored, arrays: decode(stored))


def as_array(dtype: DTypeLike, stored_dtype: DTypeLike | None = None) -> Codec:
    """The array is stored under its path, and the JSON holds that name."""

    def encode_array(value: np.ndarray, path: str, arrays: Arrays) -> str:
        arrays[path] = np.ascontiguousarray(value, stored_dtype or dtype)
        return path

    return Codec(encode_array, lambda name, arrays: np.ascontiguousarray(arrays[name], dtype))


def as_optional(codec: Codec) -> Codec:
    return Codec(
        lambda value, path, arrays: None if value is None else codec.encode(value, path, arrays),
        lambda stored, arrays: None if stored is None else codec.decode(stored, arrays),
    )


def as_list(codec: Codec) -> Codec:
    return Codec(
        lambda values, path, arrays: [codec.encode(value, f"{path}.{i}", arrays) for i, value in enumerate(values)],
        lambda stored, arrays: [codec.decode(element, arrays) for element in stored],
    )


def as_dict(codec: Codec, parse_key: Callable[[str], Any] = str) -> Codec:
    """Keys can be users' text, so the paths of the values contain indices instead."""
    values = as_list(codec)
    return Codec(
        lambda mapping, path, arrays: dict(zip(mapping, values.encode(mapping.values(), path, arrays), strict=True)),
        lambda stored, arrays: dict(zip(map(parse_key, stored), values.decode(stored.values(), arrays), strict=True)),
    )


def as_record(constructor: Callable[..., Any], **attributes: Codec | tuple[str, Codec]) -> Codec:
    """An object with these attributes. Give `(key, codec)` if an attribute has another name in the file."""
    fields = {name: spec if isinstance(spec, tuple) else (name, spec) for name, spec in attributes.items()}

    def encode_record(value: Any, path: str, arrays: Arrays) -> dict[str, Any]:
        return {
            key: codec.encode(getattr(value, name), f"{path}.{key}", arrays) for name, (key, codec) in fields.items()
        }

    def decode_record(stored: Any, arrays: Mapping[str, np.ndarray]) -> Any:
        return constructor(**{name: codec.decode(stored[key], arrays) for name, (key, codec) in fields.items()})

    return Codec(encode_record, decode_record)


JSON = as_json()
NUMBER = as_json(float, float)
STRINGS = as_json(lambda strings: np.array(strings, object), lambda strings: strings.tolist())
FLOATS = as_array("<f4")
DOUBLES = as_array("<f8")
INTEGERS = as_array("<i8")
BOOLEANS = as_array(bool)
