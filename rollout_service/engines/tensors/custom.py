"""The worker's side of a user's engine, which `__main__.py` serves."""

import json

import msgspec

from rollout_service import wire
from rollout_service.engines.responses import Output, Request
from rollout_service.engines.server_process import ServerCommand, free_ports
from rollout_service.engines.tensors.engine import TensorEngine
from rollout_service.engines.tensors.user_engine import ARGS_VARIABLE


class CustomEngine(TensorEngine):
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
