"""gRPC channels: address resolution, TLS and token settings, and the conversion of gRPC statuses to exceptions."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import grpc

from relgraph.common.errors import AccessDenied, BadRequest, Overloaded, RelgraphError, TimedOut, Unavailable
from relgraph.v1.addresses import is_loopback

DEFAULT_TARGET = "127.0.0.1:50051"
CHANNEL_OPTIONS = {
    "grpc.lb_policy_name": "round_robin",
    "grpc.max_receive_message_length": -1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.dns_min_time_between_resolutions_ms": 2000,
    # A replica that hangs, or whose node is lost, does not close its connections. Keepalive pings detect it.
    "grpc.keepalive_time_ms": 2000,
    "grpc.keepalive_timeout_ms": 2000,
    "grpc.http2.ping_timeout_ms": 2000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
    # Despite its name, this is the timeout of a new connection's handshake.
    "grpc.min_reconnect_backoff_ms": 4000,
    # With the global pool, a new client would inherit the reconnection backoff of an older one.
    "grpc.use_local_subchannel_pool": 1,
}
ERROR_TYPE_BY_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: BadRequest,
    grpc.StatusCode.FAILED_PRECONDITION: BadRequest,
    grpc.StatusCode.NOT_FOUND: BadRequest,
    grpc.StatusCode.UNAUTHENTICATED: AccessDenied,
    grpc.StatusCode.PERMISSION_DENIED: AccessDenied,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.CANCELLED: Unavailable,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Overloaded,
    grpc.StatusCode.DEADLINE_EXCEEDED: TimedOut,
}

logger = logging.getLogger(__name__)


@contextmanager
def convert_rpc_errors(target: str) -> Iterator[None]:
    """Re-raise a `grpc.RpcError` as the `RelgraphError` for its status, with `target` in the message."""
    try:
        yield
    except grpc.RpcError as error:
        error_type = ERROR_TYPE_BY_STATUS.get(error.code(), RelgraphError)
        raise error_type(f"{target}: {error.details()}") from error


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files."""

    ca: Path | str | None = None
    """The certificate authority that signed the server's certificate. The default is the public authorities."""
    cert: Path | str | None = None
    """The client certificate and, in `key`, its private key, for a server that requires mutual TLS."""
    key: Path | str | None = None


@dataclass(frozen=True)
class Endpoint:
    """A target and its credentials. The target may resolve to several replicas."""

    target: str
    tls: Tls | None
    token: str | None = field(repr=False)

    @classmethod
    def from_options(cls, target: str, *, tls: Tls | bool | None, token: str | None, insecure: bool) -> Self:
        """Validate the arguments of `Client`, and apply their defaults."""
        tls_files = Tls() if tls is True else tls or None
        endpoint = cls(target, tls_files, token or os.environ.get("RELGRAPH_TOKEN"))
        if not endpoint._is_loopback and endpoint._has_plaintext_token and not insecure:
            raise BadRequest(f"the token would be sent to {target} in plaintext; use TLS, or set insecure")
        return endpoint

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        if not self.token:
            return ()
        return (("authorization", f"Bearer {self.token.strip()}"),)

    def create_channel(self, grpc_api: Any = grpc, address: str | None = None) -> Any:
        """Create a channel that balances over all replicas, or one to the replica at `address`.

        `grpc_api` is the module `grpc` or `grpc.aio`.
        """
        uses_ip_addresses = bool(address) or "," in self.target
        # An HTTP proxy would see a plaintext token. It also accepts only one host name, not a list of addresses.
        allows_proxy = not (uses_ip_addresses or self._is_loopback or self._has_plaintext_token)
        options: dict[str, Any] = CHANNEL_OPTIONS | {"grpc.enable_http_proxy": int(allows_proxy)}
        if uses_ip_addresses:
            addresses = address or ",".join(self.resolve_addresses(require_all=False))
            uri = f"ipv6:{addresses}" if addresses.startswith("[") else f"ipv4:{addresses}"
            options["grpc.default_authority"] = self.target.partition(",")[0]
        else:
            uri = f"dns:///{self.target}"
        if not self.tls:
            return grpc_api.insecure_channel(uri, list(options.items()))
        credentials = grpc.ssl_channel_credentials(
            root_certificates=_read_optional_file(self.tls.ca),
            private_key=_read_optional_file(self.tls.key),
            certificate_chain=_read_optional_file(self.tls.cert),
        )
        return grpc_api.secure_channel(uri, credentials, list(options.items()))

    def resolve_addresses(self, *, require_all: bool) -> list[str]:
        """Return the IP:PORT of every replica. A dual-stack host gives only its IPv4 addresses, so that it counts once.

        Unless `require_all`, a host name that does not resolve is only logged, provided that another one resolves.
        """
        addresses = []
        failures = []
        for host, port in self._parse_target():
            try:
                address_infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except socket.gaierror as error:
                failures.append(f"{host}: {error.strerror}")
                continue
            ips = {str(socket_address[0]) for *_, socket_address in address_infos}
            ipv4_addresses = [f"{ip}:{port}" for ip in ips if ":" not in ip]
            addresses += ipv4_addresses or [f"[{ip}]:{port}" for ip in ips]
        if failures and (require_all or not addresses):
            raise Unavailable("; ".join(failures))
        for failure in failures:
            _warn_unresolved_once(failure)
        return sorted(set(addresses))

    @property
    def _is_loopback(self) -> bool:
        return all(is_loopback(host) for host, _ in self._parse_target())

    @property
    def _has_plaintext_token(self) -> bool:
        return bool(self.token and not self.tls)

    def _parse_target(self) -> list[tuple[str, str]]:
        """Return the host and port of each entry in the comma-separated target."""
        hosts_and_ports = []
        for entry in self.target.split(","):
            host, _, port = entry.strip().rpartition(":")
            if not host or "/" in host or not port.isdecimal():
                raise BadRequest(f"the server must be HOST:PORT or a comma-separated list of them, not {self.target!r}")
            hosts_and_ports.append((host.strip("[]"), port))
        return hosts_and_ports


def _read_optional_file(path: Path | str | None) -> bytes | None:
    return Path(path).read_bytes() if path else None


@lru_cache
def _warn_unresolved_once(failure: str) -> None:
    logger.warning("Skipping a replica whose host name does not resolve. %s", failure)
