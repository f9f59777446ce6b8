"""The HTTP server: it listens, rejects cross-origin requests, converts errors to responses, and drains."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from relgraph.core.errors import InputError
from relgraph.service.errors import PermissionDeniedError, ServiceError, format_user_text
from relgraph.service.frontends.dispatcher import Dispatcher
from relgraph.service.frontends.http.errors import (
    HEADERS_BY_HTTP_STATUS,
    Error,
    MethodNotAllowedError,
    RouteNotFoundError,
    get_http_status,
)
from relgraph.service.frontends.http.routes import RouteHandlers, create_json_response
from relgraph.service.frontends.http.timeline import TimelineSampler

KEEPALIVE_SECONDS = 75
"""Longer than the 60 seconds for which proxies keep an idle connection, so that the proxy is the one to close it."""
FINAL_WRITE_SECONDS = 0.2
MAX_REQUEST_LINE_BYTES = 1 << 15
"""The live page puts the names of all visible sources in one URL."""

# aiohttp would log every malformed request with its bytes, which may contain a token.
_silent_logger = logging.Logger("aiohttp", logging.CRITICAL)


class HttpServer:
    def __init__(self, dispatcher: Dispatcher) -> None:
        config = dispatcher.engine.config
        self._host = config.host
        self._allowed_host_names = {name.lower() for name in ("localhost", config.host, *config.http_names)}
        self._timeline_sampler = TimelineSampler(dispatcher.engine)
        # With one thread, only one large body at a time needs the parser's memory.
        self._parser_pool = ThreadPoolExecutor(1, "json parser")
        self._open_request_count = 0
        self._request_finished = asyncio.Event()

        app = web.Application(middlewares=[self._handle_request])
        app.add_routes(RouteHandlers(dispatcher, self._timeline_sampler, self._parser_pool).list_routes())
        self._runner = web.AppRunner(
            app,
            access_log=None,
            logger=_silent_logger,
            handler_cancellation=True,  # A disconnect cancels the caller's queued job.
            auto_decompress=False,
            keepalive_timeout=KEEPALIVE_SECONDS,
            max_line_size=MAX_REQUEST_LINE_BYTES,
            shutdown_timeout=FINAL_WRITE_SECONDS,
        )

    async def start_listening(self, port: int, ssl_context: ssl.SSLContext | None) -> int:
        """Return the bound port. Port 0 selects a free one."""
        host = self._host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        except OSError as error:
            raise InputError(f"cannot serve HTTP on {host}:{port}: {error.strerror}; change --http-port") from error
        await self._runner.setup()
        await web.SockSite(self._runner, listener, ssl_context=ssl_context).start()
        self._sampler_task = asyncio.create_task(self._timeline_sampler.run())
        return listener.getsockname()[1]

    async def drain_requests(self, grace_seconds: float) -> None:
        """Stop listening, and finish the open requests, including those whose body is still being received."""
        self._sampler_task.cancel()
        for site in self._runner.sites:
            await site.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_seconds):
                while self._open_request_count:
                    self._request_finished.clear()
                    await self._request_finished.wait()
        await self._runner.cleanup()
        self._parser_pool.shutdown(wait=False, cancel_futures=True)

    @web.middleware
    async def _handle_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._open_request_count += 1
        try:
            _check_origin(request, self._allowed_host_names)
            return await handler(request)
        except ServiceError as error:
            return _create_error_response(error)
        except web.HTTPNotFound:
            message = f"there is no route {format_user_text(request.path)}; /openapi.json lists the routes"
            return _create_error_response(RouteNotFoundError(message))
        except web.HTTPMethodNotAllowed as error:
            allowed_methods = error.headers["Allow"]
            message = f"{request.path} accepts only {allowed_methods}"
            return _create_error_response(MethodNotAllowedError(message), Allow=allowed_methods)
        finally:
            self._open_request_count -= 1
            self._request_finished.set()


def _create_error_response(error: ServiceError, **extra_headers: str) -> web.Response:
    status = get_http_status(error)
    headers = HEADERS_BY_HTTP_STATUS.get(status, {}) | extra_headers
    return create_json_response(Error(str(error), error.status), status, headers)


def _check_origin(request: web.Request, allowed_host_names: Collection[str]) -> None:
    """Reject requests from other web pages. A browser sends those to loopback too, with its client certificate."""
    headers = request.headers
    host = headers.get("Host", "")
    # With DNS rebinding, another site's name resolves to this address. Under TLS, the certificate prevents that.
    if host and not request.secure and not _is_allowed_host(host, allowed_host_names):
        raise PermissionDeniedError(
            f"the host name {format_user_text(host)} is not allowed; to allow it, serve with --http-name"
        )
    origin = headers.get("Origin")
    has_other_origin = origin is not None and origin.partition("://")[2] != host
    is_from_other_site = headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
    is_link_to_live_page = request.path == "/" and headers.get("Sec-Fetch-Dest") == "document"
    if has_other_origin or (is_from_other_site and not is_link_to_live_page):
        raise PermissionDeniedError("cross-origin requests are not allowed")


def _is_allowed_host(host: str, allowed_host_names: Collection[str]) -> bool:
    """An IP address is always allowed, because it cannot be rebound. The names are in lower case."""
    try:
        host_name = urlsplit(f"//{host}").hostname or ""
        return host_name in allowed_host_names or bool(ip_address(host_name))
    except ValueError:
        return False
