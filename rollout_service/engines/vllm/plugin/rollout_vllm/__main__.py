"""Runs `vllm serve` with the routes and extensions that the service uses: python -m rollout_vllm MODEL --flag ..."""

import os
import sys

_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",  # adds the routes for tokens, pauses and weights
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_RUST_FRONTEND": "0",  # that front end would not load the guard
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",  # /server_info runs pip, which would ask PyPI for its latest release
}
_DEFAULTS = {
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM aims a socket at a public address to learn its own
    "VLLM_MAX_STOP_STRINGS": "1024",
    "VLLM_MAX_STOP_TOKEN_IDS": "1024",
}
_FLAGS = {
    "--middleware": "rollout_vllm.guard.KeyGuard",
    "--worker-extension-cls": "rollout_vllm.worker.Extension",
    "--weight-transfer-config": '{"backend": "rollout"}',
    "--logprobs-mode": "processed_logprobs",
    "--generation-config": "vllm",  # no sampling defaults from the model's files
}


def main() -> None:
    if not os.environ.get("VLLM_API_KEY"):
        sys.exit("Set VLLM_API_KEY. Without a key, anyone who reaches this server could replace its weights.")
    os.environ.update(_DEFAULTS | dict(os.environ) | _VARIABLES)
    ours = [word for flag in _FLAGS.items() for word in flag]
    sys.argv[1:] = ["serve", *sys.argv[1:], *ours]  # the last value of a flag counts

    from vllm.entrypoints.cli.main import main as vllm_main

    vllm_main()


if __name__ == "__main__":
    main()
