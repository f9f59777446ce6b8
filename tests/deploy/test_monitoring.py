"""A real Prometheus scrapes two real replicas, with the store, traffic, rules and dashboard of the Compose file."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from urllib.parse import urlencode

import pytest
import yaml
from deploy.tools import ALERT_RULES_PATH, CHART_DIRECTORY, DEPLOY_DIRECTORY, MONITORING_DOCS_PATH, find_tool, run_tool
from servers import RELGRAPH_COMMAND, LocalServer, run_server_process, wait_until

GRAFANA_VARIABLES = {"$namespace": ".*", "$job": "relgraph", "$source": ".*", "$__rate_interval": "1m"}
DEGRADED_SOURCES = {"drifting", "mislabelling"}


@dataclass(frozen=True)
class MonitoringStack:
    replicas: list[LocalServer]
    prometheus: LocalServer

    def call_api(self, path, **parameters):
        return json.loads(self.prometheus.fetch_text(f"/api/v1/{path}?{urlencode(parameters)}"))["data"]

    def run_query(self, expression):
        """Return the samples that are not NaN."""
        return [sample for sample in self.call_api("query", query=expression)["result"] if sample["value"][1] != "NaN"]

    def get_metric_names(self):
        return set(self.call_api("label/__name__/values"))

    def get_firing_alerts(self, severity):
        alerts = self.call_api("alerts")["alerts"]
        return [alert for alert in alerts if alert["state"] == "firing" and alert["labels"]["severity"] == severity]


@contextmanager
def run_in_background(*arguments, log_path):
    command = list(map(str, arguments))
    with log_path.open("w") as log_file, subprocess.Popen(command, stdout=log_file, stderr=log_file) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def run_prometheus(replicas, directory):
    """Use the configuration of the Compose file, with intervals and alert durations shortened to seconds."""
    config = yaml.safe_load((DEPLOY_DIRECTORY / "compose/prometheus.yaml").read_text())
    config["global"] = dict.fromkeys(config["global"], "1s")
    targets = [f"127.0.0.1:{replica.metrics_port}" for replica in replicas]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = targets
    (directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (directory / ALERT_RULES_PATH.name).write_text(re.sub(r"(for: \d+)m", r"\1s", ALERT_RULES_PATH.read_text()))

    options = [
        f"--config.file={directory}/prometheus.yaml",
        f"--storage.tsdb.path={directory}/series",
        "--web.listen-address=127.0.0.1:0",
    ]
    log_path = directory / "prometheus.log"
    with run_in_background(find_tool("prometheus"), *options, log_path=log_path):
        wait_until(lambda: "ready to receive web requests" in log_path.read_text(), timeout_seconds=120)
        port_match = wait_until(lambda: re.search(r'"Listening on" address=127.0.0.1:(\d+)', log_path.read_text()))
        yield LocalServer(port=0, metrics_port=int(port_match[1]))


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    find_tool("prometheus")  # Skip before the slow setup.
    directory = tmp_path_factory.mktemp("monitoring")
    demo_directory = directory / "demo"
    subprocess.run([*RELGRAPH_COMMAND, "demo", "--keep", demo_directory], check=True, capture_output=True)
    with ExitStack() as processes:
        replicas = [
            processes.enter_context(run_server_process(demo_directory / "store", directory / name)) for name in "ab"
        ]
        target = ",".join(replica.target for replica in replicas)
        traffic_command = [sys.executable, DEPLOY_DIRECTORY / "compose/traffic.py", demo_directory, target]
        traffic_command += ["--healthy-seconds", 0, "--pause-seconds", 0.05]
        processes.enter_context(run_in_background(*traffic_command, log_path=directory / "traffic.log"))
        yield MonitoringStack(replicas, processes.enter_context(run_prometheus(replicas, directory)))


@pytest.fixture(scope="module")
def critical_alerts(stack):
    """Waits until both degraded sources have one."""

    def get_alerts_if_complete():
        alerts = stack.get_firing_alerts("critical")
        return alerts if {alert["labels"].get("source") for alert in alerts} >= DEGRADED_SOURCES else None

    return wait_until(get_alerts_if_complete, timeout_seconds=180)


def test_both_replicas_are_scraped_and_receive_traffic(stack):
    expression = 'up == 1 and on (instance) relgraph_rows_total{status="ok"} > 0'
    wait_until(lambda: len(stack.run_query(expression)) == 2, timeout_seconds=120)


def test_degraded_sources_page_and_the_clean_and_sorted_ones_do_not(stack, critical_alerts):
    wait_until(lambda: stack.run_query('relgraph_source_rows_total{source="sorted"} > 5000'), timeout_seconds=120)
    assert stack.run_query('relgraph_drift_alerts_total{source="sorted", kind="class_mix"} > 0')
    assert not stack.run_query('max_over_time(relgraph_drift_sustained{source=~"sorted|clean"}[1h]) > 0')

    alert_labels = [alert["labels"] for alert in critical_alerts]
    assert {labels["alertname"] for labels in alert_labels} == {"RelgraphDriftSustained"}
    assert {labels["source"] for labels in alert_labels} == DEGRADED_SOURCES
    assert {labels["kind"] for labels in alert_labels if labels["source"] == "mislabelling"} == {"labels"}
    assert all(re.search(r"at a divergence of \d", alert["annotations"]["description"]) for alert in critical_alerts)


@pytest.mark.usefixtures("critical_alerts")
def test_every_rule_uses_existing_metrics(stack):
    (group,) = stack.call_api("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    used_names = set(re.findall(r"(relgraph[\w:]+)\{", ALERT_RULES_PATH.read_text()))
    missing_names = used_names - stack.get_metric_names()
    assert missing_names == {"relgraph_certificate_expiry_timestamp_seconds"}, "these replicas have no TLS"


@pytest.mark.usefixtures("critical_alerts")
def test_every_dashboard_query_returns_data(stack):
    text = (CHART_DIRECTORY / "files/dashboard.json").read_text()
    for name, value in GRAFANA_VARIABLES.items():
        text = text.replace(name, value)
    dashboard = json.loads(text)
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    for variable in dashboard["templating"]["list"]:
        queries += re.findall(r"label_values\((.+), \w+\)", variable["query"])
    assert len(queries) > len(dashboard["panels"])
    # A query with a fallback value returns data even if its metric is misspelled.
    assert set(re.findall(r"(\w+)\{\w", " ".join(queries))) <= stack.get_metric_names()
    assert not [query for query in queries if not stack.run_query(query)]


@pytest.mark.usefixtures("critical_alerts")
def test_the_metrics_pass_promtool_and_are_documented(stack):
    docs = MONITORING_DOCS_PATH.read_text()
    for replica in stack.replicas:
        exposition = replica.fetch_text("/metrics")
        run_tool("promtool", "check", "metrics", stdin=exposition)
        names = re.findall(r"^# TYPE (relgraph_\w+)(?<!_created) ", exposition, re.MULTILINE)
        assert names
        assert not [name for name in names if f"`{name}`" not in docs]
