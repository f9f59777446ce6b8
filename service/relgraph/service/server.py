"""The lifecycle of a server: load the store, listen, and drain on shutdown."""

import asyncio
import logging
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from relgraph.core.errors import InputError
from relgraph.core.runtime.threads import limit_blas_threads
from relgraph.service.config import Config
from relgraph.service.engine.access import AccessControl
from relgraph.service.engine.engine import Engine
from relgraph.service.engine.metrics import ServiceMetrics
from relgraph.service.engine.scheduler import Scheduler
from relgraph.service.errors import ServiceError
from relgraph.service.frontends.dispatcher import Dispatcher
from relgraph.service.frontends.grpc.servicer import Servicer
from relgraph.service.frontends.metrics_server import run_metrics_server
from relgraph.service.frontends.tls import ServerCertificate
from relgraph.v1 import limits, relgraph_pb2, relgraph_pb2_grpc
lazy from relgraph.service.frontends.http.server import HttpServer

SERVICE_NAME = relgraph_pb2.DESCRIPTOR.services_by_name["RelgraphService"].full_name
GRPC_OPTIONS = {
    "grpc.so_reuseport": 0,  # Otherwise a second server on the same port would silently receive half of the calls.
    "grpc.max_receive_message_length": limits.MAX_MESSAGE_BYTES,
    "grpc.keepalive_time_ms": 60_000,  # Releases the streams of a peer that disappeared without closing them.
    "grpc.keepalive_permit_without_calls": 1,  # Clients ping to detect an unresponsive replica.
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    # By default gRPC buffers megabytes for each unread stream, which the memory limiter cannot account for.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 256 << 10,
    # A client resolves new replicas only when a connection closes. Open streams continue on the old connection.
    "grpc.max_connection_age_ms": 300_000,
}
HEALTH_POLL_SECONDS = 0.2
CREDENTIAL_POLL_SECONDS = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerHandle:
    """A running server, and the ports that it has bound."""

    engine: Engine
    port: int
    metrics_port: int
    http_port: int | None


async def serve(config: Config) -> None:
    """Run a server until SIGTERM or SIGINT. SIGHUP reloads the store."""
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signal_number, signals.put_nowait, signal_number)
    async with start_server(config) as server, asyncio.TaskGroup() as reload_tasks:
        while await signals.get() == signal.SIGHUP:
            reload_tasks.create_task(_reload_store(server.engine))


@asynccontextmanager
async def start_server(config: Config) -> AsyncIterator[ServerHandle]:
    """Start a server. On exit, it responds to every request that it has accepted and saves the drift state."""
    access_control = AccessControl(config)
    certificate = None
    if config.tls_cert and config.tls_key:
        certificate = ServerCertificate(config.tls_cert, config.tls_key, config.tls_client_ca)
    metrics = ServiceMetrics()
    listening = asyncio.Event()
    scheduler = None

    def is_healthy() -> bool:
        return scheduler is None or scheduler.is_alive

    def is_ready() -> bool:
        return is_healthy() and listening.is_set()

    async with AsyncExitStack() as resources:
        resources.enter_context(limit_blas_threads())
        # The probes must respond while the store is loading.
        probes = {"/healthz": is_healthy, "/readyz": is_ready}
        metrics_server = run_metrics_server(config.metrics_host, config.metrics_port, metrics.registry, probes)
        metrics_port = resources.enter_context(metrics_server)
        engine = await asyncio.to_thread(Engine, config, config.state_directory, metrics)
        resources.callback(engine.close)
        scheduler = resources.enter_context(closing(Scheduler(engine)))

        dispatcher = Dispatcher(engine, scheduler, access_control)
        servicer = Servicer(dispatcher)
        health_servicer = health.aio.HealthServicer()
        await health_servicer.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        grpc_server = _create_grpc_server(servicer, health_servicer)
        ports = {"port": _bind_port(grpc_server, config, certificate), "metrics_port": metrics_port}
        stop_functions: list[Callable[[float], Awaitable[None]]] = [grpc_server.stop]
        if config.http_port is not None:
            http_server = HttpServer(dispatcher)
            ssl_context = certificate.get_ssl_context() if certificate else None
            ports["http_port"] = await http_server.start_listening(config.http_port, ssl_context)
            stop_functions.append(http_server.drain_requests)
        await grpc_server.start()
        listening.set()
        log.info("serving", extra={"host": config.host, **ports, "tls": bool(certificate)})

        background_tasks = [
            asyncio.create_task(_watch_scheduler(scheduler, health_servicer)),
            asyncio.create_task(_poll_credentials("tokens", access_control.reload_tokens)),
        ]
        if certificate:
            metrics.register_certificate_expiry(lambda: certificate.expiry_time)
            background_tasks.append(asyncio.create_task(_poll_credentials("certificate", certificate.reload_files)))
        try:
            yield ServerHandle(engine, ports["port"], metrics_port, ports.get("http_port"))
        finally:
            drain_start_time = time.monotonic()
            listening.clear()
            for task in background_tasks:
                task.cancel()
            await health_servicer.enter_graceful_shutdown()
            dispatcher.reject_new_calls()
            servicer.drain_streams()
            await asyncio.gather(*(stop(config.grace_seconds) for stop in stop_functions))
            log.info("stopped", extra={"drain_seconds": round(time.monotonic() - drain_start_time, 3)})


def _create_grpc_server(servicer: Servicer, health_servicer: health.aio.HealthServicer) -> grpc.aio.Server:
    server = grpc.aio.server(options=list(GRPC_OPTIONS.items()))
    relgraph_pb2_grpc.add_RelgraphServiceServicer_to_server(servicer, server)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return server


def _bind_port(server: grpc.aio.Server, config: Config, certificate: ServerCertificate | None) -> int:
    host = f"[{config.host}]" if ":" in config.host else config.host
    address = f"{host}:{config.port}"
    try:
        if certificate:
            return server.add_secure_port(address, certificate.create_grpc_credentials())
        return server.add_insecure_port(address)
    except RuntimeError as error:
        raise InputError(
            f"cannot listen on {address}: the port is in use, or the host is not an address of this machine; "
            "change --port or --host"
        ) from error


async def _reload_store(engine: Engine) -> None:
    with suppress(ServiceError):  # The engine has logged it.
        await asyncio.to_thread(engine.reload_store)


async def _poll_credentials(name: str, reload_files: Callable[[], bool]) -> None:
    """Call `reload_files`, which returns whether they changed, periodically. A persistent error is logged once."""
    last_error_message = ""
    while True:
        await asyncio.sleep(CREDENTIAL_POLL_SECONDS)
        try:
            if await asyncio.to_thread(reload_files):
                log.info(f"{name} renewed")
            last_error_message = ""
        except (InputError, OSError) as error:
            if str(error) != last_error_message:
                last_error_message = str(error)
                log.error(f"{name} not renewed", extra={"reason": last_error_message})


async def _watch_scheduler(scheduler: Scheduler, health_servicer: health.aio.HealthServicer) -> None:
    """Report NOT_SERVING once a scoring thread has terminated."""
    while scheduler.is_alive:
        await asyncio.sleep(HEALTH_POLL_SECONDS)
    await health_servicer.enter_graceful_shutdown()
