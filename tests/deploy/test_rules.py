"""The Prometheus alert rules, on synthetic series."""

from pathlib import Path

import yaml
from deploy.tools import MONITORING_DOCS_PATH, load_alert_rules, run_tool

CASES_PATH = Path(__file__).with_name("alert_cases.yaml")


def test_promtool_passes_every_case():
    run_tool("promtool", "test", "rules", CASES_PATH)


def test_every_alert_has_a_duration_a_severity_a_runbook_entry_and_a_test_case():
    runbook = MONITORING_DOCS_PATH.read_text()
    tested_alert_names = {
        check["alertname"]
        for case in yaml.safe_load(CASES_PATH.read_text())["tests"]
        for check in case.get("alert_rule_test", [])
        if check.get("exp_alerts")
    }
    alert_rules = [rule for rule in load_alert_rules() if "alert" in rule]
    assert {rule["alert"] for rule in alert_rules} == tested_alert_names != set()
    for rule in alert_rules:
        assert rule["for"]
        assert rule["labels"]["severity"] in ("critical", "warning", "info")
        assert "$value" in rule["annotations"]["description"]
        assert f"| `{rule['alert']}` | {rule['labels']['severity']} | {rule['for']} |" in runbook
