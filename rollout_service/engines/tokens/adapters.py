"""LoRA adapters on a server. Each version is loaded under a name of its own, so an update pauses nothing.

A request stays on the adapter that it began with. A server's labels ignore adapters,
so the engine gives each token the version of the adapter that its request was sent with.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.tokens.backend import Backend, SegmentRequest

MAX_IN_USE = 3  # each takes GPU memory; requests on an older one are continued on the newest
_PREFIX = "rollout-"


@dataclass(eq=False)
class _ServedAdapter:
    name: str
    requests: set[str] = field(default_factory=set)  # their ids


class Adapters:
    """The adapters that a server has loaded, and their requests. `abort` makes a request return its tokens."""

    def __init__(self, backend: Callable[[], Backend], abort: Callable[[str], None]) -> None:
        self._backend = backend
        self._abort = abort
        self._current: _ServedAdapter | None = None
        self._older: list[_ServedAdapter] = []  # those that still have requests, oldest first
        self._unloads: dict[str, asyncio.Task[None]] = {}

    @property
    def in_use(self) -> bool:
        return bool(self._current or self._older)

    async def load(self, folder: Path) -> None:
        """Loads an adapter, which new requests then use. If it is refused, nothing has changed."""
        if not await asyncio.to_thread(folder.parent.exists):
            raise Refusal(f"{folder.parent} is not visible on the engine's node. Put run_dir on a shared volume")
        adapter = _ServedAdapter(_PREFIX + uuid.uuid4().hex)
        loaded = await self._backend().load_adapter(adapter.name, folder)
        self.retire()
        self._current = adapter
        for older in self._older[: -(MAX_IN_USE - 1)]:
            for rid in older.requests:
                self._abort(rid)
        # An earlier worker may have left some behind.
        for name in loaded:
            if name.startswith(_PREFIX) and all(name != each.name for each in [adapter, *self._older]):
                self._unload(name)

    def retire(self) -> None:
        """Makes new requests use no adapter."""
        if self._current:
            self._older.append(self._current)
            self._current = None
            self._unload_if_idle(self._older[-1])

    @contextlib.contextmanager
    def applied_to(self, request: SegmentRequest) -> Iterator[None]:
        """Makes a request use the current adapter, if there is one, which stays loaded until the block ends."""
        adapter = self._current
        if not adapter:
            yield
            return
        request.adapter = adapter.name
        adapter.requests.add(request.id)
        try:
            yield
        except Refusal as refusal:
            if adapter.name in str(refusal):  # no row is to blame for that
                raise EngineFault(f"it has lost its adapter: {refusal}") from None
            raise
        finally:
            adapter.requests.remove(request.id)
            self._unload_if_idle(adapter)

    def _unload_if_idle(self, adapter: _ServedAdapter) -> None:
        """Unloads an old adapter that has no requests. A server that waited for them would hold up every load."""
        if adapter in self._older and not adapter.requests:
            self._older.remove(adapter)
            self._unload(adapter.name)

    def _unload(self, name: str) -> None:
        async def unload() -> None:
            with contextlib.suppress(EngineFault, Refusal):  # the next load finds it, if it is still there
                await self._backend().unload_adapter(name)

        if name not in self._unloads:
            self._unloads[name] = asyncio.create_task(unload())
            self._unloads[name].add_done_callback(lambda _: self._unloads.pop(name))
