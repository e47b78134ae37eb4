"""What `token_logprobs` returns and refuses, under the wrappers that trainers use."""

import copy
import random

import numpy as np
import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from rollout_service import InvalidRequest, token_logprobs
from tests.support import sharded_logprobs
from tests.support.architectures import model_of
from tests.support.loopback_torchrun import torchrun
from tests.support.trees import (
    batch_of,
    loss_of,
    one_by_one,
    random_groups,
    relative_error,
    sequence_of,
    taken_gradients,
    through,
)

BATCH = batch_of(random_groups(random.Random(1), 2, 3))


@pytest.fixture
def model(tmp_path):
    return model_of("mistral", tmp_path)


def test_two_ranks_get_the_whole_batchs_gradient_however_the_model_is_wrapped(tmp_path):
    torchrun(2, "-m", sharded_logprobs.__name__, tmp_path / "errors.pt")
    errors = torch.load(tmp_path / "errors.pt")
    assert errors.keys() == sharded_logprobs.WRAPPINGS.keys()
    for wrapping, (gap, error) in errors.items():
        assert gap < 1e-5, wrapping
        assert error < (0.01 if wrapping == "outputs in 16 bits" else 1e-4), wrapping


@pytest.mark.parametrize("kind", ["mistral", "gemma3", "qwen3_next"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_layers_get_their_own_trees_also_in_one_backward_pass(kind, use_reentrant, tmp_path):
    model = model_of(kind, tmp_path)
    expected = one_by_one(model, BATCH)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model.train()
    parts = list(BATCH.micro_batches(25, share_prefixes=True))
    losses = [
        loss_of(token_logprobs(model, each)[each["loss_mask"]], each["advantages"][each["loss_mask"]]) for each in parts
    ]
    assert len(losses) > 2
    sum(losses).backward()
    assert relative_error(taken_gradients(model), expected) < 1e-4
    assert relative_error(one_by_one(model, BATCH), expected) < 1e-6


def test_it_works_with_each_attention_module_checkpointed_by_torch(model):
    expected = list(one_by_one(model, BATCH).values())
    for layer in model.model.layers:
        layer.self_attn = checkpoint_wrapper(layer.self_attn)
    gradients = through(model, BATCH.micro_batches(40, share_prefixes=True))
    assert relative_error(gradients, dict(zip(gradients, expected, strict=True))) < 1e-4


def test_entropies_and_log_probs_have_each_tokens_own_temperature_and_gradients(model):
    temperatures = [0.5, 2.0]
    columns = [{"temperatures": np.full(3, each, np.float32)} for each in temperatures]
    group = [
        [sequence_of([5, 6], [7, 8, 9], per_token=each, loss_mask=np.array([True, False, True]))] for each in columns
    ]
    [tensors] = batch_of([group]).micro_batches(99, share_prefixes=True)
    logprobs, entropies = token_logprobs(model, tensors, entropies=True)
    (logprobs + entropies).sum().backward()
    gradients = taken_gradients(model)

    logits = model(torch.tensor([[5, 6, 7, 8, 9]])).logits[0, [1, 3]]
    drawn = torch.distributions.Categorical(logits=torch.cat([logits / each for each in temperatures]))
    expected = drawn.log_prob(torch.tensor([7, 9, 7, 9])), drawn.entropy()
    for ours, theirs in zip((logprobs, entropies), expected, strict=True):
        torch.testing.assert_close(ours, torch.zeros(1, 10).masked_scatter(tensors["loss_mask"], theirs))
    sum(expected).sum().backward()
    assert relative_error(gradients, taken_gradients(model)) < 1e-4


@pytest.mark.parametrize("autocast", [False, True])
def test_in_bfloat16_it_gives_float32_close_to_the_exact_values(model, autocast):
    tensors = BATCH.to_torch()
    exact = token_logprobs(model, tensors)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        rounded = token_logprobs(model if autocast else model.bfloat16(), tensors)
    rounded.sum().backward()
    assert rounded.dtype == torch.float32
    assert 0 < (rounded - exact).abs().mean() < 0.05


def test_afterwards_the_model_generates_and_is_copied_as_before_even_after_an_error(model):
    prompt = torch.tensor([[5, 6, 7]])
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)
    token_logprobs(model, BATCH.to_torch())
    with pytest.raises(IndexError):
        token_logprobs(model, batch_of([[[sequence_of([5], [999])]]]).to_torch())
    for each in (model, copy.deepcopy(model)):
        assert torch.equal(each.generate(prompt, max_new_tokens=6, do_sample=False), expected)
    assert model.config._attn_implementation == "sdpa"


def halving_its_logits(model):
    forward = model.forward

    def halved(**inputs):
        output = forward(**inputs)
        output.logits = output.logits / 2
        return output

    model.forward = halved
    return model


def with_a_halving_hook(model):
    model.register_forward_hook(lambda _model, _inputs, output: setattr(output, "logits", output.logits / 2))
    return model


def with_a_halving_head(model):
    model.lm_head.register_forward_hook(lambda _head, _inputs, logits: logits / 2)
    return model


def bidirectional(model):
    model.config.is_causal = False
    return model


def with_activated_lora(model):
    options = {"target_modules": ["q_proj"], "alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def with_patched_attention(model):
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states.cumsum(1), None)
    return model


def with_dropout(model):
    model.model.layers[0].self_attn.attention_dropout = 0.1
    return model.train()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (halving_its_logits, "makes or changes its logits"),
        (with_a_halving_hook, "makes or changes its logits"),
        (with_a_halving_head, "makes or changes its logits"),
        (bidirectional, "needs a causal model"),
        (with_activated_lora, "activated LoRA"),
        (with_patched_attention, "Only 1 of the model's 2 layers"),
        (with_dropout, "dropout in its attention"),
        (lambda model: model.model, "with a language-model head, not MistralModel"),
        (lambda model: "a/name", "with a language-model head, not str"),
        (
            lambda model: peft.get_peft_model(
                model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            ),
            "prompt",
        ),
        (
            lambda model: peft.get_peft_model(
                model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            ),
            "prompt",
        ),
    ],
)
def test_a_model_that_it_would_get_wrong_is_refused(changed, message, model):
    with pytest.raises(InvalidRequest, match=message):
        token_logprobs(changed(model), BATCH.to_torch())


