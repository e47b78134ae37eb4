"""Runs a completion against a row's tests in the sandbox, and reads the verdict."""

import contextlib
import json
import secrets
import socket
import subprocess
import sys
from collections.abc import Collection
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec
import psutil

from rollout_service import clock
from rollout_service.config.players import Sandbox
from rollout_service.errors import InfrastructureError
from rollout_service.rewards.coding.inside.main import STARTED
from rollout_service.rewards.coding.inside.subject import NOTE_CHARACTERS
from rollout_service.rewards.coding.replies import code_in, helpers_in, sources_of, stub_in
from rollout_service.rewards.coding.rows import ExampleTests, PythonTests, read_tests
from rollout_service.sandbox.folders import EpisodeFolders, remove
from rollout_service.sandbox.programs import files_for
from rollout_service.sandbox.workspace import Workspace, WorkspaceSpec, started
from rollout_service.sandbox.workspaces import confinement_of

FILE_BYTES = 2**20  # for each of the code's two streams, and for each file that it writes
START_SECONDS = 30  # for the sandbox and its Python, before any of the model's code runs
RECURSION_LIMIT = 200_000
STRETCH = 3  # the most that a busy machine multiplies `seconds` by
_POLL_SECONDS = 0.2
_REPORT_BYTES = 2**16
_TESTS_BYTES = 2**30  # of memory for the tests' process, beyond the code's limit
_INSIDE = "rollout_service.rewards.coding.inside"
# The modules that are sent into the sandbox. Each imports only earlier ones.
_MODULES = ("values", "proxies", "codec", "link", "solution", "subject", "cases", "names", "scripts", "main")
# The loader reads not a byte beyond the modules, or the model's process would inherit the tests in a buffer.
_LOADER = """
import json, os, sys
text = b""
while len(text) < int(sys.argv[1]):
    text += os.read(0, int(sys.argv[1]) - len(text)) or sys.exit("the sandbox passes no standard input")
for name, source in json.loads(text).items():
    module = sys.modules[name] = type(sys)(name)
    exec(compile(source, name, "exec"), vars(module))
module.main()
"""


class CodeRunner:
    """Scores completions in a sandbox that hides the `private` paths.

    The constructor tries the sandbox, and raises `ConfigError` if it cannot run.
    """

    def __init__(self, sandbox: Sandbox, private: Collection[Path] = ()) -> None:
        shown = files_for([]) if sandbox == "bubblewrap" else set()
        self._confinement = confinement_of(sandbox, shown, private, network=False)
        self._folders = EpisodeFolders()
        files = resources.files(_INSIDE)
        self._modules = json.dumps({f"{_INSIDE}.{name}": (files / f"{name}.py").read_text() for name in _MODULES})

    def score(
        self,
        completion: str,
        metadata: dict[str, Any],
        *,
        prompt: Any,
        answer: Any,
        field: str | None,
        seconds: float,
        megabytes: int,
    ) -> dict[str, float | str]:
        """Runs the completion's code against the row's tests, and returns the reward and why it failed.

        Tests that cannot be used raise `ValueError`, since a 0 would teach the model that it was wrong.
        """
        tests = read_tests(metadata, answer, field)
        stub = ""
        entry_point = tests.entry_point if isinstance(tests, PythonTests) else None
        if isinstance(tests, PythonTests) and entry_point:
            stub = stub_in(_text_of(prompt), entry_point) or stub_in(_text_of(metadata.get("prompt")), entry_point)
            tests.helpers = helpers_in(stub, entry_point)
        password = secrets.token_hex()
        job = {
            "code": {
                "sources": sources_of(code_in(completion), stub, entry_point),
                "has_prelude": isinstance(tests, ExampleTests) or "Solution" in (entry_point or ""),
                "memory_bytes": int(megabytes * 2**20),
                "file_bytes": _file_bytes(tests),
                "recursion_limit": 1000 if _mention(tests, "RecursionError", "getrecursionlimit") else RECURSION_LIMIT,
                "passes_warnings": _mention(tests, "warn", "Warn"),
            },
            "tests": msgspec.structs.asdict(tests),
            "password": password,
            "memory_bytes": int(megabytes * 2**20) + _TESTS_BYTES,
            "seconds": seconds * STRETCH + 1,
        }
        output, is_late = self._run(_as_json(job), seconds)
        if STARTED not in output:
            raise InfrastructureError(f"Python did not start: {output[-NOTE_CHARACTERS:]}")
        if not (report := output.partition(password)[2]):
            why = f"it took more than {seconds:g} s" if is_late else "the tests' process ended without a verdict"
            return {"reward": 0.0, "failure": why}
        verdict, note = json.JSONDecoder().raw_decode(report)[0]
        if verdict == "broken":
            raise ValueError(f"the row's tests cannot be used: {note}")
        return {"reward": 1.0} if verdict == "passed" else {"reward": 0.0, "failure": note}

    def _run(self, job: str, seconds: float) -> tuple[str, bool]:
        """Runs a job in the sandbox. Returns its output, and whether the time ran out."""
        python = "python3" if self._confinement.prefix else sys.executable
        words = [python, "-I", "-X", "utf8", "-c", _LOADER, str(len(self._modules))]
        with contextlib.ExitStack() as stack:
            folder = self._folders.make()
            stack.callback(remove, folder)
            workspace = Workspace(WorkspaceSpec(str(folder), self._confinement), {"OMP_NUM_THREADS": "1"})
            # A file or a pipe could be opened again through /proc, and emptied. A socket cannot.
            ours, theirs = map(stack.enter_context, socket.socketpair())
            given = self._modules + job
            process = stack.enter_context(started(workspace, words, input=given, output=theirs.fileno(), piped=True))
            theirs.close()
            return _output_of(process, ours, seconds)


