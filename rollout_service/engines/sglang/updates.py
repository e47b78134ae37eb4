"""Changing SGLang's weights, and pausing it. A failure leaves it halted until a whole update succeeds."""

import asyncio
import contextlib
import logging

from rollout_service.core.messages import PauseMode, Weights
from rollout_service.engines.engine import check_unchanged
from rollout_service.engines.errors import Refusal
from rollout_service.engines.sglang.server import SglangServer
from rollout_service.protocol import Rendezvous, TensorSpec

RELEASE_TRIES = 20
RELEASE_RETRY_SECONDS = 0.25
_log = logging.getLogger(__name__)


class Updates:
    """The public methods are those of `Engine`."""

    def __init__(self, engine: SglangServer) -> None:
        self._engine = engine
        self._recompute = engine.config.engine.kv_cache_on_update == "recompute"
        self._group: str | None = None  # the name of the process group that it shares with the trainer

    async def load(self, weights: Weights) -> None:
        engine = self._engine
        path = weights.path or await engine.starting_model()
        await check_unchanged(weights)
        await self._halt()
        label = engine.label_of(weights)
        await engine.api.control(
            "update_weights_from_disk", model_path=path, weight_version=label, flush_cache=self._recompute
        )
        await check_unchanged(weights)  # it may have been rewritten while it was read
        await self._go_on(weights)

    async def begin_transfer(self, rendezvous: Rendezvous | None, rank: int, world_size: int) -> None:
        api = self._engine.api
        if rendezvous:
            with contextlib.suppress(Refusal):
                if self._group:
                    await api.control("destroy_weights_update_group", group_name=self._group)
            self._group = rendezvous.name
            await api.control(
                "init_weights_update_group",
                master_address=rendezvous.address,
                master_port=rendezvous.port,
                group_name=rendezvous.name,
                rank_offset=rank,
                world_size=world_size,
                backend=rendezvous.backend,
            )
        await self._halt()
        # Should this worker die halfway, the next must not take the old label at its word.
        await api.control("update_weight_version", new_version="unknown", abort_all_requests=False)
        await api.control("begin_weight_update")

    async def receive(self, tensors: list[TensorSpec], weights: Weights) -> None:
        await self._engine.api.control(
            "update_weights_from_distributed",
            names=[tensor.name for tensor in tensors],
            dtypes=[tensor.dtype for tensor in tensors],
            shapes=[tensor.shape for tensor in tensors],
            group_name=self._group,
            weight_version=self._engine.label_of(weights),
            flush_cache=self._recompute,
        )

    async def end_transfer(self, weights: Weights | None) -> None:
        await self._engine.api.control("end_weight_update")
        if weights:
            await self._go_on(weights)

    async def set_pause(self, mode: PauseMode | None) -> None:
        engine = self._engine
        api = self._engine.api
        if engine.paused == "release":
            await api.control("resume_memory_occupation")
        if mode:
            engine.halt(True)
            await api.control("pause_generation", mode="abort")  # open samples keep their tokens, in the worker
            engine.paused = mode
            if mode == "release":
                await self._release_memory()
        elif engine.paused:
            engine.paused = None
            if engine.loaded_weights:
                await self._go_on(engine.loaded_weights)
        else:  # the pause was refused
            engine.halt(not engine.loaded_weights)

    async def _release_memory(self) -> None:
        engine = self._engine
        settings = self._engine.settings
        for tries_left in reversed(range(RELEASE_TRIES)):
            try:
                await engine.api.control("release_memory_occupation")
                break
            except Refusal as refusal:  # SGLang can count as busy for a moment after its last reply
                if not tries_left or refusal.status != 400:
                    raise
                await asyncio.sleep(RELEASE_RETRY_SECONDS)
        if settings.get("enable_memory_saver") and not settings.get("enable_weights_cpu_backup"):
            engine.forget_weights()  # they were freed too
        elif settings.get("device") == "cuda" and not settings.get("enable_memory_saver"):
            _log.warning("No GPU memory was released: start SGLang with engine.args.enable_memory_saver=true.")

    async def _halt(self) -> None:
        """Before an update. Open requests stay in the server, with or without their KV cache."""
        engine = self._engine
        if engine.paused == "release":
            await engine.api.control("resume_memory_occupation", tags=["weights"])
        engine.halt(True)
        if not engine.paused:
            try:
                await engine.api.control("pause_generation", mode="retract" if self._recompute else "in_place")
            except Refusal:
                engine.halt(not engine.loaded_weights)
                raise
        engine.forget_weights()

    async def _go_on(self, weights: Weights) -> None:
        engine = self._engine
        if not engine.paused:
            await engine.api.control("continue_generation")
        engine.loaded_weights = weights
        engine.halt(bool(engine.paused))
