"""The reference trainer's model: how it is loaded, adapted and sharded."""

import argparse

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from rollout_service.config.engines.base import LoraConfig
from rollout_service.trainers.grpo.ranks import Ranks
from rollout_service.weights.format.adapters import target_modules

LORA_ALPHA = 32  # with one alpha, the best learning rate hardly depends on the rank


def load_policy(options: argparse.Namespace, ranks: Ranks) -> transformers.PreTrainedModel:
    """Loads the model, adds LoRA if asked to, and shards it with FSDP2 if there are several ranks.

    Trained weights are float32, since most steps are too small for bfloat16. The others have `options.dtype`.
    """
    dtype = getattr(torch, options.dtype)
    loader = transformers.AutoModelForImageTextToText if options.images else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(options.model, dtype=dtype, attn_implementation=options.attention)
    # A micro-batch may have no image, so a vision tower must not be sharded by itself.
    layers = [
        module
        for module in model.get_decoder().modules()
        if isinstance(module, transformers.GradientCheckpointingLayer)
    ]
    model.requires_grad_(False)
    if options.lora_rank:
        model = _with_lora(model, options.lora_rank)
    else:  # all but the embeddings, and any vision tower
        model.get_decoder().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)
        model.get_input_embeddings().requires_grad_(False)
    model.eval()  # with dropout, log-probs would differ from the engine's
    if options.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in layers:
            layer.training = True  # which checkpointing asks for. Its parts stay without dropout

    mesh = init_device_mesh(ranks.device.type, (ranks.world_size,)) if ranks.world_size > 1 else None
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in [*layers, model]:  # one at a time, so that no GPU ever holds the whole model
        module.to(ranks.device)
        for weight in module.parameters():
            if weight.requires_grad and weight.dtype != torch.float32:
                weight.data = weight.data.float()
        if mesh:
            fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def _with_lora(model: transformers.PreTrainedModel, rank: int) -> transformers.PreTrainedModel:
    import peft

    targets = target_modules(LoraConfig(max_rank=rank), model.config.get_text_config().to_dict())  # as engines expect
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    torch.manual_seed(0)  # every rank must shard the same adapter
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=LORA_ALPHA,
        target_modules=rf"{decoder}\..*\.({'|'.join(targets)})",  # a vision tower has the same names
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, config)
