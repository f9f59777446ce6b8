"""Conversion between this package's types and the protobuf messages, for the clients and the gRPC front end.

Result columns and report fields are matched by name and converted by their proto type, so a new one needs no change
here. Repeated fields are copied with `[:]`, which is much faster than iterating over them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from relgraph.common.inputs.tables import FeatureTable, TextColumn
from relgraph.common.reports import DriftAlert, Reading, SourceStatus, SourceSummary, StoreInfo
from relgraph.common.requests import Request, RequestSequence
from relgraph.common.results import Conflicts, Reply
from relgraph.v1 import relgraph_pb2 as pb

COLUMN_FIELDS: dict[str, Any] = {
    field.name: field for field in pb.ScoreResponse.DESCRIPTOR.fields if field.name not in Reply.__match_args__
}
"""The descriptors of the `ScoreResponse` fields that are result columns: all that are not fields of `Reply`."""
DTYPE_BY_FIELD_TYPE = {
    FieldDescriptor.TYPE_FLOAT: np.float32,
    FieldDescriptor.TYPE_DOUBLE: np.float64,
    FieldDescriptor.TYPE_BOOL: bool,
    FieldDescriptor.TYPE_STRING: object,
}
REPORT_TYPE_BY_MESSAGE_NAME = {"DriftAlert": DriftAlert, "DriftReading": Reading, "SourceStatus": SourceStatus}
"""The reports that are nested in other reports."""


def encode_request(request: Request, message: pb.ScoreRequest) -> pb.ScoreRequest:
    """Fill in the empty `message` and return it. Passing a field of an enclosing message avoids a copy."""
    if isinstance(request.features, FeatureTable):
        _encode_table(request.features, request.feature_headers, message.table)
    else:
        _encode_matrix(request.features, request.feature_headers, message.features)
    if request.probs is not None:
        _encode_matrix(request.probs, request.prob_headers, message.probs)
    if request.labels is not None:
        getattr(message.labels, request.labels.form).extend(request.labels.values.tolist())
        message.labels.missing.extend(request.labels.missing)
        message.labels.headers.extend(request.labels.headers)
    if request.delivery is not None:
        message.delivery.CopyFrom(pb.DeliveryPart(sources=request.delivery.sources, last=request.delivery.last))
    message.ids.extend(request.ids)
    message.source = request.source
    message.conflicts = request.conflicts
    message.alpha = request.alpha
    message.skip_drift = not request.observe
    message.model_id = request.model_id
    return message


def encode_stream_requests(requests: RequestSequence, start_index: int = 0) -> Iterator[pb.ScoreStreamRequest]:
    for index in range(start_index, len(requests)):
        message = pb.ScoreStreamRequest()
        encode_request(requests[index], message.request)
        yield message


def decode_response(response: pb.ScoreResponse) -> Reply:
    return Reply(
        row_count=len(response.status),
        columns=_LazyColumns(response),
        conflicts=_decode_conflicts(response.conflicts) if response.HasField("conflicts") else None,
        alerts=[decode_report(DriftAlert, alert) for alert in response.alerts],
        store_id=response.store_id,
        unwatched=response.unwatched,
        summaries=[decode_report(SourceSummary, summary) for summary in response.summaries],
        revision=response.revision,
        replica=response.replica,
    )


def encode_report[M](report: Any, message: M) -> M:
    """Copy a dataclass of `relgraph.common.reports` into the empty `message`, and return the message."""
    target: Any = message
    for field in target.DESCRIPTOR.fields:
        # A report's `kind` fills both the enum `kind` and the string `kind_name`.
        value = getattr(report, "kind" if field.name == "kind_name" else field.name, None)
        if isinstance(report, StoreInfo) and field.name == "classes":
            target.classes.CopyFrom(pb.Labels(numbers=report.class_numbers, names=report.class_names))
        elif field.message_type is pb.Labels.DESCRIPTOR:
            getattr(target, field.name).CopyFrom(pb.Labels(**to_label_fields(value or [])))
        elif isinstance(value, list):
            repeated_field = getattr(target, field.name)
            for element in value:
                if is_dataclass(element):
                    encode_report(element, repeated_field.add())
                else:
                    repeated_field.append(element)
        elif value is not None:
            if field.enum_type:
                value = get_enum_numbers(field.enum_type).get(value, 0)  # 0 is UNSPECIFIED.
            setattr(target, field.name, value)
    return message


def decode_report[R](report_type: type[R], message: Any) -> R:
    """Convert a message to `report_type`, a dataclass of `relgraph.common.reports`."""
    values = {field.name: _decode_field(message, field) for field in message.DESCRIPTOR.fields}
    if values.get("kind_name"):  # It also covers the kinds that the enum lacks.
        values["kind"] = values["kind_name"]
    if report_type is StoreInfo:
        values["class_numbers"] = message.classes.numbers[:]
        values["class_names"] = message.classes.names[:] or None
    return report_type(**{field.name: values[field.name] for field in fields(report_type)})  # type: ignore[arg-type]


def to_label_fields(labels: Sequence[Any]) -> dict[str, Any]:
    """Return the keyword arguments of a `Labels` message that holds these class names or numbers."""
    field_name = "names" if labels and isinstance(labels[0], str) else "numbers"
    return {field_name: labels}


@cache
def get_enum_names(enum_descriptor: Any) -> dict[int, str]:
    """Map each number to its name without the enum's two-word prefix: DRIFT_KIND_CLASS_MIX becomes "class_mix"."""
    return {value.number: value.name.split("_", 2)[2].lower() for value in enum_descriptor.values}


