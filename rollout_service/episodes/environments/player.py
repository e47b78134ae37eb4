"""A worker's side of an environment: it pins each episode to a process, and alternates the model's turns with steps."""

import asyncio
import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import AsyncIterator
from typing import Literal

import msgspec

from rollout_service import wire
from rollout_service.config.players import EnvironmentConfig, McpConfig
from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.schema import Config
from rollout_service.core.messages import EpisodeError
from rollout_service.episodes.environments.process import Move, Opening, Reaction, environment_pool
from rollout_service.episodes.player import EnvironmentFailed, Player
from rollout_service.episodes.sampler import Sampler
from rollout_service.episodes.transcript import Episode, Turn, context_of, episode_of
from rollout_service.errors import ConfigError, InfrastructureError
from rollout_service.images.files import PreparedImage
from rollout_service.images.vision import BadImage
from rollout_service.model.dialogue import UnusableMessages
from rollout_service.model.messages import ToolCall, assistant_message, with_results_in_order, with_results_named
from rollout_service.model.parsing import Parsed
from rollout_service.model.tokenizer import messages_of
from rollout_service.prompts.fields import prefix_in
from rollout_service.records import Ids, Message
from rollout_service.rewards.forms.form import Scores
from rollout_service.sandbox.workspaces import OpenWorkspace, Workspaces
from rollout_service.usercode.job import PlayerTraits
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import LOSSES_BEFORE_ISOLATION, PinnedProcess, ProcessPool
from rollout_service.usercode.process import STOPPED, CallFailed, Culprit, ProcessLost

_Held = contextlib.AsyncExitStack[bool | None]


class _RemoteEpisode:
    """A proxy for one episode in an environment's process. Its moves raise `EnvironmentFailed` or `ProcessLost`."""

    def __init__(self, process: PinnedProcess, episode: int, workspace: OpenWorkspace | None) -> None:
        self._process = process
        self._episode = episode
        self.workspace = workspace
        self._closing: asyncio.Task[object] | None = None
        self.has_timed_out = False

    async def start(self, row: bytes, seed: int) -> Opening:
        spec = self.workspace.spec if self.workspace else None
        move = Move(episode=self._episode, kind="start", seed=seed, workspace=spec)
        return msgspec.convert(await self._move(move, row), Opening)

    async def step(self, completion: str, calls: list[ToolCall]) -> Reaction:
        move = Move(episode=self._episode, kind="step", completion=completion, calls=calls)
        reaction = msgspec.convert(await self._move(move), Reaction)
        if error := reaction.error:
            reaction.error = msgspec.structs.replace(error, message=f"the environment {error.message}")
            self.has_timed_out = error.cause == "timeout"
        return reaction

    async def close(self) -> None:
        """Closes the episode, once, and waits for that. The episode is over, so a failure changes nothing."""
        self._closing = self._closing or asyncio.create_task(self._after_the_end("close"))
        await asyncio.shield(self._closing)

    async def hangs(self) -> bool:
        """Whether the episode, which has been closed, has left code running in its process."""
        return bool(await self._after_the_end("check"))

    async def _after_the_end(self, kind: Literal["close", "check"]) -> object:
        with contextlib.suppress(CallFailed):
            return await self._process.call(wire.encode(Move(self._episode, kind)))
        return None

    async def _move(self, move: Move, row: bytes = b"") -> object:
        try:
            return await self._process.call(wire.encode(move), row)
        except CallFailed as error:
            if isinstance(error, ProcessLost) and not str(error).endswith(STOPPED):
                raise
            raise EnvironmentFailed(str(error)) from None


