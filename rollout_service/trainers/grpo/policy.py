"""The log-probs that a transformers model gives the tokens of a micro-batch."""

from typing import cast

import torch
import transformers
from torch.utils.checkpoint import checkpoint

from rollout_service import ConfigError
from rollout_service.images.tensors import IMAGE_KEYS
from rollout_service.trainers.grpo.prefixes import merge_prefixes

# Logits are made for this many tokens at a time. For 32,000 tokens and a vocabulary of 150,000 they would take 19 GB.
LOGITS_AT_ONCE = 1024
_LOGIT_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")


class TokenPolicy(torch.nn.Module):
    """The root for FSDP, so that the head's weights are whole while it makes logits in parts."""

    def __init__(self, model: transformers.PreTrainedModel, temperature: float, dtype: torch.dtype) -> None:
        """`model` may be wrapped by PEFT. `dtype` is the one to compute in."""
        super().__init__()
        self.model = model
        self._temperature = temperature
        self._dtype = dtype
        config = model.config.get_text_config()
        if scales := [key for key in _LOGIT_SCALES if getattr(config, key, None) not in (None, 1)]:
            raise ConfigError(f"This model scales its logits by {scales[0]}. Add that to TokenPolicy._logprobs.")
        self._softcap: float | None = getattr(config, "final_logit_softcapping", None)
        # A mask of our own would override a window, and only sdpa takes it as it is.
        layer_types = set(getattr(config, "layer_types", None) or ["full_attention"])
        sees_all = layer_types == {"full_attention"} and not getattr(config, "sliding_window", None)
        self._merges_prefixes = sees_all and config._attn_implementation == "sdpa"  # noqa: SLF001

    def forward(self, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        """The log-prob of each token where `loss_mask` is set, in float32."""
        ids = tensors["input_ids"]
        # From positions that begin again, transformers keeps sequences apart, provided that there is no cache.
        inputs = {"input_ids": ids, "position_ids": tensors["position_ids"]}
        scored = tensors["loss_mask"][0].nonzero()[:, 0]
        predictors = scored - 1  # a token is predicted at the one before it
        the_runs = torch.full_like(ids, self._temperature, dtype=torch.float32)
        temperatures = tensors.get("temperatures", the_runs)[0, scored]
        decoder = self.model.get_decoder()
        if "pixel_values" in tensors:  # equal ids may stand for other images, so no prefix is shared
            decoder = self._with_vision_tower()
            inputs |= {name: tensors[name] for name in IMAGE_KEYS}
        elif self._merges_prefixes and len(tensors["cu_seqlens"]) > 2:  # a sequence that is alone needs no mask
            tree = merge_prefixes(ids, tensors["cu_seqlens"])
            inputs = {
                "input_ids": tree.input_ids,
                "position_ids": tree.position_ids,
                "attention_mask": tree.attention_mask,
            }
            predictors = tree.places[predictors]
        with torch.autocast(ids.device.type, self._dtype, enabled=self._dtype != torch.float32):
            hidden = decoder(**inputs, use_cache=False).last_hidden_state[0, predictors]
            parts = zip(*(each.split(LOGITS_AT_ONCE) for each in (hidden, ids[0, scored], temperatures)), strict=True)
            # The backward pass makes each part's logits again, so that none are kept.
            return torch.cat([checkpoint(self._logprobs, *part, use_reentrant=False) for part in parts])

    def _with_vision_tower(self) -> torch.nn.Module:
        for module in self.model.modules():
            if "visual" in dict(module.named_children()):
                return cast(torch.nn.Module, module)
        raise ConfigError("The batch has images, and the model was loaded without its vision tower. Give --images.")

    def _logprobs(self, hidden: torch.Tensor, targets: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
        logits = self.model.get_output_embeddings()(hidden).float()
        if self._softcap:
            logits = (logits / self._softcap).tanh() * self._softcap
        # The service's log-probs are after temperature, so these must be too.
        return -torch.nn.functional.cross_entropy(logits / temperatures[:, None], targets, reduction="none")
