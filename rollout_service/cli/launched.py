"""The process that `launch` starts. It loads the config itself, since the trainer may have only the client."""

import os
import sys
from pathlib import Path

from rollout_service.actors import ray_environment
from rollout_service.cli.main import exit_code_of
from rollout_service.client.launch import REPORT_VARIABLE, read_request
from rollout_service.config.loading import load_config
from rollout_service.model.tokenizer import hide_torch

_HTTP = {"port": 0, "linger_seconds": 10**9}  # it stays until the client closes


def _serve() -> int:
    config = load_config(*read_request(Path(os.environ[REPORT_VARIABLE])))
    defaults = {key: value for key, value in _HTTP.items() if key not in config.http.model_fields_set}
    config = config.model_copy(update={"http": config.http.model_copy(update=defaults)})
    if config.engine.gpus:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # these are the trainer's
    hide_torch()
    ray_environment.confine()  # before Ray is imported
    from rollout_service.cli.run import run

    return run(config, batches=None, out=None, rejected=False, quiet=True)


sys.exit(exit_code_of(_serve))
