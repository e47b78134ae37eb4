"""Whether the routed experts that an engine delivers are the reference model's."""

import contextlib
import functools
import re
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from rollout_service.cli.selftest.report import CheckFailed, CheckSkipped
from rollout_service.records import Sample

# The largest shares of a layer's experts that may differ. Rounding swaps those whose scores nearly tie.
FLOAT32_LIMIT = 0.02
ROUNDED_LIMIT = 0.25
_EXPERTS = re.compile(r"layers\.(\d+)\.\w+\.experts$")


def check_routing(model: PreTrainedModel, samples: Sequence[Sample], *, in_float32: bool) -> str:
    """Describes the match in the worst layer, or raises `CheckFailed`."""
    missed: dict[int, list[torch.Tensor]] = {}
    for sample in samples:
        delivered = torch.tensor(sample.routed_experts).long()
        for layer, chosen in _routing_of(model, [*sample.prompt_ids, *sample.response_ids[:-1]]).items():
            found = (chosen[:, :, None] == delivered[:, layer, None, :]).any(-1)
            missed.setdefault(layer, []).append(~found)
    if not missed:
        raise CheckSkipped("transformers does not show which experts this model chooses.")
    share, layer = max((float(torch.cat(parts).float().mean()), layer) for layer, parts in missed.items())
    limit = FLOAT32_LIMIT if in_float32 else ROUNDED_LIMIT
    text = f"{share:.1%} of the experts differ from transformers' in the worst layer, limit {limit:.0%}"
    if share > limit:
        raise CheckFailed(
            f"{text}. The engine does not report the routing of layer {layer}.",
            "do not replay this routing. Set engine.args.moe_runner_backend=triton.",
        )
    return text


@torch.no_grad()
def _routing_of(model: PreTrainedModel, ids: list[int]) -> dict[int, torch.Tensor]:
    """Gives `[tokens, top k]` for each MoE layer.

    The choice is read where the experts are handed it, since the router's logits omit its biases and its groups.
    """
    routing = {}

    def record(layer: int, _: torch.nn.Module, args: tuple[object, ...], named: dict[str, object]) -> None:
        for value in (*args, *named.values()):
            if isinstance(value, torch.Tensor) and not value.is_floating_point():
                routing[layer] = value.reshape(len(ids), -1)

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if match := _EXPERTS.search(name):
                hook = functools.partial(record, int(match[1]))
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        model(torch.tensor([ids]).long())
    return routing
