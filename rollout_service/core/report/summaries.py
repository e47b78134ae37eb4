"""Summarizes each group's samples, and computes from that the batch metrics of docs/reference/metrics.md."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from statistics import fmean

from rollout_service.core.batching.advantages import passes
from rollout_service.core.ledger import Summary
from rollout_service.core.open_group import OpenGroup
from rollout_service.core.sets import Rows
from rollout_service.records import BatchStats, Metrics

MAX_SCORE_NAMES = 64  # they become metric labels and columns


class Summarizer:
    """Summarizes groups of these rows. Scores with a name beyond the first `MAX_SCORE_NAMES` are left out."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._score_names: set[str] = set()

    def filtered(self, group: OpenGroup, source: str, rejected_for: str | None) -> Summary:
        results = group.in_order()
        rewards = [result.reward for result in results]
        scores = self._score_sums(result.scores for result in results)
        causes = [result.error.cause for result in results if result.error]
        return Summary(
            least_version=group.least_version,
            rejected_for=rejected_for,
            mean_reward=math.fsum(rewards) / len(results),
            oldest_version=min(result.oldest_version for result in results),
            lengths=[result.tokens for result in results],
            prompt_tokens=self._rows.length(group.row) or 0,
            loss_tokens=sum(result.loss_tokens for result in results),
            stored_bytes=sum(result.stored_bytes for result in results) + self._rows.stored_bytes(group.row),
            prompt_id=self._rows.name(group.row),
            source=source,
            rewards=rewards,
            scores=scores,
            truncated=sum(result.finish_reason == "length" for result in results),
            turns=sum(result.turns for result in results),
            sampled_tokens=sum(result.sampled_tokens for result in results),
            surprisal=sum(result.surprisal for result in results),
            passes={name: sum(passes(result.scores.get(name, 0)) for result in results) for name in scores},
            errors={cause: causes.count(cause) for cause in causes},
        )

    def failed(self, group: OpenGroup, source: str) -> Summary:
        return Summary(group.least_version, lengths=group.lengths, prompt_id=self._rows.name(group.row), source=source)

    def _score_sums(self, samples: Iterable[dict[str, float]]) -> dict[str, tuple[float, int]]:
        values: dict[str, list[float]] = {}
        for scores in samples:
            for name, value in scores.items():
                values.setdefault(name, []).append(value)
        for name in values:
            if len(self._score_names) < MAX_SCORE_NAMES:
                self._score_names.add(name)
        return {name: (math.fsum(each), len(each)) for name, each in values.items() if name in self._score_names}


def mean_scores(groups: Iterable[Summary]) -> dict[str, float]:
    """Returns the mean of each score, over the samples that have that score."""
    sums: dict[str, tuple[float, int]] = {}
    for group in groups:
        for name, (total, count) in group.scores.items():
            earlier_total, earlier_count = sums.get(name, (0.0, 0))
            sums[name] = (earlier_total + total, earlier_count + count)
    return {name: total / count for name, (total, count) in sums.items()}


def error_shares(groups: Collection[Summary]) -> dict[str, float]:
    """Returns the share of these groups' samples that has an error, for each cause that any has."""
    counts = Counter[str]()
    for group in groups:
        if group.errors:
            counts.update(group.errors)
    return {cause: count / _samples(groups) for cause, count in sorted(counts.items())}


def batch_metrics(step: int, stats: BatchStats, *, kept: list[Summary], dropped: list[Summary]) -> Metrics:
    """Returns those of a batch's metrics that have a value. `dropped` are the groups that its `stats` cover."""
    metrics = {name: value for name, value in stats.items() if isinstance(value, int | float)}
    metrics |= {f"rejected/{reason}": count for reason, count in stats["rejected"].items()}
    metrics["max_response_tokens"] = max(max(group.lengths) for group in kept)
    metrics["mean_staleness"] = step - fmean([group.oldest_version for group in kept])
    scored = kept + [group for group in dropped if group.rejected_for]
    if all(group.rewards for group in scored):  # as all but the first release's have
        metrics |= _of_samples(kept, scored) | _of_scores(kept, scored)
        for source in dict.fromkeys(group.source for group in scored):
            of_set = _of_set([g for g in kept if g.source == source], [g for g in scored if g.source == source])
            metrics |= {f"set/{source}/{name}": value for name, value in of_set.items()}
    return {name: float(value) for name, value in metrics.items()}


def _of_samples(kept: list[Summary], scored: list[Summary]) -> Metrics:
    metrics = {
        "truncated_before_filter": sum(group.truncated for group in scored) / _samples(scored),
        "truncated_after_filter": sum(group.truncated for group in kept) / _samples(kept),
        "mean_turns": sum(group.turns for group in kept) / _samples(kept),
        "episode_errors": sum(sum(group.errors.values()) for group in scored) / _samples(scored),
    }
    metrics |= {f"episode_errors/{cause}": share for cause, share in error_shares(scored).items()}
    if tokens := sum(group.sampled_tokens for group in scored):
        metrics["entropy"] = sum(group.surprisal for group in scored) / tokens
    return metrics


def _of_scores(kept: list[Summary], scored: list[Summary]) -> Metrics:
    before = {f"score/{name}/before_filter": mean for name, mean in mean_scores(scored).items()}
    return before | {f"score/{name}/after_filter": mean for name, mean in mean_scores(kept).items()}


def _of_set(kept: list[Summary], scored: list[Summary]) -> Metrics:
    metrics = {
        "groups": len(kept),
        "acceptance_rate": fmean([not group.rejected_for for group in scored]),
        "reward_before_filter": fmean([group.mean_reward for group in scored]),
    }
    if kept:
        metrics["reward_after_filter"] = fmean([group.mean_reward for group in kept])
    return metrics | _of_scores(kept, scored)


def _samples(groups: Iterable[Summary]) -> int:
    return sum(len(group.lengths) for group in groups)
