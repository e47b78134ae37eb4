"""Runs a worker's samples: an engine slot for each turn, then their reward, then a report.

If a reward scores whole groups, an order is a whole group, and its samples succeed or are run again together.
"""

import asyncio
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Raw

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.core.messages import Abort, Faulted, Generated, Progressed, Resumed, RowFailed, Scored
from rollout_service.engines.api import EngineFault, Refusal
from rollout_service.engines.engine import Engine
from rollout_service.engines.responses import Request, Response, Sampler
from rollout_service.episodes.environments import EnvironmentFailed
from rollout_service.episodes.episode import Episode, Episodes, Order
from rollout_service.episodes.outbox import Outbox, Payload
from rollout_service.records import Sample
from rollout_service.rewards.calls import Attempt, RewardCall
from rollout_service.rewards.process import CallFailed
from rollout_service.rewards.scorer import Scorer

FAULTY_GROUPS_IN_A_ROW = 4  # one may be a bad row; this many is a bad engine
EXCERPT_CHARACTERS = 200  # from each end of a sample's text


@dataclass(frozen=True)
class Equipment:
    """What outlives a worker's sessions."""

    config: Config
    engine: Engine
    sampler: Sampler
    episodes: Episodes
    scorer: Scorer
    whole_groups: bool


class Runner:
    def __init__(self, equipment: Equipment, slots: int, on_fault: Callable[[Exception], None]) -> None:
        self._equipment, self._slots, self._on_fault = equipment, asyncio.Semaphore(slots), on_fault
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._out_of_slot: set[int] = set()  # as far as the assembler has been told
        self._faulty_rows: set[int] = set()
        self.outbox = Outbox()

    def handle(self, messages: list[Order | Abort]) -> None:
        for message in messages:
            if isinstance(message, Order):
                requests = list(message.generate.seeds)
                for together in [requests] if self._equipment.whole_groups else ([each] for each in requests):
                    task = asyncio.create_task(self._run(message, together))
                    self._tasks.update(dict.fromkeys(together, task))
            elif aborted := self._tasks.pop(message.request, None):
                aborted.cancel()

    def stop(self) -> None:
        self.handle([Abort(request) for request in self._tasks])
        self.outbox.hurry()

    async def _run(self, order: Order, requests: list[int]) -> None:
        try:
            if episodes := await self._play(order, requests):
                await self._score(order, requests, episodes)
        except Refusal as refusal:
            self.outbox.add(RowFailed(requests[0], "refused", f"the engine refused it: {refusal}"))
        except CallFailed as failure:
            self.outbox.add(RowFailed(requests[0], "reward", str(failure)))
        except EnvironmentFailed as failure:
            self.outbox.add(RowFailed(requests[0], "environment", str(failure)))
        except Exception as fault:
            self._on_fault(fault)
        finally:
            for request in requests:
                self._tasks.pop(request, None)
                self._out_of_slot.discard(request)
            if not self._tasks:  # there is nothing to wait for
                self.outbox.hurry()

    async def _play(self, order: Order, requests: list[int]) -> list[Episode]:
        play, seeds = self._equipment.episodes.play, order.generate.seeds
        plays = [play(order, seeds[request], functools.partial(self._turn, request)) for request in requests]
        tasks = [asyncio.create_task(each) for each in plays] if len(plays) > 1 else []
        try:
            episodes = await asyncio.gather(*tasks) if tasks else [await plays[0]]
        except EngineFault as fault:
            self._faulty_rows.add(order.generate.row)
            if len(self._faulty_rows) >= FAULTY_GROUPS_IN_A_ROW:
                raise
            await self._equipment.engine.probe()
            for request in requests:
                self.outbox.add(Faulted(request, str(fault)))
            return []
        finally:
            for task in tasks:
                task.cancel()
        self._faulty_rows.clear()
        return episodes

    async def _turn(self, request: int, wanted: Request) -> Response:
        if request in self._out_of_slot:
            self.outbox.add(Resumed(request))
        async with self._slots:
            response = await self._equipment.sampler.sample(wanted, self._progressed)
        self._out_of_slot.add(request)
        self.outbox.add(Generated(request))
        return response

    def _progressed(self) -> None:
        self.outbox.add(Progressed())

    async def _score(self, order: Order, requests: list[int], episodes: list[Episode]) -> None:
        attempts = [
            Attempt(e.completion, (r := e.response).finish_reason, r.oldest, e.prompt_ids, r.ids, r.tensors)
            for e in episodes
        ]
        began = time.monotonic()
        await self._equipment.scorer.score(RewardCall(order.row, order.source, attempts), [e.tally for e in episodes])
        for request, episode in zip(requests, episodes, strict=True):
            self._report(order, request, episode, time.monotonic() - began)

    def _report(self, order: Order, request: int, episode: Episode, reward_seconds: float) -> None:
        work, response, tally, config = order.generate, episode.response, episode.tally, self._equipment.config
        masked = config.mask_truncated and response.finish_reason == "length"
        loss_mask = response.versions >= (2**31 - 1 if masked else 0)
        sample = Sample(
            group_id=work.group_id,
            prompt_ids=episode.prompt_ids,
            response_ids=response.ids,
            logprobs=response.logprobs,
            renormalized_logprobs=response.renormalized,
            versions=response.versions,
            loss_mask=loss_mask,
            tensors=response.tensors,
            text=response.text,
            finish_reason=response.finish_reason,
            seed=work.seeds[request],
            reward=tally.reward,
            scores=tally.scores,
        )
        encoded = b"" if work.evaluation else wire.encode(sample)
        if encoded:
            self.outbox.payloads.append(Payload(work.group_id, request, Raw(encoded)))
        text, ends = response.text, EXCERPT_CHARACTERS
        excerpt = text if len(text) <= 2 * ends else f"{text[:ends]} [...] {text[-ends:]}"
        lengths = len(loss_mask), loss_mask.tobytes().count(1)
        figures = *lengths, response.oldest, excerpt, len(encoded), reward_seconds
        self.outbox.add(Scored(request, tally.reward, tally.scores, response.finish_reason, *figures))
