"""What a server's settings mean for updates. One that cannot work is refused, with its way out, before it halts."""

from typing import Any

from rollout_service.model.files import quantization_by

Settings = dict[str, Any]  # as `/server_info` gives them


def why_no_tensors(settings: Settings) -> str | None:
    if method := quantization_by(settings):
        return f"has quantized weights ({method}), which an update would corrupt. Serve the model unquantized"
    way_out = "Send the weights as a folder, or use more engine.replicas in its place"
    if (settings.get("dp_size") or 1) > 1 and not settings.get("enable_dp_attention"):
        return f"uses data parallelism, with which SGLang takes no tensors. {way_out}"
    if (settings.get("pp_size") or 1) > 1:
        return f"uses pipeline parallelism, whose stages cannot join a broadcast. {way_out}"
    return None


def why_no_nccl(settings: Settings) -> str | None:
    if settings.get("enable_deterministic_inference") and (settings.get("tp_size") or 1) > 1:
        return (
            "uses deterministic inference with tensor parallelism, for which SGLang fixes its number of NCCL channels. "
            "A broadcast from the trainer could hang, so send the weights as a folder, or as CPU tensors"
        )
    return None


def why_no_folders(settings: Settings) -> str | None:
    if method := quantization_by(settings):
        return f"its weights are quantized ({method}), and loading a folder would corrupt them"
    if _has_its_own_draft(settings):
        return "SGLang would load a folder into its draft model too, and ruin it. Send the weights as tensors"
    return None


def why_no_release(settings: Settings) -> str | None:
    if settings.get("device") == "cuda" and not settings.get("enable_memory_saver"):
        return "SGLang would free no GPU memory. Set engine.args.enable_memory_saver, or pause without release_memory"
    if quantization_by(settings) and frees_weights(settings):
        return "a release would lose its quantized weights for good. Set engine.args.enable_weights_cpu_backup"
    if _has_its_own_draft(settings) and frees_weights(settings) and not settings.get("enable_draft_weights_cpu_backup"):
        return "a release would lose its draft model. Set engine.args.enable_draft_weights_cpu_backup"
    return None


def frees_weights(settings: Settings) -> bool:
    """Whether a release of memory loses the weights too."""
    return bool(settings.get("enable_memory_saver") and not settings.get("enable_weights_cpu_backup"))


def can_resume_blindly(settings: Settings) -> bool:
    """Whether it survives being told to resume memory that was not released."""
    return not str(settings.get("version")).startswith("0.")


def speculates(settings: Settings) -> bool:
    return bool(settings.get("speculative_algorithm"))


def drafts_from_the_checkpoint(settings: Settings) -> bool:
    """Whether the draft's weights are in the model's own files, as with multi-token prediction. NGRAM has none."""
    return speculates(settings) and settings["speculative_algorithm"] != "NGRAM" and not _has_its_own_draft(settings)


def tokens_in_flight(settings: Settings) -> int:
    """The most tokens of a request that have been computed, but not yet counted, when the server pauses in place."""
    if settings.get("disable_overlap_schedule", True) and (settings.get("pp_size") or 1) == 1:
        return 0
    return int(settings.get("speculative_num_draft_tokens") or 1) if speculates(settings) else 1


def _has_its_own_draft(settings: Settings) -> bool:
    draft = settings.get("speculative_draft_model_path")
    return speculates(settings) and draft not in (None, settings.get("model_path"))
