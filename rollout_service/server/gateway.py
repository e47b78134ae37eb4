"""The logic behind the HTTP routes, and the record of what the trainer has been told."""

import asyncio
import contextlib
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from rollout_service import clock, wire
from rollout_service.config.schema import Config
from rollout_service.core.report.snapshot import Activity, Snapshot
from rollout_service.errors import InvalidRequest, PromptsExhausted, RolloutError, ServiceUnavailable
from rollout_service.journal.shards import check_divisible
from rollout_service.protocol import REMEMBERED_CALLS, AddRows, Call, Leave, OperatorCall, Page, PageQuery, Steer
from rollout_service.records import Status
from rollout_service.server.timeline import Stopwatch, Timeline

if TYPE_CHECKING:  # commands that only show a run need no Ray
    from rollout_service.actors.supervisor import Supervisor

T = TypeVar("T")
CALL_WAIT_SECONDS = 2
SILENT_SECONDS = 3  # without an answer, after which clients are told so and ask again
SILENCE = "The assembler or the queue is slow to answer."
REFRESH_TIMEOUT_SECONDS = 2


class StillRunning(Exception):
    """Raised for a call that has not finished yet. The call goes on, and the client asks again."""


class Gateway:
    """Passes the routes' requests to the actors, and answers for them before they start and after they fail."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._supervisor: Supervisor | None = None
        self.latest: Snapshot | None = None
        self.observed_at = 0.0  # when that was taken, since the epoch
        self.failure: RolloutError | None = None  # the first error that ended the run
        self.restarting = False  # whether the assembler and the queue are being replaced
        self.stopped = False
        self._checking_since = math.inf
        self._answered_at: dict[str, float] = {}  # by actor
        self._calls: OrderedDict[str, tuple[Call, asyncio.Task[object]]] = OrderedDict()  # by id, oldest first
        self.timeline = Timeline()
        self.trainer_wait = Stopwatch()
        # These decide how long the service stays up after the run's end.
        self._trainer_seen_at: float | None = None
        self._longest_trainer_step = 0.0  # in seconds between two of its calls
        self._trainer_knows_the_end = False
        self._trainer_left = False

    @property
    def activity(self) -> Activity:
        if self.failure:
            return "failed"
        return self.latest.activity if self.latest else "starting"

    @property
    def silent(self) -> bool:
        """Whether the assembler or the queue is overdue with an answer. The supervisor may yet replace them."""
        return clock.now() - self._checking_since > SILENT_SECONDS

    @property
    def trainer_expected_by(self) -> float:
        """The time of the trainer's last call, plus twice its longest step if it has a failure to hear of."""
        last_seen = self._trainer_seen_at or 0
        if self.failure and not self._trainer_knows_the_end and self.config.http.linger_seconds:
            return last_seen + 2 * self._longest_trainer_step
        return last_seen

    def is_over(self, snapshot: Snapshot) -> bool:
        """Returns whether the run has finished, and the trainer has taken every batch or has left."""
        return snapshot.activity == "finished" and (not snapshot.status.ready_batches or self._trainer_left)

    def route_to(self, supervisor: "Supervisor | None") -> None:
        """Passes requests to this supervisor's actors from now on, or with None, to none."""
        self._supervisor = supervisor

    def fail(self, error: RolloutError | None) -> None:
        """Keeps the first error that ends the run."""
        self.failure = self.failure or error

    async def check(self, supervisor: "Supervisor") -> Snapshot | None:
        """Has the supervisor check the actors. Returns their snapshot, or None while they are restarted."""
        self._checking_since = clock.now()
        try:
            snapshot = await supervisor.check()
        except RolloutError as error:
            self._supervisor = None
            self.fail(error)
            raise
        finally:
            self._checking_since = math.inf
        self.restarting = snapshot is None
        if snapshot:
            self.observe(snapshot)
        return snapshot

    async def stop(self, supervisor: "Supervisor") -> None:
        """Has the supervisor complete the history, and keeps the last snapshot."""
        if snapshot := await supervisor.complete_history():
            self.observe(snapshot)
        self.stopped = True

    def observe(self, snapshot: Snapshot) -> None:
        """Stores the newest snapshot, and any failure that it reports."""
        if self.activity == "finished" and snapshot.activity not in ("finished", "failed"):  # it has been steered
            self._trainer_knows_the_end = False
            self._trainer_left = False
        self.latest = snapshot
        self.observed_at = time.time()
        self.timeline.add(snapshot, trainer_waits=self.trainer_wait.is_running)
        if snapshot.activity == "failed" and snapshot.problem:
            self.fail(snapshot.problem.exception())

    async def refresh(self) -> None:
        """Asks for a new snapshot. If none comes the last one stays, so that health and metrics always answer."""
        with contextlib.suppress(RolloutError, TimeoutError):
            async with asyncio.timeout(REFRESH_TIMEOUT_SECONDS):
                await self._snapshot()

    async def status(self) -> Status:
        """Returns the run's status. It raises until the run has begun, so a client waits, or learns why it failed."""
        snapshot = await self._snapshot()
        if not snapshot.status.groups["issued"]:
            if self.failure:
                raise self._told(self.failure)
            if snapshot.activity == "starting":
                raise ServiceUnavailable(f"The service is starting. Awaited: {snapshot.awaited}.")
        return snapshot.status

    async def page(self, query: PageQuery) -> bytes:
        """Returns an encoded `Page` with the batch's next groups, or what they wait for.

        Raises if they never will come.
        """
        if query.rank >= query.world_size:
            raise InvalidRequest(f"rank {query.rank} is not below world_size {query.world_size}.")
        batch = self.config.batch
        check_divisible(batch.groups, batch.group_size, query.world_size, keep_groups=query.keep_groups)
        if not self._trainer_knows_the_end:  # one that keeps asking must not keep the service up
            self._trainer_called()
        with self.trainer_wait.running():
            return await self._page(query)

    async def call(self, call: Call) -> object:
        """Runs a client's call once for each id, and returns its result.

        If that takes more than a short wait, it raises `StillRunning`, and the client repeats the call to wait on.
        """
        if not isinstance(call, OperatorCall):
            self._trainer_called()
        if isinstance(call, Leave):
            self._trainer_left = True
            return None
        if call.id not in self._calls:
            self._calls[call.id] = call, asyncio.create_task(self.supervisor().call(call))
            if len(self._calls) > REMEMBERED_CALLS:
                self._calls.popitem(last=False)
        first, task = self._calls[call.id]
        if call != first:
            raise InvalidRequest(f"The id {call.id!r} is that of another call. Give each call an id of its own.")
        await asyncio.wait([task], timeout=CALL_WAIT_SECONDS)
        if not task.done():
            raise StillRunning
        if isinstance(task.exception(), ServiceUnavailable):
            self._calls.pop(call.id, None)  # the next assembler has not heard of it
        if isinstance(call, Steer | AddRows):
            await self.refresh()  # a service that lingers must learn that the run goes on
        return task.result()

    async def _page(self, query: PageQuery) -> bytes:
        if page := await self._ask_queue(query):
            return page
        snapshot = await self._snapshot()
        error = self._why_never(snapshot, query.step)
        if not error:
            return wire.encode(self._waiting(snapshot, query.step))
        if page := await self._ask_queue(replace(query, wait=0)):  # it may have come just before the end
            return page
        raise error

    def supervisor(self) -> "Supervisor":
        """Returns the supervisor of the running actors, or raises the reason why there are none."""
        if self._supervisor:
            return self._supervisor
        if self.failure:
            raise self._told(self.failure)
        raise ServiceUnavailable("The service is starting, or stopping.")

    async def _snapshot(self) -> Snapshot:
        snapshot = await self._unless_silent("assembler", self.supervisor().snapshot())
        self.observe(snapshot)
        return snapshot

    async def _ask_queue(self, query: PageQuery) -> bytes | None:
        return await self._unless_silent("queue", self.supervisor().page(query), query.wait)

    async def _unless_silent(self, actor: str, question: Awaitable[T], wait: float = 0) -> T:
        """Awaits an actor's answer, and raises `ServiceUnavailable` if the actor has gone silent.

        A client that heard nothing would take the whole service for gone. An actor that answers others is only busy.
        """
        asked_at = clock.now()
        answer = asyncio.ensure_future(question)
        try:
            while not (await asyncio.wait([answer], timeout=1))[0]:
                is_overdue = clock.now() - max(asked_at + wait, self._answered_at.get(actor, 0)) > SILENT_SECONDS
                if is_overdue and (self.silent or not self._supervisor):
                    raise ServiceUnavailable(SILENCE)
            self._answered_at[actor] = clock.now()
            return answer.result()
        finally:
            answer.cancel()

    def _why_never(self, snapshot: Snapshot, step: int) -> RolloutError | None:
        """Returns the error that means this step's batch will never come, or None if it may still come."""
        if self.failure:
            return self._told(self.failure)
        if snapshot.activity == "finished":
            ended = f"The run has ended: its last batch was step {snapshot.filling - 1}, so there is no step {step}."
            return self._told(
                PromptsExhausted(f"{ended} To go on, raise `epochs`, or add rows to each set that has none left.")
            )
        if snapshot.problem and step <= snapshot.last_step_by_staleness:
            return snapshot.problem.exception()
        return None

    def _waiting(self, snapshot: Snapshot, step: int) -> Page:
        """Returns an empty page that says what is awaited. A wait that only the trainer can end gets a timeout."""
        if cause := self._awaited_from_trainer(snapshot, step):
            return Page(snapshot.lineage, waiting_for=cause, timeout=self.config.budget.stall_seconds)
        filled = f"batch {snapshot.filling} has {snapshot.placed} of {self.config.batch.groups} groups"
        return Page(snapshot.lineage, waiting_for=f"{snapshot.awaited} ({filled})")

    def _awaited_from_trainer(self, snapshot: Snapshot, step: int) -> str | None:
        status = snapshot.status
        batch = self.config.batch
        if snapshot.activity == "paused":
            return "resume(): the trainer has paused generation"
        if step > snapshot.last_step_by_staleness:
            return (
                f"newer weights. With batch.max_staleness = {batch.max_staleness} it needs version "
                f"{step - (batch.max_staleness or 0)}, and the current one is {status.version}: call update_weights, "
                "or set batch.max_staleness to null if no weights will come"
            )
        if step > snapshot.last_step_by_queue:
            capacity = snapshot.last_step_by_queue - status.next_step + 1
            limit = "batch.max_queued_bytes" if capacity < batch.queue_limit else "batch.max_queued"
            return (
                f"an acknowledgement. The queue holds {capacity} batches from step {status.next_step} on: "
                f"call ack({step - capacity}) or update_weights, or raise {limit}"
            )
        return None

    def _told(self, error: RolloutError) -> RolloutError:
        """Notes that the trainer is about to get the error that ends the run."""
        self._trainer_knows_the_end = True
        return error.with_traceback(None)  # one error is raised many times, and its traceback would grow with each

    def _trainer_called(self) -> None:
        now = time.monotonic()
        if self._trainer_seen_at is not None:
            self._longest_trainer_step = max(self._longest_trainer_step, now - self._trainer_seen_at)
        self._trainer_seen_at = now
