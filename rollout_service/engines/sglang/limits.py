"""What an SGLang server can do, by its settings. What cannot work is refused with a remedy, before it halts."""

import re
from typing import Any

from rollout_service.config.engines.sglang import frees_weights, quantization_by, why_wrong_samples
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.errors import EngineUnusable
from rollout_service.engines.tokens.backend import Capabilities

Settings = dict[str, Any]  # as `/server_info` gives them


def capabilities_of(spec: EngineSpec, settings: Settings, url: str) -> Capabilities:
    """Raises `EngineUnusable` for a server that this run cannot use, and else returns what it can do."""
    # slime and Miles start older servers, and update them themselves. A build from source may call itself 0.0.0.
    if re.match(r"0\.[1-9]", version := str(settings.get("version"))) and not spec.config.engine.observe_only:
        raise EngineUnusable(
            f"{url} runs SGLang {version}, and the service can start and update only 1.0 or later. Upgrade it. "
            "An older server can be attached with engine.observe_only, if its trainer updates it."
        )
    refuse_wrong_samples(spec, settings, url)
    if spec.experts and not settings.get("enable_return_routed_experts"):
        raise EngineUnusable(f"sampling.routed_experts needs {url} to have --enable-return-routed-experts")
    states = settings.get("internal_states") or [{}]  # one for each data-parallel rank
    slots = states[0].get("effective_max_running_requests_per_dp") or settings.get("max_running_requests")
    memory = settings.get("max_total_num_tokens")  # of each rank
    # With multi-token prediction, the draft's weights are in the model's own files. NGRAM has none.
    has_draft_weights = settings.get("speculative_algorithm") not in (None, "", "NGRAM")
    return Capabilities(
        slots=slots and slots * len(states),
        context=settings.get("max_req_input_len"),
        memory=memory and memory * len(states),
        ranks=settings.get("tp_size", 1),
        device=settings.get("device") or "cuda",
        no_tensors=_why_no_tensors(settings),
        no_nccl=_why_no_nccl(settings),
        no_folders=_why_no_folders(settings),
        no_release=_why_no_release(settings),
        no_rocm=_why_wrong_samples(spec, settings | {"rocm": True}),
        release_loses_weights=frees_weights(settings),
        tensors_leave_gaps=has_draft_weights and not _has_its_own_draft(settings),
        # A hierarchical cache cannot be flushed while it copies to the host, which only an abort lets it finish.
        must_drain=bool(settings.get("enable_hierarchical_cache")),
        tokens_in_flight=_tokens_in_flight(settings),
    )


def refuse_wrong_samples(spec: EngineSpec, settings: Settings, where: str) -> None:
    """Raises `EngineUnusable` if a server with these settings would make wrong samples for this run."""
    if cause := _why_wrong_samples(spec, settings):
        raise EngineUnusable(f"{where}: {cause}.")


def _why_wrong_samples(spec: EngineSpec, settings: Settings) -> str | None:
    if spec.only_scores:
        return None
    return why_wrong_samples(settings, draws=spec.config.draws_tokens, routed_experts=bool(spec.experts))


def _why_no_tensors(settings: Settings) -> str | None:
    if method := quantization_by(settings):
        return f"has quantized weights ({method}), which an update would corrupt. Serve the model unquantized"
    way_out = "Send the weights as a folder, or use more engine.replicas in its place"
    if (settings.get("dp_size") or 1) > 1 and not settings.get("enable_dp_attention"):
        return f"uses data parallelism, with which SGLang takes no tensors. {way_out}"
    if (settings.get("pp_size") or 1) > 1:
        return f"uses pipeline parallelism, whose stages cannot join a broadcast. {way_out}"
    return None


def _why_no_nccl(settings: Settings) -> str | None:
    if settings.get("enable_deterministic_inference") and (settings.get("tp_size") or 1) > 1:
        return (
            "uses deterministic inference with tensor parallelism, for which SGLang fixes its number of NCCL channels. "
            "A broadcast from the trainer could hang, so send the weights as a folder, or as CPU tensors"
        )
    return None


def _why_no_folders(settings: Settings) -> str | None:
    if method := quantization_by(settings):
        return f"its weights are quantized ({method}), and loading a folder would corrupt them"
    if _has_its_own_draft(settings):
        return "SGLang would load a folder into its draft model too, and ruin it. Send the weights as tensors"
    return None


def _why_no_release(settings: Settings) -> str | None:
    if settings.get("device") == "cuda" and not settings.get("enable_memory_saver"):
        return "SGLang would free no GPU memory. Set engine.args.enable_memory_saver, or pause without release_memory"
    if quantization_by(settings) and frees_weights(settings):
        return "a release would lose its quantized weights for good. Set engine.args.enable_weights_cpu_backup"
    if _has_its_own_draft(settings) and frees_weights(settings) and not settings.get("enable_draft_weights_cpu_backup"):
        return "a release would lose its draft model. Set engine.args.enable_draft_weights_cpu_backup"
    return None


def _tokens_in_flight(settings: Settings) -> int:
    if settings.get("disable_overlap_schedule", True) and (settings.get("pp_size") or 1) == 1:
        return 0
    return int(settings.get("speculative_num_draft_tokens") or 1) if settings.get("speculative_algorithm") else 1


def _has_its_own_draft(settings: Settings) -> bool:
    draft = settings.get("speculative_draft_model_path")
    return bool(settings.get("speculative_algorithm")) and draft not in (None, settings.get("model_path"))
