"""The answer of `/metrics`: one snapshot, in Prometheus's terms. docs/reference/metrics.md lists them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from rollout_service.core.messages import ERROR_CAUSES
from rollout_service.core.report.snapshot import ACTIVITIES, Snapshot
from rollout_service.core.report.stats import Histogram
from rollout_service.episodes.agents.exchange import Reason
from rollout_service.server.gateway import Gateway

# A metric's one value, or its values by one label or by a tuple of labels. None is unknown, and is reported as NaN.
_Values = Mapping[Any, float | None] | float | None

# Each metric's name, its description, and the attribute of `EngineState` that it reports.
_ENGINE_GAUGES = (
    ("up", "1 if the engine works, and has or is loading the current weights.", "healthy"),
    ("generating_samples", "Samples that run on the engine, or wait for room on it.", "generating"),
    ("scoring_samples", "The engine's samples that wait for a reward or an environment.", "scoring"),
    ("capacity_samples", "Samples that the engine can run at once, as its slots and its memory allow.", "capacity"),
    ("memory_use", "The share of the engine's KV memory that running samples hold.", "memory_use"),
    ("sample_speed", "Tokens a second for each of the engine's samples.", "speed"),
    ("slow", "1 if the engine is far slower than the other engines.", "slow"),
)


def exposition(gateway: Gateway, snapshot: Snapshot | None) -> bytes:
    """Renders all metrics in Prometheus's text format."""

    class Scrape(Collector):
        def collect(self) -> Iterator[Metric]:
            activities = {name: name == gateway.activity for name in ACTIVITIES}
            waited = gateway.trainer_wait.seconds
            yield _gauge("activity", "1 for what the run is doing now.", activities, "activity")
            yield _counter("trainer_wait_seconds", "Time in which a trainer waited for a batch.", waited)
            if snapshot:
                for section in (_groups, _samples, _episodes, _weights, _engines, _teachers, _evaluations):
                    yield from section(snapshot)

    return generate_latest(Scrape())


def _groups(snapshot: Snapshot) -> Iterator[Metric]:
    rates = snapshot.rates
    status = snapshot.status
    counts = {("accepted", ""): 0}  # so that the series exists before any group is accepted
    for outcome, reasons in snapshot.counts.items():
        for reason, count in reasons.items():
            counts[outcome, reason] = count
    by_set = rates.acceptance_by_set
    rewards = {"before_filter": rates.reward_before_filter, "after_filter": rates.reward_after_filter}
    scores = {(name, "before_filter"): mean for name, mean in rates.scores_before_filter.items()}
    scores |= {(name, "after_filter"): mean for name, mean in rates.scores_after_filter.items()}
    yield _counter("groups", "Groups, by what became of them.", counts, "outcome", "reason")
    yield _gauge("acceptance_rate", "Share of the last 512 scored groups that the filters kept.", rates.acceptance)
    yield _gauge("set_acceptance_rate", "Share of recent groups that were kept, by set.", by_set, "set")
    yield _gauge("reward_mean", "Mean reward of the last 512 scored groups.", rewards, "stage")
    yield _gauge("score_mean", "Mean of each named score in recent groups.", scores, "name", "stage")
    yield _gauge(
        "resubmission_budget_remaining", "Resubmissions left for the present batch.", snapshot.budget_remaining
    )
    yield _gauge("resubmission_budget_limit", "Resubmissions allowed for each batch.", snapshot.budget_limit)
    yield _gauge("open_groups", "Groups that are being generated, scored or filtered.", status.groups["open"])
    yield _gauge("queued_groups", "Accepted groups that have not been acknowledged.", status.groups["queued"])
    yield _gauge("ready_batches", "Full batches that have not been acknowledged.", status.ready_batches)
    yield _gauge("queued_bytes", "Size of the samples in full, unacknowledged batches.", snapshot.queued_bytes)
    yield _gauge("skipped_prompts", "Prompts that were too long, or could not be rendered.", snapshot.skipped_prompts)
    if snapshot.history_skips is not None:
        yield _counter(
            "history_skips", "Visits of prompts that were skipped because of their history.", snapshot.history_skips
        )


def _samples(snapshot: Snapshot) -> Iterator[Metric]:
    seen = snapshot.distributions
    tokens = {fate: snapshot.tokens.get(fate, 0) for fate in seen.lengths}
    yield _counter("tokens", "Response tokens, by what became of their group.", tokens, "fate")
    yield _counter("generated_tokens", "Response tokens, counted as each sample is scored.", seen.generated_tokens)
    yield _histogram("response_tokens", "Length of a response, by what became of its group.", seen.lengths, "fate")
    yield _histogram("staleness_steps", "A group's step minus the version of its oldest token.", seen.staleness)
    yield _histogram("reward_duration_seconds", "Time from a finished sample to its reward.", seen.reward_seconds)
    yield _histogram("sample_sequences", "Token sequences in a sample.", seen.sequences)
    yield _counter("malformed_tool_calls", "Turns with a tool call that could not be read.", seen.malformed_calls)


