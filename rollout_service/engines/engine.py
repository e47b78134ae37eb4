"""One engine's life: starting or reaching it, watching it, and knowing which weights it holds.

`holds` is None whenever the weights are not known for certain, and nothing is generated then.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from rollout_service.config.schema import Config
from rollout_service.core.messages import EngineInfo, PauseMode, Weights
from rollout_service.engines.api import Api, EngineFault, EngineUnusable, Keys, Refusal
from rollout_service.engines.clock import Clock
from rollout_service.engines.server_process import ServerProcess
from rollout_service.engines.sglang.monitor import Monitor
from rollout_service.errors import ConfigError
from rollout_service.model.files import folder_of

T = TypeVar("T")


@dataclass(frozen=True)
class EngineSpec:
    """Where an engine runs. It is attached if it has a `url`."""

    index: int
    url: str | None
    gpus: float
    keys: Keys
    run_id: str
    logs: Path


class Engine(ABC):
    def __init__(self, config: Config, spec: EngineSpec) -> None:
        self.config = config
        self.spec = spec
        self._log_file = spec.logs / f"engine-{spec.index}.log"
        # Silence, an abort and a probe each get this long, so that a hung engine is out before the run stalls.
        self.patience = min(config.budget.stall_seconds / 4, 120)
        self.api: Api = None  # type: ignore[assignment]
        self._process: ServerProcess | None = None
        self.loaded_weights: Weights | None = None
        self._touched = False  # whether an update has begun since the server started
        self.paused: PauseMode | None = None
        self.settings: dict[str, Any] = {}
        self.clock = Clock()
        self._changed = asyncio.Event()
        self.monitor: Monitor = None  # type: ignore[assignment]
        self.halts = 0  # how often generation was halted or let go on
        self._probing: asyncio.Task[None] | None = None

    @abstractmethod
    async def _take_stock(self) -> EngineInfo:
        """Finds out what the server holds and can do, and sets `settings`."""

    @abstractmethod
    async def _exercise(self) -> None:
        """Raises unless the server works."""

    @abstractmethod
    async def _check_identity(self) -> None:
        """Raises if the server has come back as another. It must answer during a pause."""

    def forget_weights(self) -> None:
        self.loaded_weights = None
        self._touched = True

    def halt(self, halted: bool) -> None:
        self.clock.halt(halted)
        self.halts += 1
        self._changed.set()
        self._changed = asyncio.Event()

    async def ready_for(self, lineage: int, version: int) -> Weights:
        while (
            self.clock.halted
            or not self.loaded_weights
            or self.loaded_weights.lineage != lineage
            or self.loaded_weights.version < version
        ):
            await self._changed.wait()
        return self.loaded_weights

    async def within(self, seconds: float, what: str, call: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(seconds):
                return await call
        except TimeoutError:
            raise EngineFault(f"{what} took more than {seconds:g} s") from None

    async def connect(self) -> EngineInfo:
        if self.spec.url:
            self.api = self.api or Api(self.spec.url, self.spec.keys)
        elif not self._process:
            await self._start()
        self.monitor = Monitor(self.api, self.clock, self.patience)
        try:
            info = await self.within(max(self.patience, 10), "answering", self._take_stock())
        except Refusal as refusal:
            raise (EngineUnusable if refusal.status in (401, 403) else EngineFault)(str(refusal)) from None
        self.halt(bool(self.paused))
        return info

    async def watch(self) -> None:
        """Raises once the engine has died, stopped answering, or come back as another."""
        while True:
            await asyncio.sleep(1)
            if self._process and self._process.exit_code is not None:
                raise EngineFault("the server exited")
            try:
                if not self.clock.halted:
                    async with self.clock.timeout(max(min(self.patience, 30), 2)):
                        await self._check_identity()
            except TimeoutError:
                raise EngineFault(f"{self.api.url} has stopped answering") from None

    async def probe(self) -> None:
        """Raises unless the engine works. Callers share one probe."""
        if not self._probing or self._probing.done():
            self._probing = asyncio.create_task(self._probe())
        await asyncio.shield(self._probing)

    async def explain(self, fault: Exception) -> str:
        """A dying server drops its connections first, and its log says more than they do."""
        for _ in range(5 if self._process else 0):
            if self._process and self._process.exit_code is not None:
                return self._process.exit_report()
            await asyncio.sleep(0.1)
        return str(fault)

    def stop(self) -> None:
        if self._probing:
            self._probing.cancel()
        if self.api:
            self.api.close()
        if self._process:
            self._process.kill()
            self._process = self.loaded_weights = self.paused = None
            self._touched = False

    async def starting_model(self) -> str:
        """What the server is to load for the first version."""
        if self.spec.url or not self.config.engine.makes_tokens:
            return self.config.model
        return str(await asyncio.to_thread(folder_of, self.config.model, with_weights=True))

    async def _start(self) -> None:
        seconds = self.config.engine.start_seconds
        try:
            async with asyncio.timeout(seconds):
                model = await self.starting_model()
                self._process = ServerProcess(self.config.engine, model, self.spec.gpus, self._log_file)
                self.api = Api(self._process.url, self._process.keys)
                await self._until_ready()
        except ConfigError as error:
            raise EngineUnusable(str(error)) from None
        except TimeoutError:
            raise EngineUnusable(f"not ready within engine.start_seconds = {seconds:g}; see {self._log_file}") from None

    async def _until_ready(self) -> None:
        while True:
            await asyncio.sleep(0.2)
            assert self._process
            if (code := self._process.exit_code) is not None:
                cause = self._process.exit_report()
                if "No module named 'sglang'" in cause:
                    cause += "\nInstall rollout-service[sglang], or set engine.python to an interpreter that has it"
                hopeless = code > 0 and not self.settings and "in use" not in cause
                raise (EngineUnusable if hopeless else EngineFault)(cause)
            with contextlib.suppress(EngineFault, Refusal):
                return await self._exercise()

    async def _probe(self) -> None:
        """The probe may wait in the engine's line, so tokens for any other request answer it too."""
        began = self.clock.now()
        exercise = asyncio.create_task(self._exercise())
        try:
            async with self.clock.timeout(self.patience):
                while self.monitor.progress.made_tokens_at <= began:
                    if (await asyncio.wait([exercise], timeout=0.25))[0]:
                        return exercise.result()
        except TimeoutError:
            raise EngineFault(f"{self.api.url} did not answer a probe in {self.patience:g} s") from None
        except Refusal as refusal:
            if refusal.status != 503:
                raise EngineFault(str(refusal)) from None
        finally:
            exercise.cancel()
