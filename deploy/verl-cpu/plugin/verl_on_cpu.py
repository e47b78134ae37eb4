"""A platform for verl 0.9.1 whose device is the CPU. It is for tests and for trying the adapter without a GPU.

verl_on_cpu.pth selects it in every process of this environment. That file also sets VERL_ENGINE_DEVICE=cuda, which only
chooses verl's FSDP engine. verl still counts Ray's resource "GPU", so Ray must claim one for each rank.
"""

import contextlib
import os
import types
from typing import Any

import torch
from verl.plugin.platform import PlatformRegistry
from verl.plugin.platform.platform_cuda import PlatformCUDA


def _zero(*_: object, **__: object) -> int:
    return 0


_MEMORY = ("empty_cache", "memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
# torch.cpu, with the functions that verl expects of torch.cuda.
_DEVICE = types.SimpleNamespace(
    **vars(torch.cpu),
    **dict.fromkeys(_MEMORY, _zero),
    mem_get_info=lambda: (0, 0),
    get_device_name=lambda: "CPU",
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
)
# verl pins the reference model's memory, which only a GPU's driver can do.
torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    vendor_name = "cpu"
    device_module = _DEVICE
    set_device = synchronize = empty_cache = set_allocator_settings = profiler_start = profiler_stop = _zero
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)

    def is_available(self) -> bool:
        return True

    def is_ipc_supported(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> torch.device:
        return torch.device("cpu")  # a number would mean a GPU

    def nvtx_range(self, msg: str) -> Any:
        return contextlib.nullcontext()

    def communication_backend_name(self) -> str:
        # verl would ask for the backends "cpu:gloo,cpu:gloo", which torch refuses. It uses a group that it finds.
        if "MASTER_ADDR" in os.environ and not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        return "gloo"
