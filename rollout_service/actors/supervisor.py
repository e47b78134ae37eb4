"""Keeps the queue and the assembler alive, as a pair.

If either is lost, both are replaced and take up the journal, just as a resumed run does. Engines keep running.
"""

import asyncio
import dataclasses
import logging

import ray

from rollout_service import clock
from rollout_service.actors import cluster
from rollout_service.actors.assembler import Assembler
from rollout_service.actors.calls import Actor, ActorLost, kill, result_of, result_while_alive
from rollout_service.actors.pools import TeacherPool, WorkerPool
from rollout_service.actors.queue import Queue
from rollout_service.actors.roster import Roster
from rollout_service.actors.run_spec import RunSpec
from rollout_service.core.report.snapshot import Snapshot
from rollout_service.core.sets import set_named
from rollout_service.errors import ClientSuperseded, InvalidRequest, RolloutError, RolloutStalled
from rollout_service.prompts.added import AddedRows
from rollout_service.prompts.table import Table
from rollout_service.prompts.uploads import RowUploads
from rollout_service.protocol import AddEngine, AddRows, Call, DrainEngine, PageQuery
from rollout_service.weights.receive.adapter_store import AdapterStore

MAX_RESTARTS_IN_A_ROW = 10
JOURNAL_SECONDS = 120  # for a write, which a snapshot waits for
STOP_SECONDS = 15  # for the history, when a run is stopped. Launchers commonly kill after 30
_RESUME = "Running again on the same run_dir resumes."
_log = logging.getLogger(__name__)


