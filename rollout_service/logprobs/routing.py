"""Routing replay: each token goes to the experts that the engine chose, and the model's own router weighs them.

A router chooses by `topk`, so that call is answered with the recorded experts. Hooks on the layers do this. They stay
on the model, since gradient checkpointing runs a layer again, and do nothing in any other call.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rollout_service.errors import InvalidRequest
from rollout_service.model.architecture import ExpertLayout, expert_layout
from rollout_service.records import ROUTING

_REPLAY = "_rollout_replay"  # the attribute of a decoder that has the hooks
_OWN_ROUTING = f"To let the model choose its own experts, leave {ROUTING!r} out of the tensors."
_NO_BACKWARD = -1  # torch's number for the backward pass that is running, when none is


@contextlib.contextmanager
def replaying(model: Any, routing: Tensor | None) -> Iterator[None]:
    """Forces this routing, `[tokens, layers, top k]`, on the call in this context and on its backward pass."""
    decoder = model.get_decoder()
    replay: _Replay | None = getattr(decoder, _REPLAY, None)
    config = decoder.config.to_dict() if routing is not None else {}
    if routing is not None and (layout := expert_layout(config)):  # a dense model, such as a teacher, has no routing
        if routing.shape[1:] != (layout.layers, layout.top_k) or routing.max().item() >= layout.experts:
            raise InvalidRequest(f"The batch's routing is that of another model. {_OWN_ROUTING}")
        if config.get("topk_method") == "group_limited_greedy":  # it gives an expert outside its groups no weight
            raise InvalidRequest(f"Routing cannot be replayed with group_limited_greedy. {_OWN_ROUTING}")
        replay = replay or _Replay(decoder, layout)
    if replay is None:
        yield
        return
    with replay.call(routing), decoder.register_forward_hook(replay.follow_into_backward):
        yield
    if routing is not None and (not replay.blocks or replay.forced != replay.blocks):
        raise InvalidRequest(f"token_logprobs cannot replay the routing of {type(model).__name__}. {_OWN_ROUTING}")


class _Replay:
    """The hooks on one decoder's MoE blocks, and the routing that they now force."""

    def __init__(self, decoder: torch.nn.Module, layout: ExpertLayout) -> None:
        self._layout = layout
        self._routing: Tensor | None = None
        self._during = _NO_BACKWARD  # the pass that `_routing` is for
        self._mode: _ForcedChoice | None = None
        self._open = contextlib.ExitStack()
        self._layers: dict[torch.nn.Module, int] = {}
        self.forced = 0  # choices, in the latest call
        for name, module in decoder.named_modules():
            if "experts" in dict(module.named_children()) and (layer := re.search(r"layers\.(\d+)", name)):
                self._layers[module] = int(layer[1])
                module.register_forward_pre_hook(self._enter)
                module.register_forward_hook(self._leave, always_call=True)
        setattr(decoder, _REPLAY, self)

    @property
    def blocks(self) -> int:
        return len(self._layers)

    @contextlib.contextmanager
    def call(self, routing: Tensor | None) -> Iterator[None]:
        self.forced = 0
        self._use(routing)
        try:
            yield
        finally:
            self._use(None)

    def follow_into_backward(self, _decoder: torch.nn.Module, _arguments: Any, output: Any) -> None:
        """Has the backward pass take up this call's routing, when it comes to this call's layers."""
        routing = self._routing
        if output[0].requires_grad:
            output[0].register_hook(lambda _: self._use(routing))

    def _use(self, routing: Tensor | None) -> None:
        self._routing = routing
        self._during = torch._C._current_graph_task_id()

    def _enter(self, block: torch.nn.Module, _arguments: Any) -> None:
        if self._routing is not None and self._during == torch._C._current_graph_task_id():
            self._mode = _ForcedChoice(self._routing[:, self._layers[block]], self._layout.experts)
            self._open.enter_context(self._mode)

    def _leave(self, _block: torch.nn.Module, _arguments: Any, _output: Any) -> None:
        if self._mode:
            self._open.close()
            self.forced += self._mode.forced
            self._mode = None


class _ForcedChoice(TorchFunctionMode):
    """Answers a `topk` over each token's scores for the experts with the given experts."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        self._chosen = chosen
        self._shape = (len(chosen), experts)
        self.forced = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.topk, Tensor.topk) and args[0].shape == self._shape:
            self.forced += 1
            chosen = self._chosen.to(args[0].device, torch.int64)
            return torch.return_types.topk((args[0].gather(1, chosen), chosen))
        return func(*args, **kwargs or {})
