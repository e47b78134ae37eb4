"""SGLang registers its buffer of routed experts with CUDA, also where there is none. It gets plain memory."""

import sys
from typing import Any

TRIGGER = "sglang.srt.state_capturer.base"


def _plain(shape: Any, dtype: Any, **_: object) -> Any:
    return sys.modules["torch"].empty(shape, dtype=dtype)


class _Watcher:
    """It finds no module. It only sees the buffer's module being imported."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == TRIGGER:
            from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

            ALLOC_MEMORY_FUNCS["cpu"] = _plain


sys.meta_path.insert(0, _Watcher())
