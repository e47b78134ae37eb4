"""An attached engine that the trainer updates and pauses by itself. The service only reads its labels.

A label means nothing until the trainer says which version it stands for. A sample with tokens under a newer label
waits for that. Requests have no deadline, since they hang for as long as the trainer's pause lasts.
"""

import asyncio

from rollout_service.config.schema import Config
from rollout_service.core.messages import EngineInfo, PauseMode, Weights
from rollout_service.engines.api import EngineFault, Refusal, Segment
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.responses import Request, Response
from rollout_service.engines.sglang.sampling import TokenSampler
from rollout_service.engines.sglang.server import UNTOUCHED, TokenEngine

KEPT_LABELS = 1024
_NO_DEADLINE = 1e7


class ObservedEngine(TokenEngine):
    def __init__(self, config: Config, spec: EngineSpec) -> None:
        super().__init__(config, spec)
        self.patience = _NO_DEADLINE
        self._versions: dict[tuple[int, str], int] = {}  # by lineage and label

    def version_of(self, label: str, lineage: int) -> int | None:
        return self._versions.get((lineage, label))

    async def load(self, weights: Weights) -> None:
        label = await self._label()
        wanted = weights.fingerprint if weights.origin == "label" else UNTOUCHED
        if label != wanted:
            raise Refusal(f"{self.api.url} has the weight label {label!r}, not {wanted!r}")
        self._versions[weights.lineage, label] = weights.version
        if len(self._versions) > KEPT_LABELS:
            del self._versions[next(iter(self._versions))]
        self.loaded_weights = weights
        self.halt(False)

    async def set_pause(self, mode: PauseMode | None) -> None:
        if mode:
            raise Refusal("with engine.observe_only, the trainer pauses its engines itself")

    async def label_announced(self) -> None:
        """Returns once the trainer has said what the server's present label stands for, or has moved on from it."""
        changed = self._changed
        label = await self._label()
        if not self.loaded_weights or (self.loaded_weights.lineage, label) not in self._versions:
            await changed.wait()

    async def _take_stock(self) -> EngineInfo:
        self.loaded_weights, self.settings = None, await self.within(30, "answering", self.api.get("server_info"))
        return self._info()

    async def _exercise(self) -> None:
        await self._label()

    async def _check_identity(self) -> None:
        await self._label()

    async def _label(self) -> str:
        return str((await self.within(30, "answering", self.api.get("model_info"))).get("weight_version", UNTOUCHED))


class ObservedSampler(TokenSampler):
    _engine: ObservedEngine

    async def _after_an_empty_reply(self, earlier: int) -> int:
        await asyncio.sleep(0.1)
        return 0

    async def _labelled(self, segment: Segment, request: Request) -> Response | None:
        if any(self._engine.version_of(span.version, request.lineage) is None for span in segment.spans):
            await self._engine.label_announced()
        try:
            return await super()._labelled(segment, request)
        except EngineFault:  # their label was never announced, so their version cannot be known
            await asyncio.sleep(0.1)
            return None
