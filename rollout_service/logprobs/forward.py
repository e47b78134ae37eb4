"""Runs a model once on padded, packed or shared tensors, and scores the tokens that are to be trained on."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any, Literal, overload

import torch
import transformers

from rollout_service.errors import InvalidRequest
from rollout_service.logprobs.attention import tree_attention
from rollout_service.logprobs.head import LogitScorer, ScoringHead
from rollout_service.logprobs.inputs import TokenLayout
from rollout_service.logprobs.routing import replaying
from rollout_service.model.architecture import TREE_TYPES, rope_by_the_longest
from rollout_service.records import TEMPERATURES

BatchTensors = Mapping[str, torch.Tensor]
# PEFT's marks of adapters that add tokens to a row or look for some in it, and so take a row for one sequence.
_ADAPTERS_OF_A_ROW = ("is_prompt_learning", "is_adaption_prompt", "alora_invocation_tokens")


@overload
def token_logprobs(
    model: torch.nn.Module, tensors: BatchTensors, *, entropies: Literal[False] = False
) -> torch.Tensor: ...
@overload
def token_logprobs(
    model: torch.nn.Module, tensors: BatchTensors, *, entropies: Literal[True]
) -> tuple[torch.Tensor, torch.Tensor]: ...
def token_logprobs(
    model: torch.nn.Module, tensors: BatchTensors, *, entropies: bool = False
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Returns the model's log-prob of each token, after the sampling temperature, with gradients.

    `tensors` come from `to_torch` or `micro_batches`. The result is in float32, has the shape of `tensors["logprobs"]`,
    and is 0 outside `loss_mask`. With `entropies`, a second tensor has the entropy that each token was drawn from.

    `model` is a transformers model, maybe under PEFT, FSDP2 or DDP. It is called exactly once.
    """
    scores = score_tokens(model, tensors, _with_entropy if entropies else _LogProb.apply)
    return (scores[..., 0], scores[..., 1]) if entropies else scores[..., 0]


class _LogProb(torch.autograd.Function):
    """Each target's log-prob. Its backward pass makes one tensor as large as the logits, where torch's makes two."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logprobs = logits.log_softmax(-1)
        ctx.save_for_backward(logprobs, targets)
        return logprobs.gather(1, targets[:, None])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        logprobs, targets = ctx.saved_tensors
        return logprobs.exp().mul_(-gradient).scatter_add_(1, targets[:, None], gradient), None


def _with_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    logprobs = logits.log_softmax(-1)
    finite = logprobs.where(logprobs.isfinite(), 0)  # a token that is ruled out adds nothing
    return torch.cat([logprobs.gather(1, targets[:, None]), -(logprobs.exp() * finite).sum(-1, keepdim=True)], 1)


def score_tokens(model: torch.nn.Module, tensors: BatchTensors, score: LogitScorer) -> torch.Tensor:
    """Applies `score` to the logits of each token in `loss_mask`. Returns its columns as a last dimension."""
    language_model = _language_model_in(model)
    layout = TokenLayout(tensors)
    if "pixel_values" in tensors and "pixel_values" not in inspect.signature(language_model.forward).parameters:
        raise InvalidRequest(
            f"The batch has images, and {type(language_model).__name__} takes none. "
            "Load the model with AutoModelForImageTextToText, which has its vision tower."
        )
    reads_trees = _reads_trees(language_model)
    if not reads_trees:
        _check_rope(language_model, layout)
    inputs = layout.as_tree() if reads_trees else layout.as_rows()
    temperatures = tensors[TEMPERATURES][layout.scored] if TEMPERATURES in tensors else None
    head = ScoringHead(language_model, inputs, temperatures=temperatures, score=score)
    with contextlib.ExitStack() as stack:
        if reads_trees:
            stack.enter_context(tree_attention(language_model, layout.depths))
        stack.enter_context(replaying(language_model, inputs.routing))
        values = head.scores_of(model, {**inputs.arguments, "use_cache": False})
    return values.new_zeros(*layout.scored.shape, values.shape[1]).index_put((layout.scored,), values)


def _language_model_in(model: torch.nn.Module) -> Any:
    """Returns the transformers model itself, from under any wrappers."""
    found = None
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, transformers.PreTrainedModel):
            found = module
            break
        adapter = getattr(module, "active_peft_config", None)
        if any(getattr(adapter, key, None) for key in _ADAPTERS_OF_A_ROW):
            raise InvalidRequest(
                "token_logprobs takes no prompt tuning, prefix tuning or activated LoRA. Use plain LoRA."
            )
    if found is None or found.get_output_embeddings() is None:
        raise InvalidRequest(
            f"token_logprobs needs a transformers model with a language-model head, not {type(model).__name__}. "
            "Load it with AutoModelForCausalLM."
        )
    config = found.config.get_text_config()
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise InvalidRequest("token_logprobs needs a causal model, and this one's config lets tokens see later ones.")
    return found


def _reads_trees(model: Any) -> bool:
    """Whether all that mixes this model's tokens is attention, in code that we have tested."""
    is_transformers_own = type(model.get_decoder().config).__module__.startswith("transformers.")
    return model.config.model_type in TREE_TYPES and is_transformers_own and not _rope_limit(model)


def _rope_limit(model: Any) -> int | None:
    """Returns the length above which the longest sequence in a call changes the RoPE of all, if there is one."""
    config = model.config.get_text_config()
    rope = rope_by_the_longest(getattr(config, "rope_parameters", None) or {})
    if not rope:
        return None
    key = "max_position_embeddings" if rope["rope_type"] == "dynamic" else "original_max_position_embeddings"
    return int(rope.get(key) or getattr(config, key))


def _check_rope(model: Any, layout: TokenLayout) -> None:
    limit = _rope_limit(model)
    if limit and len(layout.lengths) > 1 and layout.lengths.max() > limit:
        raise InvalidRequest(
            f"Above {limit} tokens, this model's RoPE depends on the longest sequence in a call. "
            "Use micro_batches without pack=True, which gives it one sequence at a time."
        )
