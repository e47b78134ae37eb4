"""The protocol between a worker and its engine. docs/architecture.md says how to add a kind.

Every kind keeps these rules.

- `loaded_weights` is None whenever the weights are not known for certain, and nothing is generated then.
- A failure is an `EngineFault` if the engine is to blame, and a `Refusal` if the request is.
- It runs on the worker's event loop, so it neither blocks nor imports torch. The model has a process of its own.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

from rollout_service import clock
from rollout_service.config.schema import Config
from rollout_service.core.messages import EngineInfo, EngineLoad, PauseMode, TransferRole, Weights
from rollout_service.engines.api import Keys
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.progress import Progress
from rollout_service.engines.responses import Request, Response
from rollout_service.model.architecture import ExpertLayout
from rollout_service.model.files import ModelFiles
from rollout_service.protocol import TensorSpec
from rollout_service.records import Ids
from rollout_service.weights.format.checkpoints import Checker

T = TypeVar("T")
MAX_TIMEOUT_SECONDS = 120
TICK_SECONDS = 0.25
_NO_TENSORS = "this engine takes weights from a folder, not as tensors"


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """All that one engine is made from."""

    config: Config
    index: int
    url: str | None  # of a running server to attach to
    gpus: float
    keys: Keys  # of that server
    run_id: str
    logs: Path
    adapters: Path  # the folder of the run's LoRA adapters
    vocabulary: int | None
    decode: Callable[[Ids], str]  # it may block
    experts: ExpertLayout | None = None  # if samples are to have routed experts
    model: ModelFiles | None = None  # as the run found it at its start
    only_scores: bool = False  # whether it is a teacher's, which neither samples nor takes updates


class Clock:
    """A clock that stands still while generation is halted, so that a pause or an update times no request out."""

    def __init__(self) -> None:
        self._ran = 0.0
        self._running_since = clock.now()
        self.halted = False

    def now(self) -> float:
        if self.halted:
            return self._ran
        return self._ran + clock.now() - self._running_since

    def halt(self, halted: bool) -> None:
        self._ran = self.now()
        self._running_since = clock.now()
        self.halted = halted

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """Times out after so many seconds of generation. It counts ticks, so a stall of this process does not count."""

        async def count() -> None:
            left = seconds
            while left > 0:
                await asyncio.sleep(TICK_SECONDS)
                if not self.halted:
                    left -= TICK_SECONDS
            limit.reschedule(0)

        async with asyncio.timeout(None) as limit:
            counting = asyncio.create_task(count())
            try:
                yield
            finally:
                counting.cancel()


class Engine(ABC):
    """One inference server, as its worker drives it: many `sample` calls at once, but one pause or update at a time."""

    checker: ClassVar[type[Checker]] = Checker  # checks new weights, before any engine sees them

    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self.config = spec.config
        # Silence, an abort and a probe each get this long, so that a hung engine is out before the run stalls.
        self.timeout = min(spec.config.budget.stall_seconds / 4, MAX_TIMEOUT_SECONDS)
        self.loaded_weights: Weights | None = None
        self.paused: PauseMode | None = None
        self.clock = Clock()
        self._changed = asyncio.Event()  # set, and replaced, when generation is next halted or let go on
        # For the worker's scheduler. An engine that cannot tell how it is doing leaves both alone.
        self.progress = Progress(self.timeout)
        self.on_reading: Callable[[EngineLoad], float] = lambda _: 1.0  # returns the seconds until the next

    @abstractmethod
    async def connect(self) -> EngineInfo:
        """Starts the engine, or reaches it. It is called again after `stop`, and by each new assembler."""

    @abstractmethod
    async def sample(self, request: Request) -> Response:
        """Waits for the request's weights, with `ready_for`, and makes one response."""

    @abstractmethod
    def interrupt(self, request: Request) -> None:
        """Makes `sample` raise `Interrupted` soon, if the engine can stop halfway. It may be called again."""

    @abstractmethod
    async def load(self, weights: Weights) -> None:
        """Takes the weights of a folder or a label, or the starting model's. Open requests must outlive it."""

    @abstractmethod
    async def set_pause(self, mode: PauseMode | None) -> None:
        """Pauses the engine and returns once nothing is being generated, or resumes it if `mode` is None."""

    @abstractmethod
    async def watch(self) -> None:
        """Runs until the engine has died, stopped answering, or come back as another, and then raises."""

    @abstractmethod
    async def probe(self) -> None:
        """Raises unless the engine works. It tells a bad request from a bad engine."""

    @abstractmethod
    def stop(self) -> None:
        """Ends whatever `connect` started."""

    async def explain(self, fault: EngineFault) -> str:
        """Says why the engine is down, for the log and `/health`."""
        return str(fault)

    async def begin_transfer(self, role: TransferRole) -> None:
        """Gets ready for the trainer's tensors."""
        raise Refusal(_NO_TENSORS)

    async def receive(self, tensors: list[TensorSpec], weights: Weights) -> None:
        """Takes one bucket, which the trainer is broadcasting."""
        raise Refusal(_NO_TENSORS)

    async def end_transfer(self, weights: Weights | None) -> None:
        """Ends a transfer and generates with its weights. `weights` is None if the transfer broke off."""
        raise Refusal(_NO_TENSORS)

    def halt(self, halted: bool) -> None:
        """Stops or restarts the clock and new requests. Call it whenever `loaded_weights` becomes known."""
        self.clock.halt(halted)
        self._changed.set()
        self._changed = asyncio.Event()

    async def ready_for(self, lineage: int, version: int) -> Weights:
        """Waits until the engine generates with this version or a later one, and returns the weights."""
        while True:
            weights = self.loaded_weights
            if weights and not self.clock.halted and weights.lineage == lineage and weights.version >= version:
                return weights
            await self._changed.wait()


async def within(seconds: float, what: str, call: Awaitable[T]) -> T:
    """Awaits a call to an engine, and raises `EngineFault` if it takes longer than `seconds`."""
    try:
        async with clock.timeout(seconds):
            return await call
    except TimeoutError:
        raise EngineFault(f"{what} took more than {seconds:g} s") from None
