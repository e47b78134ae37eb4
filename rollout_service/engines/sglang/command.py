"""How SGLang's two servers are started."""

import os
import secrets
import tempfile
from pathlib import Path

from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.server_process import ServerCommand, free_ports
from rollout_service.engines.sglang.lora import lora_flags

PYTHON_VARIABLE = "ROLLOUT_SGLANG_PYTHON"
_ON_A_CPU = {
    "device": "cpu",
    "attention-backend": "torch_native",
    "sampling-backend": "pytorch",
    "grammar-backend": "none",
    "disable-overlap-schedule": True,
    "sleep-on-idle": True,
    "max-total-tokens": 16384,
    "max-running-requests": 64,
}
_PARALLELISM = {"tp", "tp-size", "tensor-parallel-size", "dp-size", "pp-size"}


def language_server(spec: EngineSpec, model: str) -> ServerCommand:
    """Several GPUs are used for tensor parallelism, unless `engine.args` divides them."""
    flags: dict[str, object] = {
        "model-path": model,
        "dtype": spec.config.engine.dtype,
        "log-level-http": "warning",
        # Its warm-up is a greedy request that may come after ours, and would change what their seeds draw.
        "skip-server-warmup": True,
        **lora_flags(spec, model),
    }
    if not spec.gpus:
        flags |= _ON_A_CPU
    elif spec.gpus > 1 and not _users_flags(spec).keys() & _PARALLELISM:
        flags["tp-size"] = int(spec.gpus)
    return _command(spec, module="sglang.launch_server", port=free_ports(), flags=flags)


def diffusion_server(spec: EngineSpec, model: str) -> ServerCommand:
    port = free_ports(3)  # it takes the second unasked
    flags: dict[str, object] = {
        "model-path": model,
        "scheduler-port": port + 2,
        "master-port": free_ports(),
        "strict-ports": True,  # or it would move to another port unseen
    }
    if spec.gpus:
        flags["num-gpus"] = max(int(spec.gpus), 1)
    else:
        flags["sleep-on-idle"] = True
    return _command(spec, module="sglang.multimodal_gen.runtime.launch_server", port=port, flags=flags)


def _users_flags(spec: EngineSpec) -> dict[str, object]:
    return {key.strip("-").replace("_", "-"): value for key, value in spec.config.engine.args.items()}


def _command(spec: EngineSpec, *, module: str, port: int, flags: dict[str, object]) -> ServerCommand:
    rendezvous_file = Path(tempfile.gettempdir(), f"rollout-engine-{secrets.token_hex(8)}")
    defaults = {"SGLANG_HOST_IP": "127.0.0.1"}  # or SGLang aims a socket at a public address
    if not spec.gpus:  # with a file to meet in, torch opens no port on the machine's other addresses
        defaults["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{rendezvous_file}"
    environment: dict[str, str | None] = {name: os.environ.get(name, value) for name, value in defaults.items()}
    environment["SGLANG_RETURN_ORIGINAL_LOGPROB"] = None  # it would take the temperature out of the log-probs
    return ServerCommand(
        module=module,
        port=port,
        flags={"host": "127.0.0.1", **flags, **_users_flags(spec)},
        python=os.environ.get(PYTHON_VARIABLE),
        environment=environment,
        scratch_file=rendezvous_file,
        if_not_installed="Install rollout-service[sglang], or set engine.python to an interpreter that has it",
    )
