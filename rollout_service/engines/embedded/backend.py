"""The backend of the `transformers` kind. Its server has SGLang's routes, so only its start differs."""

from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.server_process import ServerCommand, free_ports
from rollout_service.engines.sglang.backend import SglangBackend


class EmbeddedBackend(SglangBackend):
    @staticmethod
    def command(spec: EngineSpec, model: str) -> ServerCommand:
        flags = {
            "model-path": model,
            "dtype": spec.config.engine.dtype,
            "device": "cuda" if spec.gpus else "cpu",
            "max-running-requests": spec.config.engine.concurrency,
        }
        return ServerCommand(module="rollout_service.engines.embedded", port=free_ports(), flags=flags)
