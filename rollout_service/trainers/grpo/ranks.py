"""The reference trainer's processes: one alone, or those that torchrun started."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import distributed

T = TypeVar("T")
# Ranks wait in a collective while the first evaluates, or starts the engines. The service bounds those waits itself.
COLLECTIVE_TIMEOUT = datetime.timedelta(hours=12)


@dataclass(frozen=True)
class Ranks:
    """This process's rank and device, and the collectives that the trainer needs."""

    rank: int
    world_size: int
    device: torch.device

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def wait_for_all(self) -> None:
        self.gather(None)

    def print(self, line: str) -> None:
        if self.is_first:
            print(line, flush=True)


@contextlib.contextmanager
def joined_ranks(device_name: str) -> Iterator[Ranks]:
    """Joins torchrun's process group, if there is one. `cuda` means the GPU of the local rank."""
    device = torch.device(device_name)
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "cuda":
        # NCCL reads this once, and engines turn it off on their side of a weight update.
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
        device = torch.device("cuda", (device.index or 0) + int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if world_size == 1:
        yield Ranks(0, 1, device)
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    yield Ranks(distributed.get_rank(), world_size, device)
    distributed.destroy_process_group()  # not after an error, where it could wait for ranks that are in a collective
