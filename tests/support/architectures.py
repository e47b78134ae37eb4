"""A tiny random model of any type that transformers has, with a sliding window of 4 tokens if it can have one."""

import torch
import transformers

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
