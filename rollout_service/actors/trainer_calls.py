"""Carries the trainer's calls to the core and its replies back. It checks their files and rows, and runs transfers."""

import asyncio
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout_service.actors.links import JournalLink, WorkerLink
from rollout_service.actors.run_spec import RunSpec
from rollout_service.core import commands, events, sets
from rollout_service.core.changes import Block
from rollout_service.core.ledger import Ledger
from rollout_service.core.messages import EngineInfo
from rollout_service.engines.kinds import engine_class
from rollout_service.errors import InvalidRequest, RolloutError, ServiceUnavailable, WeightsRefused
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.protocol import AddRows, DrainEngine, EndTransfer, GetLayout, SendTensors, SetWeights, Steer
from rollout_service.weights.receive.checker import UpdateChecker
from rollout_service.weights.receive.transfer import Membership, Receiver, TensorTransfer

TRIED_ROWS = 1000  # of a set that a call steers, spread evenly, since tokenizing a large one takes minutes
ForwardedCall = events.TrainerCall | Steer | AddRows | DrainEngine | GetLayout | SendTensors | EndTransfer


class _OpenTransfer(NamedTuple):
    transfer: TensorTransfer
    reply: asyncio.Future[object]  # the core's, to the call that began it


@dataclass(kw_only=True)
class TrainerCalls:
    """Matches the trainer's calls with the core's replies, and keeps the transfers that are open."""

    spec: RunSpec
    ledger: Ledger  # the core's own, which is only read
    links: list[WorkerLink]
    journal: JournalLink
    prompts: PromptSet  # for training, which this keeps in step with the ledger
    handle: Callable[[events.Event], None]  # gives an event to the core

    def __post_init__(self) -> None:
        config = self.spec.config
        checker = engine_class(config.engine).checker(config.model)
        self._checker = UpdateChecker(config, self.spec.model, checker=checker, run_dir=self.spec.run_dir)
        self._replies: dict[str, asyncio.Future[object]] = {}
        self._transfers: dict[str, _OpenTransfer] = {}  # by call
        self._membership: Membership | None = None
        self._knows_context = False  # whether an engine has said what it takes
        self._follow_ledger()

    def engine_connected(self) -> None:
        """Notes that the prompts have been fitted to an engine's context, so that changes can be tried on them."""
        self._knows_context = True

    async def carry_out(self, call: ForwardedCall, block: Block | None) -> object:
        """Returns a call's result once its effect is durable, or raises its error. `block` has an `AddRows`'s rows."""
        match call:
            case GetLayout():
                return await self._checker.layout()
            case DrainEngine():  # the supervisor waits for the journal, once it has changed the roster
                self.handle(events.DrainRequested(call.engine))
                return None
            case SetWeights():
                return await self._set_weights(call)
            case SendTensors() | EndTransfer():
                result = await self._continue_transfer(call)
            case Steer() | AddRows():
                unusable = await self._unusable_after(call) if isinstance(call, Steer) else None
                reply = self._ask(events.SteerRequested(call, block=block, unusable=unusable))
                self._follow_ledger()
                result = _raised(await reply)
            case _:
                result = _raised(await self._ask(events.Called(call)))
        await self._durable()
        return result

    async def _durable(self) -> None:
        await self.journal.flush()
        if self.journal.error:
            raise self.journal.error

    def _follow_ledger(self) -> None:
        """Gives the prompts the ledger's added rows and token limits. It must run before the core next decides."""
        self.prompts.table.follow(self.ledger)
        self._limits = sets.current_limits(self.spec.config, self.ledger.steering)
        for name, tokens in self._limits.items():
            self.prompts.limit_responses(name, tokens)

    async def _unusable_after(self, call: Steer) -> str | None:
        """Returns why a set would have no usable row once the call raises its limit or switches it on, or None."""
        ratios = sets.current_ratios(self.spec.config, self.ledger.steering)
        for name, tokens in (self._limits | sets.asked_limits(call, self.spec.config)).items():
            switched_on = ratios.get(name) == 0 and call.weights.get(name)
            if not switched_on and tokens <= self._limits[name]:
                continue
            if not self._knows_context:
                raise ServiceUnavailable("The change must be tried against an engine's context, and none is up yet.")
            if fault := await self._fault_of_all(name, tokens):
                return fault
        return None

    async def _fault_of_all(self, name: str, tokens: int) -> str | None:
        """Tries a set's rows under a token limit. Returns None if any is usable, or else the last one's fault."""
        ranges = self.prompts.table.rows_of(name)
        stride = math.ceil(sum(map(len, ranges)) / TRIED_ROWS)
        for row in itertools.islice(itertools.chain(*ranges), 0, None, stride):
            self.prompts.limit_responses(name, tokens)
            fault = self.prompts.fault_of(row)
            self.prompts.limit_responses(name, self._limits[name])
            if not fault:
                return None
            await asyncio.sleep(0)  # the run goes on meanwhile
        return f"{self.prompts.name(row)}, for one: {fault}"

    async def _set_weights(self, call: SetWeights) -> object:
        self.handle(events.UpdateProposed(call))
        async with self._checker.examined(call, self.ledger.weights) as contents:
            for transfer, _ in self._transfers.values():
                transfer.abort("a later update took its place")
            if call.rendezvous:
                result = await self._open_transfer(call, contents)
            else:
                result = _raised(await self._ask(events.Called(call, contents)))
            await self._durable()
        return result

    async def _open_transfer(self, call: SetWeights, contents: events.WeightsIdentity) -> object:
        """Proposes an update by tensors. Returns its plan once the engines are joining, or else the core's reply."""
        layout = await self._checker.layout()
        self._transfers = {name: each for name, each in self._transfers.items() if not each.reply.done()}
        transfer = TensorTransfer(call, layout, self.spec.config.update_seconds)
        reply = self._ask(events.Called(call, contents))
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
            self.links[index]: info for index, info in command.engines.items() if self.links[index].session
        }
        transfer = self._transfers[command.weights.fingerprint].transfer
        self._membership = transfer.begin(members, command.weights, self._membership)

    def _ask(self, event: events.Called | events.SteerRequested) -> asyncio.Future[object]:
        reply = self._replies.setdefault(event.call.id, asyncio.Future())
        self.handle(event)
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
            self.handle(events.TensorsSent(call.transfer, call.digest))
        except WeightsRefused as refusal:
            transfer.abort(str(refusal))
        await transfer.finish()
        return _raised(await reply)


def _raised(result: object) -> object:
    if isinstance(result, RolloutError):
        raise result
    return result
