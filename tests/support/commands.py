"""What an engine would be started with, on GPUs that need not exist."""

import json
from dataclasses import replace
from pathlib import Path

from rollout_service.engines.server_process import ServerProcess
from tests.support.contract import engine_of
from tests.support.services import eventually

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def model_with(folder, **changes):
    """A folder with only a config.json."""
    folder.mkdir(exist_ok=True)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def started(folder, model, gpus=None, experts=None, **settings):
    """The arguments and the environment that reach the engine's interpreter, and its `ServerProcess`."""
    python = Path(folder, "spy")
    python.write_text(
        f'#!/bin/sh\nprintf "%s\\0" "$@" > "{folder}/arguments"\n/usr/bin/env -0 > "{folder}/environment"\n'
    )
    python.chmod(0o755)
    engine = engine_of(model, {"kind": "sglang", "python": str(python)} | settings, folder)
    engine.spec = replace(engine.spec, gpus=engine.config.engine.gpus_wanted if gpus is None else gpus, experts=experts)
    process = ServerProcess(engine.command(str(model)), engine.spec, folder / "log")
    eventually(lambda: process.exit_code is not None, every=0.005)
    process.kill()
    arguments = (folder / "arguments").read_text().split("\0")[2:-1]  # after -m and the module
    variables = (folder / "environment").read_text().split("\0")[:-1]
    return arguments, dict(variable.split("=", 1) for variable in variables), process
