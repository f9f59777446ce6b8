"""The errors that the service raises. Each is also one of the public errors, and carries its wire status."""

from relgraph.common.errors import AccessDenied, BadRequest, Overloaded, RelgraphError, Unavailable

MAX_QUOTED_LENGTH = 80
"""gRPC sends an error message in a header, which is limited to a few kilobytes."""


class ServiceError(RelgraphError):
    status: str
    """The name of a gRPC status code. It is also the metric label `code`."""


class InvalidArgumentError(ServiceError, BadRequest):
    status = "INVALID_ARGUMENT"


class FailedPreconditionError(ServiceError, BadRequest):
    """The request is well formed, but conflicts with the current state of the store or the source."""

    status = "FAILED_PRECONDITION"


class SourceNotFoundError(ServiceError, BadRequest):
    status = "NOT_FOUND"


class UnauthenticatedError(ServiceError, AccessDenied):
    status = "UNAUTHENTICATED"


class PermissionDeniedError(ServiceError, AccessDenied):
    status = "PERMISSION_DENIED"


class ResourceExhaustedError(ServiceError, Overloaded):
    status = "RESOURCE_EXHAUSTED"


class UnavailableError(ServiceError, Unavailable):
    status = "UNAVAILABLE"


class InternalError(ServiceError):
    status = "INTERNAL"


def format_user_text(text: str) -> str:
    """Truncate and quote a caller's text for an error message."""
    return repr(text[:MAX_QUOTED_LENGTH])
