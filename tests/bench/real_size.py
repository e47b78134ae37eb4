"""The reference trainer's step and a weight update, for a random model of 1.7B parameters: part of make bench-gpu"""

import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

import rollout_service
from rollout_service.trainers.grpo import backward
from rollout_service.trainers.loading import load_policy
from rollout_service.trainers.options import parse_options
from rollout_service.trainers.ranks import Ranks
from rollout_service.weights import sender
from tests.gpu.one_gpu import as_another_host, setup_on_another_gpu
from tests.support import tiny
from tests.support.fsdp_gradients import batch_of
from tests.support.services import settings_in

SIZES = {  # as Qwen3-1.7B
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
GROUPS = {"a long prompt": (1536, 256), "long responses": (128, 1920)}  # tokens of the prompt, and of each response
ALONE = Ranks(0, 1, torch.device("cuda", 0))


def seconds(call, *arguments):
    torch.cuda.synchronize()
    began = time.perf_counter()
    call(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - began


def time_steps(folder):
    """One group of 8, packed as by default, and with each sequence alone."""
    policy = load_policy(parse_options(None, ["demo", "--model", str(folder), "--device", "cuda"]), ALONE)
    draw = random.Random(0)
    for name, (prompt_tokens, response_tokens) in GROUPS.items():
        prompt = draw.choices(range(1000), k=prompt_tokens)
        samples = [[(prompt, draw.choices(range(1000), k=response_tokens))] for _ in range(8)]
        batch = batch_of(samples, [1.0, -1.0] * 4, 8 * response_tokens)
        gradients = []
        for label, max_tokens in (("packed", 8192), ("alone", 1)):
            times = []
            for _ in range(4):
                policy.zero_grad()
                times.append(seconds(backward, policy, batch, max_tokens, ALONE))
            gradients.append(torch.cat([each.grad.flatten() for each in policy.parameters() if each.requires_grad]))
            print(f"{name}, {label}: {statistics.median(times[1:]):.2f} s")
        print(f"{name}: the gradients differ by {(gradients[0] - gradients[1]).norm() / gradients[1].norm():.1%}")


def time_updates(model, folder):
    """From the trainer's GPU into the engine's, which here is the same one."""
    settings = settings_in(
        folder, folder / "start", filters=[], rewards=[{"function": "regex", "args": {"pattern": "."}}]
    )
    os.environ.update(as_another_host())
    with rollout_service.launch(settings) as rollouts:
        os.environ.update(as_another_host())
        sender.nccl_setup = setup_on_another_gpu

        def by_folder(version):
            model.save_pretrained(folder / str(version % 2))
            rollouts.update_weights(folder / str(version % 2), version)

        def by_gloo(version):
            rollouts.update_weights({name: each.cpu() for name, each in model.named_parameters()}, version)

        def by_nccl(version):
            rollouts.update_weights(model, version)

        for send in (by_folder, by_gloo, by_nccl):
            times = []
            for _ in range(3):
                step = rollouts.status().next_step
                rollouts.batch(step)
                model.model.norm.weight.data += 0.1
                times.append(seconds(send, step + 1))
            print(f"update {send.__name__}: {statistics.median(times):.1f} s")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    print(torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as scratch:
        start = tiny.save_model(Path(scratch, "start"), 0)
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.Qwen3Config(**SIZES), dtype=torch.bfloat16
            )
        model.save_pretrained(start)
        time_steps(start)
        torch.cuda.empty_cache()
        time_updates(model, Path(scratch))