def test_a_token_that_the_head_rules_out_adds_no_entropy(model):
    model.lm_head.bias = torch.nn.Parameter(torch.tensor([-torch.inf] + [0.0] * 63))
    model.lm_head.register_forward_hook(lambda _head, _inputs, logits: logits.float())
    _, entropies = token_logprobs(model, BATCH.to_torch(), entropies=True)
    entropies.sum().backward()
    assert entropies.isfinite().all()
    assert model.lm_head.weight.grad.isfinite().all()


def test_sequences_without_their_beginning_are_refused(model):
    padded = BATCH.to_torch()
    cropped = {name: each[:, 1:] for name, each in padded.items() if each.ndim == 2}
    for tensors in (cropped, padded | {"position_ids": 2 * padded["position_ids"]}):
        with pytest.raises(InvalidRequest, match="whole sequences"):
            token_logprobs(model, tensors)


def test_tensors_that_lack_something_are_refused(model):
    shared = next(BATCH.micro_batches(99, share_prefixes=True))
    for name in ("input_ids", "position_ids", "loss_mask", "token_index"):
        with pytest.raises(InvalidRequest, match=f"needs '{name}' among"):
            token_logprobs(model, {key: each for key, each in shared.items() if key != name})
    with pytest.raises(InvalidRequest, match="needs the dict of to_torch or micro_batches, not Batch"):
        token_logprobs(model, BATCH)
