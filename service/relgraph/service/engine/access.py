"""Authentication and authorization. Responses contain training ids and labels, so scoring needs protection too."""

import hmac
from collections.abc import Iterable
from typing import NamedTuple

from relgraph.core.errors import InputError
from relgraph.service.config import Config, read_tokens
from relgraph.service.errors import PermissionDeniedError, UnauthenticatedError
from relgraph.v1.addresses import is_loopback


class _Tokens(NamedTuple):
    scoring: tuple[str, ...]
    admin: tuple[str, ...]


class AccessControl:
    def __init__(self, config: Config) -> None:
        """Raise for a configuration that would expose the server to unauthenticated callers by accident."""
        self._config = config
        self._is_loopback = is_loopback(config.host)
        self._tokens = self._read_tokens()
        if bool(config.tls_cert) != bool(config.tls_key) or (config.tls_client_ca and not config.tls_cert):
            raise InputError("TLS needs both --tls-cert and --tls-key")
        is_protected = config.tls_cert and (self._tokens.scoring or config.tls_client_ca)
        if not (is_protected or config.insecure or self._is_loopback):
            raise InputError(
                f"listening on {config.host} needs TLS, and a token or client certificates. "
                "Pass --insecure only if a firewall or a service mesh restricts access"
            )

    @property
    def has_tokens(self) -> bool:
        return any(self._tokens)

    def reload_tokens(self) -> bool:
        """Read the token files again, and return whether they changed. On error, the previous tokens stay in use."""
        previous_tokens = self._tokens
        self._tokens = self._read_tokens()
        return self._tokens != previous_tokens

    def authorize_call(self, authorization: str, *, requires_admin: bool) -> None:
        """`authorization` is the value of the caller's header, or "" if there is none."""
        scoring_tokens, admin_tokens = self._tokens
        if scoring_tokens and not _is_valid_bearer(authorization, scoring_tokens + admin_tokens):
            raise UnauthenticatedError("the bearer token is missing or wrong")
        if not requires_admin or _is_valid_bearer(authorization, admin_tokens):
            return
        if admin_tokens:
            raise PermissionDeniedError("this call needs the admin token")
        is_single_user = self._is_loopback and not scoring_tokens and not self._config.tls_client_ca
        if not is_single_user:
            raise PermissionDeniedError(
                "this call is disabled, because the server has no admin token; serve with --admin-token-file"
            )

    def _read_tokens(self) -> _Tokens:
        config = self._config
        scoring_tokens = read_tokens(config.token_file) or config.tokens
        admin_tokens = read_tokens(config.admin_token_file) or config.admin_tokens
        if set(scoring_tokens) & set(admin_tokens):
            raise InputError("an admin token must differ from every scoring token")
        return _Tokens(scoring_tokens, admin_tokens)


def _is_valid_bearer(authorization: str, tokens: Iterable[str]) -> bool:
    return any(hmac.compare_digest(authorization.encode(), f"Bearer {token}".encode()) for token in tokens)
