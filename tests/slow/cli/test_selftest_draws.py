"""`selftest`'s checks of frequencies and of routing, on samples that are made here, rightly and wrongly."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rollout_service.cli.selftest.comparison import check_frequencies, check_routing
from rollout_service.cli.selftest.report import CheckFailed, CheckSkipped
from rollout_service.config.sampling import SamplingConfig
from rollout_service.engines.embedded.model import truncated
from tests.support import families

TABLE = 2.5 * torch.randn(300, 300, generator=torch.Generator().manual_seed(0))
DEFAULT = SamplingConfig(temperature=0.7, top_p=0.95, top_k=50)


def bigrams(ids):
    return SimpleNamespace(logits=TABLE[ids])


def drawn(seed, reported, *, noise=0.0, lenience=0.0, **really):
    """64 samples of 24 tokens. `lenience` is how often the likeliest token is taken without a draw."""
    torch.manual_seed(seed)
    table = TABLE + noise * torch.randn_like(TABLE)
    used = reported.model_copy(update=really)
    chances = truncated((table / used.temperature).log_softmax(-1), used.top_p, used.top_k).exp()
    ids = [torch.arange(64) % 4]
    for _ in range(24):
        fair = chances[ids[-1]].multinomial(1)[:, 0]
        ids.append(torch.where(torch.rand(64) < lenience, chances[ids[-1]].argmax(-1), fair))
    logprobs = (table / reported.temperature).log_softmax(-1)
    return [
        SimpleNamespace(prompt_ids=row[:1], response_ids=row[1:], logprobs=logprobs.numpy()[row[:-1], row[1:]])
        for row in torch.stack(ids, 1).numpy()
    ]


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize(
    "sampling", [DEFAULT, SamplingConfig(), SamplingConfig(temperature=0.1), SamplingConfig(top_p=0.3, top_k=2)]
)
def test_fair_draws_pass_with_and_without_rounding(sampling, noise):
    for seed in range(10):
        assert "of 1536 draws" in check_frequencies(bigrams, drawn(seed, sampling, noise=noise), sampling)


@pytest.mark.parametrize(
    "fault",
    [
        {"top_k": 1},
        {"top_k": 1, "noise": 0.05},
        {"lenience": 0.3},
        {"temperature": 1.0},
        {"temperature": 0.45},
        {"top_p": 1.0, "top_k": None},
        {"top_p": 0.8},
    ],
    ids=str,
)
def test_unfair_draws_fail_though_their_log_probs_are_right(fault):
    for seed in range(3):
        with pytest.raises(CheckFailed, match="another distribution"):
            check_frequencies(bigrams, drawn(seed, DEFAULT, **fault), DEFAULT)


def routed(family, folder):
    """A model, and a sample with the experts that its routers' logits choose."""
    model = AutoModelForCausalLM.from_pretrained(families.published(family, folder))
    ids = np.arange(5, 105)
    logits = []
    for name, module in model.named_modules():
        if name.endswith((".gate", ".router")):
            module.register_forward_hook(lambda _, __, out: logits.append(out[0] if isinstance(out, tuple) else out))
    model(torch.tensor(ids[None, :-1]))
    routing = np.zeros((99, 2, 2), np.uint8)  # a dense first layer stays 0
    routing[:, -len(logits) :] = torch.stack(logits, 1).topk(2).indices.flip(-1)
    return model, SimpleNamespace(prompt_ids=ids[:40], response_ids=ids[40:], routed_experts=routing)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "glm4_moe", "mixtral", "gpt_oss"])
def test_only_the_models_own_routing_passes(family, tmp_path):
    model, sample = routed(family, tmp_path)
    assert check_routing(model, [sample], in_float32=True).startswith("0.0% of the experts differ")
    right = sample.routed_experts
    for wrong in (np.roll(right, 1, axis=0), right[:, ::-1].copy(), right * np.uint8([[1], [0]]), (right + 1) % 4):
        sample.routed_experts = wrong
        with pytest.raises(CheckFailed, match="does not report the routing"):
            check_routing(model, [sample], in_float32=False)


def test_a_model_whose_routing_cannot_be_read_is_skipped(tiny_model):
    sample = SimpleNamespace(prompt_ids=[5], response_ids=[6], routed_experts=np.zeros((1, 2, 2), np.uint8))
    with pytest.raises(CheckSkipped):
        check_routing(AutoModelForCausalLM.from_pretrained(tiny_model), [sample], in_float32=True)
