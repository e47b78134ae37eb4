"""Checks a weight update as it arrives, before the core or any engine hears of it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path

from msgspec.structs import replace

from rollout_service.config.schema import Config
from rollout_service.core.events import WeightsIdentity
from rollout_service.core.messages import NO_CHANGE, Weights
from rollout_service.errors import InvalidRequest, WeightsRefused
from rollout_service.model.files import ModelFiles, has_changed
from rollout_service.protocol import FOLDERS_ONLY, SetWeights
from rollout_service.weights.format.adapter_base import AdapterBase
from rollout_service.weights.format.adapters import is_adapter, plain_adapter
from rollout_service.weights.format.checkpoints import Checker, LanguageModelChecker, fingerprint
from rollout_service.weights.format.layout import Layout
from rollout_service.weights.receive.adapter_store import AdapterStore

KEPT_ADAPTERS = 2  # an engine may still be loading the one before the current one


class UpdateChecker:
    """Checks each update, whether a folder, tensors or an adapter, and stores the adapters that pass."""

    def __init__(self, config: Config, model: ModelFiles, *, checker: Checker, run_dir: Path) -> None:
        self._config = config
        self._model = model
        self._base: tuple[str, AdapterBase] | None = None  # of the last adapter, after the fingerprint of its files
        self._checker = checker
        self._store = AdapterStore(run_dir)
        self._starting_digest = ""
        self._recent: deque[str] = deque(maxlen=KEPT_ADAPTERS)
        self._adapter_calls = asyncio.Lock()  # so that no call's adapter is removed by another

    async def layout(self) -> Layout:
        if not isinstance(self._checker, LanguageModelChecker):
            raise InvalidRequest(FOLDERS_ONLY)
        layout = await asyncio.to_thread(self._checker.layout)
        stored = layout.text_config.get("dtype") or layout.text_config.get("torch_dtype")
        return replace(layout, dtype=self._config.engine.narrow_dtype(stored))

    @contextlib.asynccontextmanager
    async def examined(self, call: SetWeights, current: Weights) -> AsyncIterator[WeightsIdentity]:
        """Checks an update and yields what identifies its weights, or raises `WeightsRefused`.

        The block must make the update durable, since older adapters are deleted if it ends without an error.
        """
        if call.upload:
            adapter = self._store.upload_path(call.upload)
        elif call.path and self._config.engine.makes_tokens and is_adapter(call.path):
            adapter = Path(call.path)
        else:
            yield await self._compared(call, await self._full_weights(call), current)
            return
        async with self._adapter_calls:
            try:
                contents = await asyncio.to_thread(self._copy, adapter, await self.layout(), current)
                yield await self._compared(call, contents, current)
            finally:
                if call.upload:
                    adapter.unlink(missing_ok=True)
            if contents.adapter and contents.adapter not in self._recent:
                self._recent.append(contents.adapter)
            await asyncio.to_thread(self._store.keep_only, self._recent)

    async def _full_weights(self, call: SetWeights) -> WeightsIdentity:
        if self._model.quantization and call.label is None:
            raise WeightsRefused(
                f"The engines' weights are quantized ({self._model.quantization}), and an update would corrupt them. "
                "To train the model, serve it unquantized, or send LoRA adapters with engine.lora."
            )
        if call.path is not None:
            return await asyncio.to_thread(self._checker.check_folder, call.path)
        if call.rendezvous:
            partial = call.partial and (await self.layout()).has_optional_tensors
            return WeightsIdentity(call.id, digest=call.digest, partial=partial)
        return WeightsIdentity()

    def _copy(self, adapter: Path, layout: Layout, current: Weights) -> WeightsIdentity:
        lora = self._config.engine.lora
        if not lora:
            raise WeightsRefused(
                "These weights are a LoRA adapter. Set engine.lora.max_rank, or merge it and send full weights."
            )
        return self._store.add(plain_adapter(adapter, lora, layout, self._base_of(current, layout)))

    def _base_of(self, current: Weights, layout: Layout) -> AdapterBase | None:
        """Returns the full weights that an adapter would go on. The core refuses one on top of tensors."""
        if current.origin == "tensors":
            return None

        def changed() -> bool:
            return fingerprint(current.path) != current.fingerprint if current.path else self._start_has_changed()

        if not self._base or self._base[0] != current.fingerprint:
            base = AdapterBase(self._config.model, layout, folder=current.path, changed=changed)
            self._base = current.fingerprint, base
        return self._base[1]

    def _start_has_changed(self) -> bool:
        return has_changed(self._config.model, self._model.watched)

    async def _compared(self, call: SetWeights, contents: WeightsIdentity, current: Weights) -> WeightsIdentity:
        """Adds the starting model's digest if the call claims its version, so that the core can compare the two."""
        claims_it = call.version == self._config.start_step and not call.rewind and current.origin == "model"
        if claims_it and call.label is None and contents.digest != NO_CHANGE:
            self._starting_digest = self._starting_digest or await asyncio.to_thread(self._digest_of_the_start, call)
            contents.starting_digest = self._starting_digest
        return contents

    def _digest_of_the_start(self, call: SetWeights) -> str:
        """Takes the digest of the config's model or, if that was overwritten, of a copy that the call names."""
        if not self._start_has_changed():
            return self._checker.starting_digest()
        if call.path and not has_changed(call.path, self._model.watched):
            return self._checker.check_folder(call.path).digest
        raise WeightsRefused(
            f"The files of {self._config.model} have been changed, so these weights cannot be compared with version "
            f"{call.version}. Send a copy of the original folder, or replace it with rewind({call.version}, weights)."
        )
