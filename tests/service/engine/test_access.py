"""TLS, client certificates and bearer tokens on the gRPC port."""

import json
import os
import time
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from servers import run_server, run_server_process, wait_until
from synthetic import to_arrays

from relgraph.client import AccessDenied, BadRequest, Client, Tls, Unavailable
from relgraph.core.errors import InputError
from relgraph.service.config import Config
from relgraph.service.engine.access import AccessControl
from relgraph.service.errors import PermissionDeniedError
from relgraph.service.frontends.tls import ServerCertificate


@pytest.fixture(scope="module")
def pem_paths(tmp_path_factory):
    """A CA, and certificates with their keys. The CA has signed all but "untrusted"."""
    directory = tmp_path_factory.mktemp("pems")
    authority = trustme.CA()
    pems = {
        "ca": authority.cert_pem,
        "server": authority.issue_cert("localhost").private_key_and_cert_chain_pem,
        "client": authority.issue_cert("client.test").private_key_and_cert_chain_pem,
        "untrusted": trustme.CA().issue_cert("client.test").private_key_and_cert_chain_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(directory / name)
    return {name: directory / name for name in pems}


def write_certificate(server_pem_path, ca_path, expiry_time):
    """Write a new CA, and a server certificate that it has signed."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_path)
    certificate = authority.issue_cert("localhost", not_after=expiry_time)
    certificate.private_key_and_cert_chain_pem.write_to_path(server_pem_path)


def test_mutual_tls_accepts_only_certificates_of_the_client_ca(store, pem_paths, tmp_path):
    ca, server_pem, client_pem, untrusted_pem = (pem_paths[name] for name in ("ca", "server", "client", "untrusted"))
    with run_server(store, tmp_path, tls_cert=server_pem, tls_key=server_pem, tls_client_ca=ca) as server:
        target = f"localhost:{server.port}"
        with Client(target, tls=Tls(ca, client_pem, client_pem)) as client:
            assert client.info().model_id == "v1"
            assert client.drift()[0].sources == []
            with pytest.raises(AccessDenied, match="has no admin token"):
                client.reload()
        for tls in (None, Tls(ca), Tls(ca, untrusted_pem, untrusted_pem)):
            with Client(target, tls=tls) as client, pytest.raises(Unavailable):
                client.info()
        assert server.fetch_text("/readyz") == "200 OK\n"


def test_tokens_are_read_from_files_and_the_environment_and_are_never_logged(
    store, data_generator, pem_paths, tmp_path
):
    (tmp_path / "tokens").write_text("secret-old\r\nsecret-new\r\n")
    env = os.environ | {"RELGRAPH_ADMIN_TOKEN": "secret-admin", "RELGRAPH_TOKEN_FILE": str(tmp_path / "tokens")}
    tls_options = ["--tls-cert", pem_paths["server"], "--tls-key", pem_paths["server"]]
    arrays = to_arrays(data_generator.sample_rows(3))
    with run_server_process(store, tmp_path, *tls_options, env=env) as server:

        def create_client(token):
            return Client(f"localhost:{server.port}", tls=Tls(pem_paths["ca"]), token=token)

        for token in (None, "secret-wrong"):
            with create_client(token) as client:
                unary_calls = [lambda: client.score(**arrays), client.info, client.drift, client.reload]
                streaming_calls = [lambda: list(client.stream([arrays])), lambda: next(client.watch())]
                for call in unary_calls + streaming_calls:
                    with pytest.raises(AccessDenied, match="missing or wrong"):
                        call()
        for token in ("secret-old", "secret-new"):
            with create_client(token) as client:
                assert len(client.score(**arrays)) == 3
                for call in (client.reload, lambda: client.accept("default"), lambda: client.forget("default")):
                    with pytest.raises(AccessDenied, match="needs the admin token"):
                        call()
        with create_client("secret-admin") as client:
            assert client.reload()[0].model_id == "v1"
    assert "secret" not in (tmp_path / "server.log").read_text()


def test_a_non_loopback_host_requires_tls_and_a_credential(store, pem_paths):
    tls_options = {"tls_cert": pem_paths["server"], "tls_key": pem_paths["server"]}
    for options in ({}, tls_options, {"tokens": ("t",)}):
        with pytest.raises(InputError, match="--insecure"):
            AccessControl(Config(store, host="0.0.0.0", **options))

    protected = AccessControl(Config(store, host="0.0.0.0", tokens=("t",), **tls_options))
    protected.authorize_call("Bearer t", requires_admin=False)

    insecure = AccessControl(Config(store, host="0.0.0.0", insecure=True))
    with pytest.raises(PermissionDeniedError, match="has no admin token"):
        insecure.authorize_call("", requires_admin=True)


def test_a_key_that_does_not_match_its_certificate_is_rejected(pem_paths):
    with pytest.raises(InputError, match="TLS files"):
        ServerCertificate(pem_paths["server"], pem_paths["client"], None)


def test_an_expired_certificate_is_rejected_at_startup(store, tmp_path):
    pem_path = tmp_path / "server.pem"
    write_certificate(pem_path, tmp_path / "ca", datetime(2020, 2, 3, tzinfo=UTC))
    server_context = run_server(store, tmp_path / "state", tls_cert=pem_path, tls_key=pem_path)
    with pytest.raises(InputError, match="expired on 2020-02-03"), server_context:
        pass


def test_certificates_and_tokens_are_reloaded_while_the_server_runs(store, tmp_path):
    pem_path, token_path, log_path = tmp_path / "server.pem", tmp_path / "tokens", tmp_path / "server.log"
    old_ca, new_ca = tmp_path / "old-ca", tmp_path / "new-ca"
    write_certificate(pem_path, old_ca, datetime.now(UTC) + timedelta(days=3))
    token_path.write_text("first")
    options = ["--tls-cert", pem_path, "--tls-key", pem_path, "--token-file", token_path]
    with run_server_process(store, tmp_path, *options) as server:

        def try_call(ca_path, token):
            """Return the store's model id, or the type of the error."""
            with Client(f"localhost:{server.port}", tls=Tls(ca_path), token=token) as client:
                try:
                    return client.info().model_id
                except (AccessDenied, Unavailable) as error:
                    return type(error)

        def get_days_until_expiry():
            return round((server.read_metric("relgraph_certificate_expiry_timestamp_seconds") - time.time()) / 86_400)

        assert try_call(old_ca, "first") == "v1"
        assert get_days_until_expiry() == 3

        write_certificate(pem_path, new_ca, datetime.now(UTC) + timedelta(days=90))
        token_path.write_text("second")
        wait_until(lambda: try_call(new_ca, "second") == "v1")
        assert try_call(old_ca, "second") is Unavailable
        assert try_call(new_ca, "first") is AccessDenied
        assert get_days_until_expiry() == 90

        pem_path.write_text("")
        token_path.write_text("")
        wait_until(lambda: log_path.read_text().count("not renewed") >= 2)
        assert try_call(new_ca, "second") == "v1"
        assert try_call(new_ca, None) is AccessDenied
        with Client(server.target) as plaintext_client, pytest.raises(Unavailable):
            plaintext_client.info()
    assert all(map(json.loads, log_path.read_text().splitlines()))


def test_a_client_does_not_send_its_token_in_plaintext():
    with pytest.raises(BadRequest, match="in plaintext"):
        Client("scorer.invalid:50051", token="secret")
