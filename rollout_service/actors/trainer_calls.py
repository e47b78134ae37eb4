"""Carries the trainer's calls to the core and its replies back, doing the file checks and transfers in between."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from rollout_service.actors.links import WorkerLink
from rollout_service.actors.run_spec import RunSpec
from rollout_service.core import commands, events
from rollout_service.core.messages import EngineInfo, Weights
from rollout_service.engines.kinds import engine_class
from rollout_service.errors import InvalidRequest, RolloutError, WeightsRefused
from rollout_service.protocol import EndTransfer, GetLayout, SendTensors, SetWeights
from rollout_service.weights.receive.checker import UpdateChecker
from rollout_service.weights.receive.transfer import Membership, Receiver, TensorTransfer

ForwardedCall = events.TrainerCall | GetLayout | SendTensors | EndTransfer


class _OpenTransfer(NamedTuple):
    transfer: TensorTransfer
    reply: asyncio.Future[object]  # the core's, to the call that began it


class TrainerCalls:
    """Matches the trainer's calls with the core's replies, and keeps the transfers that are open."""

    def __init__(
        self,
        *,
        spec: RunSpec,
        links: list[WorkerLink],
        handle: Callable[[events.Event], None],
        durable: Callable[[], Awaitable[None]],
        current: Callable[[], Weights],
    ) -> None:
        self._links = links
        self._handle = handle
        self._durable = durable  # returns once all that has happened is in the journal
        self._current = current
        checker = engine_class(spec.config.engine).checker(spec.config.model)
        self._checker = UpdateChecker(spec.config, spec.model, checker=checker, run_dir=spec.run_dir)
        self._timeout = spec.config.update_seconds
        self._replies: dict[str, asyncio.Future[object]] = {}
        self._transfers: dict[str, _OpenTransfer] = {}  # by call
        self._membership: Membership | None = None

    async def handle(self, call: ForwardedCall) -> object:
        """Returns the call's result once its effect is durable, or raises its error."""
        match call:
            case GetLayout():
                return await self._checker.layout()
            case SetWeights():
                return await self._set_weights(call)
            case SendTensors() | EndTransfer():
                result = await self._continue_transfer(call)
            case _:
                result = _raised(await self._submit(call, events.WeightsIdentity()))
        await self._durable()
        return result

    async def steer(self, event: events.SteerRequested) -> object:
        """Returns a steering call's result once its effect is durable, or raises its error."""
        result = _raised(await self._ask(event))
        await self._durable()
        return result

    async def _set_weights(self, call: SetWeights) -> object:
        self._handle(events.UpdateProposed(call))
        async with self._checker.examined(call, self._current()) as contents:
            for transfer, _ in self._transfers.values():
                transfer.abort("a later update took its place")
            if call.rendezvous:
                result = await self._open_transfer(call, contents)
            else:
                result = _raised(await self._submit(call, contents))
            await self._durable()
        return result

    async def _open_transfer(self, call: SetWeights, contents: events.WeightsIdentity) -> object:
        """Proposes an update by tensors. Returns its plan once the engines are joining, or else the core's reply."""
        layout = await self._checker.layout()
        self._transfers = {name: each for name, each in self._transfers.items() if not each.reply.done()}
        transfer = TensorTransfer(call, layout, self._timeout)
        reply = self._submit(call, contents)
        self._transfers[call.id] = _OpenTransfer(transfer, reply)
        either: list[asyncio.Future[Any]] = [transfer.planned, reply]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if transfer.failure or reply.done():
            return _raised(await reply)
        return transfer.planned.result()

    def reply(self, reply: commands.Reply) -> None:
        """Ends the call that the core has answered, and breaks off any transfer of it that is still open."""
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

    def _submit(self, call: events.TrainerCall, contents: events.WeightsIdentity) -> asyncio.Future[object]:
        return self._ask(events.Called(call, contents))

    def _ask(self, event: events.Called | events.SteerRequested) -> asyncio.Future[object]:
        reply = self._replies.setdefault(event.call.id, asyncio.Future())
        self._handle(event)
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
            return _raised(await reply)
        try:
            self._handle(events.TensorsSent(call.transfer, call.digest))
        except WeightsRefused as refusal:
            transfer.abort(str(refusal))
        await transfer.finish()
        return _raised(await reply)


def _raised(result: object) -> object:
    if isinstance(result, RolloutError):
        raise result
    return result
