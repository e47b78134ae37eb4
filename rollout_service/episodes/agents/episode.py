"""One episode that a user's agent plays through the chat routes."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from rollout_service import clock
from rollout_service.config.players import AgentConfig
from rollout_service.core.messages import EpisodeError
from rollout_service.episodes.agents.exchange import ApiError, ChatReply, ChatRequest, ContextFull
from rollout_service.episodes.agents.function import AgentResult
from rollout_service.episodes.agents.pool import AgentFailed, Agents
from rollout_service.episodes.conversation import Conversation
from rollout_service.episodes.sampler import Sampler
from rollout_service.episodes.transcript import Episode, episode_of
from rollout_service.episodes.verification import add_verification
from rollout_service.errors import SHOWN_TRACE_CHARACTERS, InfrastructureError
from rollout_service.sandbox.workspaces import OpenWorkspace

TRIES = 3  # of an episode whose process is killed from outside, or by another episode


class _OwnTime:
    """An agent's time limit, which stands still while it waits for the model."""

    def __init__(self, seconds: float, conversation: Conversation) -> None:
        self._seconds_left = seconds
        self._conversation = conversation
        self._timer: clock.Timer | None = None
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
            self._timer = clock.Timer(self._seconds_left, self.used_up.cancel)


class _Try:
    """One try at an episode. Once it has run, `result` is the agent's, or None if a limit has stopped the agent."""

    def __init__(self, entry: AgentConfig, sampler: Sampler, on_refusal: Callable[[ApiError], None]) -> None:
        self._entry = entry
        self._sampler = sampler
        self._on_refusal = on_refusal
        self._conversation = Conversation(entry, sampler)
        self._met_a_limit = False
        self.result: AgentResult | None = None

    async def run(self, agents: Agents, workspace: OpenWorkspace | None, *, seconds: float, alone: bool) -> None:
        """Raises what the engine did."""
        sampler = self._sampler
        own_time = _OwnTime(seconds, self._conversation)
        opened = agents.open(
            own_time.answer,
            self._refused,
            row=await sampler.images.row_for_players(),
            seed=sampler.seed,
            context=sampler.context,
            workspace=workspace.spec if workspace else None,
            name=f"group {sampler.wanted.generate.group_id}, seed {sampler.seed}",
            alone=alone,
        )
        async with opened as result:
            own_time.release()
            try:
                await self._wait(result, own_time.used_up)
                if result.done():
                    self.result = result.result()
            finally:
                own_time.hold()
                await self._conversation.close()
        if not self.result and not self._met_a_limit:
            error = f"took more than its timeout_seconds, {seconds:g} s, apart from the model's time"
            where = result.result().trace if result.done() and not result.cancelled() else ""
            self.result = AgentResult(error=error, cause="timeout", trace=where)

    async def episode(self) -> Episode:
        """The sample so far, with the agent's own score. Raises `AgentFailed` if the policy is not to answer for it."""
        conversation = self._conversation
        result = self.result or AgentResult()
        refusal = conversation.last_refusal
        told = f". Its last request was refused: {refusal}" if refusal else ""
        if result.error and not (result.cause and conversation.turns):
            trace = f"\n{result.trace[-SHOWN_TRACE_CHARACTERS:]}" if result.trace and not result.code else ""
            if result.code and not refusal and not self._entry.function and self._entry.sandbox == "bubblewrap":
                told = ". If it misses a file, which the sandbox may not show, name that in agent.readable"
            raise AgentFailed(f"the agent {result.error}{told}{trace}")
        if not conversation.turns:
            hint = told or ": it must use the base URL and the key that it is given"
            raise AgentFailed(f"the agent got no turn of the model{hint}")
        cut_off = self._met_a_limit or bool(result.error and isinstance(refusal, ContextFull))
        episode = await episode_of(conversation.turns, self._sampler, self._entry, cut_off=cut_off)
        episode.messages = conversation.messages
        episode.malformed_calls = conversation.malformed_calls
        if result.cause and not cut_off:  # or the error is only how the agent took the limit
            episode.error = EpisodeError(result.cause, f"the agent {result.error}{told}", result.trace)
        if result.answer is not None:
            episode.completion = result.answer
            episode.tagged = None
        if result.scores:
            episode.reward_sum.add("agent", 1.0, result.scores)
        elif self._entry.function and (result.error or cut_off):
            episode.reward_sum.add_missing("agent", 1.0)
        return episode

    async def _wait(self, result: asyncio.Future[AgentResult], used_up: asyncio.Future[None]) -> None:
        conversation = self._conversation
        ends: list[asyncio.Future[Any]] = [result, used_up]
        await asyncio.wait([*ends, conversation.over], return_when=asyncio.FIRST_COMPLETED)
        if conversation.over.done():
            conversation.over.result()
            self._met_a_limit = True
            if self._entry.function:  # it may yet return a score for what has been done
                await asyncio.wait([*ends, conversation.ignored_the_end], return_when=asyncio.FIRST_COMPLETED)

    def _refused(self, error: ApiError) -> None:
        self._conversation.refused(error)
        self._on_refusal(error)


async def play_agent(
    agents: Agents, entry: AgentConfig, sampler: Sampler, *, seconds: float, on_refusal: Callable[[ApiError], None]
) -> Episode:
    """Plays and verifies one episode. Raises `AgentFailed`, or what the engine did."""
    try:
        for number in itertools.count(1):
            async with (
                agents.workspaces.open(sampler.wanted.prompt.row, sampler.source) as workspace,
                agents.workspaces.watching(workspace),
            ):
                attempt = _Try(entry, sampler, on_refusal)
                await attempt.run(agents, workspace, seconds=seconds, alone=number > 1)
                if attempt.result and attempt.result.killed and number < TRIES:
                    continue
                episode = await attempt.episode()
                episode.had_workspace = bool(workspace)
                if workspace and entry.verify:
                    await add_verification(episode, agents.workspaces, workspace)
                break
    except InfrastructureError as error:
        raise AgentFailed(str(error)) from None
    return episode
