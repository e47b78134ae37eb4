"""One episode that a user's agent plays through the chat routes."""

import asyncio
from typing import Any

from rollout_service import awake
from rollout_service.agents.exchange import ChatReply, ChatRequest, ContextFull
from rollout_service.agents.function import AgentResult
from rollout_service.agents.pool import AgentFailed, Agents
from rollout_service.config.players import AgentConfig
from rollout_service.worker.conversation import Conversation
from rollout_service.worker.sampler import Sampler
from rollout_service.worker.transcript import Episode, episode_of

TRIES = 3  # of an episode whose process is killed from outside, or by another episode


class _OwnTime:
    """An agent's time limit, which stands still while it waits for the model."""

    def __init__(self, seconds: float, conversation: Conversation) -> None:
        self._seconds_left = seconds
        self._conversation = conversation
        self._timer: awake.Timer | None = None
        self._holds = 1  # until it has started
        self.used_up: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def answer(self, request: ChatRequest) -> ChatReply:
        self.hold()
        try:
            return await self._conversation.answer(request)
        finally:
            self.release()

    def hold(self) -> None:
        self._holds += 1
        if self._timer:
            self._seconds_left = self._timer.seconds_left
            self._timer.cancel()
            self._timer = None

    def release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self._timer = awake.Timer(self._seconds_left, self.used_up.cancel)


async def play_agent(agents: Agents, entry: AgentConfig, sampler: Sampler, *, seconds: float) -> Episode:
    """Raises `AgentFailed`, or what the engine did."""
    for number in range(TRIES):
        conversation = Conversation(entry, sampler)
        try:
            result = await _run(agents, conversation, sampler, seconds=seconds, alone=number > 0)
        finally:
            await conversation.close()
        if not result or not result.killed:
            break
    refusal = conversation.last_refusal
    if result and result.error and conversation.turns and isinstance(refusal, ContextFull):
        result = None  # it does not handle a full context, which is the policy's doing
    if result and result.error:
        raise AgentFailed(f"the agent {result.error}")
    if not conversation.turns:
        hint = f"it was told: {refusal}" if refusal else "it must use the base URL and the key that it is given"
        raise AgentFailed(f"the agent got no turn of the model: {hint}")
    episode = await episode_of(conversation.turns, sampler, entry, cut_off=result is None)
    episode.messages = conversation.messages
    episode.malformed_calls = conversation.malformed_calls
    if result and result.answer is not None:
        episode.completion = result.answer
        episode.tagged = None
    if result and result.scores:
        episode.reward_sum.add("agent", 1.0, result.scores)
    elif not result and entry.function:
        episode.reward_sum.add("agent", 1.0, {"reward": 0.0})
    return episode


async def _run(
    agents: Agents, conversation: Conversation, sampler: Sampler, *, seconds: float, alone: bool
) -> AgentResult | None:
    """None if a limit has cut the episode off."""
    own_time = _OwnTime(seconds, conversation)
    name = f"group {sampler.wanted.generate.group_id}, seed {sampler.seed}"
    row = await sampler.images.row_for_players()
    async with agents.open(own_time.answer, row=row, seed=sampler.seed, name=name, alone=alone) as result:
        own_time.release()
        try:
            ends: list[asyncio.Future[Any]] = [result, conversation.over, own_time.used_up]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            own_time.hold()
        if conversation.over.done():
            return conversation.over.result()
        if result.done():
            return result.result()
        raise AgentFailed(f"the agent took more than its timeout_seconds, {seconds:g} s, apart from the model's time")
