"""SGLang's two kinds of engine: their own keys, what the service reads from their flags, and the flags it refuses."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import ByteSize, TypeAdapter, model_validator

from rollout_service.config.engines.base import EngineConfig, overrides_in, plain_name, size_of
from rollout_service.config.sampling import SamplingConfig

_SET_BY_THE_SERVICE = {"host", "port", "model_path", "model", "api_key", "admin_api_key", "weight_version"}
_ALIASES = {
    "tp": "tp_size",
    "dp": "dp_size",
    "pp": "pp_size",
    "tensor_parallel_size": "tp_size",
    "data_parallel_size": "dp_size",
    "pipeline_parallel_size": "pp_size",
    "attention_data_parallel_size": "attn_dp_size",
}
_QUANTIZING = ("quantization", "modelopt_quant", "quantize_and_serve", "torchao_config")
_ACCEPT_THRESHOLDS = ("speculative_accept_threshold_single", "speculative_accept_threshold_acc")
_ROCM_ATTENTION = ("aiter", "wave")  # an attached server calls ROCm's device cuda too, so only these give it away
# These kernels choose the experts themselves, and SGLang's buffer for the routing stays zero.
_UNRECORDED_ROUTING = ("flashinfer_trtllm", "experimental_sgl_trtllm", "flashinfer_mxfp4", "triton_kernel")
# These stores outlive a flush, may be shared among servers, and key the KV cache by its tokens alone.
_OUTSIDE_CACHES = ("hicache_storage_backend", "enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker")
# SGLang takes any unique start of a flag for the flag. We would overlook these if they were shortened.
_READ_BY_THE_SERVICE = {
    *(*_ALIASES, *_ALIASES.values(), *_QUANTIZING, *_ACCEPT_THRESHOLDS, *_OUTSIDE_CACHES, *_SET_BY_THE_SERVICE),
    *("nnodes", "base_gpu_id", "gpu_id_step", "enable_symm_mem", "context_length", "json_model_override_args"),
    *("speculative_algorithm", "moe_runner_backend", "enable_memory_saver", "enable_weights_cpu_backup"),
}


class _ServerConfig(EngineConfig):
    spans_gpus = True
    key_variables = ("SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY")
    python_variable = "ROLLOUT_SGLANG_PYTHON"
    packages = ("sglang", "sglang-kernel", "sgl-kernel", "flashinfer-python", "torch-memory-saver")

    @property
    def _plain_args(self) -> dict[str, Any]:
        return {plain_name(key): value for key, value in self.args.items()}

    @model_validator(mode="after")
    def _can_be_started(self) -> Self:
        if taken := self._plain_args.keys() & _SET_BY_THE_SERVICE:
            raise ValueError(f"the service sets {', '.join(sorted(taken))} itself: remove it from args")
        if not self.urls and (size_of(self.flags or self._plain_args, "nnodes") or 1) > 1:
            raise ValueError(
                "args.nnodes: the service starts an engine on one node. Start a server that spans several yourself, "
                "and name its first node in engine.urls"
            )
        return self


class SglangConfig(_ServerConfig):
    """SGLang's server for language models."""

    driver = "rollout_service.engines.sglang.backend:SglangBackend"
    makes_tokens = True
    takes = {"observe_only", "urls", "args", "dtype", "lora"}
    gives_routed_experts = True
    release_flag = "enable_memory_saver"
    advice = {
        "logprobs": "Try another engine.args.attention_backend.",
        "temperature": "Is SGLANG_RETURN_ORIGINAL_LOGPROB set on the server?",
        "routing": "Start SGLang with moe_runner_backend triton or flashinfer_trtllm_routed.",
        "context": "SGLang refuses such a context_length, unless SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 is set.",
        "release": "Set engine.args.enable_weights_cpu_backup, or remove enable_memory_saver.",
    }

    seeds: bool = True  # whether each request has its sample's seed
    renormalized_logprobs: bool = True  # whether to ask for the log-probs after top-p and top-k too
    _in_file: dict[str, Any] = {}  # the flags in the file `args.config`. It is read once, since actors may not see it

    def model_post_init(self, context: object) -> None:
        path = named_flags(self.args).get("config")
        if path and not self.urls:
            self._in_file = flags_in_file(path)

    @property
    def flags(self) -> dict[str, Any]:
        return self._in_file | named_flags(self.args)

    @property
    def model_overrides(self) -> dict[str, Any]:
        return overrides_in(self.flags, "json_model_override_args")

    @property
    def context_length(self) -> int | None:
        value = str(self.flags.get("context_length"))
        if re.fullmatch(r"\d+(\.\d+)?(k|M|Ki|Mi)", value):  # SGLang also takes 32k and 32Ki
            return int(TypeAdapter(ByteSize).validate_python(f"{value}B"))
        return size_of(self.flags, "context_length")

    @property
    def quantization(self) -> str | None:
        return quantization_by(self.flags)

    @property
    def release_loses_weights(self) -> bool:
        return frees_weights(self.flags)

    @property
    def idle_gpus(self) -> int:
        if not self.gpus_wanted:
            return 0
        sizes = Parallelism.of(self.flags)
        return max(int(self.gpus_wanted), 1) - sizes.tp_on(self.gpus_wanted) * sizes.dp * sizes.pp

    def check_sampling(self, training: Sequence[SamplingConfig], evaluations: Sequence[SamplingConfig]) -> None:
        flags = self.flags | ({} if self.gpus_wanted else {"device": "cpu"})
        draws = any(sampling.temperature for sampling in [*training, *evaluations])
        cause = why_wrong_samples(flags, draws=draws, routed_experts=training[0].routed_experts)
        if cause and not self.urls:  # an attached server is checked by what it reports
            raise ValueError(f"engine.args: {cause}")

    def _gpus_by_args(self) -> int:
        return Parallelism.of(self.flags).gpus

    def _check_args(self) -> None:
        _ = self.model_overrides, self.context_length  # each raises if it is malformed
        if not self.gpus_wanted or self.idle_gpus:
            return
        for name, default in {"base_gpu_id": 0, "gpu_id_step": 1}.items():
            if str(self.flags.get(name) or default) != str(default):
                raise ValueError(f"an engine sees only its own GPUs: remove args.{name}, and choose them with gpus")


