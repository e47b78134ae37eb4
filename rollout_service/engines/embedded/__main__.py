"""The `transformers` engine's server process, which a worker starts."""

import argparse
import asyncio
import os

from rollout_service.engines.api import KEY_VARIABLE
from rollout_service.engines.embedded.model import TransformersModel
from rollout_service.engines.embedded.server import Server, serve

parser = argparse.ArgumentParser()
parser.add_argument("--model-path", required=True)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--device", default="cpu")
parser.add_argument("--dtype", default="auto")
parser.add_argument("--max-running-requests", type=int, default=64)
flags = parser.parse_args()
model = TransformersModel(
    path=flags.model_path, device=flags.device, dtype=flags.dtype, slots=flags.max_running_requests
)
server = Server(model, os.environ.get(KEY_VARIABLE))
asyncio.run(serve(server, server.application(), flags.port))
