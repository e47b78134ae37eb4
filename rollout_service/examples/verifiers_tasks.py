"""An agent that plays the tasks of a verifiers 0.4 task set, with the set's own tools and rewards.

verifiers needs a virtual environment of its own. `agent` runs in the service's, and starts this file in that one.
There, `python verifiers_tasks.py rows TASKSET > tasks.jsonl` writes the prompt file.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

_NOT_THE_POLICYS = ("SandboxError", "ToolsetError", "InterceptionError", "TunnelError")


def agent(
    metadata: dict[str, Any], python: str, max_turns: int = 20, settings: dict[str, Any] | None = None
) -> dict[str, float]:
    """Plays the row's task in verifiers' interpreter `python`. `settings` are for its agent, such as `runtime`."""
    from rollout_service import InfrastructureError

    settings = {"max_turns": max_turns} | (settings or {})
    order = json.dumps({"taskset": metadata["taskset"], "task": metadata["task"], "settings": settings})
    with tempfile.NamedTemporaryFile() as report:  # not its output, to which a task set may print
        done = subprocess.run([python, __file__, "play", report.name], input=order, text=True, stderr=subprocess.PIPE)
        if done.returncode:
            raise RuntimeError(f"verifiers exited with {done.returncode}: {done.stderr.strip()[-400:]}")
        result = json.load(report)
    if error := result["error"]:
        kind = InfrastructureError if error["type"] in _NOT_THE_POLICYS else RuntimeError
        raise kind(f"verifiers: {error['type']}: {error['message']}")
    return dict(result["scores"])


def write_rows(taskset: dict[str, Any]) -> None:
    """Prints a row for each task. Its `task` has the answer too, and reaches only `agent`."""
    from verifiers.v1.utils import loaders  # type: ignore[import-not-found]

    tasks = loaders.load_taskset(loaders.resolve_env_config({"taskset": taskset}).taskset)
    for task in tasks:
        prompt = task.data.prompt_text or f"Task {task.data.idx}"  # only for people: verifiers builds the real one
        print(json.dumps({"prompt": prompt, "taskset": taskset, "task": task.data.model_dump(mode="json")}))


async def play(taskset: dict[str, Any], task: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Plays one task against the episode's routes, and returns its scores or its error."""
    import verifiers.v1 as vf  # type: ignore[import-not-found]
    from verifiers.v1.runtimes.subprocess import SubprocessRuntime  # type: ignore[import-not-found]
    from verifiers.v1.utils import loaders

    SubprocessRuntime.prepare_uv_script = _prepare_script
    seats = [
        name for name, each in loaders.resolve_env_config({"taskset": taskset}) if isinstance(each, vf.AgentConfig)
    ]
    if len(seats) != 1:
        sys.exit(f"This task set has the agents {', '.join(seats)}, and only one can be trained.")
    # The defaults of verifiers are a shell on a machine in Prime's cloud, and a model there.
    settings = {"runtime": {"type": "subprocess"}, "harness": {"id": "null"}} | settings
    client = vf.EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    config = loaders.resolve_env_config({"taskset": taskset, seats[0]: settings})
    seat = getattr(config, seats[0])
    if seat.runtime.type == "subprocess" and loaders.load_harness(seat.harness).EXECUTES_CODE:
        sys.exit(f"The harness {seat.harness.id} could read the answers on this machine. Give it a container.")
    environment = loaders.load_environment(config)
    task_type = environment.taskset.task_type()
    given = task_type(task_type.data_type().model_validate(task), config.taskset.task)
    async with environment.serving():
        episode = await environment.run_episode(given, vf.ModelContext("policy", client, vf.SamplingConfig()))
    if not episode.ok:
        errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
        return {"error": errors[-1].model_dump()}
    scores = {name: reward.score for trace in episode.traces for name, reward in trace.rewards.items() if reward}
    return {"error": None, "scores": scores | {"reward": sum(trace.reward for trace in episode.traces)}}


async def _prepare_script(runtime: Any, script: str | bytes, *_: object, **__: object) -> list[str]:
    """Runs a script under this interpreter. verifiers would download uv, and the script's packages."""
    with tempfile.NamedTemporaryFile(dir=runtime.workdir, suffix=".py", delete=False) as file:
        file.write(script.encode() if isinstance(script, str) else script)
    return [sys.executable, file.name]


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["rows", name, *options] if len(options) < 2:
            write_rows({"id": name, **json.loads(options[0] if options else "{}")})
        case ["play", path]:
            with open(path, "w") as out:
                json.dump(asyncio.run(play(**json.load(sys.stdin))), out)
        case _:
            sys.exit("Usage: verifiers_tasks.py rows TASKSET ['{\"SETTING\": VALUE}']")
