"""SGLang's LoRA backend always asks for pinned memory, which a torch without CUDA refuses. It gets plain memory."""

import functools
import sys
from collections.abc import Callable
from typing import Any

TRIGGER = "sglang.srt.lora.backend.torch_backend"


def _unpinned(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def unpinned(*args: Any, **options: Any) -> Any:
        return make(*args, **options | {"pin_memory": False})

    return unpinned


class _Watcher:
    """It finds no module. It only sees the backend being imported, by which time torch has been."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == TRIGGER:
            torch: Any = sys.modules["torch"]
            torch.tensor = _unpinned(torch.tensor)
            torch.zeros = _unpinned(torch.zeros)
            torch.Tensor.pin_memory = lambda tensor, *_: tensor


sys.meta_path.insert(0, _Watcher())
