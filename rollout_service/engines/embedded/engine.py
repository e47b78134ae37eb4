"""The worker's side of the `transformers` kind. It is driven as SGLang is, and only started otherwise."""

from rollout_service.engines.server_process import ServerCommand, free_ports
from rollout_service.engines.sglang.engine import SglangEngine


class EmbeddedEngine(SglangEngine):
    def command(self, model: str) -> ServerCommand:
        flags = {
            "model-path": model,
            "dtype": self.config.engine.dtype,
            "device": "cuda" if self.spec.gpus else "cpu",
            "max-running-requests": self.config.engine.concurrency,
        }
        return ServerCommand(module="rollout_service.engines.embedded", port=free_ports(), flags=flags)
