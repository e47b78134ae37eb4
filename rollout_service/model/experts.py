"""How a mixture-of-experts model routes its tokens, as its config.json says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """In each of `layers`, a token goes to `top_k` of `experts`. Dense layers count too, as they do for SGLang."""

    layers: int
    top_k: int
    experts: int

    @property
    def dtype(self) -> type[np.integer[Any]]:
        """The smallest that holds an expert's number, and that torch can compute with."""
        return np.uint8 if self.experts <= 2**8 else np.int16


def expert_layout(config: Mapping[str, Any]) -> ExpertLayout | None:
    """None for a dense model. `config` is as `read_config` gives it."""
    experts = next((config[key] for key in _COUNT_KEYS if config.get(key)), None)
    top_k = config.get("num_experts_per_tok")
    if not experts or not top_k:
        return None
    return ExpertLayout(layers=config["num_hidden_layers"], top_k=top_k, experts=experts)
