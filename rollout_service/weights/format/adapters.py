"""Checks a PEFT LoRA adapter, and rewrites it in the one plain form that every engine gets right.

An engine may take an adapter with unknown or missing tensors, and serve the base model there. It may scale by alpha / r
whatever the config says, and need q, k and v together, and gate with up, since it fuses them.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct
from safetensors import safe_open

from rollout_service.config.engines.base import LoraConfig
from rollout_service.errors import WeightsRefused, describe
from rollout_service.model.files import ADAPTER_CONFIG, full_weights_in
from rollout_service.records import Array
from rollout_service.weights.format.adapter_base import AdapterBase
from rollout_service.weights.format.files import FLOATS, UNREADABLE, StoredTensor, checksums_of, tensors_in
from rollout_service.weights.format.layout import IN_A_LAYER, OF_THE_BASE, Layout

WEIGHTS_FILE = "adapter_model.safetensors"
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_MLP = ["gate_proj", "up_proj", "down_proj"]
_COUNTS_OF_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
# PEFT's options under which an adapter is more than W + scale * B @ A on some linear layers.
_NOT_PLAIN = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # ways to initialize
_Rank = Annotated[int, Meta(ge=1)]


class _PeftConfig(Struct):
    r: _Rank
    target_modules: list[str] | str
    lora_alpha: float | None = None
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None

    def targets(self, module: str, layer: int) -> bool:
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        named = _matches(self.target_modules, module) and not _matches(self.exclude_modules or [], module)
        return named and (not layers or layer in layers)

    def rank_of(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        assert self.lora_alpha is not None
        rank = self.rank_of(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


@dataclass(frozen=True)
class PlainAdapter:
    """A LoRA adapter with one rank and one scale. `factors` has A and B by module, such as `layers.0.mlp.up_proj`."""

    factors: dict[str, tuple[Array, Array]]
    rank: int
    scale: float

    @property
    def config(self) -> dict[str, object]:
        leaves = sorted({module.rpartition(".")[2] for module in self.factors})
        return {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.scale * self.rank, "target_modules": leaves}

    @property
    def tensors(self) -> dict[str, Array]:
        return {
            f"base_model.model.model.{module}.lora_{side}.weight": factor
            for module, pair in self.factors.items()
            for side, factor in zip("AB", pair, strict=True)
        }


def is_adapter(path: str) -> bool:
    """Whether the folder holds an adapter, and no full weights beside it."""
    return Path(path, ADAPTER_CONFIG).exists() and not full_weights_in(Path(path))


def target_modules(lora: LoraConfig, model_config: dict[str, Any]) -> list[str]:
    """The names of the layers that an adapter may change. The default leaves out a MoE model's experts."""
    has_experts = any(model_config.get(key) for key in _COUNTS_OF_EXPERTS)
    return lora.target_modules or (_ATTENTION if has_experts else _ATTENTION + _MLP)


def plain_adapter(path: Path, lora: LoraConfig, layout: Layout, base: AdapterBase | None = None) -> PlainAdapter:
    """Reads, checks and rewrites an adapter, or raises `WeightsRefused`.

    `path` is a PEFT folder, or an uploaded file with the config in its metadata.
    """
    where = str(path) if path.is_dir() else "The adapter"
    try:
        settings, tensors = _read(path)
        config = _checked_config(settings, lora, where)
        frozen = {name: tensors.pop(name) for name in list(tensors) if name.startswith(OF_THE_BASE)}
        checksums_of(tensors, where)
        adapter = _Rewriter(config=config, lora=lora, layout=layout, where=where).rewrite(tensors)
        if base and frozen:
            base.check_frozen(frozen)
        elif base and (named := settings.get("base_model_name_or_path")):
            base.check_named(str(named), where)
        return adapter
    except (*UNREADABLE, re.error) as error:
        raise WeightsRefused(f"{where} is not a whole PEFT adapter in safetensors: {describe(error)}") from None


def _read(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    if path.is_dir():
        return json.loads((path / ADAPTER_CONFIG).read_bytes()), tensors_in([path / WEIGHTS_FILE])
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["config"]), tensors_in([path])


