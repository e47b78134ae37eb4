"""This machine's GPUs, read from nvidia-smi: asking CUDA for a GPU's memory would take some of it."""

import csv
import shutil
import subprocess
from dataclasses import dataclass

import torch

from rollout_service.cli.selftest.report import CheckFailed

SMI_SECONDS = 60
TAKEN_FROM_MIB = 100  # a CUDA context alone is larger
NEVER_RELEASED_MIB = 2048  # on each GPU: the context, kernels, and NCCL's buffers
SENDER_MIB = 4096  # for those, and for the largest tensor with a bucket


@dataclass(frozen=True, kw_only=True)
class Gpu:
    number: int  # as `engine.gpus` names it
    uuid: str
    name: str
    driver: str
    used: int  # MiB
    total: int


def list_gpus() -> list[Gpu]:
    """Those whose memory can be read, which leaves out MIG slices and GPUs that share the host's."""
    rows = csv.reader(_query("index,uuid,name,driver_version,memory.used,memory.total"), skipinitialspace=True)
    return [
        Gpu(number=int(number), uuid=uuid, name=name, driver=driver, used=int(used), total=int(total))
        for number, uuid, name, driver, used, total in rows
        if used.isdecimal() and total.isdecimal()
    ]


class EngineGpus:
    """Tells the engines' GPUs by the memory that they take. Make it before they start."""

    def __init__(self, allowed: list[int]) -> None:
        """`allowed` is `engine.gpus`."""
        self._before = {gpu.uuid: gpu.used for gpu in list_gpus()}
        count = torch.cuda.device_count()
        # CUDA and nvidia-smi may number them differently.
        self._devices = {f"GPU-{torch.cuda.get_device_properties(index).uuid}": index for index in range(count)}
        self._allowed = allowed

    def taken(self) -> dict[str, int]:
        """The MiB that the engines hold now, on each GPU where they hold any."""
        grown = {gpu.uuid: gpu.used - self._before[gpu.uuid] for gpu in list_gpus() if self._may_take(gpu)}
        return {uuid: size for uuid, size in grown.items() if size >= TAKEN_FROM_MIB}

    def spare(self) -> int | None:
        """The CUDA device with the most free memory among those that the engines neither have nor may take."""
        taken = self.taken()
        others = [gpu for gpu in list_gpus() if gpu.uuid not in taken and gpu.number not in self._allowed]
        free = {self._devices[gpu.uuid]: gpu.total - gpu.used for gpu in others if gpu.uuid in self._devices}
        return max((device for device in free if free[device] >= SENDER_MIB), key=free.__getitem__, default=None)

    def _may_take(self, gpu: Gpu) -> bool:
        """Other programs' GPUs are left out, as far as that is known."""
        if self._allowed:
            return gpu.number in self._allowed
        return gpu.uuid in self._devices or not self._devices  # then only the engines' interpreter has CUDA


def check_freed(running: dict[str, int], released: dict[str, int]) -> str:
    """From what the engines held before a release and during it: describes it, or raises `CheckFailed`."""
    for uuid, before in running.items():
        after = released.get(uuid, 0)
        if after >= before or after > max(before / 2, NEVER_RELEASED_MIB):
            raise CheckFailed(
                f"The memory was not freed: the engines still hold {after} of {before} MiB on {uuid}.",
                "if nothing else ran on that GPU, give the trainer GPUs of its own, and the engines engine.gpus.",
            )
    total = sum(running.values())
    return f"{total - sum(released.get(uuid, 0) for uuid in running)} of {total} MiB freed"


def _query(fields: str) -> list[str]:
    """A line for each GPU. Images for CUDA have nvidia-smi even where there is no driver."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.check_output(command, text=True, timeout=SMI_SECONDS).splitlines()
    except subprocess.SubprocessError:
        return []
