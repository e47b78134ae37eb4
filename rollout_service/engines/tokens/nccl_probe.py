"""Asks an engine's interpreter about NCCL and ROCm, since the server does not say and the worker has no torch."""

import asyncio
import logging
import subprocess

import msgspec

from rollout_service.engines.errors import EngineFault
from rollout_service.engines.server_process import ServerProcess
from rollout_service.errors import describe
from rollout_service.protocol import CUMEM, NcclSetup

PROBE_SECONDS = 50
_SCRIPT = f"""
import json, os, torch
gpus = [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in range(torch.cuda.device_count())]
version = ".".join(map(str, torch.cuda.nccl.version()[:3]))
print(json.dumps(dict(version=version, cumem=os.environ.get("{CUMEM}", "0") != "0", gpus=gpus)))
"""
_log = logging.getLogger(__name__)


async def nccl_setup_of(server: ServerProcess) -> NcclSetup | None:
    try:
        return msgspec.json.decode(await _last_line_of(server, _SCRIPT), type=NcclSetup)
    except (subprocess.SubprocessError, msgspec.DecodeError) as error:
        _log.warning("An engine's NCCL cannot be compared with the trainer's: %s", describe(error, 200))
        return None


async def has_rocm(server: ServerProcess) -> bool:
    """Whether the server's torch is built for AMD's GPUs, which it calls cuda too."""
    try:
        return await _last_line_of(server, "import torch; print(bool(torch.version.hip))") == b"True"
    except subprocess.SubprocessError as error:
        raise EngineFault(f"its interpreter does not say which GPUs it is for: {describe(error, 200)}") from None


async def _last_line_of(server: ServerProcess, script: str) -> bytes:
    command = [server.python, "-c", script]
    output = await asyncio.to_thread(subprocess.check_output, command, env=server.environment, timeout=PROBE_SECONDS)
    return output.strip().rpartition(b"\n")[2]
