"""One sample: the model and an environment take turns. With no environment, the first turn ends the episode."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from rollout_service.config.schema import Config, PromptsConfig
from rollout_service.core import seeds
from rollout_service.core.messages import Generate
from rollout_service.engines.responses import Request, Response, joined
from rollout_service.episodes.dialogue import Dialogue
from rollout_service.episodes.environments import EnvironmentFailed, Environments, EpisodeLost, Instance
from rollout_service.records import Ids, Message
from rollout_service.rewards.scorer import Tally

Turn = Callable[[Request], Awaitable[Response]]
LOSSES_BEFORE_ISOLATION = 3


class Order(Struct, array_like=True, tag=2):
    generate: Generate
    prompt_ids: Ids
    row: bytes
    source: str


@dataclass(slots=True)
class Episode:
    prompt_ids: Ids
    response: Response  # every turn, and what the environment said between them
    completion: str  # the model's last turn
    tally: Tally = field(default_factory=Tally)


class Episodes:
    def __init__(self, config: Config, dialogue: Dialogue) -> None:
        self._limits, self._dialogue = config.environment, dialogue
        self.environments = Environments(config) if config.environment else None
        self.context = 2**31
        self._sources: dict[tuple[str | None, str], PromptsConfig] = {(None, s.label): s for s in config.prompts}
        self._sources |= {(entry.label, entry.label): entry for entry in config.evaluations}
        self._sampling = {None: config.sampling} | {
            entry.label: config.sampling.model_copy(update={"temperature": entry.temperature})
            for entry in config.evaluations
            if entry.temperature is not None
        }

    async def play(self, order: Order, seed: int, turn: Turn) -> Episode:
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

    async def _play(self, order: Order, seed: int, turn: Turn, instance: Instance | None) -> Episode:
        work, prompt_ids = order.generate, order.prompt_ids
        sampling = self._sampling.get(work.evaluation, self._sampling[None])
        source = self._sources[work.evaluation, order.source]
        if instance and (opening := (await instance.move("start", row=order.row, seed=seed)).messages) is not None:
            prompt_ids = await asyncio.to_thread(self._dialogue.opening, opening, source)
        room = min((self._limits and self._limits.max_tokens) or self.context, self.context - len(prompt_ids))
        if instance and (room < 1 or not len(prompt_ids)):
            raise EnvironmentFailed(f"the environment's opening has {len(prompt_ids)} of {self.context} tokens")
        ids, tally = prompt_ids, Tally()
        parts: list[Response] = []
        while True:
            if instance and room < sampling.max_new_tokens:
                sampling = sampling.model_copy(update={"max_new_tokens": room})
            turn_seed = seeds.sample_seed(seeds.derive("turn", seed), len(parts)) if parts else seed
            parts.append(
                last := await turn(Request(ids, sampling, turn_seed, work.lineage, work.least_version, order.row))
            )
            if not instance or not self._limits:
                break
            reaction = await instance.move("step", last.text)
            if reaction.scores:
                tally.add("environment", 1.0, reaction.scores)
                break
            said = await asyncio.to_thread(self._said, reaction.messages or "", source, last)
            ids, room = np.concatenate([ids, last.ids, said.ids]), room - len(last.ids) - len(said.ids)
            if room < 1 or len(parts) // 2 + 1 == self._limits.max_turns:
                last.finish_reason = "length"
                tally.add("environment", 1.0, {"reward": 0.0})
                break
            parts.append(said)
        return Episode(prompt_ids, joined(parts), last.text, tally)

    def _said(self, messages: str | list[Message], source: PromptsConfig, last: Response) -> Response:
        ids = self._dialogue.continuation(messages, source, int(last.ids[-1]))
        nothing = np.zeros(len(ids), np.float32)
        return Response(ids, nothing, nothing, np.full(len(ids), -1, np.int32), last.oldest, self._dialogue.decode(ids))
