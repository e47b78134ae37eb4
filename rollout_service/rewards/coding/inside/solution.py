"""The process that runs the model's code. It is forked before the tests are read, and gets only code and inputs."""

import builtins
import contextlib
import importlib
import io
import os
import resource
import signal
import sys
import tempfile
import types
import warnings
from collections.abc import Iterator
from typing import IO, Any, NoReturn

from rollout_service.rewards.coding.inside.link import Channel, ObjectLink

_STARTS_A_PROCESS = ("os.fork", "os.exec", "os.kill", "os.posix_spawn", "os.system", "subprocess.Popen")
# The graders of contest data sets import these for a solution, so starter code uses `List` and the like unimported.
_PRELUDE = ("typing", "collections", "itertools", "functools", "math", "heapq", "bisect", "string", "operator")
_PRELUDE_MODULES = (*_PRELUDE, "sys", "re", "random", "copy", "json", "datetime", "fractions", "statistics", "time")


def run(channel: Channel, outputs: list[IO[bytes]]) -> NoReturn:
    """Waits for the code, and then runs it as a module that the tests call, or as a program for each input."""
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    for descriptor, file in enumerate(outputs, 1):
        os.dup2(file.fileno(), descriptor)
    try:
        job = channel.receive()
        if job["is_program"]:
            _import_once(job)
        while job["is_program"]:
            _run_program(job, channel)
    except EOFError:
        os._exit(0)
    _confine(job)
    side = _ModelSide(job)
    link = ObjectLink(channel, side)
    sys.stdin = _TestsInput(link)
    builtins.input = lambda *prompt: link.ask("input", *prompt)
    if job["passes_warnings"]:
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, category, *_, **__: link.ask("warn", str(message), category)
    link.answer_requests()
    os._exit(1)


def limit(kind: int, value: int) -> None:
    """Sets a resource limit of this process so that it cannot be raised again. A lower existing limit is kept."""
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))


class _ModelSide:
    has_tests = False

    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job
        self._module = types.ModuleType("solution")
        self._streams = [sys.stdout, sys.stderr]
        self._sent = [0, 0]

    def printed(self) -> list[str]:
        texts = []
        for place, stream in enumerate(self._streams):
            with contextlib.suppress(ValueError):  # the code has closed it
                stream.flush()
            size = os.fstat(place + 1).st_size
            data = os.pread(place + 1, size, self._sent[place]) if size > self._sent[place] else b""
            self._sent[place] += len(data)
            texts.append(data.decode(errors="replace"))
        return texts

    def show(self, printed: list[str]) -> None:
        pass

    def serve(self, request: str, *args: Any) -> Any:
        [classes] = args
        vars(self._module).update(classes)
        _execute(self._job, self._module)
        return self._module

    def raised(self, error: BaseException, operation: str) -> BaseException:
        return error

    def lost(self, error: Exception) -> NoReturn:
        os.write(2, f"\n{type(error).__name__}: {error}".encode(errors="replace"))
        os._exit(1)


class _TestsInput(io.TextIOBase):
    """The standard input of the tests' process, which a test may have replaced."""

    def __init__(self, link: ObjectLink) -> None:
        self._link = link

    def read(self, size: int | None = -1, /) -> str:
        return str(self._link.ask("read", size))

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return str(self._link.ask("readline", size))


def _import_once(job: dict[str, Any]) -> None:
    """Imports libraries once, before a process is forked for each input, since a problem may have hundreds."""
    has_numpy = any("numpy" in source for source in job["sources"])
    for name in (*_PRELUDE, *["numpy"] * has_numpy):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def _run_program(job: dict[str, Any], channel: Channel) -> None:
    """Runs the code once, in a new process with real files as its streams, and sends its exit code."""
    with tempfile.TemporaryFile() as given:
        given.write(channel.receive().encode(errors="replace"))
        given.flush()
        given.seek(0)
        os.dup2(given.fileno(), 0)
    if child := os.fork():
        channel.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        return
    _confine(job)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    try:
        _execute(job, types.ModuleType("__main__"))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
    sys.exit()  # as any program ends: its threads finish, and its files are flushed


def _confine(job: dict[str, Any]) -> None:
    def refuse_processes(event: str, _: object, write: Any = os.write, leave: Any = os._exit) -> None:
        if event.startswith(_STARTS_A_PROCESS):
            write(2, f"\n{event} is not allowed".encode())
            leave(1)

    limit(resource.RLIMIT_AS, job["memory_bytes"])
    limit(resource.RLIMIT_FSIZE, job["file_bytes"])
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    sys.setrecursionlimit(job["recursion_limit"])
    sys.argv = ["solution"]
    sys.addaudithook(refuse_processes)


def _execute(job: dict[str, Any], module: types.ModuleType) -> None:
    sys.modules[module.__name__] = module
    for source in job["sources"]:
        code = compile(source, "solution", "exec", dont_inherit=True)
        if job["has_prelude"]:
            vars(module).update(_prelude(set(_names_in(code)) - vars(builtins).keys() - vars(module).keys()))
        exec(code, vars(module))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names_in(each)


def _prelude(names: set[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for module in map(importlib.import_module, _PRELUDE):
        public = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
        found |= {name: getattr(module, name) for name in names.intersection(public)}
    return found | {name: importlib.import_module(name) for name in names.intersection(_PRELUDE_MODULES)}
