"""Runs a worker's samples: their turns, then their reward, then a report.

A sample is known by the number of its request. If a reward scores whole groups, a `Generate` is for a whole group,
and its samples succeed or are run again together.
"""

import asyncio
import errno
import functools
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.core.messages import (
    Abort,
    EngineInfo,
    EngineLoad,
    Faulted,
    Generate,
    Generated,
    Recall,
    Recalled,
    RequestsRefused,
    Resumed,
    RowFailed,
    Scored,
)
from rollout_service.engines.engine import Engine
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.responses import Interrupted, Request, Response
from rollout_service.episodes.agents.pool import AgentFailed
from rollout_service.episodes.environments.pool import EnvironmentFailed
from rollout_service.episodes.messages import GenerateRequest, Prompt, WorkerMessage
from rollout_service.episodes.play import Episodes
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
from rollout_service.worker.scheduler import Due
from rollout_service.worker.turns import Host, Turns

FAULTY_GROUPS_IN_A_ROW = 4  # one may be a bad row; this many is a bad engine
GAUGE_SECONDS = 2  # the longest that an engine with long samples goes without a report
GROUPS_REMEMBERED = 4096  # with the images that were sent for them. Those of an older one are sent again
SCORING_SHARE = 0.2  # of the time between two reports, for which a sample may wait for others to be scored with


@dataclass(frozen=True, kw_only=True)
class WorkerParts:
    """What outlives a worker's sessions."""

    config: Config
    engine: Engine
    episodes: Episodes
    scorer: Scorer
    whole_groups: bool


