"""The answer of `/metrics`: one snapshot, in Prometheus's terms. docs/monitoring.md lists them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from rollout_service.core.snapshot import ACTIVITIES, Snapshot
from rollout_service.core.stats import Histogram
from rollout_service.server.gateway import Gateway

_Values = Mapping[Any, float | None] | float | None


def exposition(gateway: Gateway) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_GatewayCollector(gateway))
    return generate_latest(registry)


class _GatewayCollector(Collector):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def collect(self) -> Iterator[Metric]:
        gateway = self._gateway
        activities = {(name,): name == gateway.activity for name in ACTIVITIES}
        yield _gauge("activity", "1 for what the run is doing now.", activities, "activity")
        yield _counter(
            "trainer_wait_seconds", "Time in which a trainer waited for a batch.", gateway.trainer_wait.seconds
        )
        if snapshot := gateway.latest:
            for families in (_groups, _work, _engines, _evaluations):
                yield from families(snapshot)


def _groups(snapshot: Snapshot) -> Iterator[Metric]:
    rates = snapshot.rates
    status = snapshot.status
    counts = {(outcome, reason): n for outcome, reasons in snapshot.counts.items() for reason, n in reasons.items()}
    by_set = {(name,): rate for name, rate in rates.acceptance_by_set.items()}
    rewards = {("before_filter",): rates.reward_before_filter, ("after_filter",): rates.reward_after_filter}
    yield _counter("groups", "Groups, by what became of them.", {("accepted", ""): 0} | counts, "outcome", "reason")
    yield _gauge("acceptance_rate", "Share of the last 512 scored groups that the filters kept.", rates.acceptance)
    yield _gauge("set_acceptance_rate", "The same for each prompt set.", by_set, "set")
    yield _gauge("reward_mean", "Mean reward of the last 512 scored groups.", rewards, "stage")
    yield _gauge(
        "resubmission_budget_remaining", "Resubmissions left for the present batch.", snapshot.budget_remaining
    )
    yield _gauge("resubmission_budget_limit", "Resubmissions allowed for each batch.", snapshot.budget_limit)
    yield _gauge("open_groups", "Groups that are being generated, scored or filtered.", status.groups["open"])
    yield _gauge("queued_groups", "Accepted groups that have not been acknowledged.", status.groups["queued"])
    yield _gauge("ready_batches", "Full batches that have not been acknowledged.", status.ready_batches)
    yield _gauge("queued_bytes", "Size of the samples in those batches.", snapshot.queued_bytes)
    yield _gauge("skipped_prompts", "Prompts that were too long, or could not be rendered.", snapshot.skipped_prompts)
    if snapshot.history_skips is not None:
        yield _counter(
            "history_skips", "Turns of prompts that their history made the run pass over.", snapshot.history_skips
        )


def _work(snapshot: Snapshot) -> Iterator[Metric]:
    seen = snapshot.distributions
    tokens = {(fate,): snapshot.tokens.get(fate, 0) for fate in seen.lengths}
    lengths = {(fate,): histogram for fate, histogram in seen.lengths.items()}
    yield _counter("tokens", "Response tokens, by what became of their group.", tokens, "fate")
    yield _counter("generated_tokens", "Response tokens, counted as each sample is scored.", seen.generated_tokens)
    yield _histogram("response_tokens", "Length of a response, by what became of its group.", lengths, "fate")
    yield _histogram("staleness_steps", "A group's step minus the version of its oldest token.", {(): seen.staleness})
    yield _histogram("reward_duration_seconds", "Time from a finished sample to its reward.", {(): seen.reward_seconds})
    yield _histogram(
        "weight_update_duration_seconds", "Time until an engine has new weights.", {(): snapshot.update_seconds}
    )
    yield _gauge("weights_version", "The current version of the weights.", snapshot.status.version)


def _engines(snapshot: Snapshot) -> Iterator[Metric]:
    engines = {(str(index),): engine for index, engine in enumerate(snapshot.engines) if engine.state != "drained"}
    for name, description, attribute in (
        ("up", "1 if the engine works, and has or is loading the current weights.", "healthy"),
        ("generating_samples", "Samples that run on the engine, or wait for a place.", "generating"),
        ("scoring_samples", "Its samples that wait for a reward or an environment.", "scoring"),
        ("capacity_samples", "Samples that it can run at once, as its slots and its memory allow.", "capacity"),
        ("memory_use", "The share of its KV memory that running samples hold.", "memory_use"),
        ("sample_speed", "Tokens a second for each of its samples.", "speed"),
        ("slow", "1 if it is far slower than the other engines.", "slow"),
    ):
        values = {labels: getattr(engine, attribute) for labels, engine in engines.items()}
        yield _gauge(f"engine_{name}", description, values, "engine")


def _evaluations(snapshot: Snapshot) -> Iterator[Metric]:
    if latest := {result.name: result for result in snapshot.status.evaluations}:
        passes = {(name, str(k)): value for name, result in latest.items() for k, value in result.pass_at_k.items()}
        rewards = {(name,): result.mean_reward for name, result in latest.items()}
        versions = {(name,): result.version for name, result in latest.items()}
        yield _gauge("evaluation_reward", "Mean reward on a held-out set.", rewards, "set")
        yield _gauge("evaluation_pass_at_k", "pass@k on a held-out set.", passes, "set", "k")
        yield _gauge("evaluation_version", "The version last evaluated.", versions, "set")


def _gauge(name: str, description: str, values: _Values, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"rollout_{name}", description, labels=labels), values)


def _counter(name: str, description: str, values: _Values, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"rollout_{name}", description, labels=labels), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: _Values) -> Metric:
    for labels, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric(labels, math.nan if value is None else float(value))
    return family


def _histogram(name: str, description: str, histograms: Mapping[Any, Histogram], *labels: str) -> Metric:
    family = HistogramMetricFamily(f"rollout_{name}", description, labels=labels)
    for values, histogram in histograms.items():
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        family.add_metric(
            values, list(zip(bounds, itertools.accumulate(histogram.counts), strict=True)), histogram.total
        )
    return family
