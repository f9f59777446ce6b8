"""Clients for a relgraph server. They depend only on grpcio, protobuf and numpy."""

from relgraph.common.errors import AccessDenied, BadRequest, Overloaded, RelgraphError, TimedOut, Unavailable
from relgraph.common.reports import DriftAlert, DriftReport, SourceStatus, SourceSummary, StoreInfo
from relgraph.common.results import Conflict, Scores
lazy from relgraph.client.asynchronous import AsyncClient
lazy from relgraph.client.channels import Tls
lazy from relgraph.client.synchronous import Client

__all__ = [
    "AccessDenied",
    "AsyncClient",
    "BadRequest",
    "Client",
    "Conflict",
    "DriftAlert",
    "DriftReport",
    "Overloaded",
    "RelgraphError",
    "Scores",
    "SourceStatus",
    "SourceSummary",
    "StoreInfo",
    "TimedOut",
    "Tls",
    "Unavailable",
]