class DiffusionConfig(_ServerConfig):
    """SGLang's server for diffusion models."""

    driver = "rollout_service.engines.sglang.diffusion:DiffusionEngine"
    takes = {"urls", "args"}

    def _gpus_by_args(self) -> int:
        return size_of(self._plain_args, "num_gpus") or 1

    def _check_args(self) -> None:
        given = size_of(self._plain_args, "num_gpus")
        if given and self.gpus_wanted and given > max(self.gpus_wanted, 1):
            raise ValueError(f"args.num_gpus is {given}, but gpus_per_replica is {self.gpus_wanted:g}: remove one")


def named_flags(args: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the language server's flags under their main names. Raises `ValueError` for a short or doubled one."""
    flags: dict[str, Any] = {}
    for key, value in args.items():
        name = _ALIASES.get(plain_name(key), plain_name(key))
        if name not in _READ_BY_THE_SERVICE and (whole := [n for n in _READ_BY_THE_SERVICE if n.startswith(name)]):
            raise ValueError(f"args.{key} is only the start of a flag: write its whole name, as in {min(whole)}")
        if flags.setdefault(name, value) != value:
            raise ValueError(f"args gives {name} two values, the second as {key}: remove one")
    return flags


def flags_in_file(path: object) -> dict[str, Any]:
    """Reads the flags in the YAML file that SGLang's `--config` names. Raises `ValueError`."""
    try:
        content = yaml.safe_load(Path(str(path)).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"args.config: cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"args.config: {path} must hold SGLang's flags, and their values")
    return named_flags({str(key): value for key, value in content.items()})


def quantization_by(flags: Mapping[str, Any]) -> str | None:
    """Returns the method by which a server with these flags or settings quantizes the weights as it loads them."""
    given = (name for name in _QUANTIZING if flags.get(name) and flags[name] != "unquant")
    return next((name if flags[name] is True else str(flags[name]) for name in given), None)


def frees_weights(flags: Mapping[str, Any]) -> bool:
    """Whether a release of memory loses the weights too, on a server with these flags or settings."""
    return bool(flags.get("enable_memory_saver") and not flags.get("enable_weights_cpu_backup"))


def why_wrong_samples(settings: Mapping[str, Any], *, draws: bool, routed_experts: bool) -> str | None:
    """Says why a server with these flags or settings would make wrong samples, and what to change, or returns None.

    `draws` is whether any set has a temperature above 0.
    """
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


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """A server's parallel sizes. It has tp * dp * pp ranks, each on a GPU. `attention_dp` divides the tp ranks."""

    tp: int | None  # None if it is left to the service
    dp: int
    pp: int
    attention_dp: int

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Self:
        """Reads the sizes from the flags. Raises `ValueError`."""
        dp = size_of(flags, "dp_size") or 1
        attention_dp = size_of(flags, "attn_dp_size") or 1
        if flags.get("enable_dp_attention"):  # the older way to say attn_dp_size, by dp_size
            attention_dp *= dp
            dp = 1
        return cls(tp=size_of(flags, "tp_size"), dp=dp, pp=size_of(flags, "pp_size") or 1, attention_dp=attention_dp)

    @property
    def gpus(self) -> int:
        """The fewest GPUs that these sizes need."""
        return (self.tp or self.attention_dp) * self.dp * self.pp

    def tp_on(self, gpus: float) -> int:
        """Returns the tensor-parallel size that uses the most of these GPUs. Raises `ValueError` if too few."""
        ranks = max(int(gpus), 1)  # a share of a GPU holds one rank
        tp = self.tp or max(ranks // (self.dp * self.pp), 1)
        if tp * self.dp * self.pp > ranks:
            raise ValueError(self._mismatch(gpus))
        if tp % self.attention_dp:
            raise ValueError(
                f"data-parallel attention of size {self.attention_dp} must divide the tensor-parallel size, "
                f"which is {tp}: change it in args, or change tp_size or gpus_per_replica"
            )
        if self.dp > 1 and self.attention_dp > 1:
            raise ValueError("SGLang cannot combine args.dp_size with attn_dp_size: use replicas in place of dp_size")
        return tp

    def _mismatch(self, gpus: float) -> str:
        sizes = {"tp_size": self.tp, "dp_size": self.dp, "pp_size": self.pp}
        product = " * ".join(f"{name} {size}" for name, size in sizes.items() if size and size > 1) or "tp_size 1"
        need = str(self.tp * self.dp * self.pp) if self.tp else f"at least {self.dp * self.pp}"
        return (
            f"with {product} in args an engine uses {need} GPUs, but gpus_per_replica is {gpus:g}: "
            "change one of them, or leave gpus_per_replica out"
        )
