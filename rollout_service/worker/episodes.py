"""One sample: the model and an environment take turns. With no environment, the first turn ends the episode."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from rollout_service.config.schema import Config, PromptsConfig
from rollout_service.core import seeds
from rollout_service.core.messages import Generate
from rollout_service.engines.responses import Request, Response, joined
from rollout_service.environments.pool import EnvironmentFailed, Environments, EpisodeLost, Instance
from rollout_service.model.dialogue import Dialogue
from rollout_service.records import Ids
from rollout_service.rewards.scorer import RewardSum

Turn = Callable[[Request], Awaitable[Response]]
LOSSES_BEFORE_ISOLATION = 3


class Prompt(Struct, array_like=True, tag=2):
    ids: Ids
    row: bytes
    source: str


@dataclass(slots=True)
class GenerateRequest:
    generate: Generate
    prompt: Prompt


@dataclass(slots=True)
class Episode:
    prompt_ids: Ids
    response: Response  # every turn, and what the environment said between them
    completion: str  # the model's last turn
    reward_sum: RewardSum = field(default_factory=RewardSum)


class Episodes:
    def __init__(self, config: Config, dialogue: Dialogue) -> None:
        self._limits = config.environment
        self._dialogue = dialogue
        self.environments = Environments(config) if config.environment else None
        self.context = 2**31
        self._sources: dict[tuple[str | None, str], PromptsConfig] = {(None, s.label): s for s in config.prompts}
        self._sources |= {(entry.label, entry.label): entry for entry in config.evaluations}
        self._sampling = {None: config.sampling} | {
            entry.label: config.sampling.model_copy(update={"temperature": entry.temperature})
            for entry in config.evaluations
            if entry.temperature is not None
        }

    async def play(self, order: GenerateRequest, seed: int, turn: Turn) -> Episode:
        """An episode whose process was lost begins again, and alone if it may have been the cause."""
        if not self.environments:
            return await self._play(order, seed, turn, None)
        for _ in range(LOSSES_BEFORE_ISOLATION):
            try:
                async with self.environments.open(alone=False) as instance:
                    return await self._play(order, seed, turn, instance)
            except EpisodeLost as loss:
                if loss.suspected:
                    break
        async with self.environments.open(alone=True) as instance:
            return await self._play(order, seed, turn, instance)

    async def _play(self, order: GenerateRequest, seed: int, turn: Turn, instance: Instance | None) -> Episode:
        work = order.generate
        prompt_ids = order.prompt.ids
        sampling = self._sampling.get(work.evaluation, self._sampling[None])
        source = self._sources[work.evaluation, order.prompt.source]
        if (
            instance
            and (opening := (await instance.move("start", row=order.prompt.row, seed=seed)).messages) is not None
        ):
            prompt_ids = await asyncio.to_thread(self._dialogue.opening, opening, source)
        room = min((self._limits and self._limits.max_tokens) or self.context, self.context - len(prompt_ids))
        if instance and (room < 1 or not len(prompt_ids)):
            raise EnvironmentFailed(f"the environment's opening has {len(prompt_ids)} of {self.context} tokens")
        ids = prompt_ids
        reward_sum = RewardSum()
        turns: list[Response] = []
        said: list[Ids] = []  # by the environment, between the turns
        while True:
            if instance and room < sampling.max_new_tokens:
                sampling = sampling.model_copy(update={"max_new_tokens": room})
            turn_seed = seeds.sample_seed(seeds.derive("turn", seed), 2 * len(turns)) if turns else seed
            request = Request(ids, sampling, turn_seed, work.lineage, work.least_version, order.prompt.row)
            turns.append(last := await turn(request))
            if not instance or not self._limits:
                break
            reaction = await instance.move("step", last.text)
            if reaction.scores:
                reward_sum.add("environment", 1.0, reaction.scores)
                break
            messages = reaction.messages or ""
            encode = functools.partial(self._dialogue.continuation, messages, source, int(last.ids[-1]))
            new = await self._dialogue.run(encode, len(str(messages)))
            ids = np.concatenate([ids, last.ids, new])
            room = room - len(last.ids) - len(new)
            if room < 1 or len(turns) == self._limits.max_turns:
                last.finish_reason = "length"
                reward_sum.add("environment", 1.0, {"reward": 0.0})
                break
            said.append(new)
        if not said:
            return Episode(prompt_ids, last, last.text, reward_sum)
        whole = await self._dialogue.run(functools.partial(self._joined, turns, said), sum(map(len, said)))
        return Episode(prompt_ids, whole, last.text, reward_sum)

    def _joined(self, turns: list[Response], said: list[Ids]) -> Response:
        parts = [turns[0]]
        for ids, turn in zip(said, turns[1:], strict=True):
            nothing = np.zeros(len(ids), np.float32)
            no_version = np.full(len(ids), -1, np.int32)
            parts += Response(ids, nothing, nothing, no_version, turn.oldest, self._dialogue.decode(ids)), turn
        return joined(parts)
