"""Runs a worker's samples: their turns, then their reward, then a report.

If a reward scores whole groups, an order is a whole group, and its samples succeed or are run again together.
"""

import asyncio
import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec import Raw

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.core.messages import (
    Abort,
    EngineInfo,
    Faulted,
    Generate,
    Generated,
    Reading,
    Recall,
    Recalled,
    Resumed,
    RowFailed,
    SampleEvent,
    Scored,
)
from rollout_service.core.scheduler import Due
from rollout_service.engines.api import EngineFault, Refusal
from rollout_service.engines.engine import Engine
from rollout_service.engines.responses import Interrupted, Request, Response, Sampler
from rollout_service.environments.pool import EnvironmentFailed
from rollout_service.records import Sample
from rollout_service.rewards.calls import RewardCall, RewardSample
from rollout_service.rewards.scorer import Scorer
from rollout_service.usercode.process import CallFailed
from rollout_service.worker.episodes import Episode, Episodes, GenerateRequest, Prompt
from rollout_service.worker.gate import Gate
from rollout_service.worker.outbox import Outbox, Payload
from rollout_service.worker.turns import Host, Turns

FAULTY_GROUPS_IN_A_ROW = 4  # one may be a bad row; this many is a bad engine
EXCERPT_CHARACTERS = 200  # from each end of a sample's text
GAUGE_SECONDS = 2  # the longest that an engine with long samples goes without a report
_THE_GROUPS = np.empty(0, np.int32)  # in place of a sample's prompt, which is stored once for its group

# An order is for the prompt that came last before it, so that a group that is sent in parts has its row sent once.
Mail = list[Prompt | Generate | Abort | Recall]


@dataclass(frozen=True)
class WorkerParts:
    """What outlives a worker's sessions."""

    config: Config
    engine: Engine
    sampler: Sampler
    episodes: Episodes
    scorer: Scorer
    whole_groups: bool


