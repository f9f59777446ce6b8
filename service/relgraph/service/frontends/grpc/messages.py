"""The server's counterpart of `relgraph.common.messages`: it decodes requests and encodes responses."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relgraph.common.inputs.arrays import FLOAT32
from relgraph.common.inputs.tables import Column, Features, FeatureTable, TextColumn
from relgraph.common.messages import COLUMN_FIELDS, encode_report, get_enum_numbers, to_label_fields
from relgraph.common.requests import DEFAULT_ALPHA, DeliveryPart, Labels, Request
from relgraph.common.results import Reply
from relgraph.core.rows import FIRST_INVALID_STATUS
from relgraph.service.engine.validation import MAX_HEADER_COUNT
from relgraph.service.errors import InvalidArgumentError, format_user_text
from relgraph.v1 import relgraph_pb2 as pb

ENUM_NUMBERS_BY_COLUMN = {
    name: get_enum_numbers(field.enum_type) for name, field in COLUMN_FIELDS.items() if field.enum_type
}
LABEL_COLUMNS = [name for name, field in COLUMN_FIELDS.items() if field.message_type]
LABEL_FORMS = ("numbers", "names", "columns")
FLOAT32_BYTES = 4


def decode_request(message: pb.ScoreRequest) -> Request:
    features, probs = message.features, message.probs
    assessment_part = None
    if message.HasField("delivery"):
        assessment_part = DeliveryPart(message.delivery.sources[:], message.delivery.last)
    decoded_features: Features
    if message.HasField("table"):
        if message.HasField("features"):
            raise InvalidArgumentError("the request has both features and table; set only one")
        decoded_features, feature_headers = _decode_table(message.table)
    else:
        decoded_features, feature_headers = _decode_matrix("features", features), features.headers or ()
    return Request(
        features=decoded_features,
        probs=_decode_matrix("probs", probs) if message.HasField("probs") else None,
        labels=_decode_labels(message.labels) if message.HasField("labels") else None,
        ids=message.ids[:],
        source=message.source,
        conflicts=message.conflicts,
        alpha=message.alpha if message.HasField("alpha") else DEFAULT_ALPHA,
        observe=not message.skip_drift,
        model_id=message.model_id,
        feature_headers=feature_headers,
        prob_headers=probs.headers or (),
        delivery=assessment_part,
    )


def encode_response(reply: Reply) -> pb.ScoreResponse:
    fields: dict[str, Any] = {name: column.tolist() for name, column in reply.columns.items()}
    for name, enum_numbers in ENUM_NUMBERS_BY_COLUMN.items():
        fields[name] = [enum_numbers[value] for value in fields[name]]
    invalid_rows = [index for index, status in enumerate(fields["status"]) if status >= FIRST_INVALID_STATUS]
    for name in LABEL_COLUMNS:
        fields[name] = to_label_fields(fields[name])
        if invalid_rows:
            fields[name]["missing"] = invalid_rows
    if reply.conflicts:
        fields["conflicts"] = reply.conflicts._asdict() | {"labels": to_label_fields(reply.conflicts.labels)}

    response = pb.ScoreResponse(
        store_id=reply.store_id, revision=reply.revision, replica=reply.replica, unwatched=reply.unwatched, **fields
    )
    for alert in reply.alerts:
        encode_report(alert, response.alerts.add())
    for summary in reply.summaries:
        encode_report(summary, response.summaries.add())
    return response


def _decode_table(message: pb.Table) -> tuple[FeatureTable, Sequence[str]]:
    if not 0 < len(message.columns) <= MAX_HEADER_COUNT:
        raise InvalidArgumentError(f"table must have 1 to {MAX_HEADER_COUNT:,} columns, not {len(message.columns):,}")
    columns = list(map(_decode_column, message.columns))
    row_counts = sorted(set(map(len, columns)))
    if len(row_counts) > 1:
        raise InvalidArgumentError(f"the columns of table have from {row_counts[0]} to {row_counts[-1]} rows")
    headers = [column.name for column in message.columns]
    return FeatureTable(columns), headers if any(headers) else ()


def _decode_column(message: pb.Column) -> Column:
    location = f"the column {format_user_text(message.name)} of table"
    if not (message.texts or message.text_indices):
        return np.array(message.numbers[:], np.float64)
    if message.numbers:
        raise InvalidArgumentError(f"{location} has both numbers and texts; set only one")
    codes = np.array(message.text_indices[:] or range(len(message.texts)), np.int64)
    if codes.max() >= len(message.texts) or len(message.texts) > len(codes):
        raise InvalidArgumentError(
            f"{location} has {len(message.texts)} texts, which do not fit {len(codes)} text_indices up to {codes.max()}"
        )
    return TextColumn([text.strip() for text in message.texts], codes)


def _decode_matrix(role: str, matrix: pb.Matrix) -> np.ndarray:
    """Return a read-only (n, columns) view. A matrix without `columns` is one row."""
    data, values = matrix.data, matrix.values
    if data and values:
        raise InvalidArgumentError(f"{role} has both data and values; set only one")
    data = data or np.array(values, FLOAT32).tobytes()
    if len(data) % FLOAT32_BYTES:
        raise InvalidArgumentError(f"{role}.data has {len(data)} bytes, which is not a multiple of 4 (float32)")
    value_count = len(data) // FLOAT32_BYTES
    column_count = matrix.columns or value_count
    row_count, remainder = divmod(value_count, column_count or 1)
    if remainder:
        raise InvalidArgumentError(
            f"{role} has {value_count} values, which is not a multiple of {column_count} columns"
        )
    return np.ndarray((row_count, column_count), FLOAT32, data)


def _decode_labels(message: pb.Labels) -> Labels | None:
    forms = [form for form in LABEL_FORMS if getattr(message, form)]
    if not forms:
        return None
    if len(forms) > 1:
        raise InvalidArgumentError(f"labels has {' and '.join(forms)}; set only one")
    values = np.array(getattr(message, forms[0])[:], object)
    return Labels(forms[0], values, message.missing[:], message.headers[:])
