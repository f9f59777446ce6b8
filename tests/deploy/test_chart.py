"""The objects that the Helm chart renders. One test starts a real server with the rendered options."""

import json
import os
import re

import pytest
import trustme
from deploy.tools import CHART_DIRECTORY, load_alert_rules, parse_yaml_documents, run_tool, try_tool
from servers import run_server_process
from synthetic import to_arrays

from relgraph.client import AccessDenied, Client, Tls

MINIMAL_VALUES = "image.repository=relgraph,store.claimName=stores"
SECURE_VALUES = f"{MINIMAL_VALUES},access.tlsSecret=tls,access.tokenSecret=token"
FULL_VALUES = (
    f"{SECURE_VALUES},access.clientCertificates=true,access.adminTokenSecret=admin,gpu.enabled=true,"
    "gpu.runtimeClassName=nvidia,autoscaling.enabled=true,state.storageClassName=fast,options.max-sources=2000000,"
    "monitoring.enabled=true,monitoring.dashboard=true,monitoring.labels.release=metrics"
)
MESH_VALUES = (
    "image.repository=relgraph,access.insecure=true,state.persistent=false,"
    "store.volume.nfs.server=files,store.volume.nfs.path=/stores"
)


def get_template_command(values):
    return ["helm", "template", "gate", CHART_DIRECTORY, "--namespace", "ml", "--set", values]


def render_chart(values):
    """Return the Kubernetes objects by kind."""
    manifests = parse_yaml_documents(run_tool(*get_template_command(values)))
    return {manifest["kind"]: manifest for manifest in manifests}


def get_pod_spec(objects):
    return objects["StatefulSet"]["spec"]["template"]["spec"]


def get_server_options(objects):
    """Return the container's RELGRAPH_* environment variables."""
    variables = get_pod_spec(objects)["containers"][0]["env"]
    return {variable["name"]: variable["value"] for variable in variables if variable["name"].startswith("RELGRAPH_")}


@pytest.mark.parametrize("values", [SECURE_VALUES, FULL_VALUES, MESH_VALUES], ids=["secure", "full", "mesh"])
def test_the_objects_are_valid_and_every_volume_is_mounted(values, tmp_path):
    run_tool("helm", "lint", "--strict", CHART_DIRECTORY, "--set", values)
    (tmp_path / "objects.yaml").write_text(run_tool(*get_template_command(values)))
    run_tool("kubernetes-validate", "--strict", "--kubernetes-version", "1.30", tmp_path / "objects.yaml")
    objects = render_chart(values)
    volumes = [volume["name"] for volume in get_pod_spec(objects)["volumes"]]
    volumes += [claim["metadata"]["name"] for claim in objects["StatefulSet"]["spec"].get("volumeClaimTemplates", [])]
    assert sorted(volumes) == sorted(mount["name"] for mount in get_pod_spec(objects)["containers"][0]["volumeMounts"])


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        (MINIMAL_VALUES, "set access.tlsSecret"),
        (f"{MINIMAL_VALUES},access.tlsSecret=tls", "set access.tlsSecret"),
        (f"{MINIMAL_VALUES},access.tokenSecret=token", "set access.tlsSecret"),
        (f"{MINIMAL_VALUES},access.insecure=no", "set access.tlsSecret"),
        (f"{MESH_VALUES},access.clientCertificates=true", "needs access.tlsSecret"),
        (f"{SECURE_VALUES},store.claimName=", "set store.claimName"),
        (f"{FULL_VALUES},monitoring.limits.outliers=0.5", "monitoring.limits has no outliers"),
    ],
)
def test_inconsistent_values_are_rejected(values, expected_message):
    result = try_tool(*get_template_command(values))
    assert result.returncode != 0
    assert expected_message in result.stderr


def test_insecure_mode_must_be_requested():
    assert "RELGRAPH_INSECURE" not in get_server_options(render_chart(FULL_VALUES))
    assert get_server_options(render_chart(MESH_VALUES))["RELGRAPH_INSECURE"] == "true"


