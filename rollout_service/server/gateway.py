"""What the routes do, apart from HTTP itself. It also knows what the trainer has been told."""

import asyncio
import time
from collections import OrderedDict
from typing import Protocol

from msgspec.structs import replace

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.core.sharding import check_divisible
from rollout_service.core.snapshot import Activity, Snapshot
from rollout_service.core.stats import ShownGroup
from rollout_service.errors import InvalidRequest, PromptsExhausted, RolloutError, ServiceUnavailable, shorten
from rollout_service.protocol import AddEngine, Call, DrainEngine, Leave, Page, PageQuery
from rollout_service.records import Status
from rollout_service.server.timeline import Stopwatch, Timeline

CALL_WAIT_SECONDS = 2
REMEMBERED_CALLS = 1024


class Backend(Protocol):
    async def snapshot(self) -> Snapshot: ...
    async def page(self, query: PageQuery) -> bytes | None: ...
    def row(self, prompt_id: str) -> bytes | None: ...
    async def shown_groups(self) -> list[ShownGroup]: ...
    async def call(self, call: Call) -> object: ...


class StillRunning(Exception):
    pass


class Gateway:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.backend: Backend | None = None
        self.latest: Snapshot | None = None
        self.failure: RolloutError | None = None
        self.restarting = False
        self._calls: OrderedDict[str, asyncio.Task[object]] = OrderedDict()
        self.trainer_seen_at: float | None = None
        self.longest_trainer_step = 0.0
        self.trainer_knows_the_end = self.trainer_left = False
        self.timeline = Timeline()
        self.trainer_wait = Stopwatch()

    @property
    def activity(self) -> Activity:
        return "failed" if self.failure else self.latest.activity if self.latest else "starting"

    def observe(self, snapshot: Snapshot) -> None:
        self.latest = snapshot
        self.timeline.add(snapshot, bool(self.trainer_wait.inside))
        if snapshot.activity == "failed" and snapshot.problem:
            self.failure = self.failure or snapshot.problem.exception()

    async def refresh(self) -> Snapshot | None:
        """Falls back on the last snapshot, so that health and metrics always answer."""
        try:
            async with asyncio.timeout(2):
                await self._snapshot()
        except (RolloutError, TimeoutError):
            pass
        return self.latest

    async def status(self) -> Status:
        snapshot = await self._snapshot()
        if self.failure and not snapshot.status.groups["issued"]:
            raise self._told(self.failure)
        if snapshot.activity == "starting" and not snapshot.status.groups["issued"]:
            raise ServiceUnavailable(f"The service is starting. Awaited: {snapshot.awaited}.")
        return snapshot.status

    async def page(self, query: PageQuery) -> bytes:
        if query.rank >= query.world_size:
            raise InvalidRequest(f"rank {query.rank} is not below world_size {query.world_size}.")
        check_divisible(self.config.batch.groups, self.config.batch.group_size, query.world_size)
        if not self.trainer_knows_the_end:  # one that keeps asking must not keep the service up
            self._trainer_called()
        with self.trainer_wait.running():
            return await self._page(query)

    def row(self, prompt_id: str) -> bytes:
        if not (row := self._backend().row(prompt_id)):
            raise InvalidRequest(f"There is no prompt {shorten(prompt_id, 80)!r}.")
        return row

    async def shown_groups(self) -> list[ShownGroup]:
        return await self.backend.shown_groups() if self.backend else []

    async def _page(self, query: PageQuery) -> bytes:
        if page := await self._backend().page(query):
            return page
        snapshot = await self._snapshot()
        if not (error := self._dead_end(snapshot, query.step)):
            return wire.encode(self._waiting(snapshot, query.step))
        if page := await self._backend().page(replace(query, wait=0)):  # it may have come just before the end
            return page
        raise error

    async def call(self, call: Call) -> object:
        """Raises `StillRunning` after a short wait. The client then repeats the call, to wait on."""
        if not isinstance(call, AddEngine | DrainEngine):
            self._trainer_called()
        if isinstance(call, Leave):
            self.trainer_left = True
            return None
        if call.id not in self._calls:
            self._calls[call.id] = asyncio.create_task(self._backend().call(call))
            if len(self._calls) > REMEMBERED_CALLS:
                self._calls.popitem(last=False)
        await asyncio.wait([task := self._calls[call.id]], timeout=CALL_WAIT_SECONDS)
        if not task.done():
            raise StillRunning
        if isinstance(task.exception(), ServiceUnavailable):
            self._calls.pop(call.id, None)  # the next assembler has not heard of it
        return task.result()

    def _backend(self) -> Backend:
        if not self.backend:
            raise (
                self._told(self.failure)
                if self.failure
                else ServiceUnavailable("The service is starting, or stopping.")
            )
        return self.backend

    async def _snapshot(self) -> Snapshot:
        self.observe(snapshot := await self._backend().snapshot())
        return snapshot

    def _dead_end(self, snapshot: Snapshot, step: int) -> RolloutError | None:
        if self.failure:
            return self._told(self.failure)
        if snapshot.activity == "finished":
            ended = f"The run has ended: its last batch was step {snapshot.filling - 1}, so there is no step {step}."
            return self._told(PromptsExhausted(f"{ended} To go on, raise `epochs`."))
        if snapshot.problem and step <= snapshot.last_weighed_step:
            return snapshot.problem.exception()
        return None

    def _waiting(self, snapshot: Snapshot, step: int) -> Page:
        status = snapshot.status
        batch = self.config.batch
        patience = self.config.budget.stall_seconds
        if snapshot.activity == "paused":
            cause = "resume(): the trainer has paused generation"
        elif step > snapshot.last_weighed_step:
            cause = (
                f"newer weights. With batch.max_staleness = {batch.max_staleness} it needs version "
                f"{step - (batch.max_staleness or 0)}, and the current one is {status.version}: call update_weights, "
                "or set batch.max_staleness to null if no weights will come"
            )
        elif step > snapshot.last_queued_step:
            holds = snapshot.last_queued_step - status.next_step + 1
            cause = (
                f"an acknowledgement. The queue holds {holds} batches from step {status.next_step} on: "
                f"call ack({step - holds}) or update_weights, or raise batch.max_queued"
                + "_bytes"
                * (holds < batch.queue_limit)
            )
        else:
            filled = f"batch {snapshot.filling} has {snapshot.placed} of {batch.groups} groups"
            return Page(snapshot.lineage, waiting_for=f"{snapshot.awaited} ({filled})")
        return Page(snapshot.lineage, waiting_for=cause, patience=patience)

    def _told(self, error: RolloutError) -> RolloutError:
        self.trainer_knows_the_end = True
        return error.with_traceback(None)

    def _trainer_called(self) -> None:
        now = time.monotonic()
        self.longest_trainer_step = max(self.longest_trainer_step, now - (self.trainer_seen_at or now))
        self.trainer_seen_at = now
