"""The options with which a command connects to a server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from relgraph.core.errors import InputError
from relgraph.service.config import read_tokens
lazy from relgraph.client import Client, RelgraphError, Tls

DEFAULT_SERVER = "127.0.0.1:50051"


@dataclass(frozen=True)
class ConnectionOptions:
    server: Annotated[
        str, typer.Option(envvar="RELGRAPH_SERVER", help="HOST:PORT, or a comma-separated list of them.")
    ] = DEFAULT_SERVER
    token_file: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="A file with the token. Or set RELGRAPH_TOKEN or RELGRAPH_ADMIN_TOKEN."
        ),
    ] = None
    tls: Annotated[bool, typer.Option("--tls", help="Use TLS. Implied by --ca, --cert and --key.")] = False
    ca: Annotated[
        Path | None,
        typer.Option(exists=True, envvar="RELGRAPH_CA", help="The CA certificate that verifies the server."),
    ] = None
    cert: Annotated[Path | None, typer.Option(exists=True, envvar="RELGRAPH_CERT", help="A client certificate.")] = None
    key: Annotated[
        Path | None, typer.Option(exists=True, envvar="RELGRAPH_KEY", help="The client certificate's private key.")
    ] = None
    insecure: Annotated[bool, typer.Option("--insecure", help="Send the token to a remote host without TLS.")] = False

    @contextmanager
    def open_client(self, *, admin: bool = False) -> Iterator[Client]:
        """`admin` prefers RELGRAPH_ADMIN_TOKEN. The client itself falls back to RELGRAPH_TOKEN."""
        tls_paths = (self.ca, self.cert, self.key)
        tls = Tls(*tls_paths) if self.tls or any(tls_paths) else None
        admin_token = os.environ.get("RELGRAPH_ADMIN_TOKEN") if admin else None
        tokens = read_tokens(self.token_file, admin_token)
        token = tokens[0] if tokens else None
        with convert_client_errors(), Client(self.server, token=token, tls=tls, insecure=self.insecure) as client:
            yield client


@contextmanager
def convert_client_errors() -> Iterator[None]:
    """Raise the errors of a `Client` or `Scorer` as `InputError`: they name their cause, and need no traceback."""
    try:
        yield
    except RelgraphError as error:
        raise InputError(str(error)) from error