def test_the_pod_has_the_expected_options_mounts_and_resources():
    objects = render_chart(FULL_VALUES)
    pod = get_pod_spec(objects)
    options = get_server_options(objects)
    (container,) = pod["containers"]
    assert pod["enableServiceLinks"] is False
    assert pod["terminationGracePeriodSeconds"] > int(options["RELGRAPH_GRACE_SECONDS"])
    assert {mount["name"] for mount in container["volumeMounts"] if not mount.get("readOnly")} == {"state", "tmp"}
    assert (container["resources"]["limits"]["nvidia.com/gpu"], options["RELGRAPH_DEVICE"]) == (1, "cuda")
    assert options["RELGRAPH_MAX_SOURCES"] == "2000000"
    assert "replicas" not in objects["StatefulSet"]["spec"], "an upgrade would reset the autoscaler's replica count"


def test_the_selectors_match_their_objects():
    objects = render_chart(FULL_VALUES)
    service = objects["Service"]
    monitor = objects["ServiceMonitor"]["spec"]
    labels = objects["StatefulSet"]["spec"]["template"]["metadata"]["labels"].items()
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"].items() <= labels
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"].items() <= labels
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] in {port["name"] for port in service["spec"]["ports"]}
    assert json.loads(objects["ConfigMap"]["data"]["relgraph.json"])["panels"]


def test_the_rules_are_scoped_to_the_release_and_use_its_thresholds(tmp_path):
    spec = render_chart(f"{FULL_VALUES},monitoring.limits.outlier_share=0.03")["PrometheusRule"]["spec"]
    (tmp_path / "rules.yaml").write_text(json.dumps(spec))
    run_tool("promtool", "check", "rules", tmp_path / "rules.yaml")
    rules = spec["groups"][0]["rules"]
    assert len(rules) == len(load_alert_rules())
    assert [rule["expr"] for rule in rules if rule.get("record") == "relgraph:limit:outlier_share"] == ["0.03"]
    for rule in rules:
        assert rule["labels"].items() >= {"job": "gate-relgraph", "namespace": "ml"}.items()
        for text_after_metric_name in re.split(r"\b(?:relgraph[\w:]+|up)\b(?!\")", rule["expr"])[1:]:
            assert text_after_metric_name.startswith('{job="gate-relgraph", namespace="ml"')


def test_a_server_with_the_rendered_options_serves_tls_and_passes_its_probes(data_generator, store, tmp_path):
    objects = render_chart(f"{SECURE_VALUES},access.clientCertificates=true,access.adminTokenSecret=admin")
    options = {name: re.sub("^/", f"{tmp_path}/", value) for name, value in get_server_options(objects).items()}
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    secrets = {
        "tls/ca.crt": authority.cert_pem.bytes(),
        "tls/tls.crt": leaf.cert_chain_pems[0].bytes(),
        "tls/tls.key": leaf.private_key_pem.bytes(),
        "token/token": b"the-token",
        "admin-token/token": b"the-admin-token",
    }
    for name, contents in secrets.items():
        path = tmp_path / "secrets" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
    tls = Tls(*(tmp_path / "secrets/tls" / name for name in ("ca.crt", "tls.crt", "tls.key")))
    loopback_options = "--host", "127.0.0.1", "--metrics-host", "127.0.0.1"

    with run_server_process(store, tmp_path, *loopback_options, env=os.environ | options) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.fetch_text(get_pod_spec(objects)["containers"][0][probe]["httpGet"]["path"]) == "200 OK\n"
        with Client(server.target, tls=tls, token="the-token") as client:
            assert len(client.score(**to_arrays(data_generator.sample_rows(3)))) == 3
        with Client(server.target, tls=tls, token="the-admin-token") as client:
            assert client.reload()
        with Client(server.target, tls=tls, token="another") as client, pytest.raises(AccessDenied):
            client.info()
