"""How a vLLM server is started, and why a start failed."""

import os
import re
from pathlib import Path

from rollout_service.config.engines.vllm import LORA_RANKS, VllmConfig
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.server_process import ServerCommand, free_ports
from rollout_service.engines.tokens.adapters import MAX_IN_USE
from rollout_service.model.files import context_of, read_config

PLUGIN_FOLDER = Path(__file__).with_name("plugin")
# vLLM reads an evicted adapter from its folder again, and dies if the service has deleted that meanwhile.
ADAPTERS_IN_MEMORY = 8
_CPU_CACHE_BYTES = 2**30
_ON_A_CPU = {
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": _CPU_CACHE_BYTES,
    "block_size": 32,
    "max_num_seqs": 64,
}
_ERROR = re.compile(r"\b\w+(?:Error|Exception): .*\S")
# The errors with which the HTTP process ends when another has died.
_POINTS_TO_A_CAUSE = re.compile("Engine core initialization failed|WorkerProc initialization failed|EngineDeadError")
_ADVICE = {
    "Failed to infer device type": "This vLLM is built for GPUs, and sees none. For a CPU, run `make vllm-cpu`.",
    "larger than the available KV cache": "Lower engine.args.max_model_len, or give the KV cache more memory.",
    "No available memory for the cache": "The model leaves no room for a KV cache. Raise engine.gpus_per_replica.",
    "less than desired GPU memory": "Something else uses the GPU. Lower engine.args.gpu_memory_utilization.",
    "unrecognized arguments": "engine.args has a flag that this vLLM does not know.",
}


def server_command(spec: EngineSpec, model: str) -> ServerCommand:
    """Returns the command for a server on loopback. The plugin's `__main__` adds what every server of ours has."""
    engine = spec.config.engine
    assert isinstance(engine, VllmConfig)
    flags: dict[str, object] = {
        "model": model,
        "dtype": engine.dtype,
        "language_model_only": True,  # so that an update may leave out a vision tower
        "disable_uvicorn_access_log": True,
    }
    variables = {"PYTHONPATH": str(PLUGIN_FOLDER)}
    if not engine.interpreter and (ours := os.environ.get("PYTHONPATH")):
        variables["PYTHONPATH"] += os.pathsep + ours
    if spec.gpus:
        flags["tensor_parallel_size"] = engine.tensor_parallel_size(spec.gpus)
        if spec.gpus < 1:
            flags["gpu_memory_utilization"] = round(0.9 * spec.gpus, 3)
    else:
        flags |= _ON_A_CPU
        variables["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # or all replicas would take the same cores
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the worker runs in the scheduler's process
        if (context_of(read_config(Path(model), engine.model_overrides)) or 0) > 8192:
            flags["max_model_len"] = "auto"  # as much as the small cache holds
    if engine.lora:
        flags["enable_lora"] = True
        flags["max_lora_rank"] = min(rank for rank in LORA_RANKS if rank >= engine.lora.max_rank)
        flags["max_loras"] = MAX_IN_USE
        flags["max_cpu_loras"] = ADAPTERS_IN_MEMORY
    flags |= {name: value for name, value in engine.flags.items() if name != "device"}  # vLLM has no such flag
    flags["host"] = "127.0.0.1"
    return ServerCommand(
        module="rollout_vllm",
        port=free_ports(),
        flags=dict(_spelt(name, value) for name, value in flags.items()),
        environment=variables,
        key_variable="VLLM_API_KEY",
        key_on_every_route=True,
        package="vllm",
        diagnose=diagnose,
    )


def diagnose(log: str) -> str | None:
    """Returns the error that ended a server, if the log's last lines only point to it, and any advice."""
    pointer = _POINTS_TO_A_CAUSE.search(log)
    errors = _ERROR.findall(log, 0, pointer.start()) if pointer else []
    cause = [f"The cause: {errors[-1]}"] if errors else []
    return "\n".join(cause + [advice for sign, advice in _ADVICE.items() if sign in log]) or None


def _spelt(name: str, value: object) -> tuple[str, object]:
    """Returns a flag as vLLM's command line has it. Many are on by default, so false must be said, as `--no-NAME`."""
    flag, dot, field = name.partition(".")
    flag = flag.replace("_", "-")
    if dot:
        return f"{flag}.{field}", str(value).lower() if isinstance(value, bool) else value
    return (f"no-{flag}", True) if value is False else (flag, value)
