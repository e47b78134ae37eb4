"""Unchanged agents, through a whole service, against an engine that records what it saw."""

import collections
import json
import re

import pytest

from tests.support.chat_models import save_chat_model
from tests.support.scripted_engine import ScriptedEngine, trained_turns
from tests.support.services import BIN, ROOT, Service, attached

MINI = [
    *("env", "LITELLM_LOCAL_MODEL_COST_MAP=True", "MSWEA_COST_TRACKING=ignore_errors", "MSWEA_CONFIGURED=true"),
    *(str(BIN / "mini"), "--yolo", "--exit-immediately", "--model", "openai/any"),
    *("--task", "Task of mini_swe_agent: add."),
]
FUNCTIONS = {
    f"{name}{'_stream' * stream}": (name, {"stream": stream})
    for name in ("openai_chat", "openai_responses", "anthropic_messages", "openai_agents")
    for stream in (False, True)
} | {name: (name, {}) for name in ("smolagents_tools", "smolagents_code")}
AGENTS = [*FUNCTIONS, "mini_swe_agent"]


def call(name, **arguments):
    """Written as no JSON library would, so that a client's copy of it differs."""
    text = json.dumps({"name": name, "arguments": arguments}, separators=(" , ", ":"))
    return f"<tool_call>\n{text}\n</tool_call>"


def say(context, _seed):
    """It answers with the last result that it has been shown."""
    if "Task of" not in context:  # the service is probing the engine
        return "Hello."
    thought = "<think>\nUse the tool.\n</think>\n\n"
    since_the_task = context.rpartition("Task of")[2]
    turn = since_the_task.count("<|im_start|>assistant") - 1
    if "mini_swe_agent" in context:
        commands = ["echo $((2 + 3))", "echo $((4 + 5))", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
        found = re.findall(r'"output": "(\d+)', since_the_task)
        return f"{thought}It is {''.join(found[-1:])}.\n" + call("bash", command=commands[turn])
    if "smolagents_code" in context:
        code = ["print(add(2, 3))", "final_answer(f'It is {add(4, 5)}.')"][turn]
        return f"Thought: the sum.\n<code>\n{code}\n</code> and what a stop string must cut off"
    if turn == 0:
        return thought + call("add", b=3, a=2) + "\n" + call("add", b=1, a=0)
    if turn == 1:
        return f"{thought}Now the other.\n" + call("add", b=5, a=4)
    answer = f"It is {re.findall(r'(?m)^([0-9]+)(?:$|<)', since_the_task)[-1]}."
    return thought + (call("final_answer", answer=answer) if "smolagents" in context else answer)


@pytest.fixture(scope="module")
def played(cluster, tmp_path_factory):
    """By agent: its sample, and the turns that the engine made for it."""
    folder = tmp_path_factory.mktemp("sdks")
    model = save_chat_model(folder / "model")
    for name in AGENTS:
        (folder / f"{name}.jsonl").write_text(json.dumps({"prompt": f"Task of {name}: add."}))
    file = ROOT / "tests/episodes/sdk_agents.py"
    agents = [{"function": f"{file}:{to}", "args": args, "sets": name} for name, (to, args) in FUNCTIONS.items()]
    agents.append({"command": ["env", f"MSWEA_GLOBAL_CONFIG_DIR={folder}", *MINI], "sets": "mini_swe_agent"})
    with ScriptedEngine(model, say) as engine:
        settings = {
            "engine": attached(engine),
            "prompts": [{"path": str(folder / f"{name}.jsonl"), "name": name} for name in AGENTS],
            "agent": agents,
            "sampling": {"max_new_tokens": 300},
            "rewards": [{"function": "regex", "args": {"pattern": "It is 9"}}],
            "filters": [],
            "batch": {"groups": len(AGENTS), "group_size": 1, "max_staleness": 0},
        }
        with Service(folder, model, cluster, **settings) as service, service.connect() as client:
            groups = client.batch(0).groups
            assert "Failed" not in service.output
        turns = collections.defaultdict(list)
        for context, ids in engine.sampled:
            if name := re.search(r"Task of (\w+)", engine.model.decode(context)):
                turns[name[1]].append((context, ids))
    return {group.source: (group.samples[0], turns[group.source]) for group in groups}


@pytest.mark.parametrize("name", AGENTS)
def test_every_trained_token_and_its_context_are_what_the_engine_saw(played, name):
    sample, turns = played[name]
    assert (sample.reward, sample.finish_reason) == (1, "stop")
    assert len(turns) == (2 if name == "smolagents_code" else 3)
    assert sorted(trained_turns(sample.sequences)) == sorted(turns)
    rewrites_its_history = name.startswith("smolagents")
    assert len(sample.sequences) == (len(turns) if rewrites_its_history else 1)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "smolagents" not in name])
def test_the_sample_has_the_same_messages_whichever_api_was_used(played, name):
    messages = played[name][0].messages
    assert [(message["role"], message["content"]) for message in messages] == [
        ("system", "Be brief."),
        ("user", f"Task of {name}: add."),
        ("assistant", ""),
        ("tool", "5"),
        ("tool", "1"),
        ("assistant", "Now the other."),
        ("tool", "9"),
        ("assistant", "It is 9."),
    ]
    calls = messages[2]["tool_calls"]
    assert [json.loads(each["function"]["arguments"]) for each in calls] == [{"a": 2, "b": 3}, {"a": 0, "b": 1}]
    assert [each["id"] for each in calls] == [message["tool_call_id"] for message in messages[3:5]]
    assert messages[2]["reasoning_content"] == "Use the tool."
