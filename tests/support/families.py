"""Tiny random models of the families that people train, saved as they are published."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.words import BOS, CONTEXT, EOS, WORDS

_TEXT = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.1,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_GEMMA = _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 32}
_SIGLIP = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}

FAMILIES = {
    "llama": ("LlamaForCausalLM", _TEXT),
    "qwen3": ("Qwen3ForCausalLM", _TEXT | {"tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _TEXT | _EXPERTS),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        _TEXT | _EXPERTS | _LINEAR_ATTENTION | {"shared_expert_intermediate_size": 32},
    ),
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": _TEXT | _LINEAR_ATTENTION, "vision_config": _QWEN_VISION},
    ),
    "glm4_moe": (
        "Glm4MoeForCausalLM",
        _TEXT | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "mixtral": ("MixtralForCausalLM", _TEXT | {"num_local_experts": 4}),
    "gemma3_text": ("Gemma3ForCausalLM", _GEMMA),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _GEMMA,
            "vision_config": _SIGLIP | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            "eos_token_id": EOS,
        },
    ),
    "gpt_oss": ("GptOssForCausalLM", _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}),
}
# What the published checkpoints have for multi-token prediction, and transformers drops.
_UNUSED = {"qwen3_next": "mtp.norm.weight", "qwen3_5": "mtp.norm.weight", "glm4_moe": "model.layers.2.enorm.weight"}


def published(family, folder):
    """The starting checkpoint, with a tokenizer."""
    name, sizes = FAMILIES[family]
    kind = getattr(transformers, name)
    tiny.save_model(folder, 0)
    torch.manual_seed(0)
    kind(kind.config_class(**sizes)).save_pretrained(folder)
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    if family in _UNUSED:
        tensors[_UNUSED[family]] = torch.ones(64)
    if family == "gemma3":  # published before transformers dropped this level
        tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors.items()}
    save_file(tensors, file, {"format": "pt"})
    return folder


def trained(folder, seed):
    """The model as a trainer loads it, with every parameter moved. Seed 0 moves none."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if seed:
        generator = torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def with_adapter(model, seed, **options):
    """The model wrapped by PEFT, with an adapter that changes it."""
    import peft

    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "o_proj"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | options)).eval()


@torch.no_grad()
def logprobs_of(model, prompt_ids, response_ids, temperature=1.0):
    ids = torch.tensor([*prompt_ids, *response_ids]).long()
    logits = model(input_ids=ids[None]).logits[0, len(prompt_ids) - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(1, ids[len(prompt_ids) :, None])[:, 0].numpy()
