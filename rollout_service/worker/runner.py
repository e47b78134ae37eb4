"""Runs a worker's samples: it plays their turns, scores them, and reports them.

A sample is known by the number of its attempt. If a reward scores whole groups, a `Generate` is for a whole group, and
its samples succeed or are run again together.
"""

import asyncio
import errno
import functools
import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rollout_service.config.schema import Config
from rollout_service.core.messages import (
    Abort,
    EngineInfo,
    EngineLoad,
    Faulted,
    Generate,
    Recall,
    RequestsRefused,
    RowFailed,
    Scored,
)
from rollout_service.engines.engine import Engine
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.responses import Interrupted, Request, Response
from rollout_service.episodes.messages import GenerateRequest, Prompt, WorkerMessage
from rollout_service.episodes.play import Episodes
from rollout_service.episodes.player import AgentFailed, EnvironmentFailed
from rollout_service.episodes.transcript import Episode
from rollout_service.errors import open_files_advice
from rollout_service.images.vision import BadImage
from rollout_service.rewards.calls import RewardSample
from rollout_service.rewards.scorer import Scorer
from rollout_service.usercode.process import CallFailed
from rollout_service.usercode.shortages import MachineFailed, raise_any_shortage
from rollout_service.worker.gate import Gate
from rollout_service.worker.outbox import Bundle, Outbox
from rollout_service.worker.results import report_of
from rollout_service.worker.turns import Host, SampleTurns

FAULTY_GROUPS_IN_A_ROW = 4  # faults on one row may be that row's, but on this many they are the engine's
GAUGE_SECONDS = 2  # the longest that an engine with long samples goes without a report
GROUPS_REMEMBERED = 4096  # groups whose sent images are remembered. An older group's are sent again
SCORING_SHARE = 0.2  # of the time between two reports, for which a sample may wait for others to be scored with


@dataclass(frozen=True, kw_only=True)
class WorkerParts:
    """The parts of a worker that outlive its sessions with the assembler."""

    config: Config
    engine: Engine
    episodes: Episodes
    scorer: Scorer
    whole_groups: bool