def _output_of(process: subprocess.Popen[bytes], stream: socket.socket, seconds: float) -> tuple[str, bool]:
    """Reads the sandbox's output until it exits or times out. Time spent waiting for a CPU does not count."""
    output = b""
    began = clock.now()
    has_started = is_late = False
    waits: dict[int, float] = {}
    stream.settimeout(_POLL_SECONDS)
    while len(output) < _REPORT_BYTES and not is_late:
        try:
            if not (data := stream.recv(_REPORT_BYTES)):
                break
            output += data
        except TimeoutError:
            if process.poll() is not None:
                break
            waits |= _waits_for_a_cpu(process.pid)
        if not has_started and (has_started := STARTED.encode() in output):
            began = clock.now()
        allowed = min(seconds + sum(waits.values()), seconds * STRETCH) if has_started else START_SECONDS
        is_late = clock.now() - began > allowed
    return output.decode(errors="replace"), is_late


def _waits_for_a_cpu(pid: int) -> dict[int, float]:
    """Returns the seconds that each descendant of a process has spent waiting for a CPU, by its pid."""
    waits = {}
    with contextlib.suppress(psutil.Error, OSError):
        for child in psutil.Process(pid).children(recursive=True):
            waits[child.pid] = int(Path(f"/proc/{child.pid}/schedstat").read_text().split()[1]) / 1e9
    return waits


def _text_of(prompt: Any) -> str:
    if isinstance(prompt, list):
        return "\n".join(str(message.get("content") or "") for message in prompt)
    return prompt if isinstance(prompt, str) else ""


def _file_bytes(tests: PythonTests | ExampleTests) -> int:
    """Returns the limit on the code's output, which grows with the expected output.

    It is in whole MiB, so that it tells the code little about the expected length.
    """
    if isinstance(tests, PythonTests) or tests.function:
        return FILE_BYTES
    longest = max(len(expected.encode(errors="replace")) for _, expected in tests.cases)
    return FILE_BYTES * (1 + 4 * longest // FILE_BYTES)


def _mention(tests: PythonTests | ExampleTests, *words: str) -> bool:
    return isinstance(tests, PythonTests) and any(word in source for source in tests.sources for word in words)


def _as_json(job: dict[str, Any]) -> str:
    digits = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)  # some sets expect integers of more digits than Python writes by default
    try:
        return json.dumps(job)
    finally:
        sys.set_int_max_str_digits(digits)
