"""Carries the trainer's calls to the core and its replies back, doing the file checks and transfers in between."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from rollout_service.actors.transfer import Membership, Transfer
from rollout_service.actors.worker_link import WorkerLink
from rollout_service.config.schema import Config
from rollout_service.core import commands
from rollout_service.core.control import QueuedCall, check_lineage
from rollout_service.core.run import Run
from rollout_service.engines.checkpoints import Checker
from rollout_service.errors import InvalidRequest, RolloutError, WeightsRefused
from rollout_service.protocol import Acknowledge, EndTransfer, SendTensors, SetWeights


class TrainerCalls:
    def __init__(self, config: Config, run: Run, links: list[WorkerLink], changed: Callable[[], None]) -> None:
        self._run, self._links, self._changed = run, links, changed
        self._checker, self._patience = Checker(config), max(config.budget.stall_seconds, 60)
        self._engine = config.engine
        self._replies: dict[str, asyncio.Future[object]] = {}
        self._transfers: dict[str, tuple[Transfer, asyncio.Future[object]]] = {}
        self._membership: Membership | None = None

    async def handle(self, call: QueuedCall | Acknowledge | SendTensors | EndTransfer) -> object:
        if isinstance(call, SendTensors | EndTransfer):
            return await self._continue_transfer(call)
        if not isinstance(call, SetWeights):
            return _raised(await self._submit(call))
        self._check_origin(call)
        if call.id != self._run.ledger.last_rewind:
            check_lineage(self._run.ledger, call.lineage)
        fingerprint = "" if call.path is None else await asyncio.to_thread(self._checker.check_folder, call.path)
        for transfer, _ in self._transfers.values():
            transfer.abort("a later update took its place")
        return await self._open_transfer(call) if call.rendezvous else _raised(await self._submit(call, fingerprint))

    def _check_origin(self, call: SetWeights) -> None:
        if sum(origin is not None for origin in (call.path, call.label, call.rendezvous)) != 1:
            raise InvalidRequest("Weights come from one of a path, a label or a rendezvous.")
        if self._engine.observe_only != (call.label is not None):
            raise InvalidRequest("Weights are given as a Label if engine.observe_only is set, and only then.")
        if call.rendezvous and not self._engine.makes_tokens:
            raise InvalidRequest("This kind of engine takes weights from a folder, not as tensors.")

    async def _open_transfer(self, call: SetWeights) -> object:
        self._transfers = {name: entry for name, entry in self._transfers.items() if not entry[1].done()}
        transfer, reply = Transfer(call, self._checker, self._patience), self._submit(call, call.id)
        self._transfers[call.id] = transfer, reply
        either: list[asyncio.Future[Any]] = [transfer.planned, reply]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if transfer.failure or reply.done():
            return _raised(await reply)
        return transfer.planned.result()

    def reply(self, reply: commands.Reply) -> None:
        if future := self._replies.pop(reply.call, None):
            future.set_result(reply.result)
        if reply.call in self._transfers:
            self._transfers[reply.call][0].abort(str(reply.result))

    def begin_transfer(self, command: commands.Transfer) -> None:
        engines = self._run.fleet.engines
        members = {
            self._links[index]: replace(info, holds=engines[index].holds)
            for index in command.engines
            if (info := engines[index].info)
        }
        transfer = self._transfers[command.weights.fingerprint][0]
        self._membership = transfer.begin(members, command.weights, self._membership)

    def _submit(self, call: QueuedCall | Acknowledge, fingerprint: str = "") -> asyncio.Future[object]:
        reply = self._replies.setdefault(call.id, asyncio.Future())
        self._run.call(call, fingerprint)
        self._changed()
        return reply

    async def _continue_transfer(self, call: SendTensors | EndTransfer) -> object:
        if call.transfer not in self._transfers:
            raise WeightsRefused("The tensor update is no longer open: the service has restarted. Send it again.")
        transfer, reply = self._transfers[call.transfer]
        if isinstance(call, SendTensors):
            if not call.tensors:
                raise InvalidRequest("A bucket needs at least one tensor.")
            await transfer.announce(call.tensors)
            return None
        if call.failure:
            transfer.abort(call.failure)
        else:
            await transfer.finish()
        return _raised(await reply)


def _raised(result: object) -> object:
    if isinstance(result, RolloutError):
        raise result
    return result
