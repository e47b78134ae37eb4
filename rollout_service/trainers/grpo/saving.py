"""What the reference trainer writes: checkpoints to resume from, and Hugging Face folders. Every rank calls these."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from rollout_service.trainers.grpo.policy import TokenPolicy
from rollout_service.trainers.grpo.ranks import Ranks
from rollout_service.weights.format.conversion import save_for_engines


def last_checkpoint(folder: Path) -> int:
    """The step that the newest whole checkpoint starts from, or 0. torch writes `.metadata` last."""
    return max((int(file.parent.name) for file in folder.glob("*/.metadata")), default=0)


def save_checkpoint(
    policy: TokenPolicy, optimizer: torch.optim.Optimizer, folder: Path, step: int, ranks: Ranks
) -> None:
    """Each rank writes its own shards. Older checkpoints are then removed."""
    save(_state(policy, optimizer), checkpoint_id=folder / str(step), no_dist=ranks.world_size == 1)
    if ranks.is_first:
        for older in set(folder.iterdir()) - {folder / str(step)}:
            shutil.rmtree(older)


def load_checkpoint(
    policy: TokenPolicy, optimizer: torch.optim.Optimizer, folder: Path, step: int, ranks: Ranks
) -> None:
    """The number of ranks may have changed since it was saved."""
    state = _state(policy, optimizer)
    load(state, checkpoint_id=folder / str(step), no_dist=ranks.world_size == 1)
    state_dict.set_optimizer_state_dict(policy, optimizer, state["optimizer"])


def save_pretrained(policy: TokenPolicy, folder: Path, ranks: Ranks) -> None:
    """The model or its adapter. The first rank gathers it in main memory, and writes it."""
    model = policy.model
    is_lora = hasattr(model, "peft_config")
    options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=is_lora)
    weights = state_dict.get_model_state_dict(model, options=options)
    if ranks.is_first:
        # Gathering has made copies of tied weights, which transformers would no longer know for one.
        tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
        weights = {name: weight for name, weight in weights.items() if name not in tied}
        if is_lora:
            model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)  # or PEFT asks the hub
        else:
            save_for_engines(model, weights, folder)
    ranks.wait_for_all()


def _state(policy: TokenPolicy, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Loading fills these very tensors."""
    trained = {name: weight.detach() for name, weight in policy.named_parameters() if weight.requires_grad}
    return {"model": trained, "optimizer": state_dict.get_optimizer_state_dict(policy, optimizer)}
