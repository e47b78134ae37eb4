"""The queue and the assembler, kept alive as a pair.

If either is lost, both are replaced and take up the journal, just as a resumed run does. Engines keep running.
"""

import asyncio
import logging
from typing import Any

import ray

from rollout_service.actors import cluster
from rollout_service.actors.calls import ActorLost, result_of
from rollout_service.actors.plan import Plan
from rollout_service.core.snapshot import Snapshot
from rollout_service.errors import RolloutError
from rollout_service.prompts.table import Table
from rollout_service.protocol import Call, PageQuery

MAX_RESTARTS_IN_A_ROW = 10
SILENCE_SECONDS = 120
_log = logging.getLogger(__name__)


class Pipeline:
    def __init__(self, plan: Plan, tables: dict[str | None, Table]) -> None:
        self._plan, self._tables = plan, ray.put(tables)
        self._workers = cluster.start_workers(plan)
        self._queue: Any = None
        self._assembler: Any = None
        self._ready = self._began = False
        self._restarts = 0

    async def check(self) -> Snapshot | None:
        """Starts the pair if need be. None if it has just been lost."""
        try:
            if not self._ready:
                self._queue, self._assembler = cluster.start_pipeline(self._plan, self._tables, self._workers)
                async with asyncio.timeout(max(self._plan.config.engine.start_seconds, SILENCE_SECONDS)):
                    await result_of(self._assembler.start.remote(self._began))
                self._ready = self._began = True
            async with asyncio.timeout(SILENCE_SECONDS):
                await result_of(self._queue.ping.remote())
                snapshot = await self.snapshot()
        except (ActorLost, TimeoutError) as error:
            self._replace(str(error) or "an actor stopped answering")
            return None
        if snapshot.acceptance_rate is not None or snapshot.activity not in ("starting", "generating"):
            self._restarts = 0
        return snapshot

    async def snapshot(self) -> Snapshot:
        snapshot: Snapshot = await result_of(self._alive(self._assembler).snapshot.remote())
        return snapshot

    async def page(self, query: PageQuery) -> bytes | None:
        page: bytes | None = await result_of(self._alive(self._queue).page.remote(query))
        return page

    async def call(self, call: Call) -> object:
        return await result_of(self._alive(self._assembler).call.remote(call))

    def stop(self) -> None:
        self._kill_pair()
        ray.wait([worker.stop.remote() for worker in self._workers], num_returns=len(self._workers), timeout=5)
        for worker in self._workers:
            ray.kill(worker)

    def _alive(self, actor: Any) -> Any:
        if not self._ready:
            raise ActorLost("The assembler and the queue are starting.")
        return actor

    def _replace(self, cause: str) -> None:
        self._kill_pair()
        self._restarts += 1
        if self._restarts > MAX_RESTARTS_IN_A_ROW:
            raise RolloutError(f"The assembler or the queue was lost {self._restarts} times in a row: {cause}.")
        _log.warning("Restarting the assembler and the queue from the journal: %s.", cause)

    def _kill_pair(self) -> None:
        self._ready = False
        for actor in filter(None, (self._assembler, self._queue)):
            ray.kill(actor)
