"""Whether an engine draws its tokens as often as the reference model says.

Log-probs cannot show that: an engine that always takes the likeliest token still reports its log-prob rightly.
"""

import math
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from rollout_service.cli.selftest.report import CheckFailed
from rollout_service.config.sampling import SamplingConfig
from rollout_service.engines.embedded.truncation import truncated
from rollout_service.records import Sample

FALSE_ALARMS = 1e-9  # the most often that a sound engine fails
# Rounding moves a token's probability by about half the mean gap of the log-probs, and more at the edge of top-p.
ROUNDING_IN_GAPS = 2
_KINDS = ("the likeliest token", "the likelier half", "the unlikeliest tenth", "what top-p and top-k rule out")
_BETS = torch.tensor([sign * size for sign in (1, -1) for size in (0.125, 0.25, 0.5, 1, 2, 4)])[:, None]


def check_frequencies(model: PreTrainedModel, samples: Sequence[Sample], sampling: SamplingConfig) -> str:
    """Describes how often each kind of token was drawn, or raises `CheckFailed`."""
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
    """Gives for each sampled token: which kinds it is of, each kind's probability there, and its log-prob's gap."""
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
    """Gives for each kind the log of the best gain among fixed bets that it is drawn too often, or too seldom.

    Each bet is at most fair, whatever the earlier tokens were. So by Ville's inequality it multiplies its stake by x
    with a probability of 1/x at most, for any model and any number of tokens.
    """
    chance = (expected + slack * _BETS.sign()).clamp(0, 1)
    return tokens * (_BETS * drawn - torch.log1p(chance * _BETS.expm1())).amax(0)
