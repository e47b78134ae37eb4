"""SGLang's server for language models: what it can do, and the labels by which it names the weights of each token."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Collection
from typing import Any

from rollout_service.core.messages import EngineInfo, Weights
from rollout_service.engines.errors import EngineFault, EngineUnusable, Refusal
from rollout_service.engines.server_engine import ServerEngine
from rollout_service.engines.server_process import ServerCommand
from rollout_service.engines.sglang.api import Segment, SglangApi
from rollout_service.engines.sglang.command import MAX_AUTOMATIC_CONCURRENCY, language_server, refuse_wrong_samples
from rollout_service.engines.sglang.identity import other_architecture, started_with
from rollout_service.engines.sglang.limits import (
    can_resume_blindly,
    frees_weights,
    speculates,
    why_no_nccl,
    why_no_tensors,
)
from rollout_service.engines.sglang.lora import Adapters
from rollout_service.engines.sglang.monitor import Monitor
from rollout_service.engines.sglang.nccl_probe import has_rocm, nccl_setup_of
from rollout_service.model.files import folder_of
from rollout_service.protocol import NcclSetup
from rollout_service.records import RENORMALIZED
from rollout_service.weights.format.checkpoints import LanguageModelChecker

UNTOUCHED = "default"  # SGLang's label for the weights that it started with
_SLOTS_IF_UNKNOWN = 256
_log = logging.getLogger(__name__)


class SglangServer(ServerEngine):
    checker = LanguageModelChecker
    api_class = SglangApi
    api: SglangApi
    monitor: Monitor  # from `connect` on
    adapters: Adapters  # likewise
    renormalizes: Collection[tuple[float, int | None]] = ()  # top-p and top-k, after which it gives log-probs too
    label = UNTOUCHED  # that the server has while `loaded_weights` are known
    freed = False  # whether it may hold none of the model's weights, not even the parts that an update can leave out
    stranger: str | None = None  # the path that an attached server was started with, if that is not the run's model
    _nccl: NcclSetup | None = None

    def command(self, model: str) -> ServerCommand:
        return language_server(self.spec, model)

    async def starting_model(self) -> str:
        if self.spec.url:  # it may be on another machine
            return self.config.model
        return str(await asyncio.to_thread(folder_of, self.config.model, with_weights=True))

    async def connect(self) -> EngineInfo:
        # An attached server may have been restarted, which its label would not show, so any adapter is loaded again.
        self.loaded_weights = self.loaded_weights and self.loaded_weights.base
        self.adapters = Adapters(lambda: self.api, lambda rid: self.monitor.abort(rid))
        info = await super().connect()
        self.monitor = Monitor(self, self.api)
        if self._process and info.device == "cuda":
            info.nccl = self._nccl = self._nccl or await nccl_setup_of(self._process)
            if speculates(self.settings) and await has_rocm(self._process):
                refuse_wrong_samples(self.spec, self.settings | {"rocm": True}, "engine.args")
        return info

    def label_of(self, weights: Weights) -> str:
        """It names the run, so that a label left on an attached server by another run is not trusted."""
        return f"{self.spec.run_id}.{weights.lineage}.{weights.version}"

    def version_of(self, label: str, lineage: int) -> int | None:
        """None for a label of another run or lineage."""
        if label == UNTOUCHED:
            return self.config.start_step if lineage == 0 else None
        version = label.removeprefix(f"{self.spec.run_id}.{lineage}.")
        return int(version) if version != label and version.isdecimal() else None

    def stranger_error(self, cause: object) -> EngineUnusable:
        """Makes the error for a `stranger` that cannot be given the run's model."""
        model = self.config.model
        return EngineUnusable(
            f"{self.api.url} serves {self.stranger}, and cannot be given {model} in its place: {cause}. Start it with "
            f"that model. If it has the same weights in a folder that only it can see, add --served-model-name {model}"
        )

    async def _inspect(self) -> EngineInfo:
        served = await self.api.get("model_info")
        label = served.get("weight_version", UNTOUCHED)
        self.settings = await self.api.get("server_info")
        if self.spec.model and self.spec.model.quantization:  # SGLang need not report that of a checkpoint
            self.settings["quantization"] = self.spec.model.quantization
        refuse_wrong_samples(self.spec, self.settings, self.api.url)
        if self.spec.url:
            await self._identify(served)
        if not self.loaded_weights or label != self.label or self.stranger:
            # A failed update changes the weights, but not their label.
            as_started = label == UNTOUCHED and not self._touched and not self.stranger
            self.loaded_weights = Weights(self.config.start_step) if as_started else None
            lost = frees_weights(self.settings) or self.started_on_other_weights
            self.freed = bool(self.stranger) or (not self.loaded_weights and lost)
            self.label = label
        if not self.paused:
            await self._undo_leftovers()
            await self._check_works()
            await self._try_renormalizing()
        return self._info()

    def _info(self) -> EngineInfo:
        settings = self.settings
        if self.spec.experts and not settings.get("enable_return_routed_experts"):
            raise EngineUnusable(f"sampling.routed_experts needs {self.api.url} to have --enable-return-routed-experts")
        states = settings.get("internal_states") or [{}]  # one for each data-parallel rank
        each = states[0].get("effective_max_running_requests_per_dp") or settings.get("max_running_requests")
        slots = min((each or _SLOTS_IF_UNKNOWN) * len(states), MAX_AUTOMATIC_CONCURRENCY)
        memory = settings.get("max_total_num_tokens")  # of each rank
        return EngineInfo(
            capacity=self.config.engine.concurrency or slots + slots // 16,  # a few wait there, so that no slot idles
            loaded_weights=self.loaded_weights,
            paused=self.paused,
            context=settings.get("max_req_input_len"),
            ranks=settings.get("tp_size", 1),
            device=settings.get("device") or "cuda",
            memory=memory and memory * len(states),
            no_tensors=why_no_tensors(settings),
            no_nccl=why_no_nccl(settings),
        )

    async def _check_works(self) -> None:
        await self._one_token()

    async def _check_identity(self) -> None:
        loaded_weights = self.loaded_weights
        halts = self.halts
        try:
            label = (await self.api.get("model_info")).get("weight_version", UNTOUCHED)
        except (EngineFault, Refusal):
            return await self.probe()  # one dropped connection proves nothing
        if loaded_weights and halts == self.halts and label != self.label:
            raise EngineFault(f"{self.api.url} was restarted, or someone else changed its weights")
        return None

    async def _identify(self, served: dict[str, Any]) -> None:
        """Refuses an attached server with another architecture, and sets `stranger`. `served` is from `/model_info`."""
        model = self.config.model
        if difference := await asyncio.to_thread(other_architecture, served, model):
            raise EngineUnusable(f"{self.api.url} serves {served['model_path']}, which is not {model}: {difference}.")
        untouched = served.get("weight_version", UNTOUCHED) == UNTOUCHED
        is_stranger = untouched and not await asyncio.to_thread(started_with, served, model)
        self.stranger = served["model_path"] if is_stranger else None

    async def _undo_leftovers(self) -> None:
        """A worker that died may have left the server in the middle of a pause or an update."""
        routes = []
        if self.settings.get("enable_memory_saver") and can_resume_blindly(self.settings):
            routes.append("resume_memory_occupation")
        if not self.loaded_weights:
            routes.append("end_weight_update")
        for route in [*routes, "continue_generation"]:
            with contextlib.suppress(Refusal):
                await self.api.control(route)

    async def _try_renormalizing(self) -> None:
        """For all training sets or for none, since they share batches."""
        cuts = {(each.top_p, each.top_k) for each in self.config.training_samplings if each.truncates}
        if not cuts or not self.config.engine.renormalized_logprobs:
            return
        with contextlib.suppress(Refusal):
            tries = [await self._one_token({"top_p": top_p, "top_k": top_k or -1}, mask=True) for top_p, top_k in cuts]
            self.renormalizes = cuts if all(RENORMALIZED in segment.per_token for segment in tries) else ()
        if not self.renormalizes:
            _log.warning(
                "Engine %d cannot give renormalized log-probs for these sampling settings, so samples carry only "
                "those from before top-p and top-k. SGLang 1.0 gives them if sampling.top_k is set, to 4096 at most.",
                self.spec.index,
            )

    async def _one_token(self, sampling: dict[str, float] | None = None, mask: bool = False) -> Segment:
        body: dict[str, object] = {
            "rid": uuid.uuid4().hex,
            "input_ids": [0],
            "sampling_params": {"max_new_tokens": 1, **(sampling or {})},
            "return_logprob": True,
        }
        if mask:
            body["return_sampling_mask"] = True
        with self.adapters.applied_to(body):
            segment = await self.api.generate(body)
        if not len(segment.ids) and not self.clock.halted:
            raise EngineFault(f"{self.api.url} answers, but makes no tokens")
        return segment
