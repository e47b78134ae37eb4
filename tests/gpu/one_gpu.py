"""Lets several NCCL ranks share one GPU. Each claims a host of its own, so they talk through loopback sockets.

As a module, this is one rank of the reference trainer under torchrun.
"""

import os
import uuid

from msgspec.structs import replace

from rollout_service.trainers.grpo.train import main
from rollout_service.weights.send import process_group, sender


def as_another_host():
    return {"NCCL_HOSTID": uuid.uuid4().hex, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def setup_on_another_gpu(device):
    return replace(process_group.nccl_setup(device), gpus=["another"])


if __name__ == "__main__":
    os.environ.update(as_another_host(), LOCAL_RANK="0")
    sender.nccl_setup = setup_on_another_gpu
    main()
