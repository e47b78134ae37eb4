"""The reference trainer's flags."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rollout_service.config.loading import load_config

FULL_LR = 1e-5
LORA_LR = 3e-4  # an adapter starts at zero, and has few directions to move in


def parse_options(description: str | None, words: Sequence[str] | None = None) -> argparse.Namespace:
    """Parses the command line, and fills in the defaults that depend on other flags."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("config", nargs="*", help="a config with one evaluation, then any key=value overrides")
    add("--connect", metavar="URL", help="train on a running service, in place of a config")
    add("--model", help="default: the config's, or with --connect the demo's")
    add("--temperature", type=float, help="default: the service's")
    add("--steps", type=int, default=20)
    add("--evaluate-every", type=int, default=5, help="steps; 0 for never")
    add("--lr", type=float, help=f"default: {FULL_LR:g}, or {LORA_LR:g} with LoRA")
    add("--lora-rank", type=int, default=0, help="train a LoRA adapter of this rank")
    add("--images", action="store_true", help="load the model's vision tower too, which is not trained")
    add("--device", default="cpu", help="with cuda:N, a node's ranks take the GPUs from N on")
    add("--dtype", choices=["float32", "bfloat16"], help="to compute in; default: bfloat16 on CUDA")
    add("--max-tokens", type=int, default=8192, help="in a micro-batch; a longer sample goes alone")
    add("--attention", help="transformers' attn_implementation, such as flash_attention_2")
    add("--gradient-checkpointing", action="store_true")
    add("--tensors", action="store_true", help="send weights by torch.distributed, not as folders")
    add("--output", type=Path, help="for checkpoints, the model and the service's run_dir; running again resumes")
    add("--save-every", type=int, default=5, help="steps between checkpoints")
    add("--plot", type=Path)
    options = parser.parse_intermixed_args(words)
    if bool(options.config) == bool(options.connect):
        parser.error("give either a config or --connect")
    for name in ("temperature", "max_tokens", "save_every"):
        value = getattr(options, name)
        if value is not None and value <= 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if options.model is None:
        source, *overrides = options.config or ["demo"]
        options.model = load_config(source, overrides).model
    if options.lr is None:
        options.lr = LORA_LR if options.lora_rank else FULL_LR
    if options.dtype is None:
        options.dtype = "bfloat16" if options.device.startswith("cuda") else "float32"
    return options
