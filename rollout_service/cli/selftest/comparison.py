"""Compares what an engine returns with the reference model: log-probs, how often tokens are drawn, and routing."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedModel

from rollout_service.cli.selftest.reference import Reference
from rollout_service.cli.selftest.report import CheckFailed, CheckSkipped, with_advice
from rollout_service.cli.verify import AS_CONFIGURED, EXACT, ROUNDING, Gaps, gaps_of, misreading
from rollout_service.config.sampling import SamplingConfig
from rollout_service.config.schema import Config
from rollout_service.engines.embedded.model import truncated
from rollout_service.records import Sample

# The largest mean gaps that count as a match. An altered model writes nonsense, on which rounding weighs more.
FLOAT32_LIMIT = 10 * EXACT
ALTERED_LIMIT = 0.25
MAX_LIMIT = 0.75
MARGIN = 3  # how many times the limit an ignored update must be off, or else the comparison proves nothing
FALSE_ALARMS = 1e-9  # the most often that a sound engine fails
# Rounding moves a token's probability by about half the mean gap of the log-probs, and more at the edge of top-p.
ROUNDING_IN_GAPS = 2
_KINDS = ("the likeliest token", "the likelier half", "the unlikeliest tenth", "what top-p and top-k rule out")
_BETS = torch.tensor([sign * size for sign in (1, -1) for size in (0.125, 0.25, 0.5, 1, 2, 4)])[:, None]
# The largest shares of a layer's experts that may differ. Rounding swaps those whose scores nearly tie.
FLOAT32_EXPERTS_LIMIT = 0.02
ROUNDED_EXPERTS_LIMIT = 0.25
_EXPERTS = re.compile(r"layers\.(\d+)\.\w+\.experts$")


class Comparison:
    """Compares samples' log-probs with the reference model's, within limits that allow for the engine's rounding."""

    def __init__(self, config: Config, reference: Reference) -> None:
        self._sampling = config.sampling
        self.reference = reference
        engine = config.engine
        self._advice = engine.advice
        noise = 1 / min(config.sampling.temperature or 1, 1)  # a low temperature magnifies the logits' errors
        if engine.quantizes:
            noise *= 3
        self.in_float32 = engine.dtype == "float32" and not engine.quantizes
        self.limit = FLOAT32_LIMIT if self.in_float32 else min(noise * ALTERED_LIMIT, MAX_LIMIT)
        self._starting_limit = FLOAT32_LIMIT if self.in_float32 else min(noise * ROUNDING, MAX_LIMIT)

    def gap(self, samples: list[Sample]) -> float:
        """The mean difference between the samples' log-probs and the reference model's."""
        return float(self._gaps(samples, explain=False)[AS_CONFIGURED].mean())

    def tells_apart(self, gap: float) -> bool:
        """Whether this gap in log-probs is large enough that an ignored update would surely be caught."""
        return gap >= MARGIN * self.limit

    def at_the_start(self, samples: list[Sample]) -> str:
        """Describes how well the starting weights' log-probs match, or raises `CheckFailed` with a likely cause."""
        gaps = self._gaps(samples, explain=True)
        gap = float(gaps[AS_CONFIGURED].mean())
        text = _described(gap, self._starting_limit)
        if cause := misreading(gaps, self._advice.get("temperature", "")):
            raise CheckFailed(
                f"{text}. Likely cause: {cause}",
                "do not train on these log-probs. Remove what changes sampling from engine.args and the environment.",
            )
        if not gap <= self._starting_limit:  # so that NaN fails
            raise CheckFailed(
                f"{text}. No temperature or truncation explains it: the engine computes another model.",
                with_advice("remove engine.args one by one.", self._advice.get("logprobs")),
            )
        return text

    def after_update(self, samples: list[Sample], undo: Callable[[], None], way_out: str) -> str:
        """Describes how well log-probs match after an update, or raises `CheckFailed`. `undo` reverts the reference."""
        gap = self.gap(samples)
        text = _described(gap, self.limit)
        if gap <= self.limit:
            return text
        undo()
        old_gap = self.gap(samples)
        if old_gap <= self.limit:
            cause = f"The engine ignored the update: its log-probs are still the old weights' (gap {old_gap:.2g})."
        else:
            cause = f"Nor do the old weights fit (gap {old_gap:.2g}): the update was applied only in part, or wrongly."
        raise CheckFailed(f"{text}. {cause}", way_out)

    def after_release(self, samples: list[Sample], way_out: str) -> str:
        """Describes how well log-probs match after a release of memory, or raises `CheckFailed`."""
        gap = self.gap(samples)
        text = _described(gap, self.limit)
        if not gap <= self.limit:
            raise CheckFailed(f"{text}. The engine lost its weights while its memory was released.", way_out)
        return text

    def _gaps(self, samples: list[Sample], *, explain: bool) -> Gaps:
        version = int(samples[0].versions[0])
        return gaps_of(self.reference.model, samples, version=version, sampling=self._sampling, explain=explain)


