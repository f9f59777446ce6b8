"""`relgraph serve`."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from relgraph.cli.process import pause_garbage_collection
from relgraph.service.config import Config, read_tokens

GIL_SWITCH_INTERVAL_SECONDS = 0.0005
"""How long one thread may hold the GIL. At Python's default of 5 ms, bulk requests would delay small ones."""
MAX_PORT = 65535


def _create_option(name: str, help_text: str, **constraints: Any) -> Any:
    """Return the option --NAME, which the environment variable RELGRAPH_NAME can also set."""
    variable_name = f"RELGRAPH_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable_name, help=help_text, **constraints)


def _create_file_option(name: str, help_text: str) -> Any:
    return _create_option(name, help_text, exists=True, dir_okay=False)


def _create_port_option(name: str, help_text: str) -> Any:
    return _create_option(name, help_text, min=0, max=MAX_PORT)


def run_serve(
    store: Annotated[
        Path, typer.Argument(envvar="RELGRAPH_STORE", help="A store directory, written by `relgraph index`.")
    ],
    host: Annotated[str, _create_option("host", "The address to listen on.")] = Config.host,
    port: Annotated[int, _create_port_option("port", "The gRPC port.")] = Config.port,
    http_port: Annotated[
        int | None, _create_port_option("http-port", "Also serve the JSON API and the live page on this port.")
    ] = None,
    http_names: Annotated[
        list[str] | None, _create_option("http-name", "A host name that callers may use for --http-port without TLS.")
    ] = None,
    metrics_host: Annotated[
        str, _create_option("metrics-host", "The address for metrics and health probes.")
    ] = Config.metrics_host,
    metrics_port: Annotated[
        int, _create_port_option("metrics-port", "The port for metrics and health probes.")
    ] = Config.metrics_port,
    device: Annotated[str, _create_option("device", "auto, cpu, cuda or cuda:N.")] = Config.device,
    follow: Annotated[bool, _create_option("follow", "Reload the store automatically whenever it changes.")] = False,
    state_dir: Annotated[
        Path | None, _create_option("state-dir", "The directory for drift state. By default STORE.state.")
    ] = None,
    snapshot_seconds: Annotated[
        float, _create_option("snapshot-seconds", "The interval between snapshots of the drift state.", min=0.1)
    ] = Config.snapshot_seconds,
    max_sources: Annotated[
        int, _create_option("max-sources", "The maximum number of sources to track.", min=0)
    ] = Config.max_sources,
    stale_seconds: Annotated[
        float, _create_option("stale-seconds", "The idle time after which a source is stale.", min=0)
    ] = Config.stale_seconds,
    forget_seconds: Annotated[
        float, _create_option("forget-seconds", "The idle time after which a source is deleted.", min=0)
    ] = Config.forget_seconds,
    batch_rows: Annotated[
        int, _create_option("batch-rows", "The maximum number of rows in a batch.", min=1)
    ] = Config.batch_rows,
    queue_megabytes: Annotated[
        int, _create_option("queue-megabytes", "The memory limit for queued requests and unsent responses.", min=1)
    ] = Config.queue_megabytes,
    max_streams: Annotated[
        int, _create_option("max-streams", "The maximum number of open streams.", min=1)
    ] = Config.max_streams,
    grace_seconds: Annotated[
        float, _create_option("grace-seconds", "The time allowed for accepted requests after SIGTERM.", min=0)
    ] = Config.grace_seconds,
    tls_cert: Annotated[Path | None, _create_file_option("tls-cert", "The server's PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, _create_file_option("tls-key", "The server's private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, _create_file_option("tls-client-ca", "Require client certificates signed by this CA.")
    ] = None,
    token_file: Annotated[
        Path | None, _create_file_option("token-file", "Scoring tokens, one per line. Or set RELGRAPH_TOKEN.")
    ] = None,
    admin_token_file: Annotated[
        Path | None,
        _create_file_option("admin-token-file", "Tokens for accept, forget and reload. Or set RELGRAPH_ADMIN_TOKEN."),
    ] = None,
    insecure: Annotated[
        bool, _create_option("insecure", "Allow a non-loopback --host without TLS and credentials.")
    ] = False,
    log_level: Annotated[
        Literal["info", "warning", "error"], _create_option("log-level", "The minimum severity to log.")
    ] = "info",
) -> None:
    """Serve scoring requests over gRPC, and optionally HTTP. SIGHUP reloads the store, and SIGTERM drains requests."""
    # Every parameter but `log_level` has the name of a field of `Config`.
    config_values = {name: value for name, value in locals().items() if name in Config.__dataclass_fields__}
    config_values["http_names"] = http_names or ()
    if not token_file:
        config_values["tokens"] = read_tokens(None, os.environ.get("RELGRAPH_TOKEN"))
    if not admin_token_file:
        config_values["admin_tokens"] = read_tokens(None, os.environ.get("RELGRAPH_ADMIN_TOKEN"))

    # SIGHUP can be ignored until the server installs its handler, because the store has not been read yet.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would log each failed handshake, and not as JSON.

    with pause_garbage_collection():
        import asyncio

        from relgraph.service.logs import configure_json_logging
        from relgraph.service.server import serve

    configure_json_logging(log_level)
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    asyncio.run(serve(Config(**config_values)))
