"""How SGLang's two servers are started."""

import os
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

from rollout_service.config.engines.sglang import Parallelism, named_flags
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.server_process import ServerCommand, free_ports
from rollout_service.engines.sglang.limits import refuse_wrong_samples
from rollout_service.engines.tokens.adapters import MAX_IN_USE
from rollout_service.engines.tokens.backend import MAX_AUTOMATIC_CONCURRENCY
from rollout_service.model.files import context_of, read_config
from rollout_service.weights.format.adapters import target_modules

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


def language_server(spec: EngineSpec, model: str) -> ServerCommand:
    """Returns the language server's command. Tensor parallelism takes the GPUs that other kinds leave."""
    given = spec.config.engine.flags
    flags: dict[str, object] = {
        "model-path": model,
        "dtype": spec.config.engine.dtype,
        "log-level-http": "warning",
        # Its warm-up is a greedy request that may come after ours, and would change what their seeds draw.
        "skip-server-warmup": True,
        "enable-return-routed-experts": bool(spec.experts),
        **_lora_flags(spec, model),
    }
    if not spec.gpus:
        flags |= _ON_A_CPU
    flags |= _with_dashes(named_flags(spec.config.engine.args))  # SGLang reads the file of `config` itself
    if spec.gpus:
        flags |= _in_place_of_gpu_defaults(spec)
    refuse_wrong_samples(spec, given | named_flags(flags), "engine.args")
    if spec.gpus and (tp := Parallelism.of(given).tp_on(spec.gpus)) > 1:
        flags["tp-size"] = tp
    variables = {}
    if context := _extended_context(spec, model):
        flags["context-length"] = context
        variables["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
    if given.get("enable_symm_mem"):  # SGLang would set it unseen, and the trainer must have the same
        variables["NCCL_CUMEM_ENABLE"] = "1"
    return _command(spec, module="sglang.launch_server", port=free_ports(), flags=flags, variables=variables)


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
    flags |= _with_dashes(spec.config.engine.args)
    return _command(spec, module="sglang.multimodal_gen.runtime.launch_server", port=port, flags=flags, variables={})


def _lora_flags(spec: EngineSpec, model: str) -> dict[str, object]:
    lora = spec.config.engine.lora
    if not lora:
        return {}
    flags: dict[str, object] = {
        "enable-lora": True,
        "max-lora-rank": lora.max_rank,
        "lora-target-modules": target_modules(lora, read_config(Path(model))),
        "max-loras-per-batch": MAX_IN_USE + 1,  # the base model counts
    }
    return flags if spec.gpus else flags | {"lora-backend": "torch_native"}


def _in_place_of_gpu_defaults(spec: EngineSpec) -> dict[str, object]:
    """Returns flags for what the user has left to SGLang, where its own choice does not suit."""
    engine = spec.config.engine
    given = engine.flags
    flags: dict[str, object] = {}
    # On Blackwell it would choose a kernel that records no routing. An all-to-all backend brings its own, which does.
    all_to_all = given.get("moe_a2a_backend") not in (None, "none")
    if spec.experts and given.get("moe_runner_backend") in (None, "auto") and not all_to_all:
        flags["moe-runner-backend"] = "triton"
    if given.get("speculative_algorithm") and not given.get("max_running_requests"):  # it would stop at 48
        flags["max-running-requests"] = engine.concurrency or MAX_AUTOMATIC_CONCURRENCY
    return flags


def _with_dashes(args: Mapping[str, object]) -> dict[str, object]:
    return {key.strip("-").replace("_", "-"): value for key, value in args.items()}


def _extended_context(spec: EngineSpec, model: str) -> int | None:
    """Returns the context that YaRN gives, if any. SGLang applies YaRN, but must be told to allow that context."""
    config = read_config(Path(model), spec.config.engine.model_overrides)
    longest = context_of(config)
    stated = config.get("max_position_embeddings")
    if not longest or not stated:
        return None
    wanted = spec.config.engine.context_length or longest
    return wanted if stated < wanted <= longest else None


def _command(
    spec: EngineSpec, *, module: str, port: int, flags: dict[str, object], variables: dict[str, str]
) -> ServerCommand:
    rendezvous_file = Path(tempfile.gettempdir(), f"rollout-engine-{secrets.token_hex(8)}")
    defaults = {"SGLANG_HOST_IP": "127.0.0.1"}  # or SGLang aims a socket at a public address
    if not spec.gpus:  # with a file to meet in, torch opens no port on the machine's other addresses
        defaults["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{rendezvous_file}"
    environment: dict[str, str | None] = {name: os.environ.get(name, value) for name, value in defaults.items()}
    environment["SGLANG_RETURN_ORIGINAL_LOGPROB"] = None  # it would take the temperature out of the log-probs
    environment["SGLANG_SIMULATE_ACC_LEN"] = None  # a benchmark's setting, which accepts draft tokens unchecked
    return ServerCommand(
        module=module,
        port=port,
        flags={"host": "127.0.0.1", **flags},
        key_variable="SGLANG_ADMIN_API_KEY",
        environment={**environment, **variables},
        scratch_file=rendezvous_file,
        package="sglang",
    )
