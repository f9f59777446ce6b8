"""The errors that only the HTTP front end raises, and the mapping of all errors to HTTP statuses."""

from dataclasses import dataclass
from http import HTTPStatus

from relgraph.service.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError, ServiceError

HTTP_STATUS_BY_GRPC_STATUS = {
    "INVALID_ARGUMENT": HTTPStatus.BAD_REQUEST,
    "FAILED_PRECONDITION": HTTPStatus.BAD_REQUEST,
    "UNAUTHENTICATED": HTTPStatus.UNAUTHORIZED,
    "PERMISSION_DENIED": HTTPStatus.FORBIDDEN,
    "NOT_FOUND": HTTPStatus.NOT_FOUND,
    "RESOURCE_EXHAUSTED": HTTPStatus.TOO_MANY_REQUESTS,
    "INTERNAL": HTTPStatus.INTERNAL_SERVER_ERROR,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
    "DEADLINE_EXCEEDED": HTTPStatus.GATEWAY_TIMEOUT,
}
"""The mapping that gRPC gateways use."""
HEADERS_BY_HTTP_STATUS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


@dataclass(frozen=True)
class Error:
    """The body of an error response. The class name is also the name of its OpenAPI schema."""

    error: str
    code: str
    """The status that the gRPC port would return."""


class RouteNotFoundError(ServiceError):
    status = "NOT_FOUND"


class DeadlineExceededError(ServiceError):
    status = "DEADLINE_EXCEEDED"


class MethodNotAllowedError(FailedPreconditionError):
    http_status = HTTPStatus.METHOD_NOT_ALLOWED


class BodyTimeoutError(InvalidArgumentError):
    http_status = HTTPStatus.REQUEST_TIMEOUT


class BodyTooLargeError(ResourceExhaustedError):
    """It has its own status because, unlike with a full queue, a retry cannot succeed."""

    http_status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE


class UnsupportedMediaTypeError(InvalidArgumentError):
    http_status = HTTPStatus.UNSUPPORTED_MEDIA_TYPE


def get_http_status(error: ServiceError) -> HTTPStatus:
    return getattr(error, "http_status", None) or HTTP_STATUS_BY_GRPC_STATUS[error.status]
