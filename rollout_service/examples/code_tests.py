"""A reward that runs the completion's Python against the row's tests, with limits on time, memory and output.

It guards against accidents, and confines nothing: the code can use the run's files and network, and can look for
ways to forge a pass. Give `sandbox` for that.
"""

import ast
import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from typing import Any

from rollout_service.model.reasoning import after_reasoning

FILE_BYTES = 2**20  # for its output, and for each file that it writes
NOTE_CHARACTERS = 200
_STARTED = "started\n"
_FENCED = re.compile(r"^[ \t]*```(\w*)[ \t]*\r?\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
# An exit code proves nothing, since the code may exit with 0. The password is printed only after the last test.
_RUNNER = """
import json, os, resource, signal, sys

def refuse_processes(event, _, write=os.write, leave=os._exit):
    if event.startswith(("os.fork", "os.exec", "os.kill", "os.posix_spawn", "os.system", "subprocess.Popen")):
        write(1, f"\\n{event} is not allowed".encode())
        leave(1)

def main():
    job = json.load(sys.stdin)
    for name, limit in job["limits"].items():
        resource.setrlimit(getattr(resource, name), (limit, limit))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, job["seconds"] + 1)  # for a sandbox that outlives its command
    sys.addaudithook(refuse_processes)
    print("started")
    sys.modules["solution"] = module = type(sys)("solution")
    exec(compile(job["code"], "solution", "exec"), vars(module))
    for test in job["tests"]:
        exec(compile(test, "test", "exec"), vars(module))
    os.write(1, job["password"].encode())
    os._exit(0)

main()
"""


def passes_tests(
    completion: str,
    metadata: dict[str, Any],
    field: str = "tests",
    seconds: float = 10,
    megabytes: int = 1024,
    sandbox: Sequence[str] = (),
) -> dict[str, float | str]:
    """1 if the last block of code, or else the whole completion, passes the row's tests. The note says why not.

    The row's `field` has Python that raises on a wrong result, or a list of such. `sandbox` is a command that runs
    the words after it, such as `docker run --rm -i --network=none python:3.12-slim`.
    """
    password = secrets.token_hex()
    job = {
        "code": _code_in(after_reasoning(completion)),
        "tests": _tests_in(metadata[field], field),
        "password": password,
        "seconds": seconds,
        "limits": {"RLIMIT_AS": megabytes * 2**20, "RLIMIT_FSIZE": FILE_BYTES, "RLIMIT_CORE": 0},
    }
    python = [*sandbox, "python3"] if sandbox else [sys.executable]
    code, output = _run([*python, "-I", "-u", "-c", _RUNNER], json.dumps(job), seconds)
    if _STARTED not in output:  # a failure, where 0 would teach the model that it was wrong
        raise RuntimeError(f"Python did not start: {output[-NOTE_CHARACTERS:]}")
    if code == 0 and output.endswith(password):
        return {"reward": 1.0}
    return {"reward": 0.0, "failure": _why(code, output.partition(_STARTED)[2], seconds)}


def _tests_in(value: str | list[str], field: str) -> list[str]:
    """Raises for tests that are broken or that any code would pass: that is the row's fault, and no wrong answer."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "['")):  # a list in a table's cell
        value = ast.literal_eval(value.strip())
    tests = [value] if isinstance(value, str) else value
    if not any(_does_something(statement) for test in tests for statement in ast.parse(test, field).body):
        raise ValueError(f"the row's {field} are empty or run nothing, so any completion would pass")
    return tests


def _does_something(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return "__name__" not in ast.unparse(statement.test)  # tests do not run as `__main__`
    if isinstance(statement, ast.Expr | ast.Assign):
        return any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return isinstance(statement, ast.Assert | ast.For | ast.While | ast.Try | ast.With)


def _code_in(reply: str) -> str:
    """A block with no language may be the code's output, so it counts only if none is marked as Python."""
    blocks = _FENCED.findall(reply)
    python = [code for language, code in blocks if language.lower() in ("py", "python", "python3")]
    unmarked = [code for language, code in blocks if not language]
    return textwrap.dedent((python or unmarked or [reply])[-1].replace("\r\n", "\n"))


def _run(command: list[str], job: str, seconds: float) -> tuple[int | None, str]:
    """The return code, which is None if the time ran out, and the output."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as output:
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env={"PATH": os.environ.get("PATH", os.defpath), "OMP_NUM_THREADS": "1"},  # none of the run's tokens
            start_new_session=True,
        ) as process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(job.encode(), seconds)
            code = process.returncode
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return code, output.read(FILE_BYTES).decode(errors="replace")


def _why(code: int | None, output: str, seconds: float) -> str:
    if code is None:
        return f"it took more than {seconds:g} s"
    if code == -signal.SIGXFSZ:
        return f"it wrote more than {FILE_BYTES} bytes"
    last_line = output.strip().rpartition("\n")[2][-NOTE_CHARACTERS:]
    return last_line if code and last_line else f"it exited with code {code} before the tests had passed"
