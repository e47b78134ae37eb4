"""A real Prometheus scrapes a live run. A missing one is a failure, never a skip."""

import contextlib
import json
import math
import re
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.support.services import ROOT, eventually, free_port

DEPLOY = ROOT / "deploy"
MOVING = [("rollout_resubmission_budget_remaining",), ("rollout_tokens_total", "filtered")]


@contextlib.contextmanager
def prometheus(folder, target):
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"], config["rule_files"] = {"scrape_interval": "1s"}, [str(DEPLOY / "prometheus/alerts.yml")]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"

    def query(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        try:
            with urllib.request.urlopen(url) as answer:
                return [float(series["value"][1]) for series in json.load(answer)["data"]["result"]]
        except OSError as error:
            assert getattr(error, "code", 503) == 503, expression  # noqa: PT017
            return []

    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:
        try:
            yield query
        finally:
            process.kill()


def test_a_scrape_matches_the_ledger_and_feeds_every_panel(service_of, tiny_model, tmp_path):
    evaluations = [{"path": str(tmp_path / "train.jsonl"), "limit": 2}]
    service = service_of(evaluations=evaluations, batch={"group_size": 2}, skipping=True)
    target = service.url.removeprefix("http://")
    with service, prometheus(tmp_path, target) as query, service.connect() as client:
        client.evaluate()
        eventually(lambda: query("count_over_time(rollout_generated_tokens_total[1m]) > 1"))
        for step in range(6):
            client.batch(step)
            client.update_weights(tiny_model, version=step + 1)
        eventually(lambda: service.health()["activity"] == "waiting_for_trainer" and not client.status().groups["open"])
        groups = client.status().groups
        eventually(
            lambda: query('rollout_activity{activity="waiting_for_trainer"} * on () rollout_weights_version') == [6]
        )

        # A surplus group may be discarded before the filter sees it, or after the filter has kept it.
        [accepted] = query('sum(rollout_groups_total{outcome="accepted"})')
        assert 0 <= accepted - groups["delivered"] - groups["queued"] <= groups["discarded"]
        assert 0 < groups["rejected"] < 400
        assert query("rollout_acceptance_rate") == [pytest.approx(accepted / (accepted + groups["rejected"]))]
        assert query('sum(rollout_groups_total{outcome="rejected"})') == [groups["rejected"]]
        panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
        for expression in [each["expr"] for panel in panels for each in panel["targets"]]:
            values = query(expression.replace("$instance", target).replace("$__rate_interval", "5m"))
            assert any(map(math.isfinite, values)), expression

        scrape = service.request("/metrics", stranger=True)[1]
    subprocess.run(["promtool", "check", "metrics"], input=scrape, check=True)
    exposed = set(re.findall(r"# TYPE (\w+)", scrape.decode()))
    assert set(re.findall(r"rollout_\w+", (DEPLOY / "prometheus/alerts.yml").read_text())) <= exposed
    assert set(re.findall(r"`(rollout_\w+)", (ROOT / "docs/reference/metrics.md").read_text())) == exposed


def test_metrics_move_while_a_batch_is_stuck(service_of):
    with (
        service_of(rewards=["exact_match"], budget={"max_resubmissions": 10**6}) as service,
        service.connect() as client,
    ):
        before = eventually(lambda: (now := service.metrics())["rollout_acceptance_rate",] == 0 and now)
        eventually(lambda: (after := service.metrics()) and all(after[key] != before[key] for key in MOVING))
        assert client.status().ready_batches == 0
        eventually(lambda: "Every reward in the last" in service.command("status")[1])


def test_each_alert_fires_and_a_healthy_run_has_none():
    cases = Path(__file__).with_name("alerts_test.yml")
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    subprocess.run(["promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml"], check=True)
    [group] = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    assert set(re.findall(r'alertname="(\w+)"', cases.read_text())) == {rule["alert"] for rule in group["rules"]}
    assert all(rule["annotations"]["action"] for rule in group["rules"])
