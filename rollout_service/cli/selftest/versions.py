"""What a bug report needs to know of this machine."""

import collections
import inspect
import os
import platform
import subprocess

from rollout_service.cli.selftest import packages
from rollout_service.cli.selftest.gpus import list_gpus
from rollout_service.config.schema import Config
from rollout_service.engines.sglang.command import PYTHON_VARIABLE
from rollout_service.errors import describe

PROBE_SECONDS = 120
# Only these, since any other may hold a key. For the same reason, engine.args are shown without their values.
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NCCL_CUMEM_ENABLE", "NCCL_SOCKET_IFNAME", "PYTORCH_CUDA_ALLOC_CONF")


def version_lines(config: Config) -> list[str]:
    engine = config.engine
    lines = [f"Service: {packages.installed()}"]
    python = engine.python or (os.environ.get(PYTHON_VARIABLE) if engine.kind == "sglang" else None)
    lines.append(f"Engine:  {_installed_in(python) if python else 'the same interpreter'}")
    lines.append(f"Machine: {platform.platform()}, {_gpus()}")
    if variables := [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]:
        lines.append(f"Set:     {' '.join(variables)}")
    settings = engine.model_dump(
        include={"replicas", "gpus", "gpus_per_replica", "dtype", "lora"}, exclude_defaults=True
    )
    shown = [f"{key} {value}" for key, value in (settings | {"args": list(engine.args)}).items() if value]
    return [*lines, f"Trying:  {', '.join([f'{config.model} on {engine.kind}', *shown])}"]


def _installed_in(python: str) -> str:
    command = [os.path.expanduser(python), "-c", inspect.getsource(packages)]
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
