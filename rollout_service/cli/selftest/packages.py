"""Prints the versions in an interpreter. The engine's runs this file's text, so it imports nothing of ours."""

import contextlib
import platform
from importlib import metadata

_PACKAGES = (
    *("rollout-service", "torch", "transformers", "ray", "peft"),
    *("sglang", "sglang-kernel", "sgl-kernel", "flashinfer-python", "torch-memory-saver"),
)


def installed() -> str:
    versions = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return ", ".join([*versions, _cuda()])


def _cuda() -> str:
    import torch

    if not torch.version.cuda:
        return "no CUDA or NCCL"
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "missing"
    return f"CUDA {torch.version.cuda}, NCCL {nccl}"


if __name__ == "__main__":
    print(installed())
