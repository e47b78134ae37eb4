"""The `transformers` engine with faults that it does not report, and a GPU that exists only in nvidia-smi's output."""

import os
import runpy
import sys
from pathlib import Path

FAULTS = "SABOTAGE"  # a variable with the names of functions below
GPU_MEMORY = "SABOTAGE_GPU_MEMORY"  # a file with the engine's process id, and the MiB that it holds


def interpreter(folder, *faults):
    """A value for `engine.python`."""
    return _script(
        Path(folder, "sabotaged-python"),
        f'[ "$1" = -m ] || exec "{sys.executable}" "$@"',
        "shift 2",
        f'cd "{Path(__file__).parents[2]}"',
        f'export {FAULTS}="{" ".join(faults)}" {GPU_MEMORY}="{folder}/gpu-memory"',
        f'exec "{sys.executable}" -m tests.support.sabotaged_engine "$@"',
    )


def nvidia_smi(folder):
    """Shows the memory that the engine of `interpreter(folder)` claims. Put `folder` on the PATH."""
    _script(
        Path(folder, "nvidia-smi"),
        f'{{ read pid used < "{folder}/gpu-memory" && kill -0 "$pid"; }} 2>/dev/null || used=4',
        'echo "0, GPU-1234, NVIDIA H100 80GB HBM3, 580.65.06, $used, 81559"',
    )


def _script(path, *lines):
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)
    return str(path)


def _around(name, wrapper):
    """Has `wrapper(original, model, ...)` take the place of a method of the model."""
    from rollout_service.engines.embedded.model import TransformersModel

    original = getattr(TransformersModel, name)
    setattr(TransformersModel, name, lambda *args, **options: wrapper(original, *args, **options))


def _raise(message):
    raise RuntimeError(message)


def no_start():
    sys.exit("CUDA out of memory")


def no_tokens():
    def step(original, model, generations):
        if any(generation.max_new_tokens > 1 for generation in generations):  # the probe at the start passes
            _raise("an illegal memory access")
        return original(model, generations)

    _around("step", step)


def no_temperature():
    def step(original, model, generations):
        for generation in generations:
            generation.temperature = 1.0
        return original(model, generations)

    _around("step", step)


def wrong_logprobs():
    _around("step", lambda original, *args: [token._replace(logprob=token.logprob - 0.5) for token in original(*args)])


def greedy():
    """As speculative decoding does on a CPU: the log-probs are right, and the draws are not."""

    def step(original, model, generations):
        for generation in generations:
            generation.top_k = 1
        return original(model, generations)

    _around("step", step)


def ignore_folders():
    _around("load", lambda *_: None)


def refuse_folders():
    _around("load", lambda *_: _raise("the weight has no loader"))


def _keep(part):
    """Receives all tensors, and then puts back those with `part` in their names."""

    def receive(original, model, request):
        kept = {name: tensor.clone() for name, tensor in model._model.state_dict().items() if part in name}
        original(model, request)
        model._model.load_state_dict(kept, strict=False)

    _around("receive", receive)


def ignore_tensors():
    _keep("")


def miss_a_tensor():
    _keep("layers.1.mlp.up_proj")


def fail_tensors():
    def receive(original, *args):
        original(*args)
        _raise("unhandled system error")

    _around("receive", receive)


def lose_weights():
    def release_memory(_, model, released):
        if released:
            for parameter in model._model.parameters():
                parameter.data.zero_()

    _around("release_memory", release_memory)


def ignore_adapters():
    _around("read_adapter", lambda *_: None)


def _hold(size):
    Path(os.environ[GPU_MEMORY]).write_text(f"{os.getpid()} {size}\n")


def keep_gpu_memory():
    _hold(70004)


def free_gpu_memory():
    """No fault: it is what a sound engine does."""
    _hold(70004)
    _around("release_memory", lambda _, model, released: _hold(904 if released else 70004))


if __name__ == "__main__":
    for fault in os.environ[FAULTS].split():
        globals()[fault]()
    runpy.run_module("rollout_service.engines.embedded", run_name="__main__")
