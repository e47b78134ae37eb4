"""One episode in which the model and an environment take turns."""

import asyncio
import functools

from rollout_service.config.players import EnvironmentConfig
from rollout_service.core.messages import EpisodeError
from rollout_service.episodes.environments.moves import Opening
from rollout_service.episodes.environments.pool import EnvironmentFailed, Environments, EpisodeLost, Instance
from rollout_service.episodes.sampler import Sampler
from rollout_service.episodes.transcript import Episode, Turn, context_of, episode_of
from rollout_service.episodes.verification import add_verification
from rollout_service.errors import InfrastructureError
from rollout_service.images.files import PreparedImage
from rollout_service.images.vision import BadImage
from rollout_service.model.dialogue import UnusableMessages
from rollout_service.model.parsing import Parsed
from rollout_service.model.tools import ToolCall, assistant_message, with_results_in_order, with_results_named
from rollout_service.prompts.filled import prefix_in
from rollout_service.records import Ids, Message
from rollout_service.rewards.forms.form import Scores
from rollout_service.usercode.pool import LOSSES_BEFORE_ISOLATION


async def play_environment(environments: Environments, entry: EnvironmentConfig, sampler: Sampler) -> Episode:
    """Plays one episode. Once the model has had a turn, what goes wrong in the environment is the episode's `error`.

    An episode whose process was lost begins again, and alone if it may have been the cause. Raises
    `EnvironmentFailed`, or what the engine did.
    """
    row = await sampler.images.row_for_players()
    for _ in range(LOSSES_BEFORE_ISOLATION):
        try:
            return await _Try(entry, sampler).play(environments, row, alone=False)
        except EpisodeLost as loss:
            if loss.suspected:
                break
    return await _Try(entry, sampler).play(environments, row, alone=True)


