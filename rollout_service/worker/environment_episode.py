"""One episode in which the model and an environment take turns."""

import asyncio
import functools

from rollout_service.config.players import EnvironmentConfig
from rollout_service.environments.job import Opening
from rollout_service.environments.pool import EnvironmentFailed, Environments, EpisodeLost, Instance
from rollout_service.images.vision import BadImage
from rollout_service.model.dialogue import UnusableMessages
from rollout_service.model.parsing import Parsed
from rollout_service.model.tools import ToolCall, assistant_message, with_results_named
from rollout_service.prompts.filled import prefix_in
from rollout_service.records import Ids, Message
from rollout_service.usercode.pool import LOSSES_BEFORE_ISOLATION
from rollout_service.worker.sampler import Sampler
from rollout_service.worker.transcript import Episode, Turn, context_of, episode_of


async def play_environment(environments: Environments, entry: EnvironmentConfig, sampler: Sampler) -> Episode:
    """An episode whose process was lost begins again, and alone if it may have been the cause."""
    row = await sampler.images.row_for_players()
    try:
        for _ in range(LOSSES_BEFORE_ISOLATION):
            try:
                async with environments.open(alone=False) as instance:
                    return await _play(instance, entry, sampler, row)
            except EpisodeLost as loss:
                if loss.suspected:
                    break
        async with environments.open(alone=True) as instance:
            return await _play(instance, entry, sampler, row)
    except UnusableMessages as error:
        raise EnvironmentFailed(f"the environment's messages {error}") from None
    except BadImage as error:
        raise EnvironmentFailed(f"an image of the environment cannot be used: {error}") from None


async def _play(instance: Instance, entry: EnvironmentConfig, sampler: Sampler, row: bytes) -> Episode:
    opening = await instance.start(row, sampler.seed)
    opening.messages = await _taken(opening.messages, sampler)
    added = await _opening_ids(opening, sampler)
    tokens_left = min(entry.max_tokens or sampler.context, sampler.context - len(added))
    messages = _as_messages(opening.messages)
    images = sampler.images.among(messages)
    turns: list[Turn] = []
    malformed_calls = 0
    while True:
        parent = turns[-1] if turns else None
        context = context_of(parent, added)
        sampling = sampler.sampling_with(max_new_tokens=min(tokens_left, sampler.sampling.max_new_tokens))
        response = await sampler.sample(context, len(turns), sampling, images, earlier=len(context) - len(added))
        parsed = Parsed(content=response.text)
        if opening.wants_calls:
            parsed = await sampler.parse(context, response.ids, sampling, tools=opening.tools, find_calls=True)
        calls = sampler.calls_in(parsed, len(turns))
        malformed_calls += parsed.malformed
        turns.append(Turn(parent=parent, added=added, images=images, response=response))
        messages.append(assistant_message(parsed.content, parsed.reasoning, calls))
        reaction = await instance.step(response.text, calls)
        if reaction.messages is None:
            break
        said = await _taken(reaction.messages, sampler)
        added = await _continuation(said, sampler, turn=turns[-1], calls=calls, opening=opening)
        tokens_left -= len(response.ids) + len(added)
        if tokens_left < 1 or len(turns) == entry.max_turns:
            break
        messages += with_results_named(_as_messages(said), calls)
        images = images + sampler.images.among(said)
    cut_off = reaction.messages is not None
    episode = await episode_of(turns, sampler, entry, cut_off=cut_off)
    episode.messages = messages
    episode.malformed_calls = malformed_calls
    if entry.function:
        episode.reward_sum.add("environment", 1.0, reaction.scores or {"reward": 0.0})
    return episode


async def _opening_ids(opening: Opening, sampler: Sampler) -> Ids:
    ids = sampler.wanted.prompt.ids
    if not opening.as_the_row:
        prefix = prefix_in(sampler.wanted.prompt.row, sampler.source.assistant_prefix)
        images = sampler.images.among(opening.messages)
        ids = await asyncio.to_thread(
            sampler.dialogue.opening, opening.messages, sampler.source, opening.tools, prefix=prefix, images=images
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
