"""The configuration of a server. The fields are the options of `relgraph serve`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from relgraph.core.errors import InputError


@dataclass(frozen=True)
class Config:
    store: Path
    host: str = "127.0.0.1"
    port: int = 50051
    http_port: int | None = None
    """The port of the JSON API and the live page, on the same host. None disables both."""
    http_names: Sequence[str] = ()
    """The host names that the HTTP port accepts without TLS, in addition to localhost and IP addresses."""
    metrics_host: str = "127.0.0.1"
    metrics_port: int = 9464
    device: str = "auto"
    follow: bool = False
    """Whether to poll the store directory, and reload whenever it changes."""

    state_dir: Path | None = None
    """The default is the store's path with the suffix .state."""
    snapshot_seconds: float = 10
    max_sources: int = 1000
    stale_seconds: float = 900
    forget_seconds: float = 86_400

    batch_rows: int = 8192
    queue_megabytes: int = 256
    max_streams: int = 512
    grace_seconds: float = 25

    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    tokens: tuple[str, ...] = field(default=(), repr=False)
    admin_tokens: tuple[str, ...] = field(default=(), repr=False)
    token_file: Path | None = None
    admin_token_file: Path | None = None
    """Each file overrides the corresponding tokens above, and is read again whenever it changes."""
    insecure: bool = False

    @property
    def state_directory(self) -> Path:
        store_directory = self.store.absolute()
        return self.state_dir or store_directory.with_name(f"{store_directory.name}.state")


def read_tokens(path: Path | None, environment_value: str | None = None) -> tuple[str, ...]:
    """Parse the whitespace-separated tokens in a file, or else in the value of an environment variable.

    Tokens are never command-line arguments, because other users of the machine can read those.
    """
    if path is not None:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    elif environment_value is not None:
        text = environment_value
    else:
        return ()
    tokens = tuple(text.split())
    if not tokens or not all(token.isascii() and token.isprintable() for token in tokens):
        raise InputError(f"{path or 'RELGRAPH_TOKEN or RELGRAPH_ADMIN_TOKEN'} must hold a token of printable ASCII")
    return tokens