class EnvironmentPlayer(Player):
    """Plays a worker's episodes with one environment, each with an instance of its own in a pool's process.

    Once the model has had a turn, what goes wrong in the environment is the episode's `error`. An episode whose process
    was lost begins again, and alone if it may have been the cause.

    A thread cannot be stopped, and one that hangs may hold a lock or a core. So once an episode leaves such code
    behind, new episodes get a new pool, and the old one is closed with the last of its own.
    """

    _failure = EnvironmentFailed

    def __init__(self, config: Config, index: int, log: OutputLog | None) -> None:
        self._entry = config.environment[index]
        super().__init__(config, self._entry)
        # A run that is under way outlasts a server's outage: only the groups that meet it fail.
        self._new_pool = functools.partial(environment_pool, config, index, log, must_reach_urls=False)
        self._pool = self._new_pool()
        self._episodes_in = Counter[ProcessPool]()
        self._episode_numbers = itertools.count()
        self._endings: set[asyncio.Task[None]] = set()
        self._closed = False

    async def start(self) -> None:
        await self._pool.start()
        traits = msgspec.convert(self._pool.traits, PlayerTraits)
        await self._workspaces.start(confined_commands(self._entry), takes_workspace=traits.takes_workspace)

    async def close(self, seconds: float) -> None:
        if self._endings:
            await asyncio.wait(self._endings, timeout=seconds)
        self._closed = True
        for pool in {self._pool, *self._episodes_in}:
            pool.close()
        await asyncio.gather(*self._endings)
        await self._workspaces.close()

    async def _play(self, sampler: Sampler, row: bytes) -> Episode:
        for _ in range(LOSSES_BEFORE_ISOLATION):
            try:
                return await self._try(sampler, row, alone=False)
            except ProcessLost as loss:
                if isinstance(loss, Culprit):
                    break
        return await self._try(sampler, row, alone=True)

    async def _try(self, sampler: Sampler, row: bytes, *, alone: bool) -> Episode:
        this_try = _Try(self._entry, sampler)
        async with (
            self._open(row, sampler.source, alone=alone) as instance,
            self._workspaces.watching(instance.workspace),
        ):
            await this_try.play(instance, row, alone=alone)
            episode = await this_try.episode()
            if self._entry.verify and instance.workspace:
                await instance.close()  # its servers must not go on working while it is verified
                await self._verify(episode, instance.workspace)
        return episode

    @contextlib.asynccontextmanager
    async def _open(self, row: bytes, source: PromptsConfig, *, alone: bool) -> AsyncIterator[_RemoteEpisode]:
        """Opens an episode and its workspace until the block ends. Raises `EnvironmentFailed` or `InfrastructureError`.

        `alone` gives it a process to itself, where a crash has only one cause.
        """
        async with contextlib.AsyncExitStack() as process_held, contextlib.AsyncExitStack() as workspace_held:
            workspace = await workspace_held.enter_async_context(self._workspaces.open(row, source))
            pool = self._pool
            self._episodes_in[pool] += 1
            process_held.callback(self._leave, pool)
            try:
                process = await process_held.enter_async_context(pool.pin(alone=alone))
            except CallFailed as error:
                raise EnvironmentFailed(str(error)) from None
            instance = _RemoteEpisode(process, next(self._episode_numbers), workspace)
            try:
                yield instance
            finally:
                end = self._end(instance, pool, process_held.pop_all(), workspace_held.pop_all())
                self._endings.add(ending := asyncio.create_task(end))
                ending.add_done_callback(self._endings.discard)
        if instance.has_timed_out:  # the next episode must not meet what this one has left hanging
            await asyncio.shield(ending)

    async def _end(
        self, instance: _RemoteEpisode, pool: ProcessPool, process_held: _Held, workspace_held: _Held
    ) -> None:
        async with process_held:
            async with workspace_held:  # its end stops the commands that threads may still be waiting for
                await instance.close()
            if await instance.hangs() and pool is self._pool and not self._closed:
                self._pool = self._new_pool()

    def _leave(self, pool: ProcessPool) -> None:
        self._episodes_in[pool] -= 1
        if not self._episodes_in[pool]:
            del self._episodes_in[pool]
            if pool is not self._pool:
                pool.close()


