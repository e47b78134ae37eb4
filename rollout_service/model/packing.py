"""Tells which models keep the sequences of a packed row from attending to each other.

transformers separates them where `position_ids` begin again, but only in attention, and not in every model's. Linear
attention, Mamba and convolutions carry state across them. No key of a config tells, so only tested types count.
"""

from collections.abc import Mapping
from typing import Any

# tests/slow/model/test_packing.py tries each.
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
_SCALED_BY_THE_LONGEST = ("longrope", "su", "dynamic")  # kinds of RoPE, under which a long sequence changes its row


def keeps_packed_apart(config: Mapping[str, Any], rope_type: str) -> bool:
    """Whether a packed sequence gets the log-probs that it would get alone. `config` is the model's config.json."""
    has_own_code = "auto_map" in config  # which the trainer may run in place of transformers'
    return config.get("model_type") in PACKED_TYPES and not has_own_code and rope_type not in _SCALED_BY_THE_LONGEST