class Supervisor:
    """Runs the queue and the assembler, and passes calls to them. While they restart, calls raise `ActorLost`."""

    def __init__(self, spec: RunSpec, tables: dict[str | None, Table], teachers: TeacherPool, roster: Roster) -> None:
        self._spec = spec
        self._teachers = teachers.actors
        self._prompts = dataclasses.replace(tables[None], added=AddedRows(spec.run_dir))
        self._tables = ray.put(tables | {None: self._prompts})
        self.uploads = RowUploads(self._prompts)
        self.adapters = AdapterStore(spec.run_dir)
        self._roster = roster
        self._pool = WorkerPool(spec, roster)
        self._adding = asyncio.Lock()
        self._queue: Actor | None = None
        self._assembler: Actor | None = None
        self._ready = False
        self._began = False  # whether any pair has been ready
        self._restarts = 0
        self._lost_at: float | None = None  # while no pair has been ready since

    async def check(self) -> Snapshot | None:
        """Starts the queue and the assembler if need be. Returns a snapshot, or None if either has just been lost."""
        try:
            if not self._ready:
                await self._start()
            pair = [self._alive(self._queue), self._alive(self._assembler)]
            async with clock.timeout(JOURNAL_SECONDS):
                snapshot = await result_while_alive(self._look(), pair, self._spec.config.silence_seconds)
        except (ActorLost, TimeoutError) as error:
            self._replace(str(error) or "an actor stopped answering")
            return None
        await self._pool.dismiss(index for index, engine in enumerate(snapshot.engines) if engine.state == "drained")
        if snapshot.rates.acceptance is not None or snapshot.activity not in ("starting", "generating"):
            self._restarts = 0  # this pair has got somewhere
        return snapshot

    async def snapshot(self) -> Snapshot:
        snapshot: Snapshot = await result_of(self._alive(self._assembler).snapshot.remote())
        return snapshot

    async def page(self, query: PageQuery) -> bytes | None:
        page: bytes | None = await result_of(self._alive(self._queue).page.remote(query))
        return page

    async def row(self, prompt_id: str) -> bytes | None:
        """Returns a prompt's row. The assembler is asked for added rows, since only the actors follow the ledger."""
        if (row := self._prompts.row_named(prompt_id)) is not None:
            return self._prompts.row(row)
        added: bytes | None = await result_of(self._alive(self._assembler).row.remote(prompt_id))
        return added

    async def call(self, call: Call) -> object:
        if isinstance(call, AddEngine):
            return await self._add_engine(call)
        if isinstance(call, AddRows):
            return await self._add_rows(call)
        result = await result_of(self._alive(self._assembler).call.remote(call))
        if isinstance(call, DrainEngine):
            self._roster.drain(call.engine)  # for later starts. Its worker stays until it is dismissed
            await self.snapshot()  # which waits for the journal
        return result

    async def complete_history(self) -> Snapshot | None:
        """Has the queue write the rest of the history, and returns the last snapshot. Call it before `stop`."""
        snapshot = None
        try:
            async with asyncio.timeout(STOP_SECONDS) as limit:
                snapshot = await self.snapshot()
                if snapshot.activity == "finished":  # nobody will resume it
                    limit.reschedule(asyncio.get_running_loop().time() + self._spec.config.update_seconds)
                await result_of(self._alive(self._queue).close.remote())
        except (RolloutError, TimeoutError) as error:
            if self._spec.config.history:
                cause = str(error) or "it took too long"
                _log.warning("The history may lack the last steps until the run is started again: %s", cause)
        return snapshot

    def stop(self) -> None:
        self._kill_pair()
        self._pool.stop()

    async def _add_engine(self, call: AddEngine) -> int:
        """Starts one more engine, and returns its number. It survives the loss of the assembler meanwhile."""
        async with self._adding:  # so that the assembler hears of them in order
            assembler = self._alive(self._assembler)
            index = self._pool.add(call.url, call.id)
            await result_of(assembler.add_engine.remote(index, self._pool.actors[index]))
        await self.snapshot()  # which waits for the journal
        return index

    async def _add_rows(self, call: AddRows) -> object:
        """Checks and stores uploaded rows, and adds them. The upload stays for a retry unless the answer is final."""
        self._alive(self._assembler)  # or the rows would be stored for nothing
        try:
            block = await asyncio.to_thread(self.uploads.store, call, set_named(call.name, self._spec.config))
            added = await result_of(self._alive(self._assembler).call.remote(call, block))
        except (InvalidRequest, ClientSuperseded):
            self.uploads.discard(call.upload)
            raise
        self.uploads.discard(call.upload)
        return added

    async def _look(self) -> Snapshot:
        await result_of(self._alive(self._queue).check_journal.remote())
        return await self.snapshot()

    async def _start(self) -> None:
        """Starts the queue and the assembler. A first start may wait for a node; a restart's tries share a timeout."""
        config = self._spec.config
        limit = config.update_seconds if self._began else max(config.engine.start_seconds, JOURNAL_SECONDS)
        began = clock.now() if self._lost_at is None else self._lost_at
        try:
            async with clock.timeout(began + limit - clock.now()):
                if self._began and await asyncio.to_thread(cluster.own_node_is_dead):
                    raise RolloutStalled(f"Ray has lost the service's node: its raylet froze or died. {_RESUME}")
                await result_of(self._start_pair().start.remote(keep_pause=self._began))
        except TimeoutError:
            raise RolloutStalled(
                f"Ray did not start the assembler and the queue within {limit:g} s. Its raylet may have frozen, or "
                f"the machine is overloaded. {_RESUME}"
            ) from None
        self._ready = True
        self._began = True
        self._lost_at = None

    def _start_pair(self) -> Actor:
        """Creates the queue and the assembler on the service's node, and returns the assembler."""
        here = cluster.beside_the_service()
        self._queue = cluster.remote(Queue, scheduling_strategy=here)(self._spec, self._tables)
        new_assembler = cluster.remote(Assembler, scheduling_strategy=here)
        self._assembler = new_assembler(
            self._spec, tables=self._tables, queue=self._queue, workers=self._pool.staying, teachers=self._teachers
        )
        return self._assembler

    def _alive(self, actor: Actor | None) -> Actor:
        if not self._ready or not actor:
            raise ActorLost("The assembler and the queue are starting.")
        return actor

    def _replace(self, cause: str) -> None:
        if self._ready:
            self._lost_at = clock.now()
        self._kill_pair()
        self._restarts += 1
        if self._restarts > MAX_RESTARTS_IN_A_ROW:
            raise RolloutError(f"The assembler or the queue was lost {self._restarts} times in a row: {cause}.")
        _log.warning("Restarting the assembler and the queue from the journal: %s.", cause)

    def _kill_pair(self) -> None:
        self._ready = False
        for actor in filter(None, (self._assembler, self._queue)):
            kill(actor)
