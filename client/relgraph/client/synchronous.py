"""The blocking client. `ScoringInterface` documents its methods."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Unpack

from relgraph.client.calls import DEFAULT_TIMEOUT_SECONDS, CallState, StreamState, limit_timeout
from relgraph.client.channels import DEFAULT_TARGET, Endpoint, Tls, convert_rpc_errors
from relgraph.client.replicas import AlertSubscription, broadcast_rpc
from relgraph.common.errors import Unavailable
from relgraph.common.interface import ScoringInterface
from relgraph.common.messages import decode_report
from relgraph.common.reports import DriftAlert, DriftReport, StoreInfo, deduplicate_alerts
from relgraph.common.requests import Batch, RequestSequence, ScoreOptions
from relgraph.common.results import Scores
from relgraph.v1 import relgraph_pb2 as pb
from relgraph.v1.relgraph_pb2_grpc import RelgraphServiceStub


class Client(ScoringInterface):
    def __init__(
        self,
        target: str = DEFAULT_TARGET,
        *,
        timeout: float | None = None,
        token: str | None = None,
        tls: Tls | bool | None = None,
        insecure: bool = False,
    ) -> None:
        """Create a client of one server or of several replicas.

        target: HOST:PORT, or a comma-separated list. Calls are balanced round-robin over its resolved addresses.
        timeout: seconds for a whole call. The default is 30, plus 10 for every thousand rows.
        token: defaults to $RELGRAPH_TOKEN.
        tls: a `Tls` configuration, or True to trust the public certificate authorities.
        insecure: allows sending the token to a non-loopback host without TLS.
        """
        self._endpoint = Endpoint.from_options(target, tls=tls, token=token, insecure=insecure)
        self._timeout = limit_timeout(timeout)
        self._channel = self._endpoint.create_channel()
        self._stub = RelgraphServiceStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def stream(
        self, batches: Iterable[Batch], *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Iterator[Scores]:
        """Later batches are sent while earlier ones are scored. A stream uses one replica, and is not retried."""
        state = StreamState(options)

        def generate_messages() -> Iterator[pb.ScoreStreamRequest]:
            try:
                for batch in batches:
                    yield from state.add_batch(batch)
            except Exception as error:  # noqa: BLE001 (`check_complete` raises it again)
                state.input_error = error

        rpc = self._stub.ScoreStream(
            generate_messages(), timeout=limit_timeout(timeout), metadata=self._endpoint.metadata
        )
        try:
            with convert_rpc_errors(self._endpoint.target):
                for message in rpc:
                    scores = state.add_response(message.response)
                    if scores is not None:
                        yield scores
        finally:
            rpc.cancel()
        state.check_complete()

    def info(self) -> StoreInfo:
        timeout = self._timeout or DEFAULT_TIMEOUT_SECONDS
        with convert_rpc_errors(self._endpoint.target):
            response = self._stub.GetStore(pb.GetStoreRequest(), timeout=timeout, metadata=self._endpoint.metadata)
        return decode_report(StoreInfo, response.store)

    def drift(self) -> list[DriftReport]:
        responses = broadcast_rpc(self._endpoint, "GetDrift", pb.GetDriftRequest(), self._timeout, require_all=False)
        return [decode_report(DriftReport, response) for response in responses]

    def history(self) -> list[DriftAlert]:
        request = pb.GetHistoryRequest()
        responses = broadcast_rpc(self._endpoint, "GetHistory", request, self._timeout, require_all=False)
        alerts = [decode_report(DriftAlert, alert) for response in responses for alert in response.alerts]
        return deduplicate_alerts(alerts)

    def watch(self) -> Iterator[DriftAlert]:
        with closing(self.subscribe_to_alerts()) as subscription:
            yield from iter(subscription.receive_alert, None)

    def subscribe_to_alerts(self) -> AlertSubscription:
        """Open the subscription that `watch` iterates over, for a caller that must close it from another thread."""
        return AlertSubscription(self._endpoint)

    def accept(self, source: str) -> dict[str, int]:
        request = pb.AcceptBaselineRequest(source=source)
        responses = broadcast_rpc(self._endpoint, "AcceptBaseline", request, self._timeout)
        return {response.replica: response.rows for response in responses}

    def forget(self, source: str) -> list[str]:
        responses = broadcast_rpc(self._endpoint, "ForgetSource", pb.ForgetSourceRequest(source=source), self._timeout)
        return [response.replica for response in responses]

    def reload(self, *, force: bool = False) -> list[StoreInfo]:
        responses = broadcast_rpc(self._endpoint, "ReloadStore", pb.ReloadStoreRequest(force=force), self._timeout)
        return [decode_report(StoreInfo, response.store) for response in responses]

    def _score_requests(self, requests: RequestSequence, timeout: float | None) -> Scores:
        state = CallState(requests, self._timeout if timeout is None else timeout, self._endpoint.metadata)
        while True:
            try:
                with convert_rpc_errors(self._endpoint.target):
                    self._send_pending_requests(state)
                return state.build_scores()
            except Unavailable as error:
                time.sleep(state.get_backoff_or_raise(error))

    def _send_pending_requests(self, state: CallState) -> None:
        if state.is_unary:
            state.add_response(self._stub.Score(state.encode_unary_request(), **state.rpc_options))
            return
        for message in self._stub.ScoreStream(state.encode_pending_requests(), **state.rpc_options):
            state.add_response(message.response)
