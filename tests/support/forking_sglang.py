"""`python -m MODULE ...` for SGLang's interpreter, but the server's children are forked, and not spawned.

Each spawned one imports all of SGLang again, which is most of a start. With no CUDA, nothing speaks against a fork.
"""

import multiprocessing
import runpy
import sys
from pathlib import Path


def interpreter(python, folder, program=__file__):
    """A value for `engine.python`."""
    script = Path(folder, "forking-python")
    script.write_text(f'#!/bin/sh\nPATH="{Path(python).parent}:$PATH" exec "{python}" -P "{program}" "$@"\n')
    script.chmod(0o755)
    return str(script)


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    _, _, module, *sys.argv[1:] = sys.argv
    runpy.run_module(module, run_name="__main__", alter_sys=True)
