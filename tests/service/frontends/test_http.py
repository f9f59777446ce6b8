"""The JSON API."""

import json
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection, HTTPSConnection
from typing import Any, NamedTuple

import numpy as np
import pytest
import trustme
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from servers import run_server, run_server_process, wait_until
from synthetic import CLASS_NAMES, to_arrays

from relgraph.client import RelgraphError
from relgraph.core.errors import InputError
from relgraph.service.engine import pipeline
from relgraph.service.frontends.http import routes
from relgraph.service.frontends.http.messages import MAX_SMALL_BODY_BYTES
from relgraph.v1 import limits

JSON_HEADERS = {"Content-Type": "application/json"}


class HttpResponse(NamedTuple):
    status: int
    body: Any


@pytest.fixture
def server(store, tmp_path):
    with run_server(store, tmp_path / "state", http_port=0, http_names=["Scorer.test"], queue_megabytes=1) as server:
        yield server


@pytest.fixture
def resume_scoring(monkeypatch):
    """An event that scoring waits for."""
    event = threading.Event()
    score_jobs = pipeline.score_jobs

    def score_when_resumed(jobs):
        assert event.wait(30)
        return score_jobs(jobs)

    monkeypatch.setattr(pipeline, "score_jobs", score_when_resumed)
    yield event
    event.set()


def to_lists(rows):
    return {name: array.tolist() for name, array in to_arrays(rows).items()}


def open_connection(server, ssl_context=None):
    if ssl_context:
        return closing(HTTPSConnection("localhost", server.http_port, context=ssl_context, timeout=30))
    return closing(HTTPConnection("127.0.0.1", server.http_port, timeout=30))


def read_response(connection):
    """Also check that there are no CORS headers, and that a JSON body has no NaN or Infinity."""
    response = connection.getresponse()
    assert not [name for name, _ in response.getheaders() if name.lower().startswith("access-control")]
    body = response.read()
    if response.getheader("Content-Type") == "application/json":
        body = json.loads(body, parse_constant=pytest.fail)
    return HttpResponse(response.status, body)


def send_request(server, path="/v1/score", body=None, headers=(), ssl_context=None, method=None):
    method = method or ("GET" if body is None else "POST")
    if isinstance(body, dict):
        body = json.dumps(body)
    with open_connection(server, ssl_context) as connection:
        connection.request(method, path, body, JSON_HEADERS | dict(headers))
        return read_response(connection)


def send_headers_only(connection, content_length):
    connection.request("POST", "/v1/score", None, JSON_HEADERS | {"Content-Length": str(content_length)})


def test_the_port_is_closed_by_default(store, tmp_path):
    with run_server(store, tmp_path) as server:
        assert server.http_port is None


@pytest.mark.parametrize("row_count", [1, 40, 5000])
def test_columns_equal_those_of_the_client_with_null_for_nan(server, client, data_generator, row_count):
    rows = data_generator.sample_rows(row_count)
    labels = [None, *(CLASS_NAMES[label] for label in rows.labels[1:])]
    arguments = to_lists(rows) | {"labels": labels, "conflicts": 2, "alpha": 0.05, "observe": False, "model_id": "v1"}
    status, body = send_request(server, body=arguments)
    expected = client.score(**arguments)

    assert status == 200
    assert body["label_score"][0] is None
    assert (body["store_id"], body["revision"]) == (expected.store_ids[0], expected.revisions[0])
    for name, column in expected.columns().items():
        if column.dtype.kind == "f":
            np.testing.assert_allclose(np.array(body[name], float), column, rtol=1e-3, atol=1e-3)
        else:
            assert body[name] == column.tolist()
    actual_conflict_ids = [[conflict["id"] for conflict in row] for row in body["conflicts"]]
    assert actual_conflict_ids == [[conflict.id for conflict in row] for row in expected.conflicts]


@pytest.mark.parametrize("row_count", [3, 600])
@pytest.mark.parametrize(("missing_value", "encoding"), [(None, "utf-8"), (np.nan, "utf-8"), (None, "utf-8-sig")])
def test_a_missing_value_invalidates_only_its_row(server, data_generator, row_count, missing_value, encoding):
    rows = data_generator.sample_rows(row_count)
    arguments = {"features": rows.features.tolist(), "logits": np.log(rows.probs).tolist()}
    arguments["features"][1][2] = missing_value
    body = send_request(server, body=json.dumps(arguments).encode(encoding)).body
    assert [index for index, status in enumerate(body["status"]) if status == "non_finite_features"] == [1]
    assert (body["is_outlier"][1], body["outlier_score"][1]) == (True, None)


