"""One sample: the model and an environment take turns. With no environment, the first turn ends the episode."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import numpy as np

from rollout_service.config.schema import Config, PromptsConfig, SamplingConfig
from rollout_service.core import seeds
from rollout_service.engines.responses import Request, Response, joined, not_sampled
from rollout_service.environments.pool import EnvironmentFailed, Environments, EpisodeLost, Instance
from rollout_service.model.dialogue import Dialogue, UnusableMessages
from rollout_service.model.files import NO_LIMIT
from rollout_service.records import Ids
from rollout_service.rewards.scorer import RewardSum
from rollout_service.worker.messages import GenerateRequest

Turn = Callable[[Request], Awaitable[Response]]
LOSSES_BEFORE_ISOLATION = 3


@dataclass(slots=True, kw_only=True)
class Episode:
    prompt_ids: Ids
    response: Response  # every turn, and what the environment said between them
    completion: str  # the model's last turn
    reward_sum: RewardSum = field(default_factory=RewardSum)  # so far, the environment's part


class Episodes:
    """Plays them. Who makes a turn's tokens, and when, is up to the `Turn` that it is given."""

    def __init__(self, config: Config, dialogue: Dialogue) -> None:
        self._limits = config.environment
        self._dialogue = dialogue
        self.environments = Environments(config) if config.environment else None
        self.context = NO_LIMIT
        # Both are by evaluation, which is None for training.
        self._sampling: dict[str | None, SamplingConfig] = {None: config.sampling}
        self._sources: dict[tuple[str | None, str], PromptsConfig] = {(None, s.label): s for s in config.prompts}
        for entry in config.evaluations:
            changes = {} if entry.temperature is None else {"temperature": entry.temperature}
            self._sampling[entry.label] = config.sampling.model_copy(update=changes)
            self._sources[entry.label, entry.label] = entry

    async def play(self, wanted: GenerateRequest, seed: int, turn: Turn) -> Episode:
        """An episode whose process was lost begins again, and alone if it may have been the cause."""
        if not self.environments:
            response = await turn(self._request(wanted, wanted.prompt.ids, seed))
            return Episode(prompt_ids=wanted.prompt.ids, response=response, completion=response.text)
        try:
            for _ in range(LOSSES_BEFORE_ISOLATION):
                try:
                    async with self.environments.open(alone=False) as instance:
                        return await self._play(wanted, instance, seed=seed, turn=turn)
                except EpisodeLost as loss:
                    if loss.suspected:
                        break
            async with self.environments.open(alone=True) as instance:
                return await self._play(wanted, instance, seed=seed, turn=turn)
        except UnusableMessages as error:
            raise EnvironmentFailed(f"the environment's messages {error}") from None

    async def _play(self, wanted: GenerateRequest, instance: Instance, *, seed: int, turn: Turn) -> Episode:
        assert self._limits
        source = self._sources[wanted.generate.evaluation, wanted.prompt.source]
        prompt_ids = wanted.prompt.ids
        opening = await instance.move("start", row=wanted.prompt.row, seed=seed)
        if opening.messages is not None:
            prompt_ids = await asyncio.to_thread(self._dialogue.opening, opening.messages, source)
        tokens_left = min(self._limits.max_tokens or self.context, self.context - len(prompt_ids))
        if tokens_left < 1 or not len(prompt_ids):
            raise EnvironmentFailed(f"the environment's opening has {len(prompt_ids)} of {self.context} tokens")
        context = prompt_ids
        reward_sum = RewardSum()
        turns: list[Response] = []
        said: list[Ids] = []  # by the environment, between the turns
        while True:
            turn_seed = seeds.sample_seed(seeds.derive("turn", seed), 2 * len(turns)) if turns else seed
            request = self._request(wanted, context, turn_seed)
            if tokens_left < request.sampling.max_new_tokens:
                request.sampling = request.sampling.model_copy(update={"max_new_tokens": tokens_left})
            last = await turn(request)
            turns.append(last)
            reaction = await instance.move("step", last.text)
            if reaction.scores:
                reward_sum.add("environment", 1.0, reaction.scores)
                break
            messages = reaction.messages or ""
            encode = functools.partial(self._dialogue.continuation, messages, source, int(last.ids[-1]))
            new = await self._dialogue.run(encode, len(str(messages)))
            context = np.concatenate([context, last.ids, new])
            tokens_left -= len(last.ids) + len(new)
            if tokens_left < 1 or len(turns) == self._limits.max_turns:
                last.finish_reason = "length"
                reward_sum.add("environment", 1.0, {"reward": 0.0})
                break
            said.append(new)
        whole = await self._dialogue.run(lambda: self._joined(turns, said), sum(map(len, said))) if said else last
        return Episode(prompt_ids=prompt_ids, response=whole, completion=last.text, reward_sum=reward_sum)

    def _request(self, wanted: GenerateRequest, context: Ids, seed: int) -> Request:
        return Request(
            prompt_ids=context,
            sampling=self._sampling[wanted.generate.evaluation],
            seed=seed,
            lineage=wanted.generate.lineage,
            least_version=wanted.generate.least_version,
            row=wanted.prompt.row,
        )

    def _joined(self, turns: list[Response], said: list[Ids]) -> Response:
        parts = [turns[0]]
        for ids, turn in zip(said, turns[1:], strict=True):
            parts.append(not_sampled(ids, self._dialogue.decode(ids), like=turn))
            parts.append(turn)
        return joined(parts)
