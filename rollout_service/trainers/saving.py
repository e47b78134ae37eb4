"""What the reference trainer writes: checkpoints to resume from, and Hugging Face folders. Every rank calls these."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from rollout_service.trainers.policy import Policy
from rollout_service.trainers.ranks import Ranks

_TRAINED_ONLY = state_dict.StateDictOptions(ignore_frozen_params=True, strict=False)


def last_checkpoint(folder: Path) -> int:
    """The step that the newest whole checkpoint starts from, or 0. torch writes `.metadata` last."""
    return max((int(file.parent.name) for file in folder.glob("*/.metadata")), default=0)


def save_checkpoint(policy: Policy, optimizer: torch.optim.Optimizer, folder: Path, step: int, ranks: Ranks) -> None:
    """Each rank writes its own shards. Older checkpoints are then removed."""
    save(_state(policy, optimizer), checkpoint_id=folder / str(step), no_dist=ranks.world_size == 1)
    if ranks.is_first:
        for older in set(folder.iterdir()) - {folder / str(step)}:
            shutil.rmtree(older)


def load_checkpoint(policy: Policy, optimizer: torch.optim.Optimizer, folder: Path, step: int, ranks: Ranks) -> None:
    """The number of ranks may have changed since it was saved."""
    state = _state(policy, optimizer)
    load(state, checkpoint_id=folder / str(step), no_dist=ranks.world_size == 1)
    state_dict.set_state_dict(
        policy, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=_TRAINED_ONLY
    )


def save_pretrained(policy: Policy, folder: Path, ranks: Ranks) -> None:
    """The model or its adapter. The first rank gathers it in main memory, and writes it."""
    model = policy.model
    is_lora = hasattr(model, "peft_config")
    options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=is_lora)
    weights = state_dict.get_model_state_dict(model, options=options)
    if ranks.is_first:
        model.save_pretrained(folder, state_dict=weights)
    ranks.wait_for_all()


def _state(policy: Policy, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    model_state, optimizer_state = state_dict.get_state_dict(policy, optimizer, options=_TRAINED_ONLY)
    return {"model": model_state, "optimizer": optimizer_state}
