"""Makes a model's logits a few tokens at a time, inside its own forward pass, and keeps only their scores."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollout_service.errors import InvalidRequest
from rollout_service.logprobs.inputs import ModelInputs

# Takes some tokens' float32 logits, after the temperature, and those tokens' ids. Returns a row of scores for each.
LogitScorer = Callable[[Tensor, Tensor], Tensor]
# Logits are made for this many tokens at a time. For 32,000 tokens and a vocabulary of 150,000 they would take 19 GB.
LOGITS_AT_ONCE = 1024
_FACTORS = ("logit_scale", "lm_head_multiplier", "output_multiplier")
_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_ROUNDING = torch.finfo(torch.bfloat16).eps
_PROBE_LOGIT = 30.0  # large enough for a cap to show


class ScoringHead:
    """Stands in for the `forward` of a model's head during one call of the model.

    FSDP gathers a module's weights around each call of it, and all ranks must make equally many calls. So the parts
    are made within the head's one call, and the scores leave through its output and the model's, where FSDP's hooks
    for the backward pass take hold of them.

    What a model does to its logits after the head cannot be run in parts, so it is read from the config. The model
    gets a row of made-up logits to work on, which shows whether that reading is right.
    """

    def __init__(self, model: Any, inputs: ModelInputs, *, temperatures: Tensor | None, score: LogitScorer) -> None:
        self._model = model
        self._head = model.get_output_embeddings()
        self._make_logits = self._head.forward
        self._inputs = inputs
        self._temperatures = temperatures
        self._score = score
        config = model.config.get_text_config()
        self._factor = next(filter(None, (getattr(config, key, None) for key in _FACTORS)), 1.0)
        # Each family means something else by this key. MiniCPM3 applies it before the head.
        scaling = getattr(config, "logits_scaling", 1.0)
        if config.model_type.startswith("granite"):
            self._factor /= scaling
        elif config.model_type.startswith("hyperclovax"):
            self._factor *= scaling
        self._cap = next(filter(None, (getattr(config, key, None) for key in _CAPS)), None)
        self._probe = torch.empty(0)
        self._exact = torch.empty(0)  # the scores, without a gradient
        self._on_the_way = torch.empty(0)  # and with it

    def scores_of(self, wrapped: torch.nn.Module, arguments: dict[str, Any]) -> Tensor:
        """Calls the model through its wrappers, and returns a row of scores for each predictor."""
        root = wrapped
        while isinstance(inner := getattr(root, "_orig_mod", None) or getattr(root, "module", None), torch.nn.Module):
            root = inner  # torch.compile and DDP call the model from their own `forward`
        with (
            _replacing_forward(self._head, self._forward),
            self._head.register_forward_hook(self._take_scores),
            root.register_forward_hook(self._put_out_scores, prepend=True),
        ):
            scores: Tensor = wrapped(**arguments).logits.float()
        # Mixed precision may have rounded them on their way out. Any other change was meant for the logits.
        exact = self._exact.to(scores.device)
        if scores.shape != exact.shape or not torch.allclose(scores, exact, _ROUNDING, 1e-4, equal_nan=True):
            raise self._unknown_logits()
        return exact + (scores - scores.detach())

    def _unknown_logits(self) -> InvalidRequest:
        return InvalidRequest(
            f"{type(self._model).__name__}, or a hook or wrapper around it, makes or changes its logits in a way that "
            "token_logprobs does not know."
        )

    def _forward(self, hidden: Tensor) -> Tensor:
        inputs = self._inputs
        if hidden.shape[:2] != inputs.arguments["input_ids"].shape:
            raise InvalidRequest(f"{type(self._model).__name__} does not give its head one state for each token.")
        device = hidden.device
        columns = [hidden.flatten(0, 1)[inputs.predictors.to(device)], inputs.targets.to(device)]
        if self._temperatures is not None:
            columns.append(self._temperatures.to(device))
        # The backward pass makes each part's logits again. It begins with the last, so that part is whole and is kept.
        cuts = sorted(range(len(inputs.targets) - LOGITS_AT_ONCE, 0, -LOGITS_AT_ONCE))
        *earlier, last = zip(*(column.tensor_split(cuts) for column in columns), strict=True)
        parts = [checkpoint(self._scores, *part, use_reentrant=False) for part in earlier]
        scores = torch.cat([*parts, self._scores(*last)])
        self._exact = scores.detach()
        return scores

    def _scores(self, hidden: Tensor, targets: Tensor, temperatures: Tensor | None = None) -> Tensor:
        logits = self._make_logits(hidden)
        if not len(self._probe):
            self._probe = torch.linspace(-_PROBE_LOGIT, _PROBE_LOGIT, logits.shape[1], device=logits.device)
        logits = self._finished(logits.float())
        return self._score(logits if temperatures is None else logits / temperatures[:, None], targets)

    def _finished(self, logits: Tensor) -> Tensor:
        """Applies what the model does after its head."""
        if self._factor != 1:
            logits = logits * self._factor
        return (logits / self._cap).tanh() * self._cap if self._cap else logits

    def _take_scores(self, _head: torch.nn.Module, _arguments: Any, output: Tensor) -> Tensor:
        self._on_the_way = output
        return self._probe[None, None].clone()

    def _put_out_scores(self, _root: torch.nn.Module, _arguments: Any, output: Any) -> Any:
        theirs = getattr(output, "logits", torch.empty(0)).flatten()
        ours = self._finished(self._probe).to(theirs.device)
        tolerance = max(torch.finfo(theirs.dtype).eps, 1e-5)
        if not len(ours) or theirs.shape != ours.shape or not torch.allclose(theirs.float(), ours, tolerance, 1e-5):
            raise self._unknown_logits()
        output.logits = self._on_the_way
        self._on_the_way = torch.empty(0)  # the graph holds this object, which must not hold the graph
        return output


@contextlib.contextmanager
def _replacing_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")  # accelerate gives a module one
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own
