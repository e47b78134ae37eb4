"""An attached engine that the trainer updates and pauses by itself. The service only reads its labels.

A label means nothing until the trainer says which version it stands for. A sample with tokens under a newer label
waits for that. Requests have no deadline, since they hang for as long as the trainer's pause lasts.
"""

import asyncio
from typing import Any

from rollout_service.core.messages import EngineInfo, PauseMode, Weights
from rollout_service.engines.engine import EngineSpec, within
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.responses import Request, Response
from rollout_service.engines.sglang.api import Segment
from rollout_service.engines.sglang.command import refuse_wrong_samples
from rollout_service.engines.sglang.sampling import TokenSampler
from rollout_service.engines.sglang.server import UNTOUCHED, SglangServer

KEPT_LABELS = 1024  # far more updates than one sample can span
ANSWER_SECONDS = 30
RETRY_SECONDS = 0.1
_NO_DEADLINE = 1e7


class ObservedEngine(SglangServer):
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self.timeout = _NO_DEADLINE
        self._sampler = _ObservedSampler(self)
        self._versions: dict[tuple[int, str], int] = {}  # by lineage and label

    def version_of(self, label: str, lineage: int) -> int | None:
        return self._versions.get((lineage, label))

    async def sample(self, request: Request) -> Response:
        return await self._sampler.sample(request)

    def interrupt(self, request: Request) -> None:
        self._sampler.interrupt(request)

    async def load(self, weights: Weights) -> None:
        """Loads nothing: it checks that the server has the label, and notes the version that this stands for."""
        served = await self._model_info()
        label = str(served.get("weight_version", UNTOUCHED))
        wanted = weights.fingerprint if weights.origin == "label" else UNTOUCHED
        if label != wanted:
            raise Refusal(f"{self.api.url} has the weight label {label!r}, not {wanted!r}")
        await self._identify(served)  # not in `_inspect`, since an attached teacher may have no `model`
        if self.stranger and weights.origin == "model":
            raise self.stranger_error("engine.observe_only is set")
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

    async def _inspect(self) -> EngineInfo:
        self.loaded_weights = None
        self.settings = await within(ANSWER_SECONDS, "answering", self.api.get("server_info"))
        refuse_wrong_samples(self.spec, self.settings, self.api.url)
        return self._info()

    async def _check_works(self) -> None:
        await self._label()

    async def _check_identity(self) -> None:
        await self._label()

    async def _label(self) -> str:
        return str((await self._model_info()).get("weight_version", UNTOUCHED))

    async def _model_info(self) -> dict[str, Any]:
        return await within(ANSWER_SECONDS, "answering", self.api.get("model_info"))


class _ObservedSampler(TokenSampler):
    _engine: ObservedEngine

    async def _after_an_empty_reply(self, earlier: int) -> int:
        """The trainer's pauses abort requests, so no number of them is a fault."""
        await asyncio.sleep(RETRY_SECONDS)
        return 0

    async def _labelled(self, segment: Segment, request: Request, sent_to: Weights) -> Response | None:
        if any(self._engine.version_of(span.version, request.lineage) is None for span in segment.spans):
            await self._engine.label_announced()
        try:
            return await super()._labelled(segment, request, sent_to)
        except EngineFault:  # their label was never announced, so their version cannot be known
            await asyncio.sleep(RETRY_SECONDS)
            return None
