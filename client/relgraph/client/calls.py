"""The state of scoring calls and streams, shared by both clients: deadlines, retries and checks for missing rows."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from relgraph.common.errors import Overloaded, RelgraphError, TimedOut, Unavailable
from relgraph.common.messages import decode_response, encode_request, encode_stream_requests
from relgraph.common.requests import AssessmentRequestSequence, Batch, RequestSequence, ScoreOptions
from relgraph.common.results import Reply, Scores
from relgraph.v1 import relgraph_pb2 as pb

DEFAULT_TIMEOUT_SECONDS = 30
DEFAULT_TIMEOUT_SECONDS_PER_ROW = 0.01
MAX_TIMEOUT_SECONDS = 1e8
"""gRPC treats an infinite timeout as already expired."""
RETRY_BACKOFF_SECONDS = (0, 0.05, 0.25, 0.7)
"""Another replica can respond immediately, and gRPC tries to reconnect to a restarted one twice a second."""


def limit_timeout(timeout: float | None) -> float | None:
    return None if timeout is None else min(timeout, MAX_TIMEOUT_SECONDS)


class CallState:
    """Tracks one `score` or `assess` call across retries. A retry sends only the requests that have no reply yet."""

    def __init__(self, requests: RequestSequence, timeout: float | None, metadata: Any) -> None:
        if timeout is None:
            timeout = DEFAULT_TIMEOUT_SECONDS + DEFAULT_TIMEOUT_SECONDS_PER_ROW * requests.row_count
        self._deadline = time.monotonic() + min(timeout, MAX_TIMEOUT_SECONDS)
        self._requests = requests
        self._metadata = metadata
        self._replies: list[Reply] = []
        self._backoffs = iter(RETRY_BACKOFF_SECONDS)

    @property
    def is_unary(self) -> bool:
        """Whether the rows fit in one `Score` request. Otherwise they are sent with `ScoreStream`."""
        return len(self._requests) == 1

    @property
    def remaining_seconds(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def rpc_options(self) -> dict[str, Any]:
        """The keyword arguments of the next RPC."""
        return {"timeout": self.remaining_seconds, "metadata": self._metadata}

    def encode_unary_request(self) -> pb.ScoreRequest:
        return encode_request(self._requests[0], pb.ScoreRequest())

    def encode_pending_requests(self) -> Iterator[pb.ScoreStreamRequest]:
        if isinstance(self._requests, AssessmentRequestSequence):
            self._replies.clear()  # One replica must receive all rows of an assessment to summarise them.
        return encode_stream_requests(self._requests, start_index=len(self._replies))

    def add_response(self, response: pb.ScoreResponse) -> None:
        self._replies.append(decode_response(response))

    def get_backoff_or_raise(self, error: Unavailable) -> float:
        """Return the seconds to wait before the next attempt, or raise `error` if the call should not be retried."""
        backoff_seconds = next(self._backoffs, None)
        is_retryable = not isinstance(error, Overloaded | TimedOut)
        if not is_retryable or backoff_seconds is None or backoff_seconds >= self.remaining_seconds:
            raise error
        return backoff_seconds

    def build_scores(self) -> Scores:
        scores = _combine_replies(self._replies, self._requests.row_count)
        if isinstance(self._requests, AssessmentRequestSequence) and len(scores) and not scores.summaries:
            raise RelgraphError("the server returned no summaries; assess needs a server of version 0.2.0 or later")
        return scores


class _PendingBatch(NamedTuple):
    request_count: int
    row_count: int


class StreamState:
    """Tracks one `stream` call, and matches each response to its batch."""

    def __init__(self, options: ScoreOptions) -> None:
        self.input_error: Exception | None = None
        """The exception raised while reading or parsing the caller's batches, which gRPC would discard."""
        self._options = options
        self._pending_batches: deque[_PendingBatch] = deque()
        self._replies: list[Reply] = []

    def add_batch(self, batch: Batch) -> Iterator[pb.ScoreStreamRequest]:
        """Register `batch` as pending, and return the messages to send for it."""
        requests = RequestSequence.from_batch(batch, self._options)
        self._pending_batches.append(_PendingBatch(len(requests), requests.row_count))
        return encode_stream_requests(requests)

    def add_response(self, response: pb.ScoreResponse) -> Scores | None:
        """Return the scores of the oldest pending batch if `response` completes it, and otherwise None."""
        self._replies.append(decode_response(response))
        if len(self._replies) < self._pending_batches[0].request_count:
            return None
        batch = self._pending_batches.popleft()
        replies = self._replies
        self._replies = []
        return _combine_replies(replies, batch.row_count)

    def check_complete(self) -> None:
        if self.input_error:
            raise self.input_error
        if self._pending_batches:
            raise RelgraphError(f"the stream ended without a response to {len(self._pending_batches)} batches")


def _combine_replies(replies: Sequence[Reply], expected_row_count: int) -> Scores:
    scores = Scores(replies)
    if len(scores) != expected_row_count:
        raise RelgraphError(f"the server returned scores for {len(scores)} of {expected_row_count} rows")
    return scores