@cache
def get_enum_numbers(enum_descriptor: Any) -> dict[str, int]:
    """Return the inverse of `get_enum_names`."""
    return {name: number for number, name in get_enum_names(enum_descriptor).items()}


class _LazyColumns(Mapping[str, np.ndarray]):
    """Decodes a result column on access. Decoding loops over the rows, and many callers read only one column."""

    def __init__(self, response: pb.ScoreResponse) -> None:
        self._response = response

    def __getitem__(self, name: str) -> np.ndarray:
        field = COLUMN_FIELDS[name]
        values = _decode_field(self._response, field)
        if field.type in DTYPE_BY_FIELD_TYPE:
            return np.array(values, DTYPE_BY_FIELD_TYPE[field.type])
        if not values:  # numpy would infer float64.
            return np.array(values, str if field.enum_type else np.int64)
        return np.array(values)

    def __iter__(self) -> Iterator[str]:
        return iter(COLUMN_FIELDS)

    def __len__(self) -> int:
        return len(COLUMN_FIELDS)


def _encode_matrix(values: np.ndarray, headers: Sequence[str], message: pb.Matrix) -> None:
    message.data = values.tobytes()
    message.columns = values.shape[1]
    message.headers.extend(headers)


def _encode_table(table: FeatureTable, headers: Sequence[str], message: pb.Table) -> None:
    for index, column in enumerate(table.columns):
        name = headers[index] if headers else ""
        if isinstance(column, TextColumn):
            message.columns.add(name=name, texts=column.texts, text_indices=column.codes.tolist())
        else:
            message.columns.add(name=name, numbers=column.tolist())


def _decode_field(message: Any, field: Any) -> Any:
    value = getattr(message, field.name)
    if isinstance(value, pb.Labels):
        return _decode_labels(value)
    if field.message_type:
        report_type = REPORT_TYPE_BY_MESSAGE_NAME[field.message_type.name]
        return [decode_report(report_type, element) for element in value]
    if field.enum_type:
        names = get_enum_names(field.enum_type)  # A newer server may send numbers that are not in it.
        if field.is_repeated:
            return [names.get(number, "unknown") for number in value]
        return names.get(value, "unknown")
    if field.is_repeated:
        return value[:]
    is_unset_optional = field.containing_oneof and not message.HasField(field.name)
    return None if is_unset_optional else value


def _decode_conflicts(message: pb.Conflicts) -> Conflicts:
    return Conflicts(message.counts[:], message.ids[:], _decode_labels(message.labels), message.relations[:])


def _decode_labels(message: pb.Labels) -> list[int] | list[str]:
    return message.names[:] or message.numbers[:]
