"""Calls a verl reward function in verl's own environment, where its libraries are.

`score` is a reward of the service. It runs this file as a script under verl's interpreter, and the two exchange a line
of JSON for each sample. The script is in its caller's process group, so a timeout ends both. It imports only the
standard library.
"""

import asyncio
import functools
import importlib
import importlib.util
import inspect
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any


def score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any, target: dict[str, Any]) -> Any:
    """Returns the result of the function that `target` names, with the keys `score` and `acc` that verl logs."""
    if isinstance(extra_info, dict):
        extra_info = {"num_turns": None, "rollout_reward_scores": {}} | extra_info
    call = {"data_source": data_source, "solution_str": solution_str, "ground_truth": ground_truth}
    process = _process(target["python"], json.dumps(target))
    assert process.stdin
    assert process.stdout
    print(json.dumps(call | {"extra_info": extra_info}), file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        _process.cache_clear()
        raise RuntimeError(f"the process of {target['name']} exited with code {process.wait()}")
    answer = json.loads(line)
    if "error" in answer:
        raise RuntimeError(answer["error"])
    result = answer["result"]
    return result if isinstance(result, dict) else {"score": result, "acc": result}


@functools.cache
def _process(python: str, target: str) -> subprocess.Popen[str]:
    # -P keeps this folder off the import path, where its files would hide the user's of the same name.
    process = subprocess.Popen([python, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    print(target, file=process.stdin)
    return process


def _load(target: dict[str, Any]) -> Callable[..., Any]:
    where = target["module"]
    if where.startswith("pkg://"):
        module = importlib.import_module(where.removeprefix("pkg://").replace("/", "."))
    else:
        spec = importlib.util.spec_from_file_location("custom_reward", where)
        assert spec
        assert spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return functools.partial(getattr(module, target["name"]), **target["kwargs"])


def _plain(value: Any) -> Any:
    """Converts a value that JSON lacks. Only numbers and text are kept as scores, so any other becomes None."""
    return value.tolist() if hasattr(value, "tolist") else None


def _serve() -> None:
    calls = os.fdopen(os.dup(0))
    answers = os.fdopen(os.dup(1), "w")
    # The function, and any program that it runs, must neither read our calls nor print into our answers.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    target = json.loads(calls.readline())
    sys.path[:] = target["import_path"]
    load = functools.cache(lambda: _load(target))
    loop = asyncio.new_event_loop()  # one for all calls, since the function may keep a client that is bound to it
    for line in calls:
        try:
            result = load()(**json.loads(line))
            if inspect.isawaitable(result):
                result = loop.run_until_complete(result)
            answer = json.dumps({"result": result}, default=_plain)
        except Exception as error:
            traceback.print_exc()
            answer = json.dumps({"error": f"{target['name']} raised {type(error).__name__}: {error}"})
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    _serve()
