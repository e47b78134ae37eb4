"""The settings of an SGLang server under which its samples would be wrong, each with its way out.

The same rules judge the flags in a config, the command line made from them, and what a running server reports.
"""

from collections.abc import Mapping
from typing import Any

_ACCEPT_THRESHOLDS = ("speculative_accept_threshold_single", "speculative_accept_threshold_acc")
_ROCM_ATTENTION = ("aiter", "wave")  # an attached server calls ROCm's device cuda too, so only these give it away
# These kernels choose the experts themselves, and SGLang's buffer for the routing stays zero.
_UNRECORDED_ROUTING = ("flashinfer_trtllm", "experimental_sgl_trtllm", "flashinfer_mxfp4", "triton_kernel")
# These stores outlive a flush, may be shared among servers, and key the KV cache by its tokens alone.
_OUTSIDE_CACHES = ("hicache_storage_backend", "enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker")


def why_wrong_samples(settings: Mapping[str, Any], *, draws: bool, routed_experts: bool) -> str | None:
    """Gives the cause and the way out, or None. `draws` is whether any set has a temperature above 0."""
    if draws and settings.get("speculative_algorithm") and (cause := _why_biased_speculation(settings)):
        return cause
    if routed_experts and (backend := settings.get("moe_runner_backend")) in _UNRECORDED_ROUTING:
        return (
            f"moe_runner_backend {backend} records no routing, which sampling.routed_experts needs. "
            "Set it to triton or flashinfer_trtllm_routed"
        )
    if store := next((name for name in _OUTSIDE_CACHES if settings.get(name)), None):
        return f"{store} would bring back the KV cache of old weights after an update. Remove it"
    return None


def _why_biased_speculation(settings: Mapping[str, Any]) -> str | None:
    for name in _ACCEPT_THRESHOLDS:
        if settings.get(name) not in (None, 1, "1", "1.0"):
            return f"{name} {settings[name]} accepts draft tokens more often than the model would draw them. Remove it"
    greedy = "takes the likeliest token whatever the temperature. Remove speculative_algorithm"
    if (device := settings.get("device") or "cuda") != "cuda":
        return f"speculative decoding on the device {device} {greedy}"
    on_rocm = settings.get("rocm") or settings.get("attention_backend") in _ROCM_ATTENTION
    if on_rocm and not settings.get("speculative_use_rejection_sampling"):
        return f"speculative decoding on ROCm {greedy}, or use EAGLE with speculative_use_rejection_sampling"
    return None
