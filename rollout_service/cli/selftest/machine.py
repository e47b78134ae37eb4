"""What `selftest` reads of this machine: its GPUs and their memory, and the versions that a bug report needs."""

import collections
import csv
import inspect
import os
import platform
import subprocess
from dataclasses import dataclass

import torch

from rollout_service.cli.selftest.report import CheckFailed
from rollout_service.config.schema import Config
from rollout_service.errors import describe

SMI_SECONDS = 60
TAKEN_FROM_MIB = 100  # a CUDA context alone is larger
NEVER_RELEASED_MIB = 2048  # on each GPU: the context, kernels, and NCCL's buffers
SENDER_MIB = 4096  # for those, and for the largest tensor with a bucket
PROBE_SECONDS = 120
_PACKAGES = ("rollout-service", "torch", "transformers", "ray", "peft")
# Only these, since any other may hold a key. For the same reason, engine.args are shown without their values.
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NCCL_CUMEM_ENABLE", "NCCL_SOCKET_IFNAME", "PYTORCH_CUDA_ALLOC_CONF")


@dataclass(frozen=True, kw_only=True)
class Gpu:
    number: int  # as `engine.gpus` names it
    uuid: str
    name: str
    driver: str
    used: int  # MiB
    total: int


def list_gpus() -> list[Gpu]:
    """Lists the GPUs whose memory can be read, which leaves out MIG slices and GPUs that share the host's."""
    rows = csv.reader(_query("index,uuid,name,driver_version,memory.used,memory.total"), skipinitialspace=True)
    return [
        Gpu(number=int(number), uuid=uuid, name=name, driver=driver, used=int(used), total=int(total))
        for number, uuid, name, driver, used, total in rows
        if used.isdecimal() and total.isdecimal()
    ]


class EngineGpus:
    """Finds the engines' GPUs, among the `allowed` ones, by the memory that they take. Make it before they start."""

    def __init__(self, allowed: list[int]) -> None:
        self._before = {gpu.uuid: gpu.used for gpu in list_gpus()}
        count = torch.cuda.device_count()
        # CUDA and nvidia-smi may number them differently.
        self._devices = {f"GPU-{torch.cuda.get_device_properties(index).uuid}": index for index in range(count)}
        self._allowed = allowed  # `engine.gpus`, which is empty for all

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
        """Whether the engines could be on this GPU, so that other programs' memory is not counted."""
        if self._allowed:
            return gpu.number in self._allowed
        return gpu.uuid in self._devices or not self._devices  # then only the engines' interpreter has CUDA


def check_freed(running: dict[str, int], released: dict[str, int]) -> str:
    """Describes how much memory a release freed, from the MiB held before and during it, or raises `CheckFailed`."""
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
    """Returns a line from nvidia-smi for each GPU, or none if it fails. Asking CUDA would take some of their memory."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.check_output(command, text=True, timeout=SMI_SECONDS).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def version_lines(config: Config) -> list[str]:
    """Describes the packages, the machine and the engine's settings, for a bug report."""
    engine = config.engine
    packages = (*_PACKAGES, *engine.packages)
    lines = [f"Service: {_installed(packages)}"]
    python = engine.interpreter
    lines.append(f"Engine:  {_installed_in(python, packages) if python else 'the same interpreter'}")
    lines.append(f"Machine: {platform.platform()}, {_gpus()}")
    if variables := [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]:
        lines.append(f"Set:     {' '.join(variables)}")
    settings = engine.model_dump(
        include={"replicas", "gpus", "gpus_per_replica", "dtype", "lora"}, exclude_defaults=True
    )
    shown = [f"{key} {value}" for key, value in (settings | {"args": list(engine.args)}).items() if value]
    return [*lines, f"Trying:  {', '.join([f'{config.model} on {engine.kind}', *shown])}"]


def _installed(packages: tuple[str, ...]) -> str:
    """Lists this interpreter's versions. The engine's interpreter runs this source too, so it has its own imports."""
    import platform
    from importlib import metadata

    import torch

    versions = [f"Python {platform.python_version()}"]
    versions += [f"{name} {each.version}" for name in packages for each in list(metadata.distributions(name=name))[:1]]
    if not torch.version.cuda:
        return ", ".join([*versions, "no CUDA or NCCL"])
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "missing"
    return ", ".join([*versions, f"CUDA {torch.version.cuda}, NCCL {nccl}"])


def _installed_in(python: str, packages: tuple[str, ...]) -> str:
    command = [os.path.expanduser(python), "-c", f"{inspect.getsource(_installed)}\nprint(_installed({packages!r}))"]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=PROBE_SECONDS
        )
    except OSError as error:
        return f"unknown ({describe(error)})"
    except subprocess.TimeoutExpired:
        return f"unknown ({python} did not import torch in {PROBE_SECONDS} s)"
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        return f"unknown ({last_line})"
    return result.stdout.strip()


def _gpus() -> str:
    gpus = list_gpus()
    if not gpus:
        return "nvidia-smi reports no GPU"
    kinds = collections.Counter(f"{gpu.name} ({gpu.total} MiB)" for gpu in gpus)
    return ", ".join([*(f"{count} x {kind}" for kind, count in kinds.items()), f"driver {gpus[0].driver}"])
