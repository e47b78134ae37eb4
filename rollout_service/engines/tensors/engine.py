"""Engines whose samples are tensors. They have no pause, abort or version labels.

So an update first lets the open requests finish, and each sample is stamped with the version that it was sent on.
"""

import asyncio
import json
from abc import abstractmethod

import msgspec
import numpy as np

from rollout_service import wire
from rollout_service.core.messages import EngineInfo, PauseMode, Weights
from rollout_service.engines.api import Api, Keys
from rollout_service.engines.engine import EngineSpec, within
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.responses import Output, Request, Response
from rollout_service.engines.server import ServerEngine
from rollout_service.engines.server_process import ServerCommand, free_ports
from rollout_service.engines.tensors.user_engine import ARGS_VARIABLE


class TensorEngine(ServerEngine):
    """The base class of engines that make tensors. The server must answer `/health` and `/server_info` in JSON."""

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self._open = 0
        self._drained = asyncio.Event()
        self._drained.set()

    @abstractmethod
    async def _generate(self, request: Request) -> Output:
        """Makes one sample of `request.row`, with `request.seed` and `request.sampling.args`."""

    @abstractmethod
    async def _load(self, path: str) -> None:
        """Loads the weights in `path`, which is a folder or the config's `model`."""

    @abstractmethod
    async def _release_memory(self, released: bool) -> None:
        """Frees the GPU memory, or takes it back."""

    def interrupt(self, request: Request) -> None:
        """Does nothing, since such a request cannot be stopped halfway."""

    async def sample(self, request: Request) -> Response:
        version = (await self.ready_for(request.lineage, request.least_version)).version
        self._open += 1
        self._drained.clear()
        try:
            output = await within(self.config.budget.stall_seconds / 2, "a request", self._generate(request))
        except Refusal as refusal:
            if refusal.status in (400, 413, 422):  # the row is to blame
                raise
            raise EngineFault(str(refusal)) from None
        finally:
            self._open -= 1
            if not self._open:
                self._drained.set()
        if not np.isfinite(output.logprobs).all():
            raise EngineFault(f"it gave a non-finite log-prob at step {np.isfinite(output.logprobs).argmin()}")
        return Response(
            ids=np.empty(0, np.int32),
            logprobs=output.logprobs,
            versions=np.full(len(output.logprobs), version, np.int32),
            oldest_version=version,
            text=output.text,
            finish_reason=output.finish_reason,
            tensors=output.tensors,
        )

    async def load(self, weights: Weights) -> None:
        await self.check_files(weights)
        await self._drain()
        if self.paused == "release":
            await self._release_memory(False)
        self.forget_weights()
        await self._load(weights.path or await self.starting_model())
        await self.check_files(weights)
        self.loaded_weights = weights
        self.halt(bool(self.paused))

    async def set_pause(self, mode: PauseMode | None) -> None:
        if mode:
            await self._drain()
        if "release" in (mode, self.paused):
            await self._release_memory(mode == "release")
        self.paused = mode
        self.halt(bool(mode))

    def _api_for(self, url: str, keys: Keys) -> Api:
        return Api(url, keys)

    async def _drain(self) -> None:
        self.halt(True)
        await self._drained.wait()

    async def _inspect(self) -> EngineInfo:
        settings = await self.api.get("server_info")
        if self.spec.url:  # nothing tells which weights it has
            self.loaded_weights = None
        elif not self._touched:
            self.loaded_weights = Weights(self.config.start_step)
        # One request runs while the next waits, unless the server says that it takes more.
        capacity = self.config.engine.concurrency or settings.get("max_running_requests", 1) + 1
        return EngineInfo(capacity=capacity, loaded_weights=self.loaded_weights, paused=self.paused)

    async def _check_works(self) -> None:
        """Asks whether the server is up. It cannot restart between two checks, and is reloaded if found down."""
        await self.api.get("health")


class CustomEngine(TensorEngine):
    """The worker's side of a user's engine class, which `__main__.py` serves."""

    def command(self, model: str) -> ServerCommand:
        return ServerCommand(
            module="rollout_service.engines.tensors",
            port=free_ports(),
            flags={"model-path": model, "kind": self.config.engine.kind},
            environment={ARGS_VARIABLE: json.dumps(self.config.engine.args)},
            key_on_every_route=True,
        )

    async def _generate(self, request: Request) -> Output:
        body = {"row": msgspec.Raw(request.row), "seed": request.seed, "args": request.sampling.args}
        return wire.decode(await self.api.post("generate", body), Output)

    async def _load(self, path: str) -> None:
        await self.api.control("update_weights_from_disk", model_path=path)

    async def _release_memory(self, released: bool) -> None:
        await self.api.control("release_memory", released=released)
