"""What the service reads from SGLang's flags in `engine.args`, however they are spelt."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import ByteSize, TypeAdapter

# SGLang takes aliases, and any start of a flag that is no other's. By flag: each spelling, and its shortest start.
_SPELLINGS = {
    "tp_size": {"tp_size": "tp", "tensor_parallel_size": "te"},
    "dp_size": {"dp_size": "dp", "data_parallel_size": "da"},
    "pp_size": {"pp_size": "pp", "pipeline_parallel_size": "pi"},
    "attn_dp_size": {"attn_dp_size": "attn_d", "attention_data_parallel_size": "attention_d"},
    "nnodes": {"nnodes": "nn"},
    "base_gpu_id": {"base_gpu_id": "bas"},
    "gpu_id_step": {"gpu_id_step": "gp"},
    "enable_symm_mem": {"enable_symm_mem": "enable_sy"},
    "context_length": {"context_length": "context_l"},
    "speculative_algorithm": {"speculative_algorithm": "speculative_al"},
    "json_model_override_args": {"json_model_override_args": "j"},
}


def plain_name(key: str) -> str:
    """`--tp-size` gives `tp_size`."""
    return key.strip("-").replace("-", "_")


def named_flags(args: Mapping[str, Any]) -> dict[str, Any]:
    """The language server's flags, each under its main name. Raises `ValueError` if one is given two values."""
    flags: dict[str, Any] = {}
    for key, value in args.items():
        name = _main_name(plain_name(key))
        if flags.setdefault(name, value) != value:
            raise ValueError(f"args gives {name} two values, the second as {key}: remove one")
    return flags


def flags_in_file(path: object) -> dict[str, Any]:
    """The flags in the YAML file that SGLang's `--config` names. Raises `ValueError`."""
    try:
        content = yaml.safe_load(Path(str(path)).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"args.config: cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"args.config: {path} must hold SGLang's flags, and their values")
    return named_flags({str(key): value for key, value in content.items()})


def _main_name(name: str) -> str:
    for main, spellings in _SPELLINGS.items():
        if any(whole.startswith(name) and name.startswith(start) for whole, start in spellings.items()):
            return main
    return name


def size_of(flags: Mapping[str, Any], name: str) -> int | None:
    """None for a flag that is left out. Raises `ValueError`."""
    value = flags.get(name)
    if value is None or value is False:
        return None
    if not str(value).isdecimal() or int(value) == 0:
        raise ValueError(f"args.{name} must be a whole number from 1 on")
    return int(value)


def context_length(flags: Mapping[str, Any]) -> int | None:
    """SGLang also takes `32k` and `32Ki`. Raises `ValueError`."""
    value = str(flags.get("context_length"))
    if re.fullmatch(r"\d+(\.\d+)?(k|M|Ki|Mi)", value):
        return int(TypeAdapter(ByteSize).validate_python(f"{value}B"))
    return size_of(flags, "context_length")


def model_overrides(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to the model's config.json. Raises `ValueError`."""
    overrides = flags.get("json_model_override_args") or {}
    if isinstance(overrides, str):
        try:
            overrides = json.loads(overrides)
        except ValueError as error:
            raise ValueError(f"args.json_model_override_args is not valid JSON: {error}") from None
    if not isinstance(overrides, dict):
        raise ValueError("args.json_model_override_args must hold keys of config.json, and their values")
    return overrides


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """A server has tp * dp * pp ranks, each on a GPU of its own. Data-parallel attention divides the tp ranks."""

    tp: int | None  # None if it is left to the service
    dp: int
    pp: int
    attention_dp: int

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Self:
        """Raises `ValueError`."""
        dp = size_of(flags, "dp_size") or 1
        attention_dp = size_of(flags, "attn_dp_size") or 1
        if flags.get("enable_dp_attention"):  # before SGLang 1.0, this made dp_size mean attn_dp_size
            attention_dp *= dp
            dp = 1
        return cls(
            tp=size_of(flags, "tp_size"),
            dp=dp,
            pp=size_of(flags, "pp_size") or 1,
            attention_dp=attention_dp,
        )

    @property
    def gpus(self) -> int:
        """The fewest that these sizes need."""
        return (self.tp or self.attention_dp) * self.dp * self.pp

    def tp_on(self, gpus: float) -> int:
        """The tensor-parallel size that uses the most of these GPUs. Raises `ValueError` if they are too few."""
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

    def idle_of(self, gpus: float) -> int:
        """How many of these GPUs the server leaves unused."""
        return max(int(gpus), 1) - self.tp_on(gpus) * self.dp * self.pp

    def _mismatch(self, gpus: float) -> str:
        sizes = {"tp_size": self.tp, "dp_size": self.dp, "pp_size": self.pp}
        product = " * ".join(f"{name} {size}" for name, size in sizes.items() if size and size > 1) or "tp_size 1"
        need = str(self.tp * self.dp * self.pp) if self.tp else f"at least {self.dp * self.pp}"
        return (
            f"with {product} in args an engine uses {need} GPUs, but gpus_per_replica is {gpus:g}: "
            "change one of them, or leave gpus_per_replica out"
        )
