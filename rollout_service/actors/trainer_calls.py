"""Carries the trainer's calls to the core and its replies back, doing the file checks and transfers in between."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from rollout_service.actors.worker_link import WorkerLink
from rollout_service.config.schema import Config
from rollout_service.core import commands, events
from rollout_service.core.messages import EngineInfo
from rollout_service.engines.kinds import engine_class
from rollout_service.errors import InvalidRequest, RolloutError, WeightsRefused
from rollout_service.protocol import EndTransfer, SendTensors, SetWeights
from rollout_service.weights.transfer import Membership, Receiver, TensorTransfer

ForwardedCall = events.TrainerCall | SendTensors | EndTransfer


class _OpenTransfer(NamedTuple):
    transfer: TensorTransfer
    reply: asyncio.Future[object]  # the core's, to the call that began it


class TrainerCalls:
    def __init__(self, config: Config, links: list[WorkerLink], handle: Callable[[events.Event], None]) -> None:
        self._links = links
        self._handle = handle
        self._checker = engine_class(config.engine).checker(config.model)
        self._timeout = config.update_seconds
        self._replies: dict[str, asyncio.Future[object]] = {}
        self._transfers: dict[str, _OpenTransfer] = {}  # by call
        self._membership: Membership | None = None

    async def handle(self, call: ForwardedCall) -> object:
        """Gives the call's result, or raises its error."""
        if isinstance(call, SendTensors | EndTransfer):
            return await self._continue_transfer(call)
        if not isinstance(call, SetWeights):
            return _raised(await self._submit(call))
        self._handle(events.UpdateProposed(call))
        fingerprint = "" if call.path is None else await asyncio.to_thread(self._checker.check_folder, call.path)
        for transfer, _ in self._transfers.values():
            transfer.abort("a later update took its place")
        if call.rendezvous:
            return await self._open_transfer(call)
        return _raised(await self._submit(call, fingerprint))

    async def _open_transfer(self, call: SetWeights) -> object:
        """Gives the plan once the engines are joining, or else the core's reply."""
        self._transfers = {name: each for name, each in self._transfers.items() if not each.reply.done()}
        transfer = TensorTransfer(call, self._checker, self._timeout)
        reply = self._submit(call, fingerprint=call.id)
        self._transfers[call.id] = _OpenTransfer(transfer, reply)
        either: list[asyncio.Future[Any]] = [transfer.planned, reply]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if transfer.failure or reply.done():
            return _raised(await reply)
        return transfer.planned.result()

    def reply(self, reply: commands.Reply) -> None:
        if future := self._replies.pop(reply.call, None):
            future.set_result(reply.result)
        if reply.call in self._transfers:
            self._transfers[reply.call].transfer.abort(str(reply.result))

    def begin_transfer(self, command: commands.BeginTransfer) -> None:
        # An engine may have gone down since the core gave the command.
        members: dict[Receiver, EngineInfo] = {
            self._links[index]: info for index, info in command.engines.items() if self._links[index].session
        }
        transfer = self._transfers[command.weights.fingerprint].transfer
        self._membership = transfer.begin(members, command.weights, self._membership)

    def _submit(self, call: events.TrainerCall, fingerprint: str = "") -> asyncio.Future[object]:
        reply = self._replies.setdefault(call.id, asyncio.Future())
        self._handle(events.Called(call, fingerprint))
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
