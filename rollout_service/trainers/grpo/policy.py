"""The reference trainer's model: how it is loaded and sharded, and how it scores a micro-batch's tokens."""

import argparse
import itertools
from typing import cast

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from rollout_service import ConfigError
from rollout_service.config.engines.base import LoraConfig
from rollout_service.images.tensors import IMAGE_KEYS
from rollout_service.trainers.grpo.ranks import Ranks
from rollout_service.weights.format.adapters import target_modules

# Logits are made for this many tokens at a time. For 32,000 tokens and a vocabulary of 150,000 they would take 19 GB.
LOGITS_AT_ONCE = 1024
_LOGIT_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
LORA_ALPHA = 32  # with one alpha, the best learning rate hardly depends on the rank


class TokenPolicy(torch.nn.Module):
    """Wraps a transformers model, maybe under PEFT, to give the log-probs of a micro-batch's tokens.

    It is FSDP's root, so that the head's weights stay gathered while it makes logits in parts.
    """

    def __init__(self, model: transformers.PreTrainedModel, temperature: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self._temperature = temperature
        self._dtype = dtype  # to compute in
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
            inputs, indices = merge_prefixes(ids, tensors["cu_seqlens"])
            predictors = indices[predictors]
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


def load_policy(options: argparse.Namespace, ranks: Ranks) -> TokenPolicy:
    """Loads the model, adds LoRA if asked to, and shards it with FSDP2 if there are several ranks.

    Trained weights are float32, since most steps are too small for bfloat16. The others have `options.dtype`.
    """
    dtype = getattr(torch, options.dtype)
    loader = transformers.AutoModelForImageTextToText if options.images else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(options.model, dtype=dtype, attn_implementation=options.attention)
    # A micro-batch may have no image, so a vision tower must not be sharded by itself.
    layers = [
        module
        for module in model.get_decoder().modules()
        if isinstance(module, transformers.GradientCheckpointingLayer)
    ]
    model.requires_grad_(False)
    if options.lora_rank:
        model = _with_lora(model, options.lora_rank)
    else:  # all but the embeddings, and any vision tower
        model.get_decoder().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)
        model.get_input_embeddings().requires_grad_(False)
    model.eval()  # with dropout, log-probs would differ from the engine's
    if options.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in layers:
            layer.training = True  # which checkpointing asks for. Its parts stay without dropout

    policy = TokenPolicy(model, options.temperature or 1, dtype)
    mesh = init_device_mesh(ranks.device.type, (ranks.world_size,)) if ranks.world_size > 1 else None
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in [*layers, policy]:  # one at a time, so that no GPU ever holds the whole model
        module.to(ranks.device)
        for weight in module.parameters():
            if weight.requires_grad and weight.dtype != torch.float32:
                weight.data = weight.data.float()
        if mesh:
            fully_shard(module, mesh=mesh, mp_policy=precision)
    return policy


def _with_lora(model: transformers.PreTrainedModel, rank: int) -> transformers.PreTrainedModel:
    import peft

    targets = target_modules(LoraConfig(max_rank=rank), model.config.get_text_config().to_dict())  # as engines expect
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    torch.manual_seed(0)  # every rank must shard the same adapter
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=LORA_ALPHA,
        target_modules=rf"{decoder}\..*\.({'|'.join(targets)})",  # a vision tower has the same names
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, config)


def merge_prefixes(input_ids: torch.Tensor, cu_seqlens: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Merges the prefixes that packed sequences share, such as a group's prompt, so that each is computed once.

    Returns the model's inputs for one row of tokens, and each packed token's index in that row.
    """
    ids = input_ids[0].tolist()
    sequences = [(ids[start:end], start) for start, end in itertools.pairwise(cu_seqlens.tolist())]
    indices = torch.empty(len(ids), dtype=torch.long)
    seen_until = torch.empty_like(indices)  # for a token of the tree, the end of those that follow from it
    tokens: list[int] = []
    positions: list[int] = []
    previous: list[int] = []
    path = indices[:0]
    # Sorted, a sequence shares most with the one before it, and all that follows from a token comes in one run.
    for sequence, start in sorted(sequences):
        shared = _shared_length(previous, sequence)
        path = torch.cat([path[:shared], len(tokens) + torch.arange(len(sequence) - shared)])
        tokens += sequence[shared:]
        positions += range(shared, len(sequence))
        indices[start : start + len(sequence)] = path
        seen_until[path] = len(tokens)
        previous = sequence
    device = input_ids.device
    order = torch.arange(len(tokens), device=device)
    visible = (order <= order[:, None]) & (order[:, None] < seen_until[: len(tokens)].to(device))
    inputs = {
        "input_ids": torch.tensor([tokens], device=device),
        "position_ids": torch.tensor([positions], device=device),
        "attention_mask": visible[None, None],  # true where the row's token may see the column's
    }
    return inputs, indices.to(device)


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
