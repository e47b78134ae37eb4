"""A random Llama of 7M parameters, or a Qwen3 MoE, with a vocabulary of bytes, for a selftest with no config."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_END = "</s>"
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}


def save_tiny_model(folder: Path, *, with_experts: bool = False) -> None:
    tokenizer = _tokenizer()
    # GPU attention kernels take only some head sizes, and 128 is the usual one. All sizes divide among 8 GPUs.
    config = AutoConfig.for_model(
        "qwen3_moe" if with_experts else "llama",
        vocab_size=512,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=2048,
        initializer_range=0.04,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **(_EXPERTS if with_experts else {}),
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data *= 3  # log-probs about as spread as a trained model's, so that a wrong one stands out
    model.to(torch.bfloat16).save_pretrained(folder)  # those kernels take no float32
    tokenizer.save_pretrained(folder)


def _tokenizer() -> PreTrainedTokenizerFast:
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), _END]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END)
