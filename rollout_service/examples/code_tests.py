"""A reward that runs the completion's Python against the row's tests, with limits on time, memory and output.

By default the code runs under bubblewrap, with no network and an empty folder of its own.
"""

import ast
import contextlib
import functools
import json
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from rollout_service.config.players import Sandbox
from rollout_service.config.schema import Config
from rollout_service.errors import InfrastructureError
from rollout_service.model.reasoning import after_reasoning
from rollout_service.sandbox.folders import EpisodeFolders, remove
from rollout_service.sandbox.programs import files_for
from rollout_service.sandbox.setup import confinement_of, private_paths
from rollout_service.sandbox.workspace import Confinement, Workspace, WorkspaceSpec, started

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
_folders = functools.cache(EpisodeFolders)
_confinements: dict[str, Confinement] = {}  # by the setting
_private_paths: list[Path] = []


def passes_tests(
    completion: str,
    metadata: dict[str, Any],
    field: str = "tests",
    seconds: float = 10,
    megabytes: int = 1024,
    sandbox: Sandbox = "bubblewrap",
) -> dict[str, float | str]:
    """1 if the last block of code, or else the whole completion, passes the row's tests. The note says why not.

    The row's `field` has Python that raises on a wrong result, or a list of such. `sandbox` is as for an agent.
    """
    password = secrets.token_hex()
    job = {
        "code": _code_in(after_reasoning(completion)),
        "tests": _tests_in(metadata[field], field),
        "password": password,
        "seconds": seconds,
        "limits": {"RLIMIT_AS": megabytes * 2**20, "RLIMIT_FSIZE": FILE_BYTES, "RLIMIT_CORE": 0},
    }
    code, output = _run(_confinement_of(sandbox), json.dumps(job), seconds)
    if _STARTED not in output:  # a failure, where 0 would teach the model that it was wrong
        raise InfrastructureError(f"Python did not start: {output[-NOTE_CHARACTERS:]}")
    if code == 0 and output.endswith(password):
        return {"reward": 1.0}
    return {"reward": 0.0, "failure": _why(code, output.partition(_STARTED)[2], seconds)}


def _prepare(config: Config, args: dict[str, Any]) -> None:
    """Tries the sandbox when a run starts, and hides that run's files from it. Raises `ConfigError`."""
    _private_paths[:] = private_paths(config)
    _confinement_of(args.get("sandbox", "bubblewrap"))


passes_tests.prepare_for_run = _prepare  # type: ignore[attr-defined]


def _confinement_of(sandbox: Sandbox) -> Confinement:
    if repr(sandbox) not in _confinements:
        shown = files_for([]) if sandbox == "bubblewrap" else set()
        _confinements[repr(sandbox)] = confinement_of(sandbox, shown, _private_paths, network=False)
    return _confinements[repr(sandbox)]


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


def _run(confinement: Confinement, job: str, seconds: float) -> tuple[int | None, str]:
    """The return code, which is None if the time ran out, and the output."""
    words = ["python3" if confinement.prefix else sys.executable, "-I", "-u", "-c", _RUNNER]
    code = None
    with contextlib.ExitStack() as stack:
        folder = _folders().make()
        stack.callback(remove, folder)
        output = stack.enter_context(tempfile.TemporaryFile())
        workspace = Workspace(WorkspaceSpec(str(folder), confinement), {"OMP_NUM_THREADS": "1"})
        with (
            started(workspace, words, input=job, output=output.fileno()) as process,
            contextlib.suppress(subprocess.TimeoutExpired),
        ):
            code = confinement.code_of(process.wait(seconds))
        output.seek(0)
        return code, output.read(FILE_BYTES).decode(errors="replace")


def _why(code: int | None, output: str, seconds: float) -> str:
    if code is None:
        return f"it took more than {seconds:g} s"
    if code == -signal.SIGXFSZ:
        return f"it wrote more than {FILE_BYTES} bytes"
    last_line = output.strip().rpartition("\n")[2][-NOTE_CHARACTERS:]
    return last_line if code and last_line else f"it exited with code {code} before the tests had passed"
