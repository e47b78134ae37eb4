"""All of a run's rewards, weighed into one."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rollout_service import wire
from rollout_service.config.functions import RewardConfig
from rollout_service.config.schema import Config
from rollout_service.rewards.calls import RewardCall, RewardSample, RewardTraits
from rollout_service.rewards.forms.form import Scores
from rollout_service.rewards.job import SampleResults, reward_pool
from rollout_service.rewards.slots import Slots
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool
from rollout_service.usercode.process import CallFailed


@dataclass(slots=True)
class RewardSum:
    """A sample's reward, and the unweighted scores and the notes by name."""

    reward: float = 0.0
    scores: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    missing: dict[str, float] = field(default_factory=dict)  # the weights of the scores that `add_missing` has added

    def add_missing(self, label: str, weight: float, so_far: float = 0.0) -> None:
        """Stands in for a score that the sample never got. It falls to the group's lowest, if that is below 0."""
        self.add(label, weight, {"reward": so_far})
        self.missing[label] = weight

    def add(self, label: str, weight: float, named: Scores, reserved: frozenset[str] = frozenset()) -> None:
        """Adds one function's scores. A further name that is taken, or `reserved`, becomes `label.name`."""
        self.scores[label] = float(named.pop("reward"))
        self.reward += weight * self.scores[label]
        for name, value in named.items():
            if isinstance(value, str):
                self.notes[f"{label}.{name}" if name in self.notes else name] = value
            else:
                taken = name in self.scores or name in reserved
                self.scores[f"{label}.{name}" if taken else name] = value


class Scorer:
    """Scores samples with every reward that applies to them. Each reward has a pool of processes.

    What they print goes to `log`. The scorers that have one `run_dir` share each reward's `concurrency`.
    """

    def __init__(self, config: Config, log: OutputLog | None = None, run_dir: Path | None = None) -> None:
        self._rewards = [(entry, reward_pool(config, index, log)) for index, entry in enumerate(config.rewards)]
        self._run_dir = run_dir
        self._slots: dict[ProcessPool, Slots] = {}  # for the rewards that have a limit
        self._labels = frozenset(entry.label for entry in config.rewards)

    async def start(self) -> None:
        """Imports the functions. Raises `ConfigError` for one that cannot be used."""
        for index, (_, pool) in enumerate(self._rewards):
            await pool.start()
            if limit := msgspec.convert(pool.traits, RewardTraits).concurrency:
                folder = self._run_dir / "slots" / str(index) if self._run_dir else None
                self._slots.setdefault(pool, Slots(limit, folder))

    async def score(self, call: RewardCall, reward_sums: list[RewardSum]) -> None:
        """Adds to each sample's `RewardSum`. Raises `CallFailed`."""
        rewards = [(entry, pool) for entry, pool in self._rewards if entry.applies_to(call.source)]
        for entry, pool in rewards:
            results = await _ask(entry, pool, self._slots.get(pool), call)
            for scores, reward_sum in zip(results, reward_sums, strict=True):
                if scores:
                    reward_sum.add(entry.label, entry.weight, scores, reserved=self._labels)
        if rewards and not all(reward_sum.scores for reward_sum in reward_sums):
            raise CallFailed("every reward returned None for one of its samples")

    def gather_for(self, seconds: float) -> None:
        """Sets how long a sample may wait for others to be scored with, over all the rewards in turn."""
        for _, pool in self._rewards:
            pool.gather_seconds = seconds / len(self._rewards)

    def close(self) -> None:
        for _, pool in self._rewards:
            pool.close()


async def _ask(entry: RewardConfig, pool: ProcessPool, slots: Slots | None, call: RewardCall) -> SampleResults:
    traits = msgspec.convert(pool.traits, RewardTraits)  # a restarted process imports the function afresh
    samples = [_only_wanted(sample, traits) for sample in call.samples]
    row = call.row if traits.wants_row else b""
    rendered = call.rendered if entry.prompt_as == "rendered" else None

    def ask_about(some: list[RewardSample]) -> Awaitable[SampleResults]:
        payload = wire.encode(replace(call, row=b"", samples=some, rendered=rendered))  # the row travels beside it
        return slots.run(lambda: pool.call(payload, row)) if slots else pool.call(payload, row)

    if traits.whole_group or len(samples) == 1:
        return await ask_about(samples)
    answers = await asyncio.gather(*(ask_about([sample]) for sample in samples))
    return [results[0] for results in answers]


def _only_wanted(sample: RewardSample, traits: RewardTraits) -> RewardSample:
    return RewardSample(
        completion=sample.completion,
        finish_reason=sample.finish_reason,
        version=sample.version,
        prompt_ids=sample.prompt_ids if traits.wants_ids else None,
        response_ids=sample.response_ids if traits.wants_ids else None,
        tensors=sample.tensors if traits.wants_tensors else {},
        tagged=sample.tagged if traits.wants_tagged else None,
        episode_tokens=sample.episode_tokens,
        max_new_tokens=sample.max_new_tokens,
        temperature=sample.temperature,
    )
