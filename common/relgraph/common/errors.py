"""The public exceptions. A scoring call either returns a result for every row or raises one of these."""


class RelgraphError(Exception):
    """Base class of all errors that a client or a `Scorer` raises."""


class BadRequest(RelgraphError, ValueError):
    """The arguments are inconsistent with each other or with the store. A retry would fail in the same way."""


class AccessDenied(RelgraphError):
    """The token is missing or invalid, or does not authorise this call."""


class Unavailable(RelgraphError):
    """No server responded. A caller that filters out-of-distribution rows must choose to fail open or closed."""


class Overloaded(Unavailable):
    """The server rejected the call because it has reached a resource limit."""


class TimedOut(Unavailable):
    """The call exceeded its timeout."""
