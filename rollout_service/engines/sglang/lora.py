"""LoRA adapters on SGLang. Each version is loaded under a name of its own, so an update pauses nothing.

A request stays on the adapter that it began with. SGLang's labels ignore adapters, so the version is kept here.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from rollout_service.engines.api import Api
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.model.files import read_config
from rollout_service.weights.format.adapters import target_modules

MAX_IN_USE = 3  # each takes GPU memory; requests on an older one are continued on the newest
_PREFIX = "rollout-"


def lora_flags(spec: EngineSpec, model: str) -> dict[str, object]:
    """For the server's command line."""
    lora = spec.config.engine.lora
    if not lora:
        return {}
    flags: dict[str, object] = {
        "enable-lora": True,
        "max-lora-rank": lora.max_rank,
        "lora-target-modules": target_modules(lora, read_config(Path(model))),
        "max-loras-per-batch": MAX_IN_USE + 1,  # the base model counts
    }
    return flags if spec.gpus else flags | {"lora-backend": "torch_native"}


class _Loaded(msgspec.Struct):
    loaded_adapters: dict[str, object] = {}


@dataclass(eq=False)
class _ServedAdapter:
    name: str
    requests: set[str] = field(default_factory=set)  # their ids


class Adapters:
    """It lasts from one `connect` to the next. `abort` has a request come back with its tokens."""

    def __init__(self, api: Callable[[], Api], abort: Callable[[str], None]) -> None:
        self._api = api
        self._abort = abort
        self._current: _ServedAdapter | None = None
        self._older: list[_ServedAdapter] = []  # those that still have requests, oldest first
        self._unloads: dict[str, asyncio.Task[None]] = {}

    @property
    def in_use(self) -> bool:
        return bool(self._current or self._older)

    async def load(self, folder: Path) -> None:
        """New requests use it from now on. If it is refused, nothing has changed."""
        if not await asyncio.to_thread(folder.parent.exists):
            raise Refusal(f"{folder.parent} is not visible on the engine's node. Put run_dir on a shared volume")
        adapter = _ServedAdapter(_PREFIX + uuid.uuid4().hex)
        reply = await self._api().control("load_lora_adapter", lora_name=adapter.name, lora_path=str(folder))
        self.retire()
        self._current = adapter
        for older in self._older[: -(MAX_IN_USE - 1)]:
            for rid in older.requests:
                self._abort(rid)
        # An earlier worker may have left some behind.
        for name in msgspec.json.decode(reply, type=_Loaded).loaded_adapters:
            if name.startswith(_PREFIX) and all(name != each.name for each in [adapter, *self._older]):
                self._unload(name)

    def retire(self) -> None:
        """New requests use no adapter."""
        if self._current:
            self._older.append(self._current)
            self._current = None
            self._unload_if_idle(self._older[-1])

    @contextlib.contextmanager
    def applied_to(self, body: dict[str, object]) -> Iterator[None]:
        """Has a request use the current adapter, if there is one, which stays loaded until the block ends."""
        adapter = self._current
        if not adapter:
            yield
            return
        body["lora_path"] = adapter.name
        adapter.requests.add(str(body["rid"]))
        try:
            yield
        except Refusal as refusal:
            if adapter.name in str(refusal):  # no row is to blame for that
                raise EngineFault(f"it has lost its adapter: {refusal}") from None
            raise
        finally:
            adapter.requests.remove(str(body["rid"]))
            self._unload_if_idle(adapter)

    def _unload_if_idle(self, adapter: _ServedAdapter) -> None:
        """SGLang would wait for the adapter's requests itself, but it would hold up every load meanwhile."""
        if adapter in self._older and not adapter.requests:
            self._older.remove(adapter)
            self._unload(adapter.name)

    def _unload(self, name: str) -> None:
        async def unload() -> None:
            with contextlib.suppress(EngineFault, Refusal):  # the next load finds it, if it is still there
                await self._api().control("unload_lora_adapter", lora_name=name)

        if name not in self._unloads:
            self._unloads[name] = asyncio.create_task(unload())
            self._unloads[name].add_done_callback(lambda _: self._unloads.pop(name))
