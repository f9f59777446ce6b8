"""The OpenAPI document. Its schemas are derived from the types that the routes use, so they cannot diverge."""

from importlib.metadata import version
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from relgraph.common.reports import DriftAlert, DriftReport, Reading, SourceStatus, StoreInfo
from relgraph.core.scores.columns import COLUMNS, ColumnSpec
from relgraph.service.frontends.http.errors import Error
from relgraph.service.frontends.http.messages import ScoreRequest
from relgraph.service.frontends.http.timeline import Timeline

type JsonObject = dict[str, Any]

RECORD_TYPES = (DriftReport, SourceStatus, Reading, DriftAlert, StoreInfo, Timeline, Error)
REFERENCE_TEMPLATE = "#/components/schemas/{name}"
LABEL_SCHEMA = {"type": ["string", "integer"]}


def create_openapi_document() -> JsonObject:
    score = _describe_operation("score", "Score rows", _as_reference("Scores"))
    score["requestBody"] = {"required": True, "content": _as_json_content(_as_reference("ScoreRequest"))}

    history_schema = _as_object(alerts=_as_array(_as_reference("DriftAlert")))
    history = _describe_operation("history", "Alert transitions, oldest first", history_schema)
    limit_schema = {"type": "integer", "minimum": 1}
    history["parameters"] = [_describe_query("limit", "Return only the latest alerts.", limit_schema, required=False)]

    timeline_schema = _as_object(timelines=_as_array(_as_reference("Timeline")))
    timeline = _describe_operation("timeline", "The rates of sources over time", timeline_schema)
    names_schema = _as_array({"type": "string"})
    timeline["parameters"] = [_describe_query("source", "The names of the sources.", names_schema, required=True)]

    drift = _describe_operation("drift", "The status of every source", _as_reference("DriftReport"))
    store = _describe_operation("store", "The store that is being served", _as_reference("StoreInfo"))
    return {
        "openapi": "3.1.0",
        "info": {"title": "relgraph", "version": version("relgraph")},
        "paths": {
            "/v1/score": {"post": score},
            "/v1/drift": {"get": drift},
            "/v1/history": {"get": history},
            "/v1/timeline": {"get": timeline},
            "/v1/store": {"get": store},
        },
        "components": {
            "schemas": _create_component_schemas(),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}, {}],
    }


def _create_component_schemas() -> JsonObject:
    _, schemas = msgspec.json.schema_components([ScoreRequest], ref_template=REFERENCE_TEMPLATE)
    for record_type in RECORD_TYPES:
        field_schemas = {name: _describe_type(hint) for name, hint in get_type_hints(record_type).items()}
        schemas[record_type.__name__] = _as_object(**field_schemas)

    column_schemas = {name: _as_array(_describe_column(column)) for name, column in COLUMNS.items()}
    scores = _as_object(
        **column_schemas,
        alerts=_as_array(_as_reference("DriftAlert")),
        store_id={"type": "string"},
        revision={"type": "integer"},
        unwatched={"type": "boolean"},
    )
    conflict = _as_object(id={"type": "string"}, label=LABEL_SCHEMA, relation={"type": "number"})
    scores["properties"]["conflicts"] = _as_array(_as_array(conflict))  # Optional.
    scores["description"] = "Each column has one value per row. NaN and infinity are null."
    return schemas | {"Scores": scores}


def _describe_type(hint: Any) -> JsonObject:
    """msgspec cannot describe a union of two list types, which alerts use for their classes and columns."""
    if get_origin(hint) is UnionType:
        return {"anyOf": [_describe_type(member) for member in get_args(hint)]}
    if get_origin(hint) is list:
        (item_type,) = get_args(hint)
        return _as_array(_describe_type(item_type))
    return _as_reference(hint.__name__) if hint in RECORD_TYPES else msgspec.json.schema(hint)


def _describe_column(column: ColumnSpec) -> JsonObject:
    """Return the schema of one value of the column."""
    if column.content == "class":
        return LABEL_SCHEMA
    if column.content != "value":
        return {"type": "string"}
    return {"type": "boolean" if column.dtype is bool else ["number", "null"]}


def _describe_operation(operation_id: str, summary: str, response_schema: JsonObject) -> JsonObject:
    responses = {
        "200": {"description": summary, "content": _as_json_content(response_schema)},
        "default": {"description": "The request failed.", "content": _as_json_content(_as_reference("Error"))},
    }
    return {"operationId": operation_id, "summary": summary, "responses": responses}


def _describe_query(name: str, description: str, schema: JsonObject, *, required: bool) -> JsonObject:
    return {"name": name, "in": "query", "description": description, "schema": schema, "required": required}


def _as_json_content(schema: JsonObject) -> JsonObject:
    return {"application/json": {"schema": schema}}


def _as_reference(name: str) -> JsonObject:
    return {"$ref": REFERENCE_TEMPLATE.format(name=name)}


def _as_array(item_schema: JsonObject) -> JsonObject:
    return {"type": "array", "items": item_schema}


def _as_object(**properties: JsonObject) -> JsonObject:
    """All of the properties are required."""
    return {"type": "object", "properties": properties, "required": list(properties)}
