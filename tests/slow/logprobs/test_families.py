"""`token_logprobs` gives each family of models the gradients of its sequences taken one by one."""

import random

import pytest

from rollout_service import InvalidRequest, token_logprobs
from rollout_service.logprobs import head, kernels
from rollout_service.model.architecture import TREE_TYPES
from rollout_service.model.files import inspect_model
from tests.support.architectures import LONG_ROPE, model_of
from tests.support.trees import batch_of, one_by_one, random_groups, relative_error, through

TEMPERATURE = 0.7
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
# What a family's defaults leave off, or would not show in so small a model.
CHANGES = {
    "cohere": {"logit_scale": 3.0},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma3_text": MIXED | {"final_logit_softcapping": 2.0},
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2},
    "granite": {"logits_scaling": 4.0},
    "granitemoe": {"logits_scaling": 4.0},
    "llama": {"num_key_value_heads": 1},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen2_moe": MIXED | {"use_sliding_window": True},  # whose attention is not told of the window
    "qwen3": MIXED | {"use_sliding_window": True},
}
UNSHARED = {
    "qwen3_next": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "mamba": {},
    "bloom": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "minicpm3": {},
    "hyperclovax": {"logits_scaling": 3.0},
    "falcon_h1": {"lm_head_multiplier": 3.0, "mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_chunk_size": 8},
    "llama4_text": {"attention_chunk_size": 4, "intermediate_size_mlp": 32},
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", 7)
    monkeypatch.setattr(kernels, "TILE_TOKENS", 16)


def check_all_forms(model):
    batch = batch_of(random_groups(random.Random(0), 2, 3), _temperature=TEMPERATURE)
    expected = one_by_one(model, batch, TEMPERATURE)
    shared = list(batch.micro_batches(40, share_prefixes=True))
    assert all(each["input_ids"].shape[1] < each["logprobs"].shape[1] for each in shared[:1])
    for form in (shared, [batch.to_torch()], [batch.to_torch(packed=True)]):
        assert relative_error(through(model, form), expected) < 1e-4
    assert relative_error(one_by_one(model, batch, TEMPERATURE), expected) < 1e-6  # the model is as it was


@pytest.mark.parametrize("kind", sorted(TREE_TYPES))
def test_each_type_that_shares_reads_a_tree_rightly(kind, tmp_path):
    model = model_of(kind, tmp_path, **CHANGES.get(kind, {}))
    read = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    [tensors] = batch_of(random_groups(random.Random(0), 2, 3)).micro_batches(999, share_prefixes=True)
    token_logprobs(model, tensors)
    assert read[-1] == tensors["input_ids"].numel() < tensors["logprobs"].numel()
    check_all_forms(model)
    assert inspect_model(str(tmp_path)).shares


@pytest.mark.parametrize("kind", UNSHARED)
def test_any_other_type_reads_each_sequence_whole(kind, tmp_path):
    check_all_forms(model_of(kind, tmp_path, **UNSHARED[kind]))
    assert not inspect_model(str(tmp_path)).shares


def test_a_rope_that_depends_on_the_longest_sequence_gets_one_at_a_time_or_is_refused(tmp_path):
    model = model_of("phi3", tmp_path, rope_parameters=dict(LONG_ROPE), original_max_position_embeddings=8)
    batch = batch_of(random_groups(random.Random(0), 2, 3), _shares=inspect_model(str(tmp_path)).shares)
    assert relative_error(through(model, batch.micro_batches(99, share_prefixes=True)), one_by_one(model, batch)) < 1e-4
    with pytest.raises(InvalidRequest, match="Above 8 tokens, this model's RoPE depends on the longest"):
        token_logprobs(model, batch.to_torch())
