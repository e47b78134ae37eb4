"""The answer of `/metrics`: one snapshot, in Prometheus's terms."""

import math
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollout_service.core.snapshot import Snapshot


def exposition(snapshot: Snapshot | None) -> bytes:
    registry = CollectorRegistry()
    if snapshot:
        registry.register(_SnapshotCollector(snapshot))
    return generate_latest(registry)


class _SnapshotCollector(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot, status = self._snapshot, self._snapshot.status
        rate = math.nan if snapshot.acceptance_rate is None else snapshot.acceptance_rate
        gauges = {
            "acceptance_rate": ("Share of the last 512 scored groups that the filters kept, from 0 to 1.", rate),
            "resubmission_budget_remaining": ("Resubmissions left for the present batch.", snapshot.budget_remaining),
            "open_groups": ("Groups that are being generated, scored or filtered.", status.groups["open"]),
            "queued_groups": ("Accepted groups that have not been acknowledged.", status.groups["queued"]),
            "skipped_prompts": ("Prompts that were too long, or could not be rendered.", snapshot.skipped_prompts),
            "weights_version": ("The current version of the weights.", status.version),
        }
        for name, (description, value) in gauges.items():
            yield GaugeMetricFamily(f"rollout_{name}", description, value)
        groups = CounterMetricFamily("rollout_groups", "Groups, by what became of them.", labels=["outcome", "reason"])
        for outcome, reasons in ({"accepted": {"": 0}} | snapshot.counts).items():
            for reason, count in reasons.items():
                groups.add_metric([outcome, reason], count)
        yield groups
        if snapshot.history_skips is not None:
            description = "Turns of prompts that were passed over because of their history."
            yield CounterMetricFamily("rollout_history_skips", description, snapshot.history_skips)
        yield from self._evaluations()

    def _evaluations(self) -> Iterator[Metric]:
        reward = GaugeMetricFamily("rollout_evaluation_reward", "Mean reward on a held-out set.", labels=["set"])
        passes = GaugeMetricFamily("rollout_evaluation_pass_at_k", "pass@k on a held-out set.", labels=["set", "k"])
        version = GaugeMetricFamily("rollout_evaluation_version", "The version last evaluated.", labels=["set"])
        latest = {result.name: result for result in self._snapshot.status.evaluations}
        for name, result in latest.items():
            reward.add_metric([name], result.mean_reward)
            version.add_metric([name], result.version)
            for k, value in result.pass_at_k.items():
                passes.add_metric([name, str(k)], value)
        yield from (reward, passes, version) if latest else ()
