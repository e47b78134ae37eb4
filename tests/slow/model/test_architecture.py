"""The default micro-batches of each kind of model give every sequence the log-probs that it has alone."""

import pytest
import torch
import transformers

from rollout_service.model.architecture import PACKED_TYPES
from rollout_service.model.files import inspect_model
from tests.support import families, vision_models

SIZES = {
    **{"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3},
    **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "sliding_window": 4},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16},
    **{"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    **{"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 16},
    **{"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8},
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}


def model_of(kind, folder, **changes):
    torch.manual_seed(0)
    if kind in vision_models.VISION_FAMILIES:
        vision_models.save_vision_model(folder, kind)
        return vision_models.load(folder)
    if kind in ("gemma3", "qwen3_next"):
        return families.trained(families.published(kind, folder), 1)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    config.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def gap_of(model):
    """How far a sequence of 5 tokens moves when it is packed behind one of 9."""
    ids = torch.arange(10, 24)[None]
    positions = torch.cat([torch.arange(9), torch.arange(5)])[None]
    packed = model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 9:]
    return float((packed - model(input_ids=ids[:, 9:], use_cache=False).logits).abs().max())


@pytest.mark.parametrize("kind", sorted(PACKED_TYPES))
def test_each_type_that_is_packed_keeps_its_sequences_apart(kind, tmp_path):
    assert gap_of(model_of(kind, tmp_path)) < 1e-4
    assert inspect_model(str(tmp_path)).packs


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_next", {}),
        ("qwen3_5", {}),
        ("qwen2_5_vl", {}),
        ("mamba", {}),
        ("bloom", {}),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 8}),
    ],
)
def test_a_model_whose_sequences_would_mix_is_not_packed(kind, changes, tmp_path):
    assert gap_of(model_of(kind, tmp_path, **changes)) > 1e-3
    assert not inspect_model(str(tmp_path)).packs
