"""The reference trainer's log-probs and gradients, against transformers on one sequence at a time."""

import random

import pytest
import torch
import transformers

from rollout_service import ConfigError
from rollout_service.model.architecture import keeps_packed_apart
from rollout_service.trainers.grpo import policy as policy_module
from rollout_service.trainers.grpo.policy import load_policy, merge_prefixes
from rollout_service.trainers.grpo.ranks import Ranks
from rollout_service.trainers.grpo.train import MAX_IMPORTANCE_WEIGHT, parse_options
from tests.support import fsdp_gradients
from tests.support.fsdp_gradients import ADVANTAGES, LOSS_TOKENS, SAMPLED_LOGPROB, SEQUENCES, batch_of
from tests.support.loopback_torchrun import torchrun

ALONE = Ranks(0, 1, torch.device("cpu"))
TEMPERATURE = 0.7
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {},
    "qwen3_moe": EXPERTS,
    "mistral": {"sliding_window": 3},
    "gemma2": {"sliding_window": 3, "final_logit_softcapping": 2.0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 3},
    "qwen3_next": EXPERTS | {"layer_types": ["linear_attention", "full_attention"]},
}


def saved(folder, family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return f"--model {folder} --temperature {TEMPERATURE}"


def policy_of(flags):
    return load_policy(parse_options(["demo", *flags.split()]), ALONE)


def logprobs_alone(model, prompt, response):
    logits = model(input_ids=torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(response)), response]


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_log_probs_are_those_of_each_sequence_alone_or_the_model_is_not_packed(family, tmp_path, monkeypatch):
    monkeypatch.setattr(policy_module, "LOGITS_AT_ONCE", 7)
    policy = policy_of(saved(tmp_path, family))
    batch = batch_of(SEQUENCES, ADVANTAGES, LOSS_TOKENS)
    expected = torch.cat([logprobs_alone(policy.model, *each) for sample in SEQUENCES for each in sample])
    packed_right = torch.allclose(policy(batch.to_torch(packed=True)), expected, atol=1e-4)
    assert keeps_packed_apart({"model_type": family}, "default") == packed_right == (family != "qwen3_next")
    unpacked = torch.cat([policy(tensors) for tensors in batch.micro_batches(1)])
    assert torch.allclose(unpacked.sort().values, expected.sort().values, atol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_each_prefix_stands_once_in_the_tree_and_a_token_sees_just_its_own(seed):
    chance = random.Random(seed)
    sequences = [tuple(chance.choices(range(2), k=chance.randint(1, 6))) for _ in range(chance.randint(1, 12))]
    prefixes = [sequence[: end + 1] for sequence in sequences for end in range(len(sequence))]
    bounds = torch.tensor([0, *map(len, sequences)]).cumsum(0)
    tree, indices = merge_prefixes(torch.tensor([sum(sequences, ())]), bounds)
    assert tree["input_ids"].shape == (1, len(set(prefixes)))
    for prefix, place in zip(prefixes, indices, strict=True):
        seen = tree["attention_mask"][0, 0, place]
        assert tuple(tree["input_ids"][0, seen].tolist()) == prefix
        assert tree["position_ids"][0, seen].tolist() == list(range(len(prefix)))


def test_a_long_sample_keeps_neither_its_logits_nor_a_mask_for_the_backward_pass(tmp_path):
    tokens = 32_000
    vocabulary = 4096
    policy = policy_of(saved(tmp_path, "llama", vocab_size=vocabulary, num_hidden_layers=1))
    [tensors] = batch_of([[([5], [6] * tokens)]], [1.0], tokens).micro_batches(8192)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        assert policy(tensors).shape == (tokens,)
    assert sum(kept) < tokens * vocabulary / 4


def test_a_model_that_scales_its_logits_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="logits_scaling"):
        policy_of(saved(tmp_path, "granite", logits_scaling=8.0))


def expected_gradients(flags):
    model = policy_of(flags).model
    for sample, advantage in zip(SEQUENCES, ADVANTAGES, strict=True):
        for sequence in sample:
            logprobs = logprobs_alone(model, *sequence)
            importance = (logprobs.detach() - SAMPLED_LOGPROB).exp().clamp(max=MAX_IMPORTANCE_WEIGHT)
            (-(importance * advantage * logprobs).sum() / LOSS_TOKENS).backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def test_two_fsdp_ranks_with_fillers_get_the_gradient_of_the_whole_batch(tiny_model, tmp_path):
    dense = f"--model {tiny_model} --temperature {TEMPERATURE}"
    moe = saved(tmp_path / "moe", "qwen3_moe", vocab_size=1000)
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
