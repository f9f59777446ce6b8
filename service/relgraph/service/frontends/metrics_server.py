"""The metrics port. It serves /metrics, and /healthz and /readyz for probes that do not support gRPC over TLS."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, override
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from relgraph.core.errors import InputError

SHUTDOWN_POLL_SECONDS = 0.05


class _QuietRequestHandler(WSGIRequestHandler):
    timeout = 10

    @override
    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes and probes are too frequent to log."""


@contextmanager
def run_metrics_server(
    host: str, port: int, registry: CollectorRegistry, probes: Mapping[str, Callable[[], bool]]
) -> Iterator[int]:
    """Serve on a background thread, and yield the bound port. `probes` maps each path to its check."""
    metrics_app = make_wsgi_app(registry)

    def handle_request(environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        probe = probes.get(environ["PATH_INFO"])
        if probe is None:
            return metrics_app(environ, start_response)
        status = "200 OK" if probe() else "503 Service Unavailable"
        start_response(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    class MetricsServer(ThreadingWSGIServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = make_server(host, port, handle_request, MetricsServer, _QuietRequestHandler)
    except OSError as error:
        raise InputError(f"cannot serve metrics on {host}:{port}: {error.strerror}; change --metrics-port") from error
    threading.Thread(target=server.serve_forever, args=[SHUTDOWN_POLL_SECONDS], name="metrics", daemon=True).start()
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
