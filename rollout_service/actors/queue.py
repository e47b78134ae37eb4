"""The trainer queue actor: holds samples until their group is settled, writes the journal, and serves batches."""

import asyncio
import contextlib

from msgspec import Raw, Struct

from rollout_service import wire
from rollout_service.actors.plan import Plan
from rollout_service.core.commands import Assemble
from rollout_service.core.ledger import AnyEntry
from rollout_service.episodes.outbox import Payload
from rollout_service.journal.pages import page_of
from rollout_service.journal.store import Commit, Store
from rollout_service.protocol import PageQuery
from rollout_service.wire import StoredGroup


class Assembly(Struct, array_like=True):
    """A group, less the samples that the queue has."""

    order: Assemble
    prompt_id: str
    source: str
    epoch: int
    row: bytes


class Queue:
    def __init__(self, plan: Plan) -> None:
        plan.enter_process()
        self._plan = plan
        self._staged: dict[int, dict[int, Raw]] = {}  # by group and request
        self._changed = asyncio.Event()

    async def open(self) -> bytes:
        """Returns the ledger."""
        plan = self._plan
        self._store = await asyncio.to_thread(Store, plan.run_dir, plan.identity, plan.config.start_step)
        return wire.encode(self._store.ledger)

    async def ping(self) -> None:
        pass

    async def store(self, payloads: bytes) -> None:
        for payload in wire.decode(payloads, list[Payload]):
            if not self._is_closed(payload.group_id):
                self._staged.setdefault(payload.group_id, {})[payload.request] = payload.sample.copy()

    async def group(self, assembly: bytes) -> bytes | None:
        """A complete group, for users' filters. None if it has been discarded meanwhile."""
        wanted = wire.decode(assembly, Assembly)
        return wire.encode(self._assemble(wanted)) if wanted.order.group_id in self._staged else None

    async def commit(self, changes: bytes) -> None:
        """The assembler makes one such call at a time."""
        entries, assemblies = wire.decode(changes, tuple[list[AnyEntry], list[Assembly]])
        commit = Commit(entries, [self._assemble(assembly) for assembly in assemblies])
        await asyncio.to_thread(self._store.write, commit)
        self._store.apply(commit)
        for group_id in [group_id for group_id in self._staged if self._is_closed(group_id)]:
            del self._staged[group_id]
        self._changed.set()
        self._changed = asyncio.Event()

    async def page(self, query: PageQuery) -> bytes | None:
        page = page_of(self._store, query)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(query.wait):
                while not page:
                    await self._changed.wait()
                    page = page_of(self._store, query)
        return wire.encode(page) if page else None

    def _is_closed(self, group_id: int) -> bool:
        return group_id < self._store.ledger.issued and group_id not in self._store.ledger.open

    def _assemble(self, assembly: Assembly) -> StoredGroup:
        order = assembly.order
        samples = [self._staged[order.group_id][request] for request in order.requests]
        prompt = (assembly.prompt_id, assembly.source, assembly.epoch, assembly.row)
        return StoredGroup(order.group_id, *prompt, samples, order.advantages, order.rejected_for)