def _described(gap: float, limit: float) -> str:
    return f"mean gap to transformers {gap:.2g}, limit {limit:.2g}"


def check_frequencies(model: PreTrainedModel, samples: Sequence[Sample], sampling: SamplingConfig) -> str:
    """Checks that tokens are drawn as often as the model says. Returns a description, or raises `CheckFailed`.

    Log-probs cannot show this: an engine that always takes the likeliest token still reports its log-prob rightly.
    """
    parts = zip(*(_tally(model, sample, sampling) for sample in samples), strict=True)
    drawn, expected, gaps = map(torch.cat, parts)
    tokens = len(gaps)
    drawn = drawn.mean(0)
    expected = expected.mean(0)
    evidence = _evidence(drawn, expected, tokens, slack=ROUNDING_IN_GAPS * float(gaps.mean()))
    fits = evidence.max() < math.log(_BETS.numel() * len(_KINDS) / FALSE_ALARMS)
    kind = 0 if fits else int(evidence.argmax())
    text = f"{drawn[kind]:.1%} of {tokens} draws gave {_KINDS[kind]}, and the model expects {expected[kind]:.1%}"
    if not fits:
        raise CheckFailed(
            f"{text}. The engine samples from another distribution than the one that it reports.",
            "do not train on these samples. Remove speculative decoding and what changes sampling from engine.args.",
        )
    return text


@torch.no_grad()
def _tally(
    model: PreTrainedModel, sample: Sample, sampling: SamplingConfig
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns for each sampled token: which `_KINDS` it is of, each kind's probability, and its log-prob's gap."""
    ids = torch.tensor([*sample.prompt_ids, *sample.response_ids]).long()
    tokens = ids[len(sample.prompt_ids) :, None]
    logits = model(ids[None]).logits[0, len(sample.prompt_ids) - 1 : -1].float()
    logprobs = (logits / sampling.temperature).log_softmax(-1)
    chances, order = truncated(logprobs, sampling.top_p, sampling.top_k).exp().sort(descending=True)
    likelier = chances.cumsum(-1) - chances
    kinds = torch.stack([likelier == 0, likelier < 0.5, likelier >= 0.9, chances == 0], -1)
    gaps = (logprobs.gather(1, tokens)[:, 0] - torch.tensor(sample.logprobs)).abs()
    return kinds[order == tokens].float(), (kinds * chances[..., None]).sum(1), gaps


def _evidence(drawn: torch.Tensor, expected: torch.Tensor, tokens: int, slack: float) -> torch.Tensor:
    """Returns for each kind the log of the best gain among fixed bets that it is drawn too often, or too seldom.

    Each bet is at most fair, whatever the earlier tokens were. So by Ville's inequality it multiplies its stake by x
    with a probability of 1/x at most, for any model and any number of tokens.
    """
    chance = (expected + slack * _BETS.sign()).clamp(0, 1)
    return tokens * (_BETS * drawn - torch.log1p(chance * _BETS.expm1())).amax(0)


def check_routing(
    model: PreTrainedModel, samples: Sequence[Sample], *, in_float32: bool, advice: str | None = None
) -> str:
    """Checks that the samples' routed experts are the model's. Describes the worst layer, or raises `CheckFailed`."""
    missed: dict[int, list[torch.Tensor]] = {}
    for sample in samples:
        delivered = torch.tensor(sample.routed_experts).long()
        for layer, chosen in _routing_of(model, [*sample.prompt_ids, *sample.response_ids[:-1]]).items():
            found = (chosen[:, :, None] == delivered[:, layer, None, :]).any(-1)
            missed.setdefault(layer, []).append(~found)
    if not missed:
        raise CheckSkipped("transformers does not show which experts this model chooses.")
    share, layer = max((float(torch.cat(parts).float().mean()), layer) for layer, parts in missed.items())
    limit = FLOAT32_EXPERTS_LIMIT if in_float32 else ROUNDED_EXPERTS_LIMIT
    text = f"{share:.1%} of the experts differ from transformers' in the worst layer, limit {limit:.0%}"
    if share > limit:
        raise CheckFailed(
            f"{text}. The engine does not report the routing of layer {layer}.",
            with_advice("do not replay this routing.", advice),
        )
    return text


@torch.no_grad()
def _routing_of(model: PreTrainedModel, ids: list[int]) -> dict[int, torch.Tensor]:
    """Returns the experts that each MoE layer chooses, as `[tokens, top k]`.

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
