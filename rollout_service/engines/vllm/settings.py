"""What a running vLLM server's settings mean for a run: whether its samples would be right, and what it can do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from rollout_service.config.engines.vllm import why_wrong_samples
from rollout_service.config.sampling import SamplingConfig
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.tokens.backend import Capabilities
from rollout_service.engines.vllm.command import ADAPTERS_IN_MEMORY, PLUGIN_FOLDER

WITH_THE_PLUGIN = f"Start it with `PYTHONPATH={PLUGIN_FOLDER} python -m rollout_vllm` in place of `vllm serve`"
_EXTENSION = "rollout_vllm.worker.Extension"
# Both the first and the last have a field `device`.
_SECTIONS = ("load_config", "model_config", "cache_config", "parallel_config", "scheduler_config", "device_config")


@dataclass(frozen=True)
class ServerSettings:
    """A server's report, in which the fields of its main sections lie beside the sections and the variables."""

    values: Mapping[str, Any]

    @classmethod
    def of(cls, server_info: Mapping[str, Any]) -> Self:
        """Reads the reply of `/server_info?config_format=json`."""
        config = server_info["vllm_config"]
        fields = {name: value for section in _SECTIONS for name, value in config[section].items()}
        return cls({**server_info["vllm_env"], **config, **fields})

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its response together."""
        return int(self.values["max_model_len"])

    @property
    def memory(self) -> int | None:
        """The size of the KV cache, in tokens."""
        return self.values.get("kv_cache_size_tokens")

    @property
    def has_extension(self) -> bool:
        """Whether its workers have our extension, with which processed log-probs are from before top-p and top-k."""
        return self.values.get("worker_extension_cls") == _EXTENSION

    @property
    def processes_logprobs(self) -> bool:
        """Whether its log-probs are after the temperature."""
        return self.values.get("logprobs_mode") == "processed_logprobs"

    def why_unusable(self, spec: EngineSpec) -> str | None:
        """Says why this server cannot serve the run, and what to change, or returns None."""
        if (mode := self.values.get("logprobs_mode")) not in ("raw_logprobs", "processed_logprobs"):
            return f"its logprobs_mode is {mode}, which gives no log-probs. Set it to processed_logprobs"
        if spec.only_scores:
            return why_wrong_samples({**self.values, "speculative_config": None})  # a teacher draws nothing
        causes = [why_wrong_samples(self.values), *map(self._why_not, samplings_of(spec)), self._why_no_lora(spec)]
        return next(filter(None, causes), None)

    def capabilities(self, spec: EngineSpec) -> Capabilities:
        values = self.values
        device = str(values["device"]).partition(":")[0]
        no_folders = no_tensors = no_release = None
        if (values.get("weight_transfer_config") or {}).get("backend") != "rollout":
            no_tensors = f"has no receiver for the trainer's tensors. {WITH_THE_PLUGIN}, or send a folder"
        if method := values.get("quantization") or (spec.model and spec.model.quantization):
            no_folders = f"its weights are quantized ({method}), and the service updates only unquantized ones"
            no_tensors = f"has quantized weights ({method}). Serve the model unquantized"
        if device != "cpu" and not values.get("enable_sleep_mode"):
            no_release = "vLLM would free no memory. Set engine.args.enable_sleep_mode, or pause without release_memory"
        return Capabilities(
            slots=values["max_num_seqs"],
            context=self.context,
            memory=self.memory,
            ranks=values["tensor_parallel_size"]
            * values["pipeline_parallel_size"]
            * values.get("prefill_context_parallel_size", 1),
            device=device,
            no_tensors=no_tensors,
            no_folders=no_folders,
            no_release=no_release,
        )

    def _why_not(self, sampling: SamplingConfig) -> str | None:
        """Says why it would get this sampling wrong. Our log-probs are after the temperature, and before truncation."""
        scales = sampling.temperature not in (0, 1)
        if scales and not self.processes_logprobs:
            way_out = WITH_THE_PLUGIN if sampling.truncates else "Start it with --logprobs-mode processed_logprobs"
            return f"its log-probs would ignore sampling.temperature {sampling.temperature:g}. {way_out}"
        if sampling.truncates and self.processes_logprobs and not self.has_extension:
            way_out = WITH_THE_PLUGIN if scales else "Start it with --logprobs-mode raw_logprobs"
            return f"its log-probs would be from after sampling.top_p and top_k. {way_out}"
        for key, variable in (("stop", "VLLM_MAX_STOP_STRINGS"), ("stop_token_ids", "VLLM_MAX_STOP_TOKEN_IDS")):
            if variable in self.values and len(getattr(sampling, key)) > self.values[variable]:
                return f"it takes only {self.values[variable]} entries of sampling.{key}. Raise its {variable}"
        return None

    def _why_no_lora(self, spec: EngineSpec) -> str | None:
        wanted = spec.config.engine.lora
        if not wanted:
            return None
        if self.values.get("multimodal_config"):  # vLLM would skip the adapter's layers, whose names differ there
            return "engine.lora does not work with a multimodal model on vLLM. Send full weights"
        lora = self.values.get("lora_config")
        if (
            not lora
            or not self.values.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
            or lora["max_lora_rank"] < wanted.max_rank
            or lora["max_cpu_loras"] < ADAPTERS_IN_MEMORY
            or lora["target_modules"]  # it would skip an adapter's other layers
        ):
            return (
                "for engine.lora it needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, --max-cpu-loras "
                f"{ADAPTERS_IN_MEMORY}, a --max-lora-rank of {wanted.max_rank} or more, and no --lora-target-modules"
            )
        return None


def samplings_of(spec: EngineSpec) -> list[SamplingConfig]:
    """Returns the sampling settings of all the run's sets, evaluations included. A teacher has none."""
    config = spec.config
    return [] if spec.only_scores else [config.sampling_of(each) for each in [*config.prompts, *config.evaluations]]
