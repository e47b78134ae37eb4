"""Runs a worker's samples: an engine slot while they generate, then their reward, then a report."""

import asyncio
from collections.abc import Callable

import numpy as np
from msgspec import Raw, Struct

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.core.messages import (
    Abort,
    Faulted,
    Generate,
    Generated,
    Progressed,
    RowFailed,
    SampleEvent,
    Scored,
)
from rollout_service.engines.api import EngineFault, Refusal
from rollout_service.engines.engine import Engine
from rollout_service.engines.sampling import Request, Response, Sampler
from rollout_service.records import Ids, Sample
from rollout_service.rewards.jobs import RewardCall
from rollout_service.rewards.sandbox import CallFailed
from rollout_service.rewards.scorer import Scorer

FAULTY_GROUPS_IN_A_ROW = 4  # one may be a bad row; this many is a bad engine


class Order(Struct, array_like=True, tag=2):
    generate: Generate
    prompt_ids: Ids
    row: bytes


class Payload(Struct, array_like=True):
    group_id: int
    request: int
    sample: Raw


class Runner:
    def __init__(
        self,
        config: Config,
        engine: Engine,
        sampler: Sampler,
        scorer: Scorer,
        slots: int,
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._config, self._engine, self._sampler, self._scorer = config, engine, sampler, scorer
        self._slots, self._on_fault = asyncio.Semaphore(slots), on_fault
        self._sampling = {None: config.sampling} | {
            entry.label: config.sampling.model_copy(update={"temperature": entry.temperature})
            for entry in config.evaluations
            if entry.temperature is not None
        }
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._faulty_rows: set[int] = set()
        self._events: list[SampleEvent] = []
        self._payloads: list[Payload] = []
        self.has_news = asyncio.Event()

    def handle(self, messages: list[Order | Abort]) -> None:
        for message in messages:
            if isinstance(message, Order):
                for request, seed in message.generate.seeds.items():
                    self._tasks[request] = asyncio.create_task(self._run(message, request, seed))
            elif task := self._tasks.pop(message.request, None):
                task.cancel()

    def take_news(self) -> tuple[list[SampleEvent], list[Payload]]:
        news, self._events, self._payloads = (self._events, self._payloads), [], []
        self.has_news.clear()
        return news

    def stop(self) -> None:
        self.handle([Abort(request) for request in self._tasks])
        self.has_news.set()

    def _report(self, event: SampleEvent) -> None:
        self._events.append(event)
        self.has_news.set()

    async def _run(self, order: Order, request: int, seed: int) -> None:
        try:
            if response := await self._generate(order, request, seed):
                await self._score(order, request, seed, response)
        except Refusal as refusal:
            self._report(RowFailed(request, "refused", f"the engine refused it: {refusal}"))
        except CallFailed as failure:
            self._report(RowFailed(request, "reward", str(failure)))
        except Exception as fault:
            self._on_fault(fault)
        finally:
            self._tasks.pop(request, None)

    async def _generate(self, order: Order, request: int, seed: int) -> Response | None:
        work = order.generate
        sampling = self._sampling.get(work.evaluation, self._config.sampling)
        async with self._slots:
            try:
                wanted = Request(order.prompt_ids, sampling, seed, work.lineage, work.least_version)
                response = await self._sampler.sample(wanted, lambda: self._report(Progressed()))
            except EngineFault as fault:
                self._faulty_rows.add(work.row)
                if len(self._faulty_rows) >= FAULTY_GROUPS_IN_A_ROW:
                    raise
                await self._engine.probe()
                self._report(Faulted(request, str(fault)))
                return None
        self._faulty_rows.clear()
        self._report(Generated(request))
        return response

    async def _score(self, order: Order, request: int, seed: int, response: Response) -> None:
        finish, size, group_id = response.finish_reason, len(response.ids), order.generate.group_id
        reward, scores = await self._scorer.score(RewardCall(response.text, order.row, response.ids, finish))
        trained_on = finish == "stop" or not self._config.mask_truncated
        if order.generate.evaluation is None:
            sample = Sample(
                group_id=group_id,
                prompt_ids=order.prompt_ids,
                response_ids=response.ids,
                logprobs=response.logprobs,
                renormalized_logprobs=response.renormalized,
                versions=response.versions,
                loss_mask=np.full(size, trained_on),
                text=response.text,
                finish_reason=finish,
                seed=seed,
                reward=reward,
                scores=scores,
            )
            self._payloads.append(Payload(group_id, request, Raw(wire.encode(sample))))
        oldest = int(response.versions.min())
        self._report(Scored(request, reward, scores, finish, size, size * trained_on, oldest, response.text[-60:]))
