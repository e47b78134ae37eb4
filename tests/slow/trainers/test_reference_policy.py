"""The reference trainer's gradients, against transformers on one sequence at a time."""

import torch
import transformers

from rollout_service.trainers.grpo.policy import load_policy
from rollout_service.trainers.grpo.ranks import Ranks
from rollout_service.trainers.grpo.train import MAX_IMPORTANCE_WEIGHT, parse_options
from tests.support import fsdp_gradients
from tests.support.fsdp_gradients import ADVANTAGES, LOSS_TOKENS, SAMPLED_LOGPROB, SEQUENCES, TEMPERATURE
from tests.support.loopback_torchrun import torchrun

ALONE = Ranks(0, 1, torch.device("cpu"))
SIZES = {
    "vocab_size": 1000,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def saved_moe(folder):
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES | EXPERTS)).save_pretrained(folder)
    return f"--model {folder}"


def policy_of(flags):
    return load_policy(parse_options(["demo", *flags.split()]), ALONE)


def logprobs_alone(model, prompt, response):
    logits = model(input_ids=torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(response)), response]


def expected_gradients(flags):
    model = policy_of(flags)
    for sample, advantage in zip(SEQUENCES, ADVANTAGES, strict=True):
        for sequence in sample:
            logprobs = logprobs_alone(model, *sequence)
            importance = (logprobs.detach() - SAMPLED_LOGPROB).exp().clamp(max=MAX_IMPORTANCE_WEIGHT)
            (-(importance * advantage * logprobs).sum() / LOSS_TOKENS).backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def test_two_fsdp_ranks_with_fillers_get_the_gradient_of_the_whole_batch(tiny_model, tmp_path):
    dense = f"--model {tiny_model}"
    moe = saved_moe(tmp_path / "moe")
    cases = [  # flags, further ones for the ranks alone, and the tolerance
        (dense, "", 1e-4),
        (moe, "--gradient-checkpointing", 1e-4),
        (f"{moe} --lora-rank 4", "--gradient-checkpointing", 1e-4),
        (dense, "--dtype bfloat16", 0.1),
        (f"{dense} --lora-rank 4", "--dtype bfloat16", 0.1),
    ]
    torchrun(2, "-m", fsdp_gradients.__name__, tmp_path, *(f"{flags} {further}" for flags, further, _ in cases))
    for index, (flags, _, tolerance) in enumerate(cases):
        expected = expected_gradients(flags)
        gradients = torch.load(tmp_path / f"{index}.pt")
        assert gradients.keys() == expected.keys()
        ours, theirs = (torch.cat([each[name].flatten() for name in expected]) for each in (gradients, expected))
        assert (ours - theirs).norm() < tolerance * theirs.norm(), cases[index]
