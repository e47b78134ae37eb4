"""A fork that users' code makes must not run on into ours, with which it shares sockets and an event loop."""

import contextlib
import os
import sys
import traceback
from typing import NoReturn


class ForkGuard:
    """A fork that is made in this block exits where it leaves the block, as if that were the end of its program."""

    def __enter__(self) -> None:
        self._pid = os.getpid()

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if os.getpid() != self._pid:
            _exit(error)


def _exit(error: BaseException | None) -> NoReturn:
    """With the code that Python would give, and without the parent's exit handlers."""
    code = 1
    with contextlib.suppress(Exception):  # the fork may have closed its output
        if error is None:
            code = 0
        elif not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif isinstance(error.code, int | None):
            code = (error.code or 0) % 256
        else:
            print(error.code, file=sys.stderr)
        sys.stdout.flush()
    os._exit(code)