class Runner:
    def __init__(self, parts: WorkerParts, info: EngineInfo, on_fault: Callable[[Exception], None]) -> None:
        self._parts = parts
        self._on_fault = on_fault
        self._gate = Gate(parts.engine, info.capacity, info.memory)
        self._turns = Turns(self._gate, parts.sampler)
        self._prompt: Prompt | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._playing: dict[int, Due] = {}
        self._guests: set[asyncio.Task[Response]] = set()
        self._out_of_slot: set[int] = set()  # as far as the assembler has been told
        self._faulty_rows: set[int] = set()
        self._outbox = Outbox()
        parts.engine.monitor.on_reading = self._read

    def handle(self, mail: Mail) -> None:
        for message in mail:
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
        self._guests.add(turn := asyncio.create_task(self._turns.take_for_another(group_id, request)))
        try:
            await asyncio.wait([turn])
        finally:
            self._guests.remove(turn)
            turn.cancel()
        if turn.cancelled():
            raise EngineFault("its engine went down")
        return turn.result()

    async def news(self, seconds: float, gather_seconds: float) -> tuple[list[SampleEvent], list[Payload]]:
        self._parts.scorer.gather_for(gather_seconds / 5)
        events, payloads = await self._outbox.take(seconds, gather_seconds)
        return [*events, self._gate.gauges()], payloads

    def stop(self) -> None:
        self.handle([Abort(request) for request in self._tasks])
        for turn in self._guests:
            turn.cancel()
        self._outbox.hurry()

    def _begin(self, order: GenerateRequest) -> None:
        requests = list(order.generate.seeds)
        for together in [requests] if self._parts.whole_groups else ([each] for each in requests):
            self._tasks.update(dict.fromkeys(together, asyncio.create_task(self._run(order, together))))

    def _read(self, reading: Reading) -> float:
        seconds = self._gate.read(reading)
        if self._gate.has_news(min(GAUGE_SECONDS, self._parts.engine.patience)):
            self._outbox.wake()
        return seconds

    async def _run(self, order: GenerateRequest, requests: list[int]) -> None:
        try:
            if episodes := await self._play(order, requests):
                await self._score(order, requests, episodes)
        except Interrupted:
            pass  # its tokens have been handed back
        except Refusal as refusal:
            self._outbox.add(RowFailed(requests[0], "refused", f"the engine refused it: {refusal}"))
        except CallFailed as failure:
            self._outbox.add(RowFailed(requests[0], "reward", str(failure)))
        except EnvironmentFailed as failure:
            self._outbox.add(RowFailed(requests[0], "environment", str(failure)))
        except Exception as fault:
            self._on_fault(fault)
        finally:
            for request in requests:
                self._tasks.pop(request, None)
                self._out_of_slot.discard(request)
            if not self._tasks:  # there is nothing to wait for
                self._outbox.hurry()

    async def _play(self, order: GenerateRequest, requests: list[int]) -> list[Episode]:
        plays = [self._play_one(order, request) for request in requests]
        tasks = [asyncio.create_task(each) for each in plays] if len(plays) > 1 else []
        try:
            episodes = await asyncio.gather(*tasks) if tasks else [await plays[0]]
        except EngineFault as fault:
            self._faulty_rows.add(order.generate.row)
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

    async def _play_one(self, order: GenerateRequest, request: int) -> Episode:
        self._playing[request] = due = order.generate.group_id, request
        episode = None
        turn = functools.partial(self._turn, order, request)
        try:
            episode = await self._parts.episodes.play(order, order.generate.seeds[request], turn)
            return episode
        finally:
            del self._playing[request]
            self._turns.leave(due, finished=episode is not None)

    async def _turn(self, order: GenerateRequest, request: int, wanted: Request) -> Response:
        if request in self._out_of_slot:
            self._outbox.add(Resumed(request))
        if begun := order.generate.begun.pop(request, None):
            wanted.begun = wire.decode(begun, Response)
        try:
            response = await self._turns.take(self._playing[request], wanted)
        except Interrupted:
            self._outbox.add(Recalled(request, wire.encode(wanted.begun) if wanted.begun else b""))
            raise
        self._out_of_slot.add(request)
        self._outbox.add(Generated(request))
        return response

    async def _score(self, order: GenerateRequest, requests: list[int], episodes: list[Episode]) -> None:
        attempts = [
            RewardSample(e.completion, (r := e.response).finish_reason, r.oldest, e.prompt_ids, r.ids, r.tensors)
            for e in episodes
        ]
        began = time.monotonic()
        call = RewardCall(order.prompt.row, order.prompt.source, attempts)
        await self._parts.scorer.score(call, [episode.reward_sum for episode in episodes])
        for request, episode in zip(requests, episodes, strict=True):
            self._report(order, request, episode, time.monotonic() - began)

    def _report(self, order: GenerateRequest, request: int, episode: Episode, reward_seconds: float) -> None:
        work = order.generate
        response = episode.response
        reward_sum = episode.reward_sum
        config = self._parts.config
        masked = config.mask_truncated and response.finish_reason == "length"
        loss_mask = response.versions >= (2**31 - 1 if masked else 0)
        sample = Sample(
            group_id=work.group_id,
            prompt_ids=_THE_GROUPS if episode.prompt_ids is order.prompt.ids else episode.prompt_ids,
            response_ids=response.ids,
            logprobs=response.logprobs,
            renormalized_logprobs=response.renormalized,
            versions=response.versions,
            loss_mask=loss_mask,
            tensors=response.tensors,
            text=response.text,
            finish_reason=response.finish_reason,
            seed=work.seeds[request],
            reward=reward_sum.reward,
            scores=reward_sum.scores,
        )
        encoded = b"" if work.evaluation else wire.encode(sample)
        if encoded:
            self._outbox.payloads.append(Payload(work.group_id, request, Raw(encoded)))
        text = response.text
        ends = EXCERPT_CHARACTERS
        excerpt = text if len(text) <= 2 * ends else f"{text[:ends]} [...] {text[-ends:]}"
        lengths = len(loss_mask), loss_mask.tobytes().count(1)
        figures = *lengths, response.oldest, excerpt, len(encoded), reward_seconds
        self._outbox.add(Scored(request, reward_sum.reward, reward_sum.scores, response.finish_reason, *figures))
