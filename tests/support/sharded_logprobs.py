"""For torchrun: `token_logprobs` on each rank's share, with the model wrapped in each of the usual ways."""

import random
import sys
import tempfile
from pathlib import Path

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from rollout_service import token_logprobs
from rollout_service.logprobs import head
from rollout_service.trainers.grpo.ranks import joined_ranks
from tests.support.architectures import model_of
from tests.support.families import with_adapter
from tests.support.trees import backward_through, client_of, one_by_one, random_groups, relative_error

MAX_TOKENS = 30


def sharded(model, *further, **options):
    for module in [*model.get_decoder().layers, *further, model]:
        fully_shard(module, **options)
    return model


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def checkpointed_by_torch(model):
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = checkpoint_wrapper(layer)
    return model


WRAPPINGS = {
    "layers": sharded,
    "a root that reshards": lambda model: sharded(checkpointed(model), reshard_after_forward=True),
    "a head of its own": lambda model: sharded(model, model.model.embed_tokens, model.lm_head),
    "a head with the norm": lambda model: sharded(model, [model.model.norm, model.lm_head]),
    "a decoder of its own": lambda model: sharded(checkpointed_by_torch(model), model.model),
    "outputs in 16 bits": lambda model: fully_shard(model, mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16)),
    "peft": lambda model: sharded(checkpointed(model)),
    "ddp": torch.nn.parallel.DistributedDataParallel,
}


def errors_with(wrapping, ranks, folder):
    """The largest error of a log-prob, and the relative error of the gradient."""
    model = model_of("mistral", folder)
    if wrapping == "peft":
        model = with_adapter(model, 1, target_modules=["q_proj", "v_proj", "lm_head"], task_type="CAUSAL_LM")
    client = client_of(random_groups(random.Random(3), 3, 5), folder)
    shard = client.batch(0, rank=ranks.rank, world_size=ranks.world_size, keep_groups=True)
    micro_batches = list(shard.micro_batches(MAX_TOKENS, share_prefixes=True))
    assert any(ranks.gather(micro_batches[-1]["sample_index"][0] == -1))
    expected = one_by_one(model, client.batch(0))
    with torch.no_grad():
        logprobs = token_logprobs(model, micro_batches[0])
        wrapped = WRAPPINGS[wrapping](model)
        gap = float((token_logprobs(wrapped, micro_batches[0]) - logprobs).abs().max())
    backward_through(wrapped, micro_batches)
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    summed = [ranks.world_size * (each if wrapping == "ddp" else each.full_tensor()) for each in gradients]
    return gap, relative_error(dict(zip(expected, summed, strict=True)), expected)


if __name__ == "__main__":
    head.LOGITS_AT_ONCE = 4  # so that the ranks make different numbers of parts
    errors = {}
    with joined_ranks("cpu") as ranks:
        for wrapping in WRAPPINGS:
            with tempfile.TemporaryDirectory() as folder:
                errors[wrapping] = errors_with(wrapping, ranks, Path(folder))
        if ranks.is_first:
            torch.save(errors, sys.argv[1])