class Runner:
    """It lasts for one session. `on_fault` is called with an error that must end that."""

    def __init__(self, parts: WorkerParts, info: EngineInfo, on_fault: Callable[[Exception], None]) -> None:
        self._parts = parts
        self._on_fault = on_fault
        self._tells_temperatures = parts.config.engine.makes_tokens and parts.config.mixes_temperatures
        self._gate = Gate(parts.engine, info.capacity, info.memory)
        self._turns = Turns(self._gate, parts.engine)
        self._prompt: Prompt | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by request, until its report
        self._playing: dict[int, Due] = {}  # by request, until its last turn has ended
        self._open_turns: Counter[int] = Counter()  # by request: an agent may have several
        self._unreported: Counter[int] = Counter()  # by request: tokens of turns that ended while others were open
        self._guests: set[asyncio.Task[Response]] = set()  # turns of other workers' samples
        self._out_of_slot: set[int] = set()  # as far as the assembler has been told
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
                case Abort(request) if request in self._tasks:
                    self._tasks.pop(request).cancel()
                case Recall(request) if request in self._playing:
                    self._turns.interrupt(self._playing[request])

    def relay(self, hosts: Mapping[int, Host | None]) -> None:
        """By request. With None, the sample's turns are made here again."""
        for request in hosts.keys() & self._playing.keys():
            self._turns.relay(self._playing[request], hosts[request])

    async def host(self, group_id: int, request: Request) -> Response:
        """Makes one turn of another worker's sample."""
        turn = asyncio.create_task(self._turns.take_for_another(group_id, request))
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
        """As `Outbox.take`. Its last event is the engine's gauges."""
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
        self.handle([Abort(request) for request in self._tasks])
        for turn in self._guests:
            turn.cancel()
        self._outbox.hurry()

    def _begin(self, wanted: GenerateRequest) -> None:
        requests = list(wanted.generate.seeds)
        scored_together = [requests] if self._parts.whole_groups else [[each] for each in requests]
        for together in scored_together:
            task = asyncio.create_task(self._run(wanted, together))
            self._tasks.update(dict.fromkeys(together, task))

    def _read(self, reading: EngineLoad) -> float:
        seconds = self._gate.read(reading)
        if self._gate.gauges_are_due(min(GAUGE_SECONDS, self._parts.engine.timeout)):
            self._outbox.wake()
        return seconds

    async def _run(self, wanted: GenerateRequest, requests: list[int]) -> None:
        try:
            if episodes := await self._play(wanted, requests):
                await self._score(wanted, requests, episodes)
        except Interrupted:
            pass  # its tokens have been handed back
        except Refusal as refusal:
            self._outbox.add(RowFailed(requests[0], "refused", f"the engine refused it: {refusal}"))
        except BadImage as error:
            self._outbox.add(RowFailed(requests[0], "refused", str(error)))
        except CallFailed as failure:
            self._outbox.add(RowFailed(requests[0], "reward", str(failure)))
        except EnvironmentFailed as failure:
            self._outbox.add(RowFailed(requests[0], "environment", str(failure)))
        except AgentFailed as failure:
            self._outbox.add(RowFailed(requests[0], "agent", str(failure)))
        except MachineFailed as failure:
            self._outbox.add(RowFailed(requests[0], "machine", str(failure)))
        except Exception as fault:
            self._on_fault(fault)
        finally:
            for request in requests:
                self._tasks.pop(request, None)
                self._out_of_slot.discard(request)
            if not self._tasks:  # there is nothing to wait for
                self._outbox.hurry()

    async def _play(self, wanted: GenerateRequest, requests: list[int]) -> list[Episode]:
        """Gives no episodes if the engine failed them, and raises if it seems to fail all."""
        tasks = []
        try:
            if len(requests) == 1:  # the usual case, which needs no task
                episodes = [await self._play_one(wanted, requests[0])]
            else:
                tasks = [asyncio.create_task(self._play_one(wanted, request)) for request in requests]
                episodes = await asyncio.gather(*tasks)
        except EngineFault as fault:
            if os.strerror(errno.EMFILE) in str(fault):  # no connection could be opened
                raise MachineFailed(f"the worker ran out of open files. {open_files_advice()}") from None
            self._faulty_rows.add(wanted.generate.row)
            if len(self._faulty_rows) >= FAULTY_GROUPS_IN_A_ROW:
                raise
            await self._parts.engine.probe()
            for request in requests:
                self._outbox.add(Faulted(request, str(fault)))
            return []
        finally:
            for task in tasks:
                task.cancel()
        self._faulty_rows.clear()
        return episodes

    async def _play_one(self, wanted: GenerateRequest, request: int) -> Episode:
        self._playing[request] = due = wanted.generate.group_id, request
        episode = None
        turn = functools.partial(self._turn, wanted, request)
        try:
            episode = await self._parts.episodes.play(wanted, wanted.generate.seeds[request], turn)
            return episode
        finally:
            del self._playing[request]
            del self._unreported[request]
            self._turns.leave(due, finished=episode is not None)

    async def _turn(self, wanted: GenerateRequest, request: int, turn_request: Request) -> Response:
        if request in self._out_of_slot:
            self._out_of_slot.remove(request)
            self._outbox.add(Resumed(request))
        if begun := wanted.generate.begun.pop(request, None):
            turn_request.begun = wire.decode(begun, Response)
        self._open_turns[request] += 1
        try:
            response = await self._turns.take(self._playing[request], turn_request)
        except Interrupted:
            self._outbox.add(Recalled(request, wire.encode(turn_request.begun) if turn_request.begun else b""))
            raise
        finally:
            self._open_turns[request] -= 1
            if not self._open_turns[request]:
                del self._open_turns[request]
        self._unreported[request] += len(response.ids)
        if request not in self._open_turns:
            self._out_of_slot.add(request)
            self._outbox.add(Generated(request, self._unreported.pop(request)))
        return response

    async def _score(self, wanted: GenerateRequest, requests: list[int], episodes: list[Episode]) -> None:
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
            for request, episode in zip(requests, episodes, strict=True):  # the history shows what it failed on
                episode.reward_sum.reward = math.nan
                self._hand_over(episode, wanted, request, reward_seconds=0)
            raise_any_shortage(began)
            raise
        seconds = time.monotonic() - began
        for request, episode in zip(requests, episodes, strict=True):
            self._outbox.add(self._hand_over(episode, wanted, request, reward_seconds=seconds))

    def _hand_over(self, episode: Episode, wanted: GenerateRequest, request: int, *, reward_seconds: float) -> Scored:
        """Sends the sample to the queue, and gives what the assembler needs of it."""
        config = self._parts.config
        scored, payload = report_of(
            episode,
            wanted,
            request,
            mask_truncated=config.mask_truncated,
            reward_seconds=reward_seconds,
            temperature=self._parts.episodes.sampling_of(wanted).temperature if self._tells_temperatures else None,
            sent_images=self._sent_images,
        )
        if config.history or not wanted.generate.evaluation:
            self._outbox.add_payload(payload)
        return scored
