"""The `sglang` kind: its server, with the sampler and the updates that drive it."""

from rollout_service.core.messages import PauseMode, TransferRole, Weights
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.responses import Request, Response
from rollout_service.engines.sglang.sampling import TokenSampler
from rollout_service.engines.sglang.server import SglangServer
from rollout_service.engines.sglang.updates import Updates
from rollout_service.protocol import TensorSpec


class SglangEngine(SglangServer):
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self._sampler = TokenSampler(self)
        self._updates = Updates(self)

    async def sample(self, request: Request) -> Response:
        return await self._sampler.sample(request)

    def interrupt(self, request: Request) -> None:
        self._sampler.interrupt(request)

    async def load(self, weights: Weights) -> None:
        await self._updates.load(weights)

    async def set_pause(self, mode: PauseMode | None) -> None:
        await self._updates.set_pause(mode)

    async def begin_transfer(self, role: TransferRole) -> None:
        await self._updates.begin_transfer(role)

    async def receive(self, tensors: list[TensorSpec], weights: Weights) -> None:
        await self._updates.receive(tensors, weights)

    async def end_transfer(self, weights: Weights | None) -> None:
        await self._updates.end_transfer(weights)
