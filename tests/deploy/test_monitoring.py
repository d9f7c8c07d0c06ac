"""The alerts, the dashboard and the image's probe, held against a real server."""

import json
import re
import sys

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from sklearn.datasets import load_iris

from deploy.programs import CHART, ROOT, VARIANTS, rendered, run
from samples import logistic
from servers import scrape, serving

CASES = ROOT / "tests/deploy/alerts.test.yaml"
(GROUP,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
PANELS = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
FROM_PROMETHEUS = {"job", "namespace", "instance"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("store"), health="127.0.0.1:0") as (server, client):
        x, y = load_iris(return_X_y=True)
        list(client.register("iris", logistic().fit(x, y), (x, y)).influence(x[:1]))
        yield server


def test_each_alert_fires_when_it_should():
    assert "SUCCESS" in run("promtool", "test", "rules", CASES)
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["promql_expr_test"]]
    firing = re.findall(r'alertname="(\w+)"', " ".join(s["labels"] for check in checks for s in check["exp_samples"]))
    assert set(firing) == {rule["alert"] for rule in GROUP["rules"]}


def test_the_chart_ships_valid_queries_for_its_own_release(tmp_path):
    chart = rendered(VARIANTS["everything"])
    assert json.loads(chart["ConfigMap", "leaveout-dashboard"]["data"]["leaveout.json"]) == DASHBOARD
    (group,) = chart["PrometheusRule", "leaveout"]["spec"]["groups"]
    assert all('job="leaveout", namespace="ml"' in rule["expr"] for rule in group["rules"])
    group["rules"] += [
        {"record": f"panel{number}", "expr": re.sub(r"\$__\w+", "5m", query)} for number, query in enumerate(PANELS)
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [group]}))
    count = len(GROUP["rules"]) + len(PANELS)
    assert f"{count} rules found" in run("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_every_metric_and_label_is_in_a_real_scrape(server):
    samples = [sample for family in text_string_to_metric_families(scrape(server)) for sample in family.samples]
    missing = []
    for query in PANELS + [rule["expr"] for rule in GROUP["rules"]]:
        selectors = re.findall(r"(\w+)\{(.*?)\}", query)
        assert selectors, query
        grouped = re.findall(r"\w+", " ".join(re.findall(r"(?:by|ignoring) \((.*?)\)", query)))
        for name, matchers in selectors:
            labels = {*grouped, *re.findall(r"(\w+)[=!]", matchers)} - FROM_PROMETHEUS
            # A status code has no series until a call ends with it.
            fixed = {pair for pair in re.findall(r'(\w+)="(.*?)"', matchers) if pair[0] in labels - {"grpc_code"}}
            found = any(s.name == name and labels <= s.labels.keys() and fixed <= s.labels.items() for s in samples)
            if not found and name != "up":
                missing.append(f"{name}{{{matchers}}}")
    assert missing == []


def test_the_probe_tells_whether_a_server_answers(server, tmp_path):
    probe = sys.executable, ROOT / "deploy/probe.py"
    assert run(*probe, env={"LEAVEOUT_HEALTH": server.health_address.replace("127.0.0.1", "0.0.0.0")}) == ""
    assert "UNAVAILABLE" in run(*probe, env={"LEAVEOUT_HEALTH": f"unix:{tmp_path}/none"}, fails=True)