def _episodes(snapshot: Snapshot) -> Iterator[Metric]:
    """Yields the metrics of errors and refusals.

    Each series exists at once, or `increase` would miss its first count.
    """
    seen = snapshot.distributions
    rates = snapshot.rates
    errors = {cause: seen.episode_errors.get(cause, 0) for cause in ERROR_CAUSES}
    shares = {cause: rates.episode_errors.get(cause, 0) if rates.groups else None for cause in ERROR_CAUSES}
    refused = dict.fromkeys(get_args(Reason), 0) | seen.refused_requests
    yield _counter("episode_errors", "Samples that were scored after an error.", errors, "cause")
    yield _gauge("episode_error_rate", "Share of recent samples with an error.", shares, "cause")
    yield _counter("agent_refusals", "Requests of agents that were refused.", refused, "reason")


def _weights(snapshot: Snapshot) -> Iterator[Metric]:
    yield _histogram("weight_update_duration_seconds", "Time until an engine has new weights.", snapshot.update_seconds)
    yield _gauge("weights_version", "The current version of the weights.", snapshot.status.version)


def _engines(snapshot: Snapshot) -> Iterator[Metric]:
    engines = {str(index): engine for index, engine in enumerate(snapshot.engines) if engine.state != "drained"}
    for name, description, attribute in _ENGINE_GAUGES:
        values = {index: getattr(engine, attribute) for index, engine in engines.items()}
        yield _gauge(f"engine_{name}", description, values, "engine")


def _teachers(snapshot: Snapshot) -> Iterator[Metric]:
    up = {teacher.name: teacher.up for teacher in snapshot.teachers}
    waiting = {teacher.name: teacher.samples for teacher in snapshot.teachers}
    yield _gauge("teacher_servers_up", "The teacher's servers that work.", up, "teacher")
    yield _gauge("teacher_waiting_samples", "Samples that wait for the teacher.", waiting, "teacher")


def _evaluations(snapshot: Snapshot) -> Iterator[Metric]:
    results = [*snapshot.earlier_evaluations, *snapshot.status.evaluations]
    latest = {result.name: result for result in results}  # a later result replaces an earlier
    if not latest:
        return
    rewards = {name: result.mean_reward for name, result in latest.items()}
    errors = {name: result.episode_errors for name, result in latest.items()}
    versions = {name: result.version for name, result in latest.items()}
    passes = {}
    prompts = {}
    for name, result in latest.items():
        prompts[name, "scored"] = result.prompts
        prompts[name, "failed"] = result.failed
        prompts[name, "skipped"] = result.skipped
        for k, rate in result.pass_at_k.items():
            passes[name, str(k)] = rate
    yield _gauge("evaluation_reward", "Mean reward on a held-out set.", rewards, "set")
    yield _gauge("evaluation_pass_at_k", "pass@k on a held-out set.", passes, "set", "k")
    yield _gauge("evaluation_prompts", "Held-out prompts, by outcome.", prompts, "set", "outcome")
    yield _gauge("evaluation_episode_errors", "Held-out samples scored after an error.", errors, "set")
    yield _gauge("evaluation_version", "The version last evaluated.", versions, "set")


def _gauge(name: str, description: str, values: _Values, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"rollout_{name}", description, labels=labels), values)


def _counter(name: str, description: str, values: _Values, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"rollout_{name}", description, labels=labels), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: _Values) -> Metric:
    for label_values, value in _series(values):
        family.add_metric(label_values, math.nan if value is None else float(value))
    return family


def _histogram(name: str, description: str, histograms: Mapping[str, Histogram] | Histogram, *labels: str) -> Metric:
    family = HistogramMetricFamily(f"rollout_{name}", description, labels=labels)
    for label_values, histogram in _series(histograms):
        bounds = [str(float(bound)) for bound in histogram.bounds] + ["+Inf"]
        cumulative_counts = itertools.accumulate(histogram.counts)
        buckets = list(zip(bounds, cumulative_counts, strict=True))
        family.add_metric(label_values, buckets, histogram.total)
    return family


def _series(values: object) -> list[tuple[tuple[str, ...], Any]]:
    """Returns the values of each series' labels, with that series' own value."""
    by_labels = values if isinstance(values, Mapping) else {(): values}
    return [(key if isinstance(key, tuple) else (key,), value) for key, value in by_labels.items()]
