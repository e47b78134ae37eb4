"""Updates that cannot work on a server with these settings, each with its way out. They are refused before it halts."""

from typing import Any

Settings = dict[str, Any]  # as `/server_info` gives them


def why_no_tensors(settings: Settings) -> str | None:
    way_out = "Send the weights as a folder, or use more engine.replicas in its place"
    if (settings.get("dp_size") or 1) > 1 and not settings.get("enable_dp_attention"):
        return f"uses data parallelism, with which SGLang takes no tensors. {way_out}"
    if (settings.get("pp_size") or 1) > 1:
        return f"uses pipeline parallelism, whose stages cannot join a broadcast. {way_out}"
    return None


def why_no_folders(settings: Settings) -> str | None:
    if _has_its_own_draft(settings):
        return "SGLang would load a folder into its draft model too, and ruin it. Send the weights as tensors"
    return None


def why_no_release(settings: Settings) -> str | None:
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
    """As with multi-token prediction."""
    return speculates(settings) and settings.get("speculative_draft_model_path") == settings.get("model_path")


def _has_its_own_draft(settings: Settings) -> bool:
    draft = settings.get("speculative_draft_model_path")
    return speculates(settings) and draft not in (None, settings.get("model_path"))
