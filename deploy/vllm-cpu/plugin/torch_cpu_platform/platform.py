"""vLLM's CPU platform, with operators that need no compiler."""

from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        from torch_cpu_platform import operators

        operators.install()

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        """Hides x86, on which vLLM's model runner needs a build of Triton for CPUs."""
        return CpuArchEnum.OTHER
