"""Connections to replicas that hang, stop, or are behind an HTTP proxy."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager

import grpc
import pytest
from servers import RELGRAPH_COMMAND, run_server, run_server_process, wait_until
from synthetic import to_arrays

from relgraph.client import Client, Unavailable
from relgraph.client.channels import Endpoint
from relgraph.v1.relgraph_pb2 import WatchDriftRequest
from relgraph.v1.relgraph_pb2_grpc import RelgraphServiceStub

CLIENT_SCRIPT = """
import sys
from relgraph.client import Client, channels

target, host_kind = sys.argv[1:]
if host_kind == "remote":  # The test's servers are really on loopback.
    channels.is_loopback = lambda host: False
with Client(target, timeout=20, insecure=True) as client:
    client.info()
    client.drift()
"""


@contextmanager
def suspend_process(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_calls_are_balanced_over_replicas(store, data_generator, tmp_path):
    arrays = to_arrays(data_generator.sample_rows(1))
    with (
        run_server(store, tmp_path) as first_server,
        run_server(store, tmp_path) as second_server,
        Client(f"{first_server.target},{second_server.target}") as client,
    ):

        def has_reached_both_replicas():
            client.score(**arrays)
            return [len(report.sources) for report in client.drift()] == [1, 1]

        wait_until(has_reached_both_replicas)


def test_suspended_replica_is_skipped_until_it_responds_again(store, server, data_generator, tmp_path):
    arrays = to_arrays(data_generator.sample_rows(1))
    with run_server_process(store, tmp_path) as second_server:
        target = f"{server.target},{second_server.target}"
        with Client(target) as client:

            def count_responding_replicas():
                return len({client.info().replica for _ in range(6)})

            wait_until(lambda: count_responding_replicas() == 2)
            with suspend_process(second_server):
                for _ in range(20):
                    assert len(client.score(**arrays, timeout=15)) == 1
                assert count_responding_replicas() == 1
                assert len(client.drift()) == 1
                command = [*RELGRAPH_COMMAND, "drift", "--server", target]
                result = subprocess.run(command, capture_output=True, text=True, timeout=60)
                assert result.returncode == 0
                assert "default" in result.stdout
                assert second_server.target in result.stderr
            wait_until(lambda: count_responding_replicas() == 2)


def test_watch_continues_while_any_replica_is_available(store, data_generator, tmp_path):
    def check_alert_arrives(server, source):
        with Client(server.target) as direct_client:
            direct_client.score(**to_arrays(data_generator.sample_ood_rows(100)), source=source)
        assert any(alert.source == source for alert in alerts)

    with run_server(store, tmp_path / "first") as first_server:
        with run_server(store, tmp_path / "second") as second_server:
            client = Client(f"{first_server.target},{second_server.target}")
            alerts = client.watch()
            check_alert_arrives(second_server, "before outage")
        check_alert_arrives(first_server, "during outage")
        with run_server(store, tmp_path / "second", port=second_server.port) as restarted_server:
            check_alert_arrives(restarted_server, "after outage")
    with closing(client), pytest.raises(Unavailable):
        list(alerts)


def test_keepalive_preserves_an_idle_stream_and_detects_a_suspended_server(store, tmp_path):
    with run_server_process(store, tmp_path) as server:
        endpoint = Endpoint.from_options(server.target, tls=None, token=None, insecure=False)
        with endpoint.create_channel() as channel:
            rpc = RelgraphServiceStub(channel).WatchDrift(WatchDriftRequest(), timeout=30)
            time.sleep(12)  # By default, a gRPC server closes the connection after a client's fourth ping.
            assert not rpc.done()
            with suspend_process(server):
                assert rpc.code() == grpc.StatusCode.UNAVAILABLE


def test_with_one_replica_down_history_succeeds_and_forget_raises_after_the_others_apply_it(
    client, server, data_generator
):
    client.score(**to_arrays(data_generator.sample_ood_rows(100)))
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))  # Reserves a port on which nothing listens.
        unused_port = unused_socket.getsockname()[1]
        with Client(f"{server.target},127.0.0.1:{unused_port}") as two_replica_client:
            assert two_replica_client.history() == client.history() != []
            with pytest.raises(Unavailable, match="1 of the 2 replicas responded"):
                two_replica_client.forget("default")
    assert client.drift()[0].sources == []


@pytest.mark.parametrize(
    ("host_kind", "replica_count", "token", "expects_proxy"),
    [
        ("loopback", 1, "", False),
        ("remote", 1, "secret", False),
        ("remote", 2, "", False),
        ("remote", 1, "", True),
    ],
)
def test_proxy_is_bypassed_for_loopback_plaintext_tokens_and_address_lists(
    store, tmp_path, host_kind, replica_count, token, expects_proxy
):
    """Each case has exactly one reason to bypass the proxy, except the last, which shows that it is configured."""
    with socket.create_server(("127.0.0.1", 0)) as proxy_socket, ExitStack() as stack:
        servers = [stack.enter_context(run_server(store, tmp_path)) for _ in range(replica_count)]
        target = ",".join(server.target for server in servers)
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env |= {"https_proxy": f"http://127.0.0.1:{proxy_socket.getsockname()[1]}", "RELGRAPH_TOKEN": token}
        command = [sys.executable, "-c", CLIENT_SCRIPT, target, host_kind]
        client_process = stack.enter_context(subprocess.Popen(command, env=env))
        stack.callback(client_process.kill)

        def has_proxy_connection():
            readable_sockets, _, _ = select.select([proxy_socket], [], [], 0)
            return bool(readable_sockets)

        wait_until(lambda: has_proxy_connection() or client_process.poll() is not None)
        assert has_proxy_connection() == expects_proxy
        assert expects_proxy or client_process.returncode == 0


@pytest.mark.parametrize(
    ("tls", "token", "expects_proxy"), [(True, "t", True), (False, None, True), (False, "t", False)]
)
def test_token_passes_through_a_proxy_only_with_tls(tls, token, expects_proxy):
    class FakeGrpcApi:
        """Returns a channel's options instead of a channel."""

        insecure_channel = secure_channel = staticmethod(lambda *arguments: dict(arguments[-1]))

    endpoint = Endpoint.from_options("scorer.invalid:1", tls=tls, token=token, insecure=True)
    assert endpoint.create_channel(FakeGrpcApi)["grpc.enable_http_proxy"] == expects_proxy


def test_unresolvable_host_name_is_treated_as_an_unavailable_replica(server, monkeypatch, caplog):
    real_getaddrinfo = socket.getaddrinfo

    def resolve_host(host, *arguments, **options):
        if host == "gone.test":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real_getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    with Client(f"{server.target},gone.test:1", timeout=float("inf")) as client:
        assert client.info().model_id == "v1"
        assert len(client.drift()) == 1
        assert "gone.test" in caplog.text
        with pytest.raises(Unavailable, match=r"gone\.test"):
            client.reload()
