"""The TLS certificate of the gRPC and HTTP ports, which can be replaced while the server runs."""

import ssl
import time
from datetime import UTC, datetime
from pathlib import Path

import grpc
lazy from cryptography import x509

from relgraph.core.errors import InputError


class ServerCertificate:
    """Every new connection uses the files as they were last loaded."""

    def __init__(self, chain_path: Path, key_path: Path, client_ca_path: Path | None) -> None:
        self._chain_path = chain_path
        self._key_path = key_path
        self._client_ca_path = client_ca_path
        self._loaded_contents: tuple[bytes, bytes, bytes] | None = None
        self.reload_files()

    def create_grpc_credentials(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(
            self._grpc_configuration,
            lambda: self._grpc_configuration,
            require_client_authentication=bool(self._client_ca_path),
        )

    def get_ssl_context(self) -> ssl.SSLContext:
        """The SNI callback switches to the latest context. It runs in every handshake, even one without a name."""

        def select_latest_context(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = self._ssl_context

        self._ssl_context.sni_callback = select_latest_context
        return self._ssl_context

    def reload_files(self) -> bool:
        """Read the files again, and return whether they changed. On error, the previous certificate stays in use."""
        chain = self._chain_path.read_bytes()
        key = self._key_path.read_bytes()
        client_ca = self._client_ca_path.read_bytes() if self._client_ca_path else b""
        if (chain, key, client_ca) == self._loaded_contents:
            return False
        try:
            # This also validates the files for gRPC, which would only report that it cannot bind the port.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._chain_path, self._key_path, password="")
            context.load_verify_locations(self._client_ca_path or self._chain_path)
            expiry_time = x509.load_pem_x509_certificates(chain)[0].not_valid_after_utc.timestamp()
        except (ssl.SSLError, ValueError) as error:
            raise InputError(
                f"the TLS files are invalid: --tls-cert {self._chain_path} must be a PEM certificate, "
                f"--tls-key {self._key_path} its key, and any --tls-client-ca a PEM certificate: {error}"
            ) from error
        if expiry_time < time.time():
            expiry_date = datetime.fromtimestamp(expiry_time, UTC)
            raise InputError(f"the certificate {self._chain_path} expired on {expiry_date:%F}")
        context.verify_mode = ssl.CERT_REQUIRED if client_ca else ssl.CERT_NONE
        # A resumed session would skip verification against a new client CA.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0

        self._ssl_context = context
        self._grpc_configuration = grpc.ssl_server_certificate_configuration([(key, chain)], client_ca or None)
        self._loaded_contents = (chain, key, client_ca)
        self.expiry_time = expiry_time
        return True
