"""The handlers of the HTTP routes."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from relgraph.common.pages.renderer import render_page
from relgraph.service.engine.memory import BULK
from relgraph.service.engine.pipeline import Job
from relgraph.service.errors import InvalidArgumentError, UnauthenticatedError, format_user_text
from relgraph.service.frontends.dispatcher import Dispatcher
from relgraph.service.frontends.http.errors import (
    HEADERS_BY_HTTP_STATUS,
    BodyTimeoutError,
    BodyTooLargeError,
    DeadlineExceededError,
    UnsupportedMediaTypeError,
    get_http_status,
)
from relgraph.service.frontends.http.messages import MAX_SMALL_BODY_BYTES, decode_request, encode_response
from relgraph.service.frontends.http.openapi import create_openapi_document
from relgraph.service.frontends.http.timeline import TimelineSampler
from relgraph.v1 import limits

TRANSFER_TIMEOUT_SECONDS = 60
"""For receiving a body and for sending a response, so that a stalled caller cannot keep its memory reservation."""
MAX_TIMELINES_PER_REQUEST = 50
MAX_LIMIT_DIGITS = 9
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
"""For every response. There are no CORS headers, so a browser reveals nothing to another origin."""
JSON_HEADERS = SECURITY_HEADERS | {"Content-Type": "application/json"}


def create_json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, headers={**JSON_HEADERS, **(headers or {})})


class RouteHandlers:
    """Metrics count each route under the name of the equivalent RPC."""

    def __init__(self, dispatcher: Dispatcher, timeline_sampler: TimelineSampler, parser_pool: Executor) -> None:
        """`parser_pool` parses the bodies that are too large for the event loop."""
        self._dispatcher = dispatcher
        self._engine = dispatcher.engine
        self._timeline_sampler = timeline_sampler
        self._parser_pool = parser_pool
        self._live_page = render_page(Path(__file__).with_name("templates") / "live.html", allow_fetch=True)

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/score", self._score_rows),
            web.get("/v1/drift", self._get_drift),
            web.get("/v1/history", self._get_history),
            web.get("/v1/timeline", self._get_timelines),
            web.get("/v1/store", self._get_store),
            web.get("/openapi.json", self._get_openapi_document),
            web.get("/", self._get_live_page),
        ]

    async def _score_rows(self, request: web.Request) -> web.Response:
        async def handle_call() -> web.Response:
            job, timeout_seconds = await self._receive_job(request)
            with ExitStack() as reservations:
                try:
                    async with asyncio.timeout(timeout_seconds):
                        reply = await self._dispatcher.score_job(job, reservations.callback)
                except TimeoutError:
                    raise DeadlineExceededError(f"the call exceeded its timeout of {timeout_seconds} seconds") from None
                return await _send_response(request, create_json_response(encode_response(reply)))

        return await self._dispatch_call("Score", request, handle_call)

    async def _get_drift(self, request: web.Request) -> web.Response:
        return await self._dispatch_query("GetDrift", request, self._engine.get_drift_report)

    async def _get_history(self, request: web.Request) -> web.Response:
        def run_query() -> object:
            alerts = self._engine.get_alert_history()
            if "limit" in request.query:
                alerts = alerts[-_parse_limit(request.query["limit"]) :]
            return {"alerts": alerts}

        return await self._dispatch_query("GetHistory", request, run_query)

    async def _get_timelines(self, request: web.Request) -> web.Response:
        def run_query() -> object:
            source_names = request.query.getall("source", [])
            if not 1 <= len(source_names) <= MAX_TIMELINES_PER_REQUEST:
                raise InvalidArgumentError(
                    f"the query has {len(source_names)} sources; "
                    f"pass 1 to {MAX_TIMELINES_PER_REQUEST}, as in ?source=a&source=b"
                )
            return {"timelines": self._timeline_sampler.get_timelines(source_names)}

        return await self._dispatch_query("GetTimeline", request, run_query)

    async def _get_store(self, request: web.Request) -> web.Response:
        return await self._dispatch_query("GetStore", request, self._engine.get_store_info)

    async def _get_openapi_document(self, request: web.Request) -> web.Response:
        """Like gRPC reflection, it reveals nothing about the store and needs no token."""
        return create_json_response(create_openapi_document())

    async def _get_live_page(self, request: web.Request) -> web.Response:
        """The page contains no data. A browser sends no token, so a 401 also carries the page, which asks for one."""
        response = web.Response(text=self._live_page, content_type="text/html", headers=SECURITY_HEADERS)
        try:
            self._dispatcher.access_control.authorize_call(_get_authorization(request), requires_admin=False)
        except UnauthenticatedError as error:
            status = get_http_status(error)
            response.set_status(status)
            response.headers.update(HEADERS_BY_HTTP_STATUS[status])
        return response

    async def _dispatch_query(
        self, method_name: str, request: web.Request, run_query: Callable[[], object]
    ) -> web.Response:
        """Run a blocking function on a thread, and respond with its result as JSON."""

        async def handle_call() -> web.Response:
            return create_json_response(await asyncio.to_thread(run_query))

        return await self._dispatch_call(method_name, request, handle_call)

    async def _dispatch_call(
        self, method_name: str, request: web.Request, handler: Callable[[], Awaitable[web.Response]]
    ) -> web.Response:
        authorization = _get_authorization(request)
        response = await self._dispatcher.dispatch_call(method_name, authorization, handler, ConnectionError)
        return web.Response() if response is None else response  # aiohttp needs one even after a disconnect.

    async def _receive_job(self, request: web.Request) -> tuple[Job, float | None]:
        """Return the validated request, and its timeout in seconds."""
        if request.content_type != "application/json" or "Content-Encoding" in request.headers:
            raise UnsupportedMediaTypeError(
                "send the body as uncompressed JSON, with the header Content-Type: application/json"
            )
        _check_body_size(request.content_length or 0)
        with ExitStack() as reservations:
            body = await self._read_body(request, reservations)
            if len(body) <= MAX_SMALL_BODY_BYTES:
                return self._parse_job(body)
            return await asyncio.get_running_loop().run_in_executor(self._parser_pool, self._parse_job, body)

    def _parse_job(self, body: bytearray) -> tuple[Job, float | None]:
        request, timeout_seconds = decode_request(body)
        return self._engine.create_job(request), timeout_seconds

    async def _read_body(self, request: web.Request, reservations: ExitStack) -> bytearray:
        """Memory for a large body is reserved while it is still being received, until `reservations` is closed."""
        body = bytearray()
        reservation = None
        try:
            async with asyncio.timeout(TRANSFER_TIMEOUT_SECONDS):
                while chunk := await request.content.readany():
                    body += chunk
                    _check_body_size(len(body))
                    if len(body) > MAX_SMALL_BODY_BYTES and not reservation:
                        size_bytes = request.content_length or limits.MAX_MESSAGE_BYTES
                        reservation = self._dispatcher.scheduler.memory_limiter.reserve_bytes(BULK, size_bytes)
                        reservations.callback(reservation.release_bytes)
        except TimeoutError:
            raise BodyTimeoutError(f"the body was not received within {TRANSFER_TIMEOUT_SECONDS} seconds") from None
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise InvalidArgumentError("the body's chunked encoding or Content-Length is invalid") from error
        return body


def _get_authorization(request: web.Request) -> str:
    """A header that is not ASCII cannot match a token, and may not be encodable for the comparison."""
    authorization = request.headers.get("Authorization", "")
    return authorization if authorization.isascii() else ""


def _parse_limit(text: str) -> int:
    if not (text.isdecimal() and len(text) <= MAX_LIMIT_DIGITS and int(text) > 0):
        raise InvalidArgumentError(f"limit must be a positive integer, not {format_user_text(text)}")
    return int(text)


def _check_body_size(size_bytes: int) -> None:
    if size_bytes > limits.MAX_MESSAGE_BYTES:
        raise BodyTooLargeError(
            f"the body is larger than the limit of {limits.MAX_MESSAGE_BYTES:,} bytes; send fewer rows per request"
        )


async def _send_response(request: web.Request, response: web.Response) -> web.Response:
    """Send it from the handler, so that its memory stays reserved until the caller has read it."""
    try:
        async with asyncio.timeout(TRANSFER_TIMEOUT_SECONDS):
            await response.prepare(request)
            await response.write_eof()
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionError(f"the caller did not read the response in {TRANSFER_TIMEOUT_SECONDS} seconds") from None
    return response
