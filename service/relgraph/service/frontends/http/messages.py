"""Conversion between JSON bodies and the engine's requests and replies."""

import json
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Raw

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.arrays import max_value_count
from relgraph.common.inputs.tables import MAX_FLOAT64_COLUMN_COUNT
from relgraph.common.requests import DEFAULT_ALPHA, Request, RequestSequence
from relgraph.common.results import Reply, Scores
from relgraph.service.errors import InvalidArgumentError
from relgraph.v1 import limits

MAX_SMALL_BODY_BYTES = 1 << 17
"""A body up to this size is parsed in about a millisecond, so it can be parsed on the event loop."""
MAX_BODY_VALUE_COUNT = limits.MAX_MESSAGE_BYTES // 2
"""A dense body needs at least two bytes per value. The limit stops sparse input from expanding to more than that."""
MAX_VALIDATION_MESSAGE_LENGTH = 200
MATRIX_FIELDS = ("features", "probs", "logits")


def _describe_array(description: str, item_schema: dict[str, Any]) -> Meta:
    return Meta(description=description, extra_json_schema={"type": ["array", "null"], "items": item_schema})


_NUMBER = {"type": ["number", "null"]}
_ROW = {"anyOf": [{"type": "array", "items": _NUMBER}, _NUMBER, {"type": "object"}]}
_CELL = {"type": ["number", "string", "boolean", "null"]}
_FEATURE_ROW = {"anyOf": [{"type": "array", "items": _CELL}, _CELL, {"type": "object"}]}
_NAME = {"type": ["string", "integer", "null"]}


class ScoreRequest(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments of the Python client's `score`."""

    features: Annotated[
        Any, _describe_array("A list of values or an object per row, or one flat list. null is missing.", _FEATURE_ROW)
    ]
    probs: Annotated[Any, _describe_array("Pass probs or logits, or neither if the store has a head.", _ROW)] = None
    logits: Annotated[Any, _describe_array("An alternative to probs.", _ROW)] = None
    labels: Annotated[Any, _describe_array("A class name or number per row. null means unlabelled.", _NAME)] = None
    ids: Annotated[Any, _describe_array("The row identifiers that alerts report.", _NAME)] = None
    source: Annotated[str | int | None, Meta(description="The source whose drift statistics to update.")] = "default"
    conflicts: Annotated[int, Meta(description="The maximum number of conflicting training rows per row.")] = 0
    alpha: Annotated[float | None, Meta(description="The false-positive rate of is_outlier.")] = DEFAULT_ALPHA
    observe: Annotated[bool, Meta(description="false excludes the rows from drift statistics.")] = True
    model_id: Annotated[str | None, Meta(description="If set, it must equal the store's model_id.")] = None
    timeout: Annotated[Annotated[float, Meta(gt=0)] | None, Meta(description="The timeout in seconds.")] = None


def decode_request(body: bytes | bytearray) -> tuple[Request, float | None]:
    """Return the request, and its timeout in seconds."""
    try:
        arguments = msgspec.structs.asdict(msgspec.convert(_parse_body(body), ScoreRequest))
        timeout_seconds = arguments.pop("timeout")
        with max_value_count.set(MAX_BODY_VALUE_COUNT):
            # The body is not split, so the limits of one request apply, and it succeeds or fails as a whole.
            return RequestSequence(**arguments).unsplit_request, timeout_seconds
    except BadRequest as error:
        raise InvalidArgumentError(str(error)) from error
    except msgspec.ValidationError as error:
        message = str(error)[:MAX_VALIDATION_MESSAGE_LENGTH]
        field_names = ", ".join(ScoreRequest.__struct_fields__)
        raise InvalidArgumentError(f"{message}. The body must be an object with these fields: {field_names}") from error
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidArgumentError(f"the body cannot be read as JSON: {error}") from error


def encode_response(reply: Reply) -> dict[str, Any]:
    """Return the response's fields. The JSON encoder writes null for NaN and infinity."""
    fields: dict[str, Any] = {name: column.tolist() for name, column in reply.columns.items()}
    if reply.conflicts:
        fields["conflicts"] = [[conflict._asdict() for conflict in row] for row in Scores([reply]).conflicts]
    return fields | {name: getattr(reply, name) for name in ("alerts", "store_id", "revision", "unwatched")}


def _parse_body(body: bytes | bytearray) -> Any:
    try:
        if len(body) <= MAX_SMALL_BODY_BYTES:
            return msgspec.json.decode(body)
        raw_fields = msgspec.json.decode(body, type=dict[str, Raw])
        return {name: _parse_field(name, raw_value) for name, raw_value in raw_fields.items()}
    except msgspec.DecodeError:
        return _parse_nonstandard_json(body)


def _parse_nonstandard_json(body: bytes | bytearray) -> Any:
    """Python writes NaN, and Windows tools write a byte order mark. The slower standard parser accepts both."""
    text = body.decode(json.detect_encoding(body))
    value = json.loads(text)
    if "\\u" in text:
        msgspec.json.encode(value)  # Raises for an unpaired surrogate, which could be neither logged nor saved.
    return value


def _parse_field(name: str, raw_value: Raw) -> Any:
    """A matrix is parsed row by row, which needs an eighth of the memory and lets other threads take the GIL."""
    if name in MATRIX_FIELDS:
        try:
            raw_rows = msgspec.json.decode(raw_value, type=list[Raw])
            first_row = msgspec.json.decode(raw_rows[0], type=list[float]) if raw_rows else []
            dtype = np.float64 if len(first_row) <= MAX_FLOAT64_COLUMN_COUNT else np.float32
            with np.errstate(over="ignore"):
                rows = [np.array(msgspec.json.decode(raw_row, type=list[float]), dtype) for raw_row in raw_rows]
            return np.stack(rows)
        except ValueError:
            pass  # It has another layout or is invalid. The general input parser handles both cases.
    return msgspec.json.decode(raw_value)
