"""A vLLM platform plugin for tests and demos: it runs the wheel from PyPI, which has only CUDA kernels, on a CPU."""


def platform_class() -> str:
    """Names the platform. vLLM calls this before its own modules can be imported."""
    return "torch_cpu_platform.platform.TorchCpuPlatform"
