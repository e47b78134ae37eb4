"""The guide's settings, and a scripted model that runs shell commands through each harness's own tool."""

import itertools
import json
import os
import runpy
import shlex

import yaml

from rollout_service.config.players import AgentConfig
from tests.support.services import ROOT

CONTEXT = 2**17  # a token is a byte here
TASKS = runpy.run_path(str(ROOT / "configs/coding_tasks.py"))
GUIDE = yaml.safe_load((ROOT / "configs/coding.yaml").read_text())
FIX = f"printf %s {shlex.quote(TASKS['source_of'](TASKS['PROGRAMS']['median']))} >median.py"
_SHELLS = {
    "claude_code": lambda line: ("Bash", {"command": line, "description": "Run it"}),
    "codex": lambda line: ("exec_command", {"cmd": line}),
    "opencode": lambda line: ("bash", {"command": line, "description": "Run it"}),
    "mini_swe_agent": lambda line: ("bash", {"command": line}),
}


def agent_of(harness, **changes):
    """The guide's agent has no network, so these tests stay on loopback whatever a harness tries."""
    assert not AgentConfig(**GUIDE["agent"]).has_network
    return GUIDE["agent"] | {"harness": harness} | changes


def model_that_runs(lines_for, harness, family):
    """A script for `Stage` or `ScriptedEngine`. `lines_for` gives the lines of the episode that has just begun."""

    def call(line):
        name, arguments = _SHELLS[harness](line)
        if family == "qwen3":
            return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"

    def say(context, seed):
        turn = context.count("<|im_start|>assistant") - 1
        thought = ("" if context.endswith("<think>\n") else "<think>\n") + f"I try the step {seed}.\n</think>\n\n"
        lines = lines_for(seed)
        if turn < len(lines):
            return thought + call(lines[turn])
        is_mini = harness == "mini_swe_agent"
        return thought + (call("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT") if is_mini else "It is done.")

    return say


def tokens_and_tree(sequences):
    """The tokens of all the sequences, and those of their prefix tree."""
    ids = sorted([*each.prompt_ids.tolist(), *each.response_ids.tolist()] for each in sequences)
    shared = sum(len(os.path.commonprefix(pair)) for pair in itertools.pairwise(ids))  # noqa: RUF071 (not paths)
    return sum(map(len, ids)), sum(map(len, ids)) - shared
