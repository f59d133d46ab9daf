"""deploy/monitoring, on a real Prometheus."""

import json
import math
import re
import subprocess
from contextlib import suppress

import httpx
import yaml
from prometheus_client import generate_latest

from servekit.offline.stream.interfaces import Streams
from servekit.offline.stream.metrics import Metrics
from tests.support import ROOT, free_port, plain, program, started, wait_for

MONITORING = ROOT / "deploy/monitoring"
RULES = [
    rule
    for group in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]
]


def test_each_alert_fires_in_its_promtool_test():
    tests = MONITORING / "alerts_test.yaml"
    subprocess.run([program("promtool"), "test", "rules", tests], check=True)
    checks = [
        e for case in yaml.safe_load(tests.read_text())["tests"] for e in case["alert_rule_test"]
    ]
    fired = {each["alertname"] for each in checks if "exp_alerts" in each}
    assert fired == {rule["alert"] for rule in RULES if "alert" in rule}


def dashboard_queries():
    variables = {"$instance": ".*", "$model": "fragile", "$__rate_interval": "1m"}
    return {
        re.sub(r"\$\w+", lambda name: variables[name[0]], target["expr"])
        for dashboard in MONITORING.glob("*.json")
        for panel in json.loads(dashboard.read_text())["panels"]
        for target in panel["targets"]
    }


def test_every_dashboard_query_has_data_from_a_loaded_server(server, http, tmp_path):
    target, address = server.state.metrics_url.removeprefix("http://"), f"127.0.0.1:{free_port()}"
    job = {"job_name": "a", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    config = {"scrape_configs": [job], "rule_files": [str(MONITORING / "alerts.yaml")]}
    (tmp_path / "prometheus.yml").write_text(yaml.dump(config))
    flags = f"--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address={address}"
    # The alerts' own tests make up their series, so each name is also looked up here.
    names = set(re.findall(r"(?<![:\w])servekit_\w+", " ".join(rule["expr"] for rule in RULES)))
    consumers = generate_latest(Metrics(Streams(*"abcde"))._registry).decode()
    empty = dashboard_queries() | {each for each in names if f"\n{each}" not in consumers}
    assert len(empty) > 30

    def has_data(query):
        with suppress(httpx.TransportError, ValueError):  # Prometheus is starting
            url = f"http://{address}/api/v1/query"
            series = httpx.get(url, params={"query": query}, trust_env=False).json()["data"]
            return any(math.isfinite(float(each["value"][1])) for each in series["result"])

    def load_and_ask():
        for red, headers in ((9, {}), (1, {}), (10, {"X-Deadline-Ms": "1"})):  # 200, 500 and 504
            http.post("/predictions/fragile", content=plain((red, 0, 0)), headers=headers)
        empty.difference_update([query for query in empty if has_data(query)])
        return not empty

    with started([program("prometheus"), *flags.split()], cwd=tmp_path), suppress(AssertionError):
        wait_for(load_and_ask)
    assert empty == set()
