"""A worker's side of an agent: it runs the agent for each episode, answers its requests, and keeps its time."""

import asyncio
import functools
import itertools
import socket
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec

from rollout_service import clock
from rollout_service.config.players import AgentConfig
from rollout_service.config.schema import Config
from rollout_service.core.messages import EpisodeError
from rollout_service.episodes.agents.command import commands_of
from rollout_service.episodes.agents.conversation import Conversation
from rollout_service.episodes.agents.exchange import ApiError, ChatReply, ChatRequest, ContextFull
from rollout_service.episodes.agents.function import Access, AgentResult
from rollout_service.episodes.agents.processes import STOP_SECONDS, ForkedEpisodes, run_shared, shared_pool
from rollout_service.episodes.agents.routes import OnRefusal, Routes
from rollout_service.episodes.player import TRIES, AgentFailed, Player
from rollout_service.episodes.sampler import Sampler
from rollout_service.episodes.transcript import Episode, episode_of
from rollout_service.errors import SHOWN_TRACE_CHARACTERS, printable
from rollout_service.sandbox.workspaces import OpenWorkspace
from rollout_service.usercode.job import PlayerTraits
from rollout_service.usercode.output import OutputLog


class AgentPlayer(Player):
    """A worker's side of one agent: its chat routes and its processes.

    `address` is where other machines reach this one. `on_refusal` is called with each request that is refused.
    """

    _failure = AgentFailed

    def __init__(
        self,
        config: Config,
        entry: AgentConfig,
        *,
        log: OutputLog | None,
        address: str,
        takes_images: bool,
        on_refusal: OnRefusal,
    ) -> None:
        super().__init__(config, entry)
        self._config = config
        self._entry = entry
        self._log = log
        self._on_refusal = on_refusal
        self._forked = ForkedEpisodes(entry, log)
        self._shared = shared_pool(entry, log) if entry.processes else None
        self._routes = Routes(config.model, takes_images=takes_images)
        self._url = ""
        self._host = entry.host
        if entry.host == "0.0.0.0":  # the service's own Ray knows only loopback
            self._host = socket.gethostname() if address.startswith("127.") else address

    async def start(self) -> None:
        pool = self._shared or self._forked.pool
        await pool.start()
        traits = msgspec.convert(pool.traits, PlayerTraits)
        await self._workspaces.start(commands_of(self._entry), takes_workspace=traits.takes_workspace)
        if not self._url:
            port = await self._routes.start(self._entry.host)
            await self._forked.listen()
            self._url = f"http://[{self._host}]:{port}" if ":" in self._host else f"http://{self._host}:{port}"

    async def close(self, seconds: float) -> None:
        await self._forked.close()
        if self._shared:
            await self._shared.settle(STOP_SECONDS)
            self._shared.close()
        await self._routes.close()
        await self._workspaces.close()

    async def _play(self, sampler: Sampler, row: bytes) -> Episode:
        for number in itertools.count(1):
            async with (
                self._workspaces.open(sampler.wanted.prompt.row, sampler.source) as workspace,
                self._workspaces.watching(workspace),
            ):
                this_try = _Try(self._entry, sampler, self._config.seconds_for(self._entry))
                await self._run(this_try, sampler, row, workspace, alone=number > 1)
                if this_try.result and this_try.result.killed and number < TRIES:
                    continue
                episode = await this_try.episode()
                if workspace and self._entry.verify:
                    await self._verify(episode, workspace)
                break
        has_rewards = any(reward.applies_to(sampler.source.label) for reward in self._config.rewards)
        only_taught = self._config.teachers and not sampler.wanted.generate.evaluation
        if not episode.reward_sum.scores and not has_rewards and not only_taught:
            raise AgentFailed("the agent returned no reward, and the config has no `rewards` for its prompt set")
        return episode

    async def _run(
        self, this_try: "_Try", sampler: Sampler, row: bytes, workspace: OpenWorkspace | None, *, alone: bool
    ) -> None:
        """Runs the agent for one try. `alone` gives it a process of its own, though the config lets it share one."""

        def log(text: str) -> None:
            if self._log and (text := text.strip()):
                group_id = sampler.wanted.generate.group_id
                self._log.write(f"--- group {group_id}, seed {sampler.seed}\n{printable(text)}\n")

        def refused(error: ApiError) -> None:
            log(f"A request was refused with {error.status}: {error}")
            this_try.conversation.refused(error)
            self._on_refusal(error)

        run = functools.partial(run_shared, self._shared) if self._shared and not alone else self._forked.run
        with self._routes.open(this_try.answer, refused) as key:
            spec = workspace.spec if workspace else None
            access = Access(url=self._url, key=key, seed=sampler.seed, context=sampler.context, workspace=spec)
            await this_try.watch(run(access, row, log))


class _Try:
    """One try at an agent's episode. After `watch`, `result` is the agent's, or None if a limit stopped the agent."""

    def __init__(self, entry: AgentConfig, sampler: Sampler, seconds: float) -> None:
        self._entry = entry
        self._sampler = sampler
        self._seconds = seconds
        self._seconds_left = seconds
        self._timer: clock.Timer | None = None
        self._holds = 1  # on the agent's clock, which stands still until it starts and while it waits for the model
        self._timed_out: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._met_a_limit = False
        self.conversation = Conversation(entry, sampler)
        self.result: AgentResult | None = None

    async def answer(self, request: ChatRequest) -> ChatReply:
        """Answers a request, in time that does not count against the agent."""
        self._hold_clock()
        try:
            return await self.conversation.answer(request)
        finally:
            self._release_clock()

    async def watch(self, running: AbstractAsyncContextManager[asyncio.Task[AgentResult]]) -> None:
        """Runs the agent until it ends, meets a limit or runs out of time. Raises what the engine raised."""
        async with running as result:
            self._release_clock()
            try:
                await self._wait(result)
                if result.done():
                    self.result = result.result()
            finally:
                self._hold_clock()
                await self.conversation.close()
        if not self.result and not self._met_a_limit:
            error = f"took more than its timeout_seconds, {self._seconds:g} s, apart from the model's time"
            where = result.result().trace if result.done() and not result.cancelled() else ""
            self.result = AgentResult(error=error, cause="timeout", trace=where)

    async def episode(self) -> Episode:
        """Builds the episode, with the agent's own score. Raises `AgentFailed` if a failure is not the policy's."""
        conversation = self.conversation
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

    async def _wait(self, result: asyncio.Future[AgentResult]) -> None:
        conversation = self.conversation
        ends: list[asyncio.Future[Any]] = [result, self._timed_out]
        await asyncio.wait([*ends, conversation.over], return_when=asyncio.FIRST_COMPLETED)
        if conversation.over.done():
            conversation.over.result()
            self._met_a_limit = True
            if self._entry.function:  # it may yet return a score for what has been done
                await asyncio.wait([*ends, conversation.ignored_the_end], return_when=asyncio.FIRST_COMPLETED)

    def _hold_clock(self) -> None:
        self._holds += 1
        if self._timer:
            self._seconds_left = self._timer.seconds_left
            self._timer.cancel()
            self._timer = None

    def _release_clock(self) -> None:
        self._holds -= 1
        if not self._holds:
            self._timer = clock.Timer(self._seconds_left, self._timed_out.cancel)