@pytest.mark.parametrize(
    "overrides", [{"features": [[1, 2]] * 2}, {"labels": [0]}, {"model_id": "v2"}, {"alpha": 7}, {"conflicts": 101}]
)
def test_error_messages_equal_those_of_the_client(server, client, data_generator, overrides):
    arguments = to_lists(data_generator.sample_rows(2)) | overrides
    with pytest.raises(RelgraphError) as error_info:
        client.score(**arguments)
    status, body = send_request(server, body=arguments)
    assert status == 400
    assert body["error"] == str(error_info.value).removeprefix(f"{server.target}: ")


def test_one_row_may_be_a_flat_list_or_an_object(server, data_generator):
    nested = to_lists(data_generator.sample_rows(1))
    flat = {name: values[0] for name, values in nested.items()}
    reversed_probs = dict(zip(CLASS_NAMES[::-1], flat["probs"][::-1], strict=True))
    expected = send_request(server, body=nested)
    assert expected.status == 200
    assert send_request(server, body=flat) == expected
    assert send_request(server, body=flat | {"probs": [reversed_probs]}) == expected


def test_a_malformed_request_gets_a_status_and_a_specific_message(server, data_generator):
    row = to_lists(data_generator.sample_rows(1))
    too_many_rows = {"features": [[1] * data_generator.feature_count] * (limits.MAX_ROWS_PER_REQUEST + 1)}
    cases = [
        ({"body": "{"}, 400, "cannot be read as JSON"),
        ({"body": b'{"source": "\xff"}'}, 400, "cannot be read as JSON"),
        ({"body": row | {"source": "\ud800"}}, 400, "cannot be read as JSON"),
        ({"body": '{"features":' + "[" * 100_000}, 400, "cannot be read as JSON"),
        ({"body": "[]"}, 400, "Expected `object`"),
        ({"body": {"probs": [[1]]}}, 400, "missing required field `features`"),
        ({"body": row | {"label": [1]}}, 400, "unknown field `label`"),
        ({"body": row | {"observe": "false"}}, 400, "Expected `bool`"),
        ({"body": row | {"timeout": np.nan}}, 400, "timeout"),
        ({"body": {"features": [[1, 2], [3]] * MAX_SMALL_BODY_BYTES}}, 400, "row 1: has 1 values"),
        ({"body": too_many_rows}, 400, "more than the limit of 16,384"),
        ({"body": row, "headers": {"Content-Type": "text/plain"}}, 415, "Content-Type: application/json"),
        ({"body": "", "headers": {"Content-Length": str(limits.MAX_MESSAGE_BYTES + 1)}}, 413, "send fewer rows"),
        ({"body": iter([b" " * (1 << 20)] * 33)}, 413, "send fewer rows"),
        ({}, 405, "accepts only POST"),
        ({"path": "/v1/reload", "body": {}}, 404, "/openapi.json"),
        ({"path": "/v1/history?limit=-1"}, 400, "limit"),
        ({"path": "/v1/timeline"}, 400, "?source="),
    ]
    for arguments, expected_status, expected_message in cases:
        status, body = send_request(server, **arguments)
        assert status == expected_status, body
        assert expected_message in body["error"]
    assert server.read_metric("relgraph_queue_bytes") == 0


def test_every_route_matches_the_openapi_document_and_the_client(server, client, data_generator):
    document = send_request(server, "/openapi.json").body
    validate(document)

    def check_schema(value, specification):
        Draft202012Validator(specification["content"]["application/json"]["schema"] | document).validate(value)

    arguments = to_lists(data_generator.sample_ood_rows(700)) | {"source": "cam", "conflicts": 1}
    check_schema(arguments, document["paths"]["/v1/score"]["post"]["requestBody"])
    bodies = {"/v1/score": send_request(server, body=arguments).body}
    wait_until(lambda: send_request(server, "/v1/timeline?source=cam").body["timelines"])
    for path, operations in document["paths"].items():
        if path not in bodies:
            bodies[path] = send_request(server, f"{path}?source=cam").body
        (operation,) = operations.values()
        check_schema(bodies[path], operation["responses"]["200"])
        check_schema(send_request(server, path, method="PUT").body, operation["responses"]["default"])

    history = [asdict(alert) for alert in client.history()]
    assert bodies["/v1/store"] == asdict(client.info())
    assert bodies["/v1/drift"] == asdict(client.drift()[0])
    assert bodies["/v1/history"]["alerts"] == bodies["/v1/score"]["alerts"] == history != []
    assert send_request(server, "/v1/history?limit=1").body["alerts"] == history[-1:]
    assert server.read_metric("relgraph_requests_total", method="Score", code="OK") == 1


