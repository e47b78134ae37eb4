"""An attached engine that the trainer updates and pauses by itself. The service only reads its labels.

A label means nothing until the trainer says which version it stands for. A sample with tokens under a newer label
waits for that. Requests have no deadline, since they hang for as long as the trainer's pause lasts.
"""

import asyncio

from rollout_service.core.messages import EngineInfo, PauseMode, TransferRole, Weights
from rollout_service.engines.engine import EngineSpec, within
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.responses import Request, Response
from rollout_service.engines.tokens.backend import STARTING_LABEL, Segment, ServedModel
from rollout_service.engines.tokens.engine import TokenEngine

KEPT_LABELS = 1024  # far more updates than one sample can span
ANSWER_SECONDS = 30
RETRY_SECONDS = 0.1
_NO_DEADLINE = 1e7


class ObservedEngine(TokenEngine):
    """A token engine that never writes to its server."""

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self.timeout = _NO_DEADLINE
        self._versions: dict[tuple[int, str], int] = {}  # by lineage and label

    async def load(self, weights: Weights) -> None:
        """Loads nothing: it checks that the server has the label, and notes the version that this stands for."""
        served = await self._served_model()
        wanted = weights.fingerprint if weights.origin == "label" else STARTING_LABEL
        if served.label != wanted:
            raise Refusal(f"{self.api.url} has the weight label {served.label!r}, not {wanted!r}")
        await self._identify(served)  # not in `_inspect`, since an attached teacher may have no `model`
        if self._stranger and weights.origin == "model":
            raise self._stranger_error("engine.observe_only is set")
        self._versions[weights.lineage, served.label] = weights.version
        if len(self._versions) > KEPT_LABELS:
            del self._versions[next(iter(self._versions))]
        self.loaded_weights = weights
        self.halt(False)

    async def set_pause(self, mode: PauseMode | None) -> None:
        if mode:
            raise Refusal("with engine.observe_only, the trainer pauses its engines itself")

    async def begin_transfer(self, role: TransferRole) -> None:
        raise Refusal("with engine.observe_only, the trainer updates its engines itself")

    def _version_of(self, label: str, lineage: int) -> int | None:
        return self._versions.get((lineage, label))

    async def _after_an_empty_reply(self, earlier: int) -> int:
        """Waits and counts nothing: the trainer's pauses abort requests, so no number of empty replies is a fault."""
        await asyncio.sleep(RETRY_SECONDS)
        return 0

    async def _with_versions(self, segment: Segment, request: Request, sent_to: Weights) -> Response | None:
        if any(self._version_of(span.version, request.lineage) is None for span in segment.spans):
            await self._until_label_is_announced()
        try:
            return await super()._with_versions(segment, request, sent_to)
        except EngineFault:  # their label was never announced, so their version cannot be known
            await asyncio.sleep(RETRY_SECONDS)
            return None

    async def _until_label_is_announced(self) -> None:
        """Returns once the trainer has said what the server's present label stands for, or has moved on from it."""
        changed = self._changed
        label = (await self._served_model()).label
        if not self.loaded_weights or (self.loaded_weights.lineage, label) not in self._versions:
            await changed.wait()

    async def _inspect(self) -> EngineInfo:
        self.loaded_weights = None
        self.can = await within(ANSWER_SECONDS, "answering", self.backend.inspect())
        return self._info()

    async def _check_works(self) -> None:
        await self._served_model()

    async def _check_identity(self) -> None:
        await self._served_model()

    async def _served_model(self) -> ServedModel:
        return await within(ANSWER_SECONDS, "answering", self.backend.served_model())
