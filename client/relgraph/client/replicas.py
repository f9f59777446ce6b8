"""RPCs that are sent to every replica of a target, since each replica has its own drift state and store."""

import logging
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from relgraph.client.channels import Endpoint, convert_rpc_errors
from relgraph.common.errors import RelgraphError, Unavailable
from relgraph.common.messages import decode_report
from relgraph.common.reports import DriftAlert
from relgraph.v1 import relgraph_pb2 as pb
from relgraph.v1.relgraph_pb2_grpc import RelgraphServiceStub

DEFAULT_BROADCAST_TIMEOUT_SECONDS = 300
"""Long enough to reload a large store."""
RECONNECT_INTERVAL_SECONDS = 1

logger = logging.getLogger(__name__)


def broadcast_rpc(
    endpoint: Endpoint, method_name: str, request: Any, timeout: float | None, *, require_all: bool = True
) -> list[Any]:
    """Send a unary RPC to every replica, and return the responses. An error is raised only after all were tried.

    NOT_FOUND is ignored if another replica responds, since a replica that never saw a source has nothing to do for it.
    Unless `require_all`, an unavailable replica is only logged, provided that another one responds.
    """
    addresses = endpoint.resolve_addresses(require_all=require_all)

    def call_replica(address: str) -> Any:
        with _create_replica_channel(endpoint, address, len(addresses)) as channel, convert_rpc_errors(address):
            method = getattr(RelgraphServiceStub(channel), method_name)
            return method(request, timeout=timeout or DEFAULT_BROADCAST_TIMEOUT_SECONDS, metadata=endpoint.metadata)

    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(call_replica, address) for address in addresses]
    responses = []
    errors = []
    for future in futures:
        error = future.exception()
        if error is None:
            responses.append(future.result())
        else:
            errors.append(error)
    if responses:
        errors = [error for error in errors if not _is_not_found(error)]
    if not errors:
        return responses

    message = "; ".join(map(str, errors))
    if responses:
        message += f" ({len(responses)} of the {len(addresses)} replicas responded)"
    if require_all or not responses or not all(isinstance(error, Unavailable) for error in errors):
        raise type(errors[0])(message) from errors[0]
    logger.warning("Skipping an unavailable replica. %s", message)
    return responses


class _Disconnection(NamedTuple):
    address: str
    error: RelgraphError


class AlertSubscription:
    """Merges the `WatchDrift` streams of all replicas. It can be closed from any thread.

    Replicas may join and leave. It raises only when no replica is available, or when one rejects the RPC.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._is_closed = False
        self._events: queue.SimpleQueue[DriftAlert | _Disconnection | None] = queue.SimpleQueue()
        self._channels: dict[str, grpc.Channel] = {}
        self._unavailable_addresses: set[str] = set()
        self._connect_replicas()

    def receive_alert(self) -> DriftAlert | None:
        """Block until the next alert arrives. Return None when the subscription is closed."""
        while True:
            try:
                event = self._events.get(timeout=max(0, self._next_connect_time - time.monotonic()))
            except queue.Empty:
                with suppress(Unavailable):  # The host name may resolve again later.
                    self._connect_replicas()
                continue
            if not isinstance(event, _Disconnection):
                return event
            self._handle_disconnection(event.address, event.error)

    def close(self) -> None:
        self._events.put(None)
        with self._lock:
            self._is_closed = True
            for channel in self._channels.values():
                channel.close()

    def _connect_replicas(self) -> None:
        """Open a stream to each replica that has none."""
        # This is set first, so that a failure to resolve is not retried in a busy loop.
        self._next_connect_time = time.monotonic() + RECONNECT_INTERVAL_SECONDS
        addresses = self._endpoint.resolve_addresses(require_all=False)
        with self._lock:
            if self._is_closed:
                return
            for address in set(addresses) - set(self._channels):
                channel = _create_replica_channel(self._endpoint, address, len(addresses))
                self._channels[address] = channel
                rpc = RelgraphServiceStub(channel).WatchDrift(pb.WatchDriftRequest(), metadata=self._endpoint.metadata)
                threading.Thread(target=self._forward_alerts, args=(address, rpc), daemon=True).start()

    def _forward_alerts(self, address: str, rpc: Any) -> None:
        try:
            with convert_rpc_errors(address):
                is_subscribed = bool(dict(rpc.initial_metadata() or ()).get("replica"))
                if is_subscribed:
                    self._unavailable_addresses.discard(address)
                for message in rpc:
                    self._events.put(decode_report(DriftAlert, message.alert))
            raise Unavailable(f"{address}: the server closed the alert stream")
        except RelgraphError as error:
            self._events.put(_Disconnection(address, error))

    def _handle_disconnection(self, address: str, error: RelgraphError) -> None:
        with self._lock:
            self._channels.pop(address).close()
        has_available_replica = not self._unavailable_addresses.issuperset(self._channels)
        if not isinstance(error, Unavailable) or not has_available_replica:
            raise error
        if address not in self._unavailable_addresses:
            logger.warning("A replica is unavailable; its alerts will resume when it reconnects. %s", error)
        self._unavailable_addresses.add(address)


def _create_replica_channel(endpoint: Endpoint, address: str, replica_count: int) -> grpc.Channel:
    """A single server is addressed by host name, as in any other call, since it may be behind an HTTP proxy."""
    return endpoint.create_channel(address=address if replica_count > 1 else None)


def _is_not_found(error: BaseException) -> bool:
    return isinstance(error.__cause__, grpc.RpcError) and error.__cause__.code() == grpc.StatusCode.NOT_FOUND
