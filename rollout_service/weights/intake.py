"""The service's first look at an update, before the core or any engine has a part in it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path

from rollout_service.config.schema import Config
from rollout_service.core.digests import NO_CHANGE
from rollout_service.core.events import Contents
from rollout_service.errors import InvalidRequest, WeightsRefused
from rollout_service.protocol import FOLDERS_ONLY, SetWeights
from rollout_service.weights.adapter_store import AdapterStore
from rollout_service.weights.adapters import is_adapter, plain_adapter
from rollout_service.weights.checkpoints import Checker, LanguageModelChecker
from rollout_service.weights.layout import Layout

KEPT_ADAPTERS = 2  # an engine may still be loading the one before the current one


class Intake:
    def __init__(self, config: Config, checker: Checker, run_dir: Path) -> None:
        self._config = config
        self._checker = checker
        self._store = AdapterStore(run_dir)
        self._starting_digest = ""
        self._recent: deque[str] = deque(maxlen=KEPT_ADAPTERS)
        self._adapter_calls = asyncio.Lock()  # so that no call's adapter is removed by another

    async def layout(self) -> Layout:
        if not isinstance(self._checker, LanguageModelChecker):
            raise InvalidRequest(FOLDERS_ONLY)
        return await asyncio.to_thread(self._checker.layout)

    @contextlib.asynccontextmanager
    async def examined(self, call: SetWeights) -> AsyncIterator[Contents]:
        """Raises `WeightsRefused`. A block that ends without an error has made the update durable."""
        if call.upload:
            adapter = self._store.upload_path(call.upload)
        elif call.path and self._config.engine.makes_tokens and is_adapter(call.path):
            adapter = Path(call.path)
        else:
            yield await self._compared(call, await self._full_weights(call))
            return
        async with self._adapter_calls:
            try:
                contents = await asyncio.to_thread(self._copy, adapter, await self.layout())
                yield await self._compared(call, contents)
            finally:
                if call.upload:
                    adapter.unlink(missing_ok=True)
            if contents.adapter and contents.adapter not in self._recent:
                self._recent.append(contents.adapter)
            await asyncio.to_thread(self._store.keep_only, self._recent)

    async def _full_weights(self, call: SetWeights) -> Contents:
        if call.path is not None:
            return await asyncio.to_thread(self._checker.check_folder, call.path)
        if call.rendezvous:
            partial = call.partial and (await self.layout()).has_optional_tensors
            return Contents(call.id, digest=call.digest, partial=partial)
        return Contents()

    def _copy(self, adapter: Path, layout: Layout) -> Contents:
        lora = self._config.engine.lora
        if not lora:
            raise WeightsRefused(
                "These weights are a LoRA adapter. Set engine.lora.max_rank, or merge it and send full weights."
            )
        return self._store.add(plain_adapter(adapter, lora, layout))

    async def _compared(self, call: SetWeights, contents: Contents) -> Contents:
        """The starting model is read only for a call that claims its version."""
        claims_it = call.version == self._config.start_step and not call.rewind
        if claims_it and call.label is None and contents.digest != NO_CHANGE:
            self._starting_digest = self._starting_digest or await asyncio.to_thread(self._checker.starting_digest)
            contents.starting_digest = self._starting_digest
        return contents