def _checked_config(settings: dict[str, Any], lora: LoraConfig, where: str) -> _PeftConfig:
    unsupported = [option for option in _NOT_PLAIN if settings.get(option)]
    if settings.get("peft_type") != "LORA":
        unsupported.append(f"peft_type={settings.get('peft_type')}")
    if settings.get("bias", "none") != "none":
        unsupported.append("bias")
    if str(settings.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        unsupported.append(f"init_lora_weights={settings['init_lora_weights']}")
    if unsupported:
        raise WeightsRefused(
            f"{where} uses {', '.join(unsupported)}. Engines take plain LoRA on linear layers, and not on a MoE "
            "model's experts. Do without that, or merge the adapter and send full weights."
        )
    config = msgspec.convert(settings, _PeftConfig)
    if config.lora_alpha is None:
        config.lora_alpha = lora.alpha
    if not config.lora_alpha:
        raise WeightsRefused(
            f"{where} came without its lora_alpha. Pass the PEFT model itself, or set engine.lora.alpha."
        )
    return config


class _Rewriter:
    def __init__(self, *, config: _PeftConfig, lora: LoraConfig, layout: Layout, where: str) -> None:
        self._config = config
        self._max_rank = lora.max_rank
        self._allowed = target_modules(lora, layout.text_config)
        self._where = where
        self._prefix = ""  # of the layers, in the trainer's model
        # The starting model's linear layers, as (outputs, inputs). It is empty if they are not known.
        self._linear = {
            match["path"].removesuffix(".weight"): shape
            for name, shape in layout.shapes.items()
            if (match := IN_A_LAYER.fullmatch(name)) and len(shape) == 2 and not layout.optional_part(name)
        }

    def rewrite(self, tensors: dict[str, StoredTensor]) -> PlainAdapter:
        pairs: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in tensors.items():
            module, side = self._factor_named(name, tensor)
            pairs.setdefault(module, {})[side] = tensor
        self._check_complete(pairs)
        rank = max(self._checked_rank(module, pair) for module, pair in pairs.items())
        if rank > self._max_rank:
            raise WeightsRefused(f"{self._where} has rank {rank}. Raise engine.lora.max_rank from {self._max_rank}.")
        scale = self._config.scale_of(self._trainers_name(min(pairs)))
        factors = {module: self._factors(module, pairs[module], rank, scale) for module in sorted(pairs)}
        return PlainAdapter(factors | self._zeros_for_fused(factors, rank), rank, scale)

    def _trainers_name(self, module: str) -> str:
        return f"{self._prefix}.{module}"

    def _factor_named(self, name: str, tensor: StoredTensor) -> tuple[str, str]:
        """Returns the module that a tensor adapts, and whether it is the factor A or B."""
        factor = _FACTOR.fullmatch(name)
        in_a_layer = factor and IN_A_LAYER.fullmatch(factor["module"])
        if not factor or not in_a_layer or tensor.dtype not in FLOATS or len(tensor.shape) != 2:
            raise WeightsRefused(
                f"{self._where} has {name}, but may only have lora_A and lora_B of linear layers in the language "
                "model's blocks. Narrow its target_modules, or merge it and send full weights."
            )
        module = in_a_layer["path"]
        if self._linear and module not in self._linear:
            raise WeightsRefused(f"{self._where}: the model has no linear layer {factor['module']}.")
        if module.rpartition(".")[2] not in self._allowed:
            raise WeightsRefused(
                f"{self._where} changes {module}, but engine.lora.target_modules is {', '.join(self._allowed)}."
            )
        self._prefix = in_a_layer["prefix"]
        return module, factor["side"]

    def _check_complete(self, pairs: dict[str, dict[str, StoredTensor]]) -> None:
        targeted = [
            module
            for module in self._linear
            if ".experts." not in module
            and self._config.targets(self._trainers_name(module), layer=int(module.split(".")[1]))
        ]
        missing = [
            f"{module}.lora_{side}"
            for module in dict.fromkeys([*targeted, *pairs])
            for side in "AB"
            if side not in pairs.get(module, {})
        ]
        if missing or not pairs:
            raise WeightsRefused(f"{self._where} lacks {len(missing)} of its tensors: {', '.join(missing[:3])}...")

    def _checked_rank(self, module: str, pair: dict[str, StoredTensor]) -> int:
        rank = self._config.rank_of(self._trainers_name(module))
        outputs, inputs = self._linear.get(module, (pair["B"].shape[0], pair["A"].shape[1]))
        for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            if pair[side].shape != shape:
                raise WeightsRefused(
                    f"{self._where}: {module}.lora_{side} has the shape {list(pair[side].shape)}, not {list(shape)}."
                )
        return rank

    def _factors(self, module: str, pair: dict[str, StoredTensor], rank: int, scale: float) -> tuple[Array, Array]:
        """Returns a module's A and B at the common rank and scale, by padding both with zeros and scaling B."""
        down = pair["A"].read()
        up = pair["B"].read()
        ratio = self._config.scale_of(self._trainers_name(module)) / scale
        if ratio != 1:
            up = up.astype(np.float32) * np.float32(ratio)
        padding = rank - len(down)
        return np.pad(down, ((0, padding), (0, 0))), np.pad(up, ((0, 0), (0, padding)))

    def _zeros_for_fused(self, factors: dict[str, tuple[Array, Array]], rank: int) -> dict[str, tuple[Array, Array]]:
        zeros = {}
        for module, (down, _) in factors.items():
            parent, _, leaf = module.rpartition(".")
            siblings = [f"{parent}.{each}" for group in _FUSED if leaf in group for each in group]
            for sibling in siblings:
                if sibling in self._linear and sibling not in factors:
                    zeros[sibling] = np.zeros_like(down), np.zeros((self._linear[sibling][0], rank), down.dtype)
        return zeros


def _matches(names: list[str] | str, module: str) -> bool:
    """Whether `names` selects the module. As in PEFT, a list has ends of names, and a string is a regex."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _by_pattern(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return float(value)
    return default
