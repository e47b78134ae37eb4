"""What must agree between a trainer and the engines before NCCL can join them. Otherwise it hangs, or aborts."""

from collections.abc import Mapping

from rollout_service.protocol import NcclSetup

CUMEM = "NCCL_CUMEM_ENABLE"
_OTHER_WAYS = "or send the weights as a folder, or as CPU tensors"


def obstacle(trainer: NcclSetup, engines: Mapping[int, NcclSetup]) -> str | None:
    """Says why NCCL could not join the trainer and these engines, and what to do. Returns None if it can."""
    users = dict.fromkeys(trainer.gpus, "the trainer")
    for index, engine in engines.items():
        if engine.version != trainer.version:
            return (
                f"the trainer has NCCL {trainer.version} and engine {index} has {engine.version}, which cannot be "
                f"mixed. Give both the same build of torch, {_OTHER_WAYS}"
            )
        if engine.cumem != trainer.cumem:
            return (
                f"{CUMEM} differs between the trainer and engine {index}. "
                f"Start the trainer with {CUMEM}={int(engine.cumem)}, {_OTHER_WAYS}"
            )
        for gpu in engine.gpus:
            if gpu in users:
                return (
                    f"{users[gpu]} and engine {index} share a GPU, which NCCL does not allow. "
                    f"Keep them apart with engine.gpus, {_OTHER_WAYS}"
                )
            users[gpu] = f"engine {index}"
    return None
