"""One update by torch.distributed. The trainer announces each bucket of tensors, then broadcasts it.

Every engine runs the same steps. If any step fails anywhere before the last, the whole transfer does, since a
broadcast needs all its members.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from rollout_service.actors.worker_link import WorkerLink
from rollout_service.core.messages import EngineInfo, Weights
from rollout_service.errors import WeightsRefused
from rollout_service.protocol import Rendezvous, SetWeights, TensorSpec, TransferPlan
from rollout_service.weights.checkpoints import Checker, Shapes

GRACE_SECONDS = 10  # for engines to notice that the trainer has left the group


@dataclass(frozen=True)
class Membership:
    """A process group that can be used again while the same engines, in the same sessions, are up."""

    name: str
    sessions: tuple[str, ...]


class TensorTransfer:
    def __init__(self, call: SetWeights, checker: Checker, patience: float) -> None:
        self.call = call
        self._checker = checker
        self._patience = patience
        self.planned: asyncio.Future[TransferPlan] = asyncio.Future()
        self._steps: dict[WorkerLink, asyncio.Queue[list[TensorSpec] | None]] = {}
        self._busy: set[WorkerLink] = set()
        self._idle = asyncio.Event()
        self._sent: Shapes = {}
        self._ending = False
        self.failure: str | None = None

    def begin(self, members: dict[WorkerLink, EngineInfo], weights: Weights, last: Membership | None) -> Membership:
        rendezvous = self.call.rendezvous
        assert rendezvous
        sessions = tuple(link.session for link in members)
        reused = last if last == Membership(self.call.joined or "", sessions) else None
        world_size = 1 + sum(info.ranks for info in members.values())
        rank = 1
        if rendezvous.backend == "nccl" and any(info.device == "cpu" for info in members.values()):
            self.abort("the engines run on CPUs, so send CPU tensors")
        for link, info in members.items():
            self._steps[link] = asyncio.Queue()
            self._busy.add(link)
            link.start(self._run_on, link, weights, None if reused else rendezvous, rank, world_size, info)
            rank += info.ranks
        membership = reused or Membership(rendezvous.name, sessions)
        self.planned.set_result(TransferPlan(membership.name, world_size))
        return membership

    async def announce(self, tensors: list[TensorSpec]) -> None:
        shapes = {tensor.name: tensor.shape for tensor in tensors}
        await self._ready(self._checker.check_shapes, shapes)
        self._sent |= shapes
        self._tell(tensors)

    async def finish(self) -> None:
        if not self._ending:
            await self._ready(self._checker.check_complete, self._sent)
            self._ending = True
            self._tell(None)

    def abort(self, cause: str) -> None:
        if self.failure or self._ending:
            return
        self.failure = cause
        self._idle.set()
        for steps in self._steps.values():
            steps.put_nowait(None)
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._drop_the_stuck)

    async def _ready(self, check: Callable[[Shapes, str], None], shapes: Shapes) -> None:
        try:
            await asyncio.to_thread(check, shapes, "The update")
        except WeightsRefused as error:
            self.abort(str(error))
        await self._idle.wait()
        if self.failure:
            raise WeightsRefused(f"Version {self.call.version} was not loaded: {self.failure}")

    def _tell(self, step: list[TensorSpec] | None) -> None:
        self._idle.clear()
        for link, steps in self._steps.items():
            self._busy.add(link)
            steps.put_nowait(step)

    async def _run_on(
        self, link: WorkerLink, weights: Weights, rendezvous: Rendezvous | None, rank: int, size: int, info: EngineInfo
    ) -> None:
        try:
            if self.failure:
                link.finish(info.loaded_weights, self.failure)
                return
            _, refusal = await link.operate("begin_transfer", rendezvous, rank, size)
            while not refusal and not self.failure and (tensors := await self._next_step(link)):
                _, refusal = await link.operate("receive", tensors, weights)
            if refusal:
                self.abort(f"engine {link.index}: {refusal}")
            loaded_weights, refusal = await link.operate("end_transfer", None if self.failure else weights)
            link.finish(loaded_weights, self.failure or refusal)
        except BaseException:
            self.abort(f"engine {link.index} went down")
            raise
        finally:
            self._busy.discard(link)

    async def _next_step(self, link: WorkerLink) -> list[TensorSpec] | None:
        self._busy.discard(link)
        if not self._busy:
            self._idle.set()
        try:
            async with asyncio.timeout(self._patience):
                return await self._steps[link].get()
        except TimeoutError:
            self.abort(f"the trainer sent nothing for {self._patience:g} s")
            return None

    def _drop_the_stuck(self) -> None:
        for link in list(self._busy):
            link.give_up(f"stuck in a tensor update that broke off: {self.failure}")