class _Try:
    """One try at an environment's episode: the loop of turns and steps, and what has happened so far."""

    def __init__(self, entry: EnvironmentConfig, sampler: Sampler) -> None:
        self._entry = entry
        self._sampler = sampler
        self._turns: list[Turn] = []
        self._step_rewards: dict[int, float] = {}  # by turn, from 0
        self._final_scores: Scores | None = None
        self._cut_off = False
        self._error: EpisodeError | None = None

    async def play(self, instance: _RemoteEpisode, row: bytes, *, alone: bool) -> None:
        try:
            await self._take_turns(instance, row)
        except ProcessLost as loss:
            if not alone:
                raise
            self._error = EpisodeError("timeout" if loss.misstep == "timeout" else "crash", str(loss))
        except UnusableMessages as error:
            self._error = EpisodeError("unusable", f"the environment's messages {error}")
        except BadImage as error:
            self._error = EpisodeError("unusable", f"an image of the environment cannot be used: {error}")
        if self._error and not self._turns:
            raise EnvironmentFailed(self._error.message)

    async def _take_turns(self, instance: _RemoteEpisode, row: bytes) -> None:
        sampler = self._sampler
        opening = await instance.start(row, sampler.seed)
        opening.messages = await sampler.images.take(opening.messages)
        added = await _opening_ids(opening, sampler)
        tokens_left = min(self._entry.max_tokens or sampler.context, sampler.context - len(added))
        heard = messages_of(opening.messages, None)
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
            said = await sampler.images.take(reaction.messages)
            # The calls of a turn that the environment has written are not checked until it is rendered.
            if not isinstance(said, str) and all(message["role"] != "assistant" for message in said):
                said = with_results_in_order(said, calls)
            encode = functools.partial(
                sampler.dialogue.continuation,
                said,
                sampler.source,
                last_token=int(turn.response.ids[-1]),
                calls=calls,
                tools=opening.tools,
                limit=sampler.context,
                images=sampler.images.among(said),
            )
            added = await sampler.dialogue.run(encode, len(str(said)))
            if len(self._turns) == self._entry.max_turns:
                break
            tokens_left -= len(turn.response.ids) + len(added)
            heard = with_results_named(messages_of(said, None), calls)
        self._cut_off = True

    async def _take_turn(
        self, opening: Opening, heard: list[Message], *, added: Ids, images: list[PreparedImage], most: int
    ) -> tuple[Turn, list[ToolCall]]:
        """Samples the model's answer to the messages `heard`, whose tokens are `added`, in at most `most` tokens."""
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
        seen = [
            *(parent.messages if parent else ()),
            *heard,
            assistant_message(parsed.content, parsed.reasoning, calls),
        ]
        turn = Turn(
            parent=parent, added=added, images=images, response=response, messages=seen, malformed=parsed.malformed
        )
        self._turns.append(turn)
        return turn, calls

    async def episode(self) -> Episode:
        episode = await episode_of(self._turns, self._sampler, self._entry, cut_off=self._cut_off)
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


def confined_commands(entry: EnvironmentConfig) -> list[list[str]]:
    """Returns the commands of the MCP servers that run in the sandbox, as all do if there is a `workspace`."""
    servers = [each.mcp for each in entry.tools if isinstance(each, McpConfig)]
    return [server for server in servers if isinstance(server, list)] if entry.workspace else []


async def try_confined_servers(config: Config, entry: EnvironmentConfig, row: bytes, source: PromptsConfig) -> None:
    """Starts the sandboxed MCP servers once, in this row's workspace, which they may need. Raises `ConfigError`."""
    if not (commands := confined_commands(entry)):
        return
    workspaces = Workspaces(config, entry)
    try:
        await workspaces.start(commands, takes_workspace=False)
        async with workspaces.open(row, source) as workspace:
            assert workspace
            index = config.environment.index(entry)
            with contextlib.closing(environment_pool(config, index, workspace=workspace.spec)) as pool:
                await pool.start()
    except InfrastructureError as error:
        raise ConfigError(f"environment: {error}.") from None
    finally:
        await workspaces.close()