class Runner:
    """Runs a worker's samples for one session. It calls `on_fault` with any error that must end the session."""

    def __init__(self, parts: WorkerParts, info: EngineInfo, on_fault: Callable[[Exception], None]) -> None:
        self._parts = parts
        self._on_fault = on_fault
        self._tells_temperatures = parts.config.engine.makes_tokens and parts.config.mixes_temperatures
        self._gate = Gate(parts.engine, info.capacity, info.memory)
        self._prompt: Prompt | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by attempt, until its report
        self._playing: dict[int, SampleTurns] = {}  # by attempt, until its last turn has ended
        self._guests: set[asyncio.Task[Response]] = set()  # turns of other workers' samples
        self._faulty_rows: set[int] = set()
        self._sent_images = functools.lru_cache(GROUPS_REMEMBERED)(lambda _group_id: set[bytes]())
        self._outbox = Outbox()
        parts.engine.on_reading = self._read

    def handle(self, messages: list[WorkerMessage]) -> None:
        for message in messages:
            match message:
                case Prompt():
                    self._prompt = message
                case Generate():
                    assert self._prompt
                    self._begin(GenerateRequest(message, self._prompt))
                case Abort(attempt) if attempt in self._tasks:
                    self._tasks.pop(attempt).cancel()
                case Recall(attempt) if attempt in self._playing:
                    self._playing[attempt].interrupt()

    def relay(self, hosts: Mapping[int, Host | None]) -> None:
        """Sets, for each attempt, the worker whose engine makes its further turns. None stands for this worker."""
        for attempt in hosts.keys() & self._playing.keys():
            self._playing[attempt].relay(hosts[attempt])

    async def host(self, group_id: int, request: Request) -> Response:
        """Makes one turn of another worker's sample."""
        turn = asyncio.create_task(self._gate.sample_as_guest(group_id, request))
        self._guests.add(turn)
        try:
            await asyncio.wait([turn])
        finally:
            self._guests.remove(turn)
            turn.cancel()
        if turn.cancelled():
            raise EngineFault("its engine went down")
        return turn.result()

    async def take_bundle(self, seconds: float, gather_seconds: float) -> Bundle:
        """Waits for events as `Outbox.take` does, and appends the engine's gauges to them."""
        self._parts.scorer.gather_for(gather_seconds * SCORING_SHARE)
        bundle = await self._outbox.take(seconds, gather_seconds)
        if refusals := self._parts.episodes.refusals:
            bundle.events.append(RequestsRefused(dict(refusals)))
            refusals.clear()
        gauges = self._gate.gauges()
        gauges.progressed |= self._parts.scorer.searching  # a search ends by itself, so it is no stall
        bundle.events.append(gauges)
        return bundle

    def stop(self) -> None:
        """Aborts every sample, and ends a wait in `take_bundle`."""
        self.handle([Abort(attempt) for attempt in self._tasks])
        for turn in self._guests:
            turn.cancel()
        self._outbox.hurry()

    def _begin(self, wanted: GenerateRequest) -> None:
        attempts = list(wanted.generate.seeds)
        scored_together = [attempts] if self._parts.whole_groups else [[each] for each in attempts]
        for together in scored_together:
            task = asyncio.create_task(self._run(wanted, together))
            self._tasks.update(dict.fromkeys(together, task))

    def _read(self, load: EngineLoad) -> float:
        seconds = self._gate.read(load)
        if self._gate.gauges_are_due(min(GAUGE_SECONDS, self._parts.engine.timeout)):
            self._outbox.wake()
        return seconds

    async def _run(self, wanted: GenerateRequest, attempts: list[int]) -> None:
        try:
            try:
                if len(attempts) == 1:  # the usual case, which needs no task
                    episodes = [await self._play(wanted, attempts[0])]
                else:
                    episodes = await self._play_together(wanted, attempts)
            except EngineFault as fault:
                return await self._report_fault(fault, wanted.generate.row, attempts)
            self._faulty_rows.clear()
            await self._score(wanted, attempts, episodes)
        except Interrupted:
            pass  # its tokens have been handed back
        except Refusal as refusal:
            self._outbox.add(RowFailed(attempts[0], "refused", f"the engine refused it: {refusal}"))
        except BadImage as error:
            self._outbox.add(RowFailed(attempts[0], "refused", str(error)))
        except CallFailed as failure:
            self._outbox.add(RowFailed(attempts[0], "reward", str(failure)))
        except EnvironmentFailed as failure:
            self._outbox.add(RowFailed(attempts[0], "environment", str(failure)))
        except AgentFailed as failure:
            self._outbox.add(RowFailed(attempts[0], "agent", str(failure)))
        except MachineFailed as failure:
            self._outbox.add(RowFailed(attempts[0], "machine", str(failure)))
        except Exception as fault:
            self._on_fault(fault)
        finally:
            for attempt in attempts:
                self._tasks.pop(attempt, None)
            if not self._tasks:  # there is nothing to wait for
                self._outbox.hurry()

    async def _play(self, wanted: GenerateRequest, attempt: int) -> Episode:
        self._playing[attempt] = turns = SampleTurns(wanted.generate, attempt, gate=self._gate, outbox=self._outbox)
        episode = None
        try:
            episode = await self._parts.episodes.play(wanted, wanted.generate.seeds[attempt], turns.take)
            return episode
        finally:
            del self._playing[attempt]
            turns.leave(finished=episode is not None)

    async def _play_together(self, wanted: GenerateRequest, attempts: list[int]) -> list[Episode]:
        tasks = [asyncio.create_task(self._play(wanted, attempt)) for attempt in attempts]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _report_fault(self, fault: EngineFault, row: int, attempts: list[int]) -> None:
        """Asks for the samples to be run again. Raises the fault if the engine seems to fail every row."""
        if os.strerror(errno.EMFILE) in str(fault):  # no connection could be opened
            raise MachineFailed(f"the worker ran out of open files. {open_files_advice()}") from None
        self._faulty_rows.add(row)
        if len(self._faulty_rows) >= FAULTY_GROUPS_IN_A_ROW:
            raise fault
        await self._parts.engine.probe()
        for attempt in attempts:
            self._outbox.add(Faulted(attempt, str(fault)))

    async def _score(self, wanted: GenerateRequest, attempts: list[int], episodes: list[Episode]) -> None:
        sampling = self._parts.episodes.sampling_of(wanted)
        samples = [
            RewardSample(
                completion=episode.completion,
                finish_reason=episode.last.response.finish_reason,
                version=episode.oldest_version,
                prompt_ids=episode.last.prompt_ids,
                response_ids=episode.last.response.ids,
                tensors=episode.last.response.tensors,
                tagged=episode.tagged,
                episode_tokens=episode.tokens,
                max_new_tokens=sampling.max_new_tokens,
                temperature=sampling.temperature,
            )
            for episode in episodes
        ]
        for episode, sample in zip(episodes, samples, strict=True):
            if episode.tokens:
                episode.note_error()
                sample.turns = episode.turns
                sample.messages = episode.messages
                sample.replies = episode.replies
                if self._parts.scorer.wants_response(wanted.prompt.source):
                    sample.response = await episode.whole_response()
        began = time.monotonic()
        call = wanted.prompt.reward_call(samples)
        reward_sums = [episode.reward_sum for episode in episodes]
        try:
            await self._parts.scorer.score(call, reward_sums, part_of_group=not self._parts.whole_groups)
            if any(each.reward_failed for each in reward_sums):
                raise_any_shortage(began)
        except CallFailed:
            for attempt, episode in zip(attempts, episodes, strict=True):  # the history shows what it failed on
                episode.reward_sum.reward = math.nan
                self._hand_over(episode, wanted, attempt, reward_seconds=0)
            raise_any_shortage(began)
            raise
        seconds = time.monotonic() - began
        for attempt, episode in zip(attempts, episodes, strict=True):
            self._outbox.add(self._hand_over(episode, wanted, attempt, reward_seconds=seconds))

    def _hand_over(self, episode: Episode, wanted: GenerateRequest, attempt: int, *, reward_seconds: float) -> Scored:
        """Puts the sample into the outbox for the queue, and returns its summary for the assembler."""
        config = self._parts.config
        scored, payload = report_of(
            episode,
            wanted,
            attempt,
            mask_truncated=config.mask_truncated,
            reward_seconds=reward_seconds,
            temperature=self._parts.episodes.sampling_of(wanted).temperature if self._tells_temperatures else None,
            sent_images=self._sent_images,
        )
        if config.history or not wanted.generate.evaluation:
            self._outbox.add_payload(payload)
        return scored