class _Try:
    """One try of an episode, with what has happened in it so far."""

    def __init__(self, entry: EnvironmentConfig, sampler: Sampler) -> None:
        self._entry = entry
        self._sampler = sampler
        self._turns: list[Turn] = []
        self._messages: list[Message] = []  # up to the last turn
        self._malformed_calls = 0
        self._step_rewards: dict[int, float] = {}  # by turn, from 0
        self._final_scores: Scores | None = None
        self._cut_off = False
        self._error: EpisodeError | None = None

    async def play(self, environments: Environments, row: bytes, *, alone: bool) -> Episode:
        try:
            async with (
                environments.open(row, self._sampler.source, alone=alone) as instance,
                environments.workspaces.watching(instance.workspace),
            ):
                await self._play_to_the_end(instance, row, alone=alone)
                episode = await self._episode()
                episode.had_workspace = bool(instance.workspace)
                if self._entry.verify and instance.workspace:
                    await instance.close()  # its servers must not go on working while it is verified
                    await add_verification(episode, environments.workspaces, instance.workspace)
        except InfrastructureError as error:
            raise EnvironmentFailed(str(error)) from None
        return episode

    async def _play_to_the_end(self, instance: Instance, row: bytes, *, alone: bool) -> None:
        try:
            await self._take_turns(instance, row)
        except EpisodeLost as loss:
            if not alone:
                raise
            self._error = EpisodeError(loss.cause, str(loss))
        except UnusableMessages as error:
            self._error = EpisodeError("unusable", f"the environment's messages {error}")
        except BadImage as error:
            self._error = EpisodeError("unusable", f"an image of the environment cannot be used: {error}")
        if self._error and not self._turns:
            raise EnvironmentFailed(self._error.message)

    async def _take_turns(self, instance: Instance, row: bytes) -> None:
        sampler = self._sampler
        opening = await instance.start(row, sampler.seed)
        opening.messages = await _taken(opening.messages, sampler)
        added = await _opening_ids(opening, sampler)
        tokens_left = min(self._entry.max_tokens or sampler.context, sampler.context - len(added))
        heard = _as_messages(opening.messages)
        images: list[PreparedImage] = []
        while tokens_left > 0:
            images = images + sampler.images.among(heard)
            turn, calls = await self._take_turn(opening, heard, added=added, images=images, most=tokens_left)
            reaction = await instance.step(turn.response.text, calls)
            self._final_scores = reaction.scores
            self._error = reaction.error
            if reaction.reward is not None:
                self._step_rewards[len(self._turns) - 1] = reaction.reward
            if reaction.messages is None:
                return
            said = await _taken(reaction.messages, sampler)
            # The calls of a turn that the environment has written are not checked until it is rendered.
            if not isinstance(said, str) and all(message["role"] != "assistant" for message in said):
                said = with_results_in_order(said, calls)
            added = await _continuation(said, sampler, turn=turn, calls=calls, opening=opening)
            if len(self._turns) == self._entry.max_turns:
                break
            tokens_left -= len(turn.response.ids) + len(added)
            heard = with_results_named(_as_messages(said), calls)
        self._cut_off = True

    async def _take_turn(
        self, opening: Opening, heard: list[Message], *, added: Ids, images: list[PreparedImage], most: int
    ) -> tuple[Turn, list[ToolCall]]:
        """The model's answer to the messages `heard`, whose tokens are `added`, in at most that many tokens."""
        sampler = self._sampler
        number = len(self._turns)
        parent = self._turns[-1] if self._turns else None
        context = context_of(parent, added)
        sampling = sampler.sampling_with(max_new_tokens=min(most, sampler.sampling.max_new_tokens))
        response = await sampler.sample(context, number, sampling, images, earlier=len(context) - len(added))
        parsed = Parsed(content=response.text)
        if opening.wants_calls:
            parsed = await sampler.parse(context, response.ids, sampling, tools=opening.tools, find_calls=True)
        calls = sampler.calls_in(parsed, number)
        self._malformed_calls += parsed.malformed
        self._turns.append(Turn(parent=parent, added=added, images=images, response=response))
        self._messages += [*heard, assistant_message(parsed.content, parsed.reasoning, calls)]
        return self._turns[-1], calls

    async def _episode(self) -> Episode:
        episode = await episode_of(self._turns, self._sampler, self._entry, cut_off=self._cut_off)
        episode.messages = self._messages
        episode.malformed_calls = self._malformed_calls
        episode.error = self._error
        by_turn = [self._step_rewards.get(number, 0.0) for number in range(len(self._turns))]
        if self._final_scores:
            by_turn[-1] = float(self._final_scores["reward"])
            episode.reward_sum.add("environment", 1.0, self._final_scores | {"reward": sum(by_turn)})
        elif self._entry.function:
            episode.reward_sum.add_missing("environment", 1.0, sum(by_turn))
        if self._step_rewards:
            episode.turn_rewards = by_turn
        return episode


async def _opening_ids(opening: Opening, sampler: Sampler) -> Ids:
    ids = sampler.wanted.prompt.ids
    if not opening.as_the_row:
        prefix = prefix_in(sampler.wanted.prompt.row, sampler.source.assistant_prefix)
        images = sampler.images.among(opening.messages)
        ids = await asyncio.to_thread(
            sampler.dialogue.opening,
            opening.messages,
            sampler.source,
            opening.tools,
            prefix=prefix,
            finds_calls=opening.wants_calls,
            images=images,
        )
    if not 0 < len(ids) < sampler.context:
        raise EnvironmentFailed(f"the environment's opening has {len(ids)} of {sampler.context} tokens")
    return ids


async def _continuation(
    messages: str | list[Message], sampler: Sampler, *, turn: Turn, calls: list[ToolCall], opening: Opening
) -> Ids:
    encode = functools.partial(
        sampler.dialogue.continuation,
        messages,
        sampler.source,
        last_token=int(turn.response.ids[-1]),
        calls=calls,
        tools=opening.tools,
        limit=sampler.context,
        images=sampler.images.among(messages),
    )
    return await sampler.dialogue.run(encode, len(str(messages)))


async def _taken(said: str | list[Message], sampler: Sampler) -> str | list[Message]:
    return said if isinstance(said, str) else await sampler.images.take(said)


def _as_messages(said: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": said}] if isinstance(said, str) else list(said)
