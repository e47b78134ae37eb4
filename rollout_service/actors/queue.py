"""The trainer queue actor: holds samples until their group is settled, writes the journal, and serves batches."""

import asyncio
import contextlib

from msgspec import Raw, Struct

from rollout_service import wire
from rollout_service.actors.run_spec import RunSpec
from rollout_service.core.commands import Assemble
from rollout_service.core.ledger import AnyEntry
from rollout_service.journal.pages import Pages
from rollout_service.journal.store import Commit, Store
from rollout_service.prompts.table import Table
from rollout_service.protocol import PageQuery
from rollout_service.records import Ids
from rollout_service.wire import StoredGroup
from rollout_service.worker.messages import Payload


class Assembly(Struct, array_like=True):
    """A group, less the samples and the row, which the queue has."""

    command: Assemble
    prompt_ids: Ids


class Queue:
    def __init__(self, spec: RunSpec, tables: dict[str | None, Table]) -> None:
        spec.enter_process()
        self._spec = spec
        self._prompts = tables[None]
        self._staged: dict[int, dict[int, Raw]] = {}  # by group and request
        self._changed = asyncio.Event()

    async def open(self) -> bytes:
        """Returns the ledger."""
        spec = self._spec
        self._store = await asyncio.to_thread(Store, spec.run_dir, spec.identity, spec.config.start_step)
        self._pages = Pages(self._store)
        return wire.encode(self._store.ledger)

    async def ping(self) -> None:
        pass

    async def store(self, payloads: bytes) -> None:
        """Stages a worker's samples. Those of a group that has been closed meanwhile are dropped."""
        for payload in wire.decode(payloads, list[Payload]):
            if not self._is_closed(payload.group_id):  # a copy, or one sample would keep its whole bundle in memory
                self._staged.setdefault(payload.group_id, {})[payload.request] = payload.sample.copy()

    async def group(self, assembly: bytes) -> bytes | None:
        """A complete group, for users' filters. None if it has been discarded meanwhile."""
        wanted = wire.decode(assembly, Assembly)
        return wire.encode(self._assemble(wanted)) if wanted.command.group_id in self._staged else None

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
        """Waits up to `query.wait` for an encoded `Page`."""
        page = self._pages.page(query)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(query.wait):
                while not page:
                    await self._changed.wait()
                    page = self._pages.page(query)
        return wire.encode(page) if page else None

    def _is_closed(self, group_id: int) -> bool:
        return group_id < self._store.ledger.issued and group_id not in self._store.ledger.open

    def _assemble(self, assembly: Assembly) -> StoredGroup:
        command = assembly.command
        epoch, row = divmod(command.ticket, len(self._prompts))
        return StoredGroup(
            group_id=command.group_id,
            prompt_id=self._prompts.name(row),
            source=self._prompts.source_of(row).label,
            epoch=epoch,
            row=self._prompts.row(row),
            samples=[self._staged[command.group_id][request] for request in command.requests],
            advantages=command.advantages,
            rejected_for=command.rejected_for,
            prompt_ids=assembly.prompt_ids,
        )