def test_other_origins_and_unknown_host_names_are_rejected(server, client, data_generator):
    rejected_headers = [
        {"Origin": "http://other.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.test", "Origin": "http://other.test"},
        {"Host": "["},
    ]
    for headers in rejected_headers:
        assert send_request(server, body=to_lists(data_generator.sample_rows(1)), headers=headers).status == 403
        assert send_request(server, "/v1/drift", headers=headers).status == 403
    assert client.drift()[0].sources == []

    same_origin = f"http://127.0.0.1:{server.http_port}"
    for headers in ({"Origin": same_origin}, {"Host": "localhost:1"}, {"Host": "[::1]"}, {"Host": "scorer.test"}):
        assert send_request(server, "/v1/drift", headers=headers).status == 200


def test_a_partial_body_reserves_memory_until_its_caller_disconnects(server, data_generator):
    bulk_body = json.dumps(to_lists(data_generator.sample_rows(1000)))
    with open_connection(server) as slow_connection:
        send_headers_only(slow_connection, 1 << 20)
        slow_connection.send(b" " * 2 * MAX_SMALL_BODY_BYTES)
        wait_until(lambda: server.read_metric("relgraph_queue_bytes") == 1 << 20)
        status, body = send_request(server, body=bulk_body)
        assert (status, body["code"]) == (429, "RESOURCE_EXHAUSTED")
        assert "the queue is full" in body["error"]
        assert send_request(server, body=to_lists(data_generator.sample_rows(4))).status == 200
    wait_until(lambda: server.read_metric("relgraph_queue_bytes") == 0)
    assert send_request(server, body=bulk_body).status == 200


@pytest.mark.usefixtures("resume_scoring")
def test_slow_scoring_and_a_stalled_body_time_out(server, data_generator, monkeypatch):
    assert send_request(server, body=to_lists(data_generator.sample_rows(40)) | {"timeout": 0.05}).status == 504
    monkeypatch.setattr(routes, "TRANSFER_TIMEOUT_SECONDS", 0.05)
    with open_connection(server) as connection:
        send_headers_only(connection, 100)
        assert read_response(connection).status == 408
    assert server.read_metric("relgraph_queue_bytes") == 0


def test_an_internal_error_is_logged_and_its_details_are_not_returned(server, monkeypatch, caplog):
    monkeypatch.setattr(server.engine, "get_store_info", lambda: 1 / 0)
    expected_body = {"error": "the call failed; see the server's log", "code": "INTERNAL"}
    assert send_request(server, "/v1/store") == (500, expected_body)
    assert "ZeroDivisionError" in caplog.text


def test_draining_completes_open_requests_and_rejects_new_ones(store, data_generator, tmp_path, resume_scoring):
    body = json.dumps(to_lists(data_generator.sample_rows(40))).encode()
    with ExitStack() as server_lifetime, ExitStack() as connections, ThreadPoolExecutor(1) as pool:
        server = server_lifetime.enter_context(run_server(store, tmp_path, http_port=0, grace_seconds=30))
        queued, uploading, idle = (connections.enter_context(open_connection(server)) for _ in range(3))

        def get_store_status():
            idle.request("GET", "/v1/store")
            return read_response(idle).status

        send_headers_only(uploading, len(body))
        queued.request("POST", "/v1/score", body, JSON_HEADERS)
        wait_until(lambda: server.read_metric("relgraph_queue_bytes") and get_store_status() == 200)
        shutdown_future = pool.submit(server_lifetime.close)
        wait_until(lambda: get_store_status() == 503)

        uploading.send(body)
        resume_scoring.set()
        for connection in (queued, uploading):
            assert len(read_response(connection).body["status"]) == 40
        shutdown_future.result()
    with pytest.raises(ConnectionRefusedError):
        send_request(server, "/v1/store")


