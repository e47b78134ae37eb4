"""The `engine` section for vLLM: what the service reads from its flags, and the settings that it refuses."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rollout_service.config.engines.base import EngineConfig, overrides_in, plain_name, size_of
from rollout_service.config.sampling import SamplingConfig

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the only values of vLLM's max_lora_rank
MIN_TEMPERATURE = 0.01  # vLLM raises a lower one to this, and only logs it
MAX_TEMPERATURE = 2
_ALIASES = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "dp": "data_parallel_size"}
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_SET_BY_THE_SERVICE = {
    *("model", "host", "port", "uds", "api_key", "middleware", "api_server_count", "headless", "grpc"),
    *("worker_extension_cls", "weight_transfer_config", "logprobs_mode", "generation_config", "disable_log_stats"),
    *("enable_lora", "max_lora_rank", "max_loras", "max_cpu_loras", "lora_target_modules"),
}
_OTHER_DRAWS = "makes it draw tokens from another distribution than the model's. Remove it"
_OUTSIDE_CACHE = "could bring back the KV cache of old weights after an update. Remove it"
# By the name that a setting has both as a flag and in the server's report.
_REFUSED = {
    "speculative_config": "gives log-probs by another path, from after top-p and top-k. Remove it",
    "logits_processors": _OTHER_DRAWS,
    "masked_token_ids": _OTHER_DRAWS,
    "watermark_config": _OTHER_DRAWS,
    "kv_transfer_config": _OUTSIDE_CACHE,
    "kv_offloading_size": _OUTSIDE_CACHE,
    "skip_tokenizer_init": "turns off stop strings. Remove it",
}
_READ_BY_THE_SERVICE = {
    *_ALIASES.values(),
    *_SET_BY_THE_SERVICE,
    *_REFUSED,
    *("config", "nnodes", "max_model_len", "hf_overrides", "quantization", "load_format"),
}


class VllmConfig(EngineConfig):
    """vLLM's server. `args` has the flags of `vllm serve`."""

    driver = "rollout_service.engines.vllm.backend:VllmBackend"
    makes_tokens = True
    takes = {"observe_only", "urls", "args", "dtype", "lora"}
    spans_gpus = True
    key_variables = ("VLLM_API_KEY",)
    python_variable = "ROLLOUT_VLLM_PYTHON"
    packages = ("vllm", "flashinfer-python")
    takes_images = False
    release_flag = "enable_sleep_mode"
    advice = {
        "logprobs": "Try another engine.args.attention_backend.",
        "context": "vLLM refuses such a max_model_len, unless VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 is set.",
    }

    @property
    def flags(self) -> dict[str, Any]:
        return {_main_name(key): value for key, value in self.args.items()}

    @property
    def model_overrides(self) -> dict[str, Any]:
        return overrides_in(self.flags, "hf_overrides")

    @property
    def context_length(self) -> int | None:
        value = str(self.flags.get("max_model_len"))
        if value in ("-1", "auto"):  # as much as fits in memory
            return None
        if short := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value):
            return int(float(short[1]) * _MULTIPLES[short[2]])
        return size_of(self.flags, "max_model_len")

    @property
    def quantization(self) -> str | None:
        return self.flags.get("quantization")

    @property
    def idle_gpus(self) -> int:
        gpus = max(int(self.gpus_wanted), 1)
        return gpus - self.tensor_parallel_size(gpus) * self._stages

    def tensor_parallel_size(self, gpus: float) -> int:
        """Returns the size in `args`, or else the one that uses the most of these GPUs."""
        return size_of(self.flags, "tensor_parallel_size") or max(int(gpus) // self._stages, 1)

    def check_sampling(self, training: Sequence[SamplingConfig], evaluations: Sequence[SamplingConfig]) -> None:
        for sampling in [*training, *evaluations]:
            if sampling.temperature and not MIN_TEMPERATURE <= sampling.temperature <= MAX_TEMPERATURE:
                raise ValueError(
                    f"sampling.temperature is {sampling.temperature:g}, but vLLM takes only 0, "
                    f"or {MIN_TEMPERATURE} to {MAX_TEMPERATURE}"
                )

    @property
    def _stages(self) -> int:
        return size_of(self.flags, "pipeline_parallel_size") or 1

    def _gpus_by_args(self) -> int:
        return self.tensor_parallel_size(1) * self._stages

    def _check_args(self) -> None:
        if len(self.flags) < len(self.args):
            raise ValueError("args gives a flag twice, in two spellings: remove one")
        # vLLM also takes the start of a flag, `no_` before it, and a field after a dot, as in speculative_config.model.
        given = {name.partition(".")[0].removeprefix("no_"): value for name, value in self.flags.items()}
        for name in given.keys() - _READ_BY_THE_SERVICE:
            if whole := [each for each in _READ_BY_THE_SERVICE if each.startswith(name)]:
                raise ValueError(f"args.{name} is only the start of a flag: write its whole name, as in {min(whole)}")
        if taken := given.keys() & _SET_BY_THE_SERVICE:
            raise ValueError(f"the service sets {', '.join(sorted(taken))} itself: remove it from args")
        if "config" in given:
            raise ValueError("args.config: the service must see vLLM's flags, so move them from that file into args")
        if cause := why_wrong_samples(given):
            raise ValueError(f"args.{cause}")
        _ = self.model_overrides, self.context_length  # each raises if it is malformed
        if self.lora and self.lora.max_rank > LORA_RANKS[-1]:
            raise ValueError(f"lora.max_rank can be {LORA_RANKS[-1]} at most with vLLM")
        if not self.urls:
            self._check_fits_a_node()

    def _check_fits_a_node(self) -> None:
        if (size_of(self.flags, "nnodes") or 1) > 1:
            raise ValueError(
                "args.nnodes: the service starts an engine on one node. Start a server that spans several yourself, "
                "and name its first node in engine.urls"
            )
        if self.gpus_wanted and self.idle_gpus < 0:
            raise ValueError(
                f"with tensor_parallel_size and pipeline_parallel_size in args an engine uses {self._gpus_by_args()} "
                f"GPUs, but gpus_per_replica is {self.gpus_wanted:g}: change one of them, or leave gpus_per_replica out"
            )


def why_wrong_samples(settings: Mapping[str, Any]) -> str | None:
    """Returns why these flags or server settings would make wrong samples, and what to change, or None."""
    if name := next((name for name in _REFUSED if settings.get(name)), None):
        return f"{name} {_REFUSED[name]}"
    if (size_of(settings, "data_parallel_size") or 1) > 1:
        return "data_parallel_size spreads requests over processes that an abort may miss. Use more engines instead"
    if settings.get("load_format") == "dummy":
        return "load_format dummy would make up random weights at each load. Remove it"
    return None


def _main_name(key: str) -> str:
    """Turns a flag such as `--max-model-len` or `tp` into its whole name with underscores."""
    name, dot, field = key.partition(".")
    return _ALIASES.get(plain_name(name), plain_name(name)) + dot + field
