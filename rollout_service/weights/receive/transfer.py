"""The service's side of one update that is sent as tensors. The trainer announces each bucket, then broadcasts it.

Every engine runs the same steps. If any step fails anywhere before the last, the whole transfer does, since a
broadcast needs all its members.
"""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from rollout_service import clock
from rollout_service.core.events import EngineAnswered
from rollout_service.core.messages import EngineInfo, TransferBucket, TransferEnd, TransferRole, TransferStep, Weights
from rollout_service.errors import WeightsRefused
from rollout_service.protocol import CUMEM, NcclSetup, SetWeights, TensorSpec, TransferPlan
from rollout_service.weights.format.layout import Layout

GRACE_SECONDS = 10  # for engines to notice that the trainer has left the group
_WHERE = "The update"
_OTHER_WAYS = "or send the weights as a folder, or as CPU tensors"
_Bucket = list[TensorSpec]


class Receiver(Protocol):
    """The link to one engine, as a transfer uses it. `WorkerLink` describes the methods."""

    index: int
    session: str

    def start(self, work: Callable[[], Coroutine[None, None, None]]) -> None: ...
    async def operate(self, operation: TransferStep) -> EngineAnswered: ...
    def finish(self, answer: EngineAnswered) -> None: ...
    def give_up(self, cause: str) -> None: ...


@dataclass(frozen=True)
class Membership:
    """A process group that can be used again while the same engines, in the same sessions, are up."""

    name: str
    sessions: tuple[str, ...]


