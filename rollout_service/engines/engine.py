"""One engine's life: starting or reaching it, watching it, and knowing which weights it holds.

`holds` is None whenever the weights are not known for certain, and nothing is generated then.
"""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, TypeVar

from rollout_service.config.schema import Config
from rollout_service.core.fleet import EngineInfo
from rollout_service.core.ledger import PauseMode
from rollout_service.core.messages import Weights
from rollout_service.engines.api import Api, EngineFault, EngineUnusable, Keys, Piece, Refusal
from rollout_service.engines.model_files import folder_of
from rollout_service.engines.server_process import ServerProcess
from rollout_service.errors import ConfigError

T = TypeVar("T")
UNTOUCHED = "default"  # SGLang's label for the weights that it started with
MAX_AUTOMATIC_CONCURRENCY = 512
_log = logging.getLogger(__name__)


class Engine:
    def __init__(self, config: Config, index: int, gpus: float, keys: Keys, run_id: str, logs: Path) -> None:
        self.config, self._index, self._gpus, self._keys = config, index, gpus, keys
        self._run_id, self._log_file = run_id, logs / f"engine-{index}.log"
        # A request, its abort and a probe each get this long, so that a hung engine is out before the run stalls.
        self.patience = min(config.budget.stall_seconds / 4, 120)
        self.api: Api = None  # type: ignore[assignment]
        self._process: ServerProcess | None = None
        self.holds: Weights | None = None
        self._touched = False  # a failed update changes the weights, but not their label
        self.paused: PauseMode | None = None
        self.settings: dict[str, Any] = {}
        self.renormalizes = False
        self.halts = 0  # how often generation was halted or let go on
        self._ran, self._running_since = 0.0, time.monotonic()
        self._halted, self._changed = False, asyncio.Event()
        self._probing: asyncio.Task[None] | None = None

    def label_of(self, weights: Weights) -> str:
        return f"{self._run_id}.{weights.lineage}.{weights.version}"

    def version_of(self, label: str, lineage: int) -> int | None:
        if label == UNTOUCHED:
            return self.config.start_step if lineage == 0 else None
        version = label.removeprefix(f"{self._run_id}.{lineage}.")
        return int(version) if version != label and version.isdecimal() else None

    def forget_weights(self) -> None:
        self.holds, self._touched = None, True

    def halt(self, halted: bool) -> None:
        self._ran, self._running_since = self._clock(), time.monotonic()
        self._halted, self.halts = halted, self.halts + 1
        self._changed.set()
        self._changed = asyncio.Event()

    async def ready_for(self, lineage: int, version: int) -> None:
        while self._halted or not self.holds or self.holds.lineage != lineage or self.holds.version < version:
            await self._changed.wait()

    async def finishes(self, task: asyncio.Future[Any], seconds: float) -> bool:
        """Waits for the task, for this many seconds of generation."""
        deadline = self._clock() + seconds
        while not task.done() and (left := deadline - self._clock()) > 0:
            await asyncio.wait([task], timeout=max(left, 0.05))
        return task.done()

    def _clock(self) -> float:
        """Stands still while generation is halted."""
        return self._ran + (0 if self._halted else time.monotonic() - self._running_since)

    async def within(self, seconds: float, what: str, call: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(seconds):
                return await call
        except TimeoutError:
            raise EngineFault(f"{what} took more than {seconds:g} s") from None

    async def connect(self) -> EngineInfo:
        config = self.config.engine
        if not self.api and config.urls:
            self.api = Api(config.urls[self._index], self._keys)
        if not config.urls and not self._process:
            await self._start()
        try:
            return await self.within(max(self.patience, 10), "answering", self._take_stock())
        except Refusal as refusal:
            raise (EngineUnusable if refusal.status in (401, 403) else EngineFault)(str(refusal)) from None

    async def watch(self) -> None:
        """Raises once the engine has died, stopped answering, or come back as another."""
        while True:
            for _ in range(10):
                await asyncio.sleep(0.1)
                self._check_process()
            if not self._halted:
                check = asyncio.ensure_future(self._check_label())
                try:
                    if not await self.finishes(check, max(min(self.patience, 30), 2)):
                        raise EngineFault(f"{self.api.url} has stopped answering")
                    check.result()
                finally:
                    check.cancel()

    async def probe(self) -> None:
        """Raises unless the engine can make a token. Callers share one probe."""
        if not self._probing or self._probing.done():
            self._probing = asyncio.create_task(self._probe())
        await asyncio.shield(self._probing)

    async def explain(self, fault: Exception) -> str:
        """A dying server drops its connections first, and its log says more than they do."""
        for _ in range(5 if self._process else 0):
            if self._process and self._process.exit_code is not None:
                return self._process.obituary()
            await asyncio.sleep(0.1)
        return str(fault)

    def stop(self) -> None:
        if self._probing:
            self._probing.cancel()
        if self._process:
            self._process.kill()
            self._process = self.holds = self.paused = None
            self._touched = False

    async def _start(self) -> None:
        seconds = self.config.engine.start_seconds
        try:
            async with asyncio.timeout(seconds):
                model = await asyncio.to_thread(folder_of, self.config.model, with_weights=True)
                self._process = ServerProcess(self.config.engine, model, self._gpus, self._log_file)
                if self.api:
                    await self.api.close()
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
                cause = self._process.obituary()
                if "No module named 'sglang'" in cause:
                    cause += "\nInstall rollout-service[sglang], or set engine.python to an interpreter that has it"
                raise (EngineUnusable if code > 0 and not self.settings and "in use" not in cause else EngineFault)(
                    cause
                )
            with contextlib.suppress(EngineFault, Refusal):
                await self._one_token()
                return

    async def _take_stock(self) -> EngineInfo:
        served = await self.api.get("model_info")
        label = served.get("weight_version", UNTOUCHED)
        if self.config.engine.urls and label == UNTOUCHED and not self.settings:
            self._warn_of_another_model(str(served.get("model_path") or self.config.model))
        self.settings = await self.api.get("server_info")
        if not self.holds or label != self.label_of(self.holds):
            self.holds = Weights(self.config.start_step) if label == UNTOUCHED and not self._touched else None
        if not self.paused:
            await self._undo_leftovers()
            await self._one_token()
            await self._try_renormalizing()
        self.halt(bool(self.paused))
        settings, states = self.settings, self.settings.get("internal_states") or [{}]
        slots = states[0].get("effective_max_running_requests_per_dp") or settings.get("max_running_requests") or 256
        slots = min(slots * len(states), MAX_AUTOMATIC_CONCURRENCY)
        return EngineInfo(
            capacity=self.config.engine.concurrency or slots + slots // 16,
            holds=self.holds,
            paused=self.paused,
            context=settings.get("max_req_input_len"),
            ranks=settings.get("tp_size", 1),
            device=settings.get("device") or "cuda",
        )

    def _warn_of_another_model(self, served: str) -> None:
        """Paths differ from machine to machine, so another name is a reason to look, not a proof."""
        if Path(self.config.model).name not in served:
            message = (
                "%s serves %s, and its tokens will count as those of %s. Make sure that they are the same weights."
            )
            _log.warning(message, self.api.url, served, self.config.model)

    async def _undo_leftovers(self) -> None:
        """A worker that died may have left the server in the middle of a pause or an update."""
        routes = ["resume_memory_occupation"] * bool(self.settings.get("enable_memory_saver"))
        for route in [*routes, *["end_weight_update"] * (not self.holds), "continue_generation"]:
            with contextlib.suppress(Refusal):
                await self.api.control(route)

    async def _try_renormalizing(self) -> None:
        sampling = self.config.sampling
        if not sampling.truncates:
            return
        with contextlib.suppress(Refusal):
            piece = await self._one_token({"top_p": sampling.top_p, "top_k": sampling.top_k or -1}, mask=True)
            self.renormalizes = piece.renormalized is not None
        if not self.renormalizes:
            _log.warning(
                "Engine %d cannot give renormalized log-probs for these sampling settings, so samples carry only "
                "those from before top-p and top-k. SGLang 1.0 gives them if sampling.top_k is set, to 4096 at most.",
                self._index,
            )

    async def _one_token(self, sampling: dict[str, float] | None = None, mask: bool = False) -> Piece:
        body = {
            "rid": uuid.uuid4().hex,
            "input_ids": [0],
            "sampling_params": {"max_new_tokens": 1, **(sampling or {})},
            "return_logprob": True,
        }
        piece = await self.api.generate(body | ({"return_sampling_mask": True} if mask else {}))
        if not len(piece.ids) and not self._halted:
            raise EngineFault(f"{self.api.url} answers, but makes no tokens")
        return piece

    async def _probe(self) -> None:
        attempt = asyncio.ensure_future(self._one_token())
        try:
            if not await self.finishes(attempt, self.patience):
                raise EngineFault(f"{self.api.url} made no token in {self.patience:g} s")
            attempt.result()
        except Refusal as refusal:
            if refusal.status != 503:
                raise EngineFault(str(refusal)) from None
        finally:
            attempt.cancel()

    async def _check_label(self) -> None:
        holds, halts = self.holds, self.halts
        try:
            label = (await self.api.get("model_info")).get("weight_version", UNTOUCHED)
        except (EngineFault, Refusal):
            return await self.probe()  # one dropped connection proves nothing
        untouched = holds and holds.origin == "model" and label == UNTOUCHED
        if holds and halts == self.halts and label != self.label_of(holds) and not untouched:
            raise EngineFault(f"{self.api.url} was restarted, or someone else changed its weights")
        return None

    def _check_process(self) -> None:
        if self._process and self._process.exit_code is not None:
            raise EngineFault("the server exited")
