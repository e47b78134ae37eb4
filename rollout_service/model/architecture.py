"""What a model's config.json says of its layers: how they route tokens to experts, and whether rows can be packed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# The families whose dense layers `_routed_layers` knows. Others name theirs by keys of their own.
_KNOWN_TYPES = (
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "gpt_oss", "granitemoe", "kimi_k2"),
    *("minimax_m2", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text"),
    "qwen3_vl_moe_text",
)
# tests/slow/model/test_architecture.py tries each.
# Qwen2-VL and Qwen2.5-VL are missing, since they need four rows of positions.
PACKED_TYPES = frozenset(
    {
        *("apertus", "cohere", "cohere2", "deepseek_v2", "deepseek_v3", "ernie4_5", "ernie4_5_moe", "exaone4"),
        *("gemma", "gemma2", "gemma3", "gemma3_text", "gemma4_text", "glm", "glm4", "glm4_moe", "glm4_moe_lite"),
        *("gpt2", "gpt_neox", "gpt_oss", "granite", "granitemoe", "llama", "minimax_m2", "ministral", "ministral3"),
        *("mistral", "mixtral", "olmo", "olmo2", "olmo3", "olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"),
        *("qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "seed_oss", "smollm3", "starcoder2"),
    }
)
# These mix tokens only in attention, which `token_logprobs` can replace. tests/slow/logprobs/ tries each.
TREE_TYPES = PACKED_TYPES | {"qwen2_vl", "qwen2_5_vl"}
_SCALED_BY_THE_LONGEST = ("longrope", "su", "dynamic")  # kinds of RoPE, under which a long sequence changes its row


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """The shape of a model's routing: in each of `layers`, dense ones included, a token has `top_k` of `experts`."""

    layers: int
    top_k: int
    experts: int
    routed_layers: tuple[int, ...] = ()  # those that are known not to be dense

    @property
    def dtype(self) -> type[np.integer[Any]]:
        """The smallest integer type that holds an expert's number, and that torch can compute with."""
        return np.uint8 if self.experts <= 2**8 else np.int16


def expert_layout(config: Mapping[str, Any]) -> ExpertLayout | None:
    """Reads the layout from what `read_config` returns. A dense model has none."""
    experts = next((config[key] for key in _COUNT_KEYS if config.get(key)), None)
    top_k = config.get("num_experts_per_tok")
    if not experts or not top_k:
        return None
    layers = config["num_hidden_layers"]
    return ExpertLayout(layers=layers, top_k=top_k, experts=experts, routed_layers=_routed_layers(config))


def _routed_layers(config: Mapping[str, Any]) -> tuple[int, ...]:
    if config.get("model_type") not in _KNOWN_TYPES:
        return ()
    # transformers' defaults, for a config that leaves the key out, are 3 at most.
    begins_dense = config["model_type"].startswith(("deepseek", "glm", "kimi"))
    first = config.get("first_k_dense_replace", 3 if begins_dense else 0) or 0
    kinds = config.get("mlp_layer_types") or ()
    dense = {*(config.get("mlp_only_layers") or ()), *(index for index, kind in enumerate(kinds) if kind != "sparse")}
    frequency = config.get("moe_layer_freq") or 1
    step = config.get("decoder_sparse_step") or 1
    return tuple(
        layer
        for layer in range(first, config["num_hidden_layers"])
        if layer not in dense and layer % frequency == 0 and (layer + 1) % step == 0
    )


def keeps_packed_apart(config: Mapping[str, Any], rope: Mapping[str, Any]) -> bool:
    """Whether a packed sequence gets the log-probs that it would get alone. `config` is the model's config.json.

    transformers separates sequences where `position_ids` begin again, but only in attention, and not in every model's.
    Linear attention, Mamba and convolutions carry state across them. No key tells, so only tested types count.
    """
    return config.get("model_type") in PACKED_TYPES and shares_prefixes(config, rope)


def shares_prefixes(config: Mapping[str, Any], rope: Mapping[str, Any]) -> bool:
    """Whether `token_logprobs` can run the model on a tree of tokens. `config` is the model's config.json."""
    has_own_code = "auto_map" in config  # which the trainer may run in place of transformers'
    return config.get("model_type") in TREE_TYPES and not has_own_code and not rope_by_the_longest(rope)


def rope_by_the_longest(rope: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Returns RoPE's settings, or those for one type of layer, if they depend on the longest sequence in a call."""
    settings = [rope, *(each for each in rope.values() if isinstance(each, Mapping))]
    return next((each for each in settings if each.get("rope_type") in _SCALED_BY_THE_LONGEST), None)