def test_it_uses_and_reloads_the_credentials_of_the_grpc_port(store, tmp_path):
    pem_path, ca_path, token_path = tmp_path / "server.pem", tmp_path / "ca.pem", tmp_path / "tokens"

    def write_credentials(token):
        """Create a new CA for both sides. Return an SSL context with a client certificate, and one without."""
        authority = trustme.CA()
        certificate = authority.issue_cert("localhost", "127.0.0.1", not_after=datetime.now(UTC) + timedelta(days=9))
        certificate.private_key_and_cert_chain_pem.write_to_path(pem_path)
        authority.cert_pem.write_to_path(ca_path)
        token_path.write_text(token)
        contexts = [ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for _ in range(2)]
        for context in contexts:
            authority.configure_trust(context)
        authority.issue_cert("client.test").configure_cert(contexts[0])
        return contexts

    def try_request(ssl_context, token, path="/v1/store"):
        """Return the status, or None if the connection fails."""
        try:
            return send_request(server, path, None, {"Authorization": f"Bearer {token}"}, ssl_context).status
        except OSError:
            return None

    old_context, anonymous_context = write_credentials("secret-first")
    options = ["--tls-cert", pem_path, "--tls-key", pem_path, "--tls-client-ca", ca_path, "--token-file", token_path]
    with run_server_process(store, tmp_path, "--http-port", 0, *options) as server:
        assert try_request(old_context, "secret-first") == 200
        assert try_request(anonymous_context, "secret-first") is None
        assert try_request(None, "secret-first") is None
        for path in ("/", "/v1/drift", "/v1/history", "/v1/timeline", "/v1/store"):
            assert try_request(old_context, "secret-wrong", path) == try_request(old_context, "\xe9", path) == 401
        response = send_request(server, body={}, ssl_context=old_context)
        assert response.body["error"] == "the bearer token is missing or wrong"
        assert try_request(old_context, "secret-first\x01") == 400

        new_context, anonymous_context = write_credentials("secret-second")
        wait_until(lambda: try_request(new_context, "secret-second") == 200)
        old_context.load_verify_locations(ca_path)
        assert try_request(old_context, "secret-second") is None
        assert try_request(anonymous_context, "secret-second") is None
        assert try_request(new_context, "secret-first") == 401
        # A connection to an IP address sends no server name in its handshake.
        with closing(HTTPSConnection("127.0.0.1", server.http_port, context=new_context)) as connection:
            connection.request("GET", "/openapi.json")
            assert read_response(connection).status == 200
        server.process.terminate()
        assert server.process.wait(30) == 0
    log_text = (tmp_path / "server.log").read_text()
    assert "secret" not in log_text
    assert all(map(json.loads, log_text.splitlines()))


def test_startup_fails_on_an_unprotected_host_or_a_port_in_use(store, tmp_path):
    with pytest.raises(InputError, match="--insecure"), run_server(store, tmp_path, host="0.0.0.0", http_port=0):
        pass
    with socket.create_server(("127.0.0.1", 0)) as listener:
        used_port = listener.getsockname()[1]
        with pytest.raises(InputError, match="cannot serve HTTP"), run_server(store, tmp_path, http_port=used_port):
            pass


@pytest.mark.parametrize(
    "features", [["(262144,[0],[1])"] * 2000, ["(4000000000,[0],[1])"], [{f"x{index}": 1} for index in range(5000)]]
)
def test_a_small_sparse_body_cannot_expand_to_a_huge_matrix(server, features):
    status, body = send_request(server, body={"features": features})
    assert status == 400
    assert "more than the limit" in body["error"]


@pytest.mark.parametrize("row_count", [100, 1000], ids=["small body", "large body"])
def test_64_bit_ids_keep_every_digit(server, data_generator, row_count):
    first_ids = [2**53 + 1, -(2**63), 2**64 - row_count]
    ids = [first_ids[row_index % 3] + row_index for row_index in range(row_count)]
    arguments = to_lists(data_generator.sample_ood_rows(row_count)) | {"ids": [None, *ids[1:]], "source": 2**63 + 1}
    alert = send_request(server, body=arguments).body["alerts"][0]
    assert alert["source"] == str(2**63 + 1)
    assert len(set(alert["ids"])) > 3
    assert set(alert["ids"]) <= {"0", *map(str, ids)}
