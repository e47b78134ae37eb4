"""SGLang's diffusion server: `/rollout/generate`, one image a request."""

import json
import os
from collections.abc import Iterator

import msgspec
import numpy as np

from rollout_service import wire
from rollout_service.engines.api import Api, Keys
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.responses import Output, Request
from rollout_service.engines.server_process import ServerCommand
from rollout_service.engines.sglang.backend import SglangApi
from rollout_service.engines.sglang.command import diffusion_server
from rollout_service.engines.tensors.engine import TensorEngine
from rollout_service.records import Array
from rollout_service.weights.format.checkpoints import PipelineChecker, modules_in

_WANTED = {"rollout_debug_mode": False, "rollout_return_dit_trajectory": True, "rollout_return_denoising_env": True}
# The parts of a reply that become a sample's tensors, and what their names begin with.
_NAMES = {"generated_output": "image", "dit_trajectory": "", "denoising_env": "", "rollout_debug_tensors": ""}


class DiffusionEngine(TensorEngine):
    checker = PipelineChecker
    _updated: frozenset[str] = frozenset()  # the modules that differ from the starting pipeline's

    def command(self, model: str) -> ServerCommand:
        return diffusion_server(self.spec, model)

    def _api_for(self, url: str, keys: Keys) -> Api:
        return SglangApi(url, keys)

    async def _generate(self, request: Request) -> Output:
        prompt = wire.decode_row(request.row).prompt
        own = {"prompt": prompt, "seed": request.seed, "num_outputs_per_prompt": 1, "rollout": True}
        reply = await self.api.post("rollout/generate", _WANTED | request.sampling.args | own)
        try:
            [item] = msgspec.msgpack.decode(reply)
            tensors = {name: array for key, label in _NAMES.items() for name, array in _arrays(label, item.get(key))}
            [(_, logprobs)] = _arrays("", item["rollout_log_probs"])
        except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise EngineFault(f"/rollout/generate gave a malformed reply: {error!r}") from None
        if logprobs.dtype != np.float32 or logprobs.ndim != 1:
            raise EngineFault(f"/rollout/generate gave log-probs of {logprobs.dtype} and shape {logprobs.shape}")
        return Output(logprobs=logprobs, tensors=tensors)

    async def _load(self, path: str) -> None:
        """Loads a folder, which may hold only the trained modules, or a hub id, which is the starting pipeline."""
        modules = modules_in(path) if os.path.isdir(path) else None
        left_out = self._updated.difference(modules or ())
        if modules and left_out:  # a version is the starting pipeline and its folder, whatever came between
            await self._load_modules(await self.starting_model(), sorted(left_out))
        self._updated |= frozenset(modules or ())  # in case the load fails halfway
        await self._load_modules(path, modules)
        self._updated = frozenset(() if path == self.config.model else modules or ())

    async def _load_modules(self, path: str, modules: list[str] | None) -> None:
        await self.api.control("update_weights_from_disk", model_path=path, target_modules=modules)

    async def _release_memory(self, released: bool) -> None:
        try:
            await self.api.control("release_memory_occupation" if released else "resume_memory_occupation")
        except EngineFault as fault:  # it answers 500, and goes on serving
            await self._check_works()
            raise Refusal(str(fault)) from None


def _arrays(name: str, value: object) -> Iterator[tuple[str, Array]]:
    """Yields every tensor and number in a nested value, under a dotted name."""
    if isinstance(value, dict) and value.get("__tensor__"):
        yield name, _from_safetensors(value["data"], value["dtype"].removeprefix("torch."))
    elif isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _arrays(f"{name}.{key}".removeprefix("."), item)
    elif isinstance(value, int | float):
        yield name, np.array(value)


def _from_safetensors(data: bytes, dtype: str) -> Array:
    """Reads a safetensors file with one tensor. The safetensors package would need torch for bfloat16."""
    start = 8 + int.from_bytes(data[:8], "little")
    shape = json.loads(data[8:start])["t"]["shape"]
    return np.frombuffer(data, wire.dtype_of_torch(dtype), offset=start).reshape(shape)