class TensorTransfer:
    """Takes every engine through one transfer in step. `timeout` is how long they wait for the next bucket."""

    def __init__(self, call: SetWeights, layout: Layout, timeout: float) -> None:
        self._call = call
        self._layout = layout
        self._timeout = timeout
        self.planned: asyncio.Future[TransferPlan] = asyncio.Future()
        self._buckets: dict[Receiver, asyncio.Queue[_Bucket | None]] = {}  # None ends the transfer
        self._busy: set[Receiver] = set()
        self._idle = asyncio.Event()
        self._sent: set[str] = set()
        self._ending = False
        self.failure: str | None = None

    def begin(self, engines: Mapping[Receiver, EngineInfo], weights: Weights, last: Membership | None) -> Membership:
        """Has the engines join the trainer, or stay in the `last` group, and resolves `planned`."""
        rendezvous = self._call.rendezvous
        assert rendezvous
        sessions = tuple(receiver.session for receiver in engines)
        reused = last if last == Membership(self._call.joined or "", sessions) else None
        rank = 1  # the trainer is 0
        world_size = 1 + sum(info.ranks for info in engines.values())
        if obstacle := self._obstacle({receiver.index: info for receiver, info in engines.items()}):
            self.abort(obstacle)
        for receiver, info in engines.items():
            self._buckets[receiver] = asyncio.Queue()
            self._busy.add(receiver)
            role = TransferRole(
                rendezvous=None if reused else rendezvous, rank=rank, world_size=world_size, weights=weights
            )
            receiver.start(partial(self._run_on, receiver, role, info.loaded_weights))
            rank += info.ranks
        membership = reused or Membership(rendezvous.name, sessions)
        self.planned.set_result(TransferPlan(membership.name, world_size))
        return membership

    async def announce(self, tensors: _Bucket) -> None:
        """Checks a bucket and tells the engines of it. Returns once the trainer may broadcast it."""
        shapes = {tensor.name: tensor.shape for tensor in tensors}
        await self._ready(partial(self._layout.check_shapes, shapes, _WHERE))
        self._sent.update(shapes)
        self._tell(tensors)

    async def finish(self) -> None:
        """Has the engines take up the new weights, if all of them were sent."""
        if not self._ending:
            await self._ready(partial(self._layout.check_complete, self._sent, _WHERE, needs_buffers=False))
            self._ending = True
            self._tell(None)

    def abort(self, cause: str) -> None:
        """Breaks off the transfer, unless the engines have already been told to take up the weights."""
        if self.failure or self._ending:
            return
        self.failure = cause
        self._idle.set()
        for buckets in self._buckets.values():
            buckets.put_nowait(None)
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._drop_the_stuck)

    def _obstacle(self, engines: Mapping[int, EngineInfo]) -> str | None:
        """Returns why the broadcast cannot work, if that is known before any engine halts for it."""
        assert self._call.rendezvous
        for index, info in engines.items():
            if info.no_tensors:
                return f"engine {index} {info.no_tensors}"
            if self._call.rendezvous.backend == "nccl" and info.device == "cpu":
                return "the engines run on CPUs, so send CPU tensors"
            if self._call.rendezvous.backend == "nccl" and info.no_nccl:
                return f"engine {index} {info.no_nccl}"
        known = {index: info.nccl for index, info in engines.items() if info.nccl}
        return _nccl_obstacle(self._call.nccl, known) if self._call.nccl else None

    async def _ready(self, check: Callable[[], object]) -> None:
        try:
            await asyncio.to_thread(check)
        except WeightsRefused as error:
            self.abort(str(error))
        await self._idle.wait()
        if self.failure:
            raise WeightsRefused(f"Version {self._call.version} was not loaded: {self.failure}")

    def _tell(self, bucket: _Bucket | None) -> None:
        self._idle.clear()
        for receiver, buckets in self._buckets.items():
            self._busy.add(receiver)
            buckets.put_nowait(bucket)

    async def _run_on(self, receiver: Receiver, role: TransferRole, loaded_before: Weights | None) -> None:
        weights = role.weights
        try:
            if self.failure:
                receiver.finish(EngineAnswered(receiver.index, loaded_before, self.failure))
                return
            answer = await receiver.operate(role)
            while not answer.refusal and not self.failure:
                bucket = await self._next_bucket(receiver)
                if not bucket:
                    break
                answer = await receiver.operate(TransferBucket(bucket, weights))
            if answer.refusal:
                self.abort(f"engine {receiver.index}: {answer.refusal}")
            answer = await receiver.operate(TransferEnd(None if self.failure else weights))
            receiver.finish(EngineAnswered(receiver.index, answer.loaded_weights, self.failure or answer.refusal))
        except BaseException:
            self.abort(f"engine {receiver.index} went down")
            raise
        finally:
            self._busy.discard(receiver)

    async def _next_bucket(self, receiver: Receiver) -> _Bucket | None:
        self._busy.discard(receiver)
        if not self._busy:
            self._idle.set()
        try:
            async with clock.timeout(self._timeout):
                return await self._buckets[receiver].get()
        except TimeoutError:
            self.abort(f"the trainer sent nothing for {self._timeout:g} s")
            return None

    def _drop_the_stuck(self) -> None:
        for receiver in list(self._busy):
            receiver.give_up(f"stuck in a tensor update that broke off: {self.failure}")


def _nccl_obstacle(trainer: NcclSetup, engines: Mapping[int, NcclSetup]) -> str | None:
    """Says why NCCL would hang or abort between the trainer and these engines, and what to do, or returns None."""
    users = dict.fromkeys(trainer.gpus, "the trainer")
    for index, engine in engines.items():
        if engine.version != trainer.version:
            return (
                f"the trainer has NCCL {trainer.version} and engine {index} has {engine.version}, which cannot be "
                f"mixed. Give both the same build of torch, {_OTHER_WAYS}"
            )
        if engine.cumem != trainer.cumem:
            return (
                f"{CUMEM} differs between the trainer and engine {index}. "
                f"Start the trainer with {CUMEM}={int(engine.cumem)}, {_OTHER_WAYS}"
            )
        for gpu in engine.gpus:
            if gpu in users:
                return (
                    f"{users[gpu]} and engine {index} share a GPU, which NCCL does not allow. "
                    f"Keep them apart with engine.gpus, {_OTHER_WAYS}"
                )
            users[gpu] = f"engine {index}"
    return None
