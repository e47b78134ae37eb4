"""Engines whose samples are tensors. They have no pause, abort or version labels.

So an update first lets the open requests finish, and each sample is stamped with the version that it was sent on.
"""

import asyncio
from abc import abstractmethod
from typing import Any

import msgspec
import numpy as np

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.core.messages import EngineInfo, PauseMode, Weights
from rollout_service.engines.api import EngineFault, Refusal
from rollout_service.engines.custom.user_engine import Output
from rollout_service.engines.engine import Engine, EngineSpec
from rollout_service.engines.responses import Request, Response
from rollout_service.weights.checkpoints import check_unchanged


class TensorEngine(Engine):
    def __init__(self, config: Config, spec: EngineSpec) -> None:
        super().__init__(config, spec)
        self._open = 0
        self._drained = asyncio.Event()
        self._drained.set()

    @abstractmethod
    async def _generate(self, request: Request) -> Output: ...

    @abstractmethod
    async def _load(self, path: str) -> None: ...

    @abstractmethod
    async def _release_memory(self, released: bool) -> None: ...

    def interrupt(self, request: Request) -> None:
        """Its requests cannot be stopped halfway."""

    async def sample(self, request: Request) -> Response:
        version = (await self.ready_for(request.lineage, request.least_version)).version
        self._open += 1
        self._drained.clear()
        try:
            output = await self.within(self.config.budget.stall_seconds / 2, "a request", self._generate(request))
        except Refusal as refusal:
            raise (refusal if refusal.status in (400, 413, 422) else EngineFault(str(refusal))) from None
        finally:
            self._open -= 1
            if not self._open:
                self._drained.set()
        if not np.isfinite(output.logprobs).all():
            raise EngineFault(f"it gave a non-finite log-prob at step {np.isfinite(output.logprobs).argmin()}")
        versions = np.full(len(output.logprobs), version, np.int32)
        no_ids = np.empty(0, np.int32)
        return Response(
            no_ids, output.logprobs, None, versions, version, output.text, output.finish_reason, output.tensors
        )

    async def load(self, weights: Weights) -> None:
        await check_unchanged(weights)
        await self._drain()
        if self.paused == "release":
            await self._release_memory(False)
        self.forget_weights()
        await self._load(weights.path or await self.starting_model())
        await check_unchanged(weights)
        self.loaded_weights = weights
        self.halt(bool(self.paused))

    async def set_pause(self, mode: PauseMode | None) -> None:
        if mode:
            await self._drain()
        if "release" in (mode, self.paused):
            await self._release_memory(mode == "release")
        self.paused = mode
        self.halt(bool(mode))

    async def _drain(self) -> None:
        self.halt(True)
        await self._drained.wait()

    async def _take_stock(self) -> EngineInfo:
        self.settings = await self.api.get("server_info")
        if self.spec.url:  # nothing tells what it holds
            self.loaded_weights = None
        elif not self._touched:
            self.loaded_weights = Weights(self.config.start_step)
        # One request runs while the next waits, unless the server says that it takes more.
        capacity = self.config.engine.concurrency or self.settings.get("max_running_requests", 1) + 1
        return EngineInfo(capacity, self.loaded_weights, self.paused)

    async def _exercise(self) -> None:
        await self.api.get("health")

    async def _check_identity(self) -> None:
        """A server cannot restart between two checks, so one that is found down has its weights loaded again."""
        await self._exercise()


class CustomEngine(TensorEngine):
    """The user's class, behind the server in `engines/custom`."""

    async def _generate(self, request: Request) -> Output:
        body: dict[str, Any] = {"row": msgspec.Raw(request.row), "seed": request.seed, "args": request.sampling.args}
        return wire.decode(await self.api.post("generate", body), Output)

    async def _load(self, path: str) -> None:
        await self.api.control("update_weights_from_disk", model_path=path)

    async def _release_memory(self, released: bool) -> None:
        await self.api.control("release_memory", released=released)
