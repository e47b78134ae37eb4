"""Changing SGLang's weights, and pausing it. A failure leaves it halted until a whole update succeeds."""

import asyncio
import contextlib

from rollout_service.core.messages import PauseMode, TransferRole, Weights
from rollout_service.engines.errors import Refusal
from rollout_service.engines.sglang import limits
from rollout_service.engines.sglang.server import SglangServer
from rollout_service.protocol import TensorSpec

IDLE_TRIES = 80
IDLE_RETRY_SECONDS = 0.25
_MEMORY_TAGS = frozenset({"weights", "kv_cache", "cuda_graph"})
_UNKNOWN = "unknown"  # a label that names no version


class Updates:
    """The public methods are those of `Engine`."""

    def __init__(self, engine: SglangServer) -> None:
        self._engine = engine
        self._recompute = engine.config.engine.kv_cache_on_update == "recompute"
        self._group: str | None = None  # the name of the process group that it shares with the trainer
        self._released: frozenset[str] = frozenset()  # the tags of the memory that has yet to be resumed

    async def load(self, weights: Weights) -> None:
        try:
            await self._load(weights)
        except Refusal as refusal:
            if self._engine.stranger and weights.origin == "model":
                raise self._engine.stranger_error(refusal) from None
            raise

    async def begin_transfer(self, role: TransferRole) -> None:
        api = self._engine.api
        if rendezvous := role.rendezvous:
            with contextlib.suppress(Refusal):
                if self._group:
                    await api.control("destroy_weights_update_group", group_name=self._group)
            self._group = rendezvous.name
            await api.control(
                "init_weights_update_group",
                master_address=rendezvous.address,
                master_port=rendezvous.port,
                group_name=rendezvous.name,
                rank_offset=role.rank,
                world_size=role.world_size,
                backend=rendezvous.backend,
            )
        await self._halt()
        if role.weights.partial or limits.drafts_from_the_checkpoint(self._engine.settings):  # which gets no tensors
            await self._restore_if_freed()
        # Should this worker die halfway, the next must not take the old label at its word.
        await api.control("update_weight_version", new_version=_UNKNOWN, abort_all_requests=False)
        await api.control("begin_weight_update", **self._selector)

    async def receive(self, tensors: list[TensorSpec], weights: Weights) -> None:
        await self._engine.api.control(
            "update_weights_from_distributed",
            names=[tensor.name for tensor in tensors],
            dtypes=[tensor.dtype for tensor in tensors],
            shapes=[tensor.shape for tensor in tensors],
            group_name=self._group,
            weight_version=self._engine.label_of(weights),
            flush_cache=self._recompute,
            **self._selector,
        )

    async def end_transfer(self, weights: Weights | None) -> None:
        await self._engine.api.control("end_weight_update")
        if weights:
            await self._take_up(weights)

    async def set_pause(self, mode: PauseMode | None) -> None:
        engine = self._engine
        api = self._engine.api
        if mode == "release" and (cause := limits.why_no_release(engine.settings)):
            raise Refusal(cause)
        if engine.paused == "release":
            await self._resume_memory(_MEMORY_TAGS)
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

    @property
    def _selector(self) -> dict[str, str]:
        """Restricts the update to the target model under speculative decoding."""
        return {"selector": "target"} if limits.speculates(self._engine.settings) else {}

    async def _load(self, weights: Weights) -> None:
        engine = self._engine
        if weights.adapter and engine.loaded_weights and _same_files(engine.loaded_weights, weights):
            await engine.adapters.load(engine.spec.adapters / weights.adapter.name)
            engine.loaded_weights = weights
            engine.halt(bool(engine.paused))
            return
        if cause := limits.why_no_folders(engine.settings):
            raise Refusal(cause)
        await engine.check_files(weights)
        await self._halt()
        if weights.partial:
            await self._restore_if_freed()
        await self._read(weights.path or await engine.starting_model(), engine.label_of(weights.base))
        await engine.check_files(weights)  # it may have been rewritten while it was read
        if weights.adapter:
            await engine.adapters.load(engine.spec.adapters / weights.adapter.name)
        await self._take_up(weights)

    async def _read(self, path: str, label: str) -> None:
        await self._engine.api.control(
            "update_weights_from_disk", model_path=path, weight_version=label, flush_cache=self._recompute
        )

    async def _restore_if_freed(self) -> None:
        """What an update leaves out, the engine keeps from the starting model. A release may have lost that."""
        engine = self._engine
        if not engine.freed:
            return
        if cause := limits.why_no_folders(engine.settings):
            raise Refusal(f"{cause}, all of them, or set engine.args.enable_weights_cpu_backup")
        await self._read(await engine.starting_model(), _UNKNOWN)
        await engine.check_files(Weights(engine.config.start_step))

    async def _release_memory(self) -> None:
        engine = self._engine
        self._released = _MEMORY_TAGS
        await self._once_idle("release_memory_occupation", tags=sorted(_MEMORY_TAGS))
        if limits.frees_weights(engine.settings):
            engine.forget_weights()
            engine.freed = True

    async def _once_idle(self, route: str, **body: object) -> None:
        """Repeats a call that SGLang refuses while it is busy, as it can be for a while after its last reply."""
        for tries_left in reversed(range(IDLE_TRIES)):
            try:
                await self._engine.api.control(route, **body)
                return
            except Refusal as refusal:
                if not tries_left or refusal.status != 400:
                    raise
                await asyncio.sleep(IDLE_RETRY_SECONDS)

    async def _resume_memory(self, tags: frozenset[str]) -> None:
        """SGLang 0.5 crashes if it is to resume memory that it has."""
        if wanted := tags & self._released:
            await self._engine.api.control("resume_memory_occupation", tags=sorted(wanted))
            self._released -= wanted

    async def _halt(self) -> None:
        """Stops generation for an update. Open requests stay in the server if they can, and else return."""
        engine = self._engine
        if engine.paused == "release":
            await self._resume_memory(frozenset({"weights"}))
        engine.halt(True)
        mode = "retract" if self._recompute else "in_place"
        # Requests must go on without their adapters, and a request that stayed would have its routing overwritten.
        # A hierarchical cache cannot be flushed while it copies to the host, which only `abort` lets it finish.
        must_drain = self._recompute and engine.settings.get("enable_hierarchical_cache")
        if engine.adapters.in_use or engine.spec.experts or must_drain:
            mode = "abort"
        if not engine.paused:
            try:
                await engine.api.control("pause_generation", mode=mode)
            except Refusal:
                engine.halt(not engine.loaded_weights)
                raise
        engine.forget_weights()
        engine.adapters.retire()
        if must_drain and engine.paused != "release":  # the update's own flush would get only one try
            await self._once_idle("flush_cache")

    async def _take_up(self, weights: Weights) -> None:
        """After a whole update."""
        self._engine.label = self._engine.label_of(weights.base)
        self._engine.freed = False
        self._engine.stranger = None
        await self._go_on(weights)

    async def _go_on(self, weights: Weights) -> None:
        engine = self._engine
        if not engine.paused:
            await engine.api.control("continue_generation")
        engine.loaded_weights = weights
        engine.halt(bool(engine.paused))


def _same_files(one: Weights, other: Weights) -> bool:
    return (one.origin, one.path, one.fingerprint) == (other.origin, other.path, other.fingerprint)
