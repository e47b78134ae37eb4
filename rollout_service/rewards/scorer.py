"""All of a run's rewards, weighed into one."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any

from rollout_service import wire
from rollout_service.config.schema import Config, RewardConfig
from rollout_service.rewards.calls import RewardCall, RewardSample
from rollout_service.rewards.forms.form import Scores
from rollout_service.usercode.pool import ProcessPool
from rollout_service.usercode.process import CallFailed


@dataclass(slots=True)
class RewardSum:
    """A sample's reward, and the unweighted scores by name."""

    reward: float = 0.0
    scores: Scores = field(default_factory=dict)

    def add(self, label: str, weight: float, named: Scores, reserved: frozenset[str] = frozenset()) -> None:
        self.scores[label] = named.pop("reward")
        self.reward += weight * self.scores[label]
        for name, value in named.items():
            self.scores[f"{label}.{name}" if name in self.scores or name in reserved else name] = value


class Scorer:
    def __init__(self, config: Config) -> None:
        self._rewards = [(entry, ProcessPool(config, index)) for index, entry in enumerate(config.rewards)]
        self._labels = frozenset(entry.label for entry in config.rewards)
        self._needs_one = not config.environment

    async def start(self) -> None:
        for _, pool in self._rewards:
            await pool.start()

    async def score(self, call: RewardCall, reward_sums: list[RewardSum]) -> None:
        """Adds to each attempt's tally. Raises `CallFailed`."""
        for entry, pool in self._rewards:
            if entry.applies_to(call.source):
                self._add(entry, await self._ask(pool, call), reward_sums)
        if self._needs_one and not all(reward_sum.scores for reward_sum in reward_sums):
            raise CallFailed("every reward returned None for one of its samples")

    def gather_for(self, seconds: float) -> None:
        """How long a sample may wait for others to be scored with."""
        for _, pool in self._rewards:
            pool.gather_seconds = seconds / len(self._rewards)

    def close(self) -> None:
        for _, pool in self._rewards:
            pool.close()

    def _add(self, entry: RewardConfig, results: list[Scores | None], reward_sums: list[RewardSum]) -> None:
        for named, reward_sum in zip(results, reward_sums, strict=True):
            if named:
                reward_sum.add(entry.label, entry.weight, named, self._labels)

    @staticmethod
    async def _ask(pool: ProcessPool, call: RewardCall) -> list[Scores | None]:
        traits = pool.traits
        attempts = [
            RewardSample(
                attempt.completion,
                attempt.finish_reason,
                attempt.version,
                attempt.prompt_ids if traits.wants_ids else None,
                attempt.response_ids if traits.wants_ids else None,
                attempt.tensors if traits.wants_tensors else {},
            )
            for attempt in call.attempts
        ]

        def ask(some: list[RewardSample]) -> Awaitable[Any]:
            return pool.call(wire.encode(RewardCall(b"", call.source, some)), call.row if traits.wants_row else b"")

        if traits.whole_group or len(attempts) == 1:
            return list(await ask(attempts))
        return [results[0] for results in await asyncio.gather(*(ask([attempt]) for attempt in attempts))]
