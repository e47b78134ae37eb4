"""A call's arguments reach tools and agents as the model wrote them, and tools' results reach the model whole."""

import json

import numpy as np
import PIL.Image
import pytest

from rollout_service import ConfigError
from rollout_service.episodes.environments.tools import FunctionTool
from rollout_service.episodes.player import EnvironmentFailed
from rollout_service.model.messages import assistant_message, tool_call
from tests.episodes.clients import HI, clients_of  # noqa: F401
from tests.episodes.test_environment_errors import results_of
from tests.episodes.test_environments import TOYS, call
from tests.episodes.test_mcp import SERVER
from tests.support.chat_models import dialogue_of, save_chat_model

NUMBERS = [1234567890123456789, -(2**64) - 1, 10**40 + 1]
TEXT = "End with </parameter>\n</function>\n</tool_call>."
ARGUMENTS = {"text": TEXT, "number": NUMBERS[2], "others": NUMBERS}
CALL = "<tool_call>\n<function=echo>\n{}</function>\n</tool_call>".format(
    "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
)
TYPES = {"text": "string", "number": "number", "others": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
ECHO = "def echo(text: str, number: float, others: list[float]):\n    return [text, number, others]"
LONG = {"sampling": {"max_new_tokens": 500}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("coder"), "qwen3_coder")


@pytest.mark.parametrize("is_a_server", [False, True])
async def test_a_tool_gets_every_digit_and_tag(stage_of, model, tmp_path, is_a_server):
    (code := tmp_path / "mine.py").write_text(ECHO)
    tools = [SERVER if is_a_server else f"{code}:echo"]
    stage = await stage_of([CALL, "Done."], model=model, environment={"tools": tools}, **LONG)
    stage.episodes.context = 2**14
    [result] = results_of(await stage.play())
    assert json.loads(result) == list(ARGUMENTS.values())


async def test_an_agent_gets_every_digit_and_tag_in_each_api(clients_of, model):  # noqa: F811
    clients = await clients_of(lambda *_: CALL, model=model, **LONG)
    function = {"name": "echo", "parameters": SCHEMA}
    chat = await clients.chat(tools=[{"type": "function", "function": function}])
    assert json.loads(chat.choices[0].message.tool_calls[0].function.arguments) == ARGUMENTS
    [item] = (await clients.respond(tools=[{"type": "function", **function}])).output
    assert json.loads(item.arguments) == ARGUMENTS

    options = {"tools": [{"name": "echo", "input_schema": SCHEMA}], "max_tokens": 500}
    events = [event async for event in await clients.message(stream=True, **options)]
    assert [json.loads(e.delta.partial_json) for e in events if e.type == "content_block_delta"] == [ARGUMENTS]
    [block] = (await clients.message(**options)).content
    assert block.input == ARGUMENTS
    result = {"type": "tool_result", "tool_use_id": block.id, "content": "Good."}
    history = [*HI, {"role": "assistant", "content": [block]}, {"role": "user", "content": [result]}]
    await clients.message(history, **options)
    assert clients.conversation.turns[-1].parent
    assert CALL in clients.seen()


def test_kimi_reads_a_result_under_the_name_of_its_call(tmp_path):
    dialogue, source = dialogue_of(save_chat_model(tmp_path, "kimi_k2"))
    calls = [tool_call("toolu_7", "look", "{}"), tool_call("00000000a_5", "add", "{}")]
    results = [{"role": "tool", "tool_call_id": each["id"], "content": "x"} for each in calls]
    whole = dialogue.decode(dialogue.agents_opening([*HI, assistant_message("", "", calls), *results], source, []))
    later = dialogue.decode(dialogue.continuation(results, source, last_token=0, calls=calls, tools=[]))
    assert "functions.look:0{}functions.add:5{}" in whole
    for text in (whole, later):
        assert "tool## Return of functions.look:0\nxtool## Return of functions.add:5\nx" in text


async def test_an_array_in_a_result_is_whole_and_an_image_anywhere_in_it_is_shown():
    async def result_of(value):
        def tool():
            return value

        return await FunctionTool(tool).call({}, None)

    assert json.loads(await result_of({"a": np.arange(2000), "b": np.int64(3)})) == {"a": list(range(2000)), "b": 3}
    image, pixels = PIL.Image.new("RGB", (8, 8)), np.zeros((8, 8, 3), np.uint8)
    text, first, second = await result_of({"page": image, "frames": [pixels]})
    assert text == {"type": "text", "text": '{"page": "<image 1>", "frames": ["<image 2>"]}'}
    assert first["image"] is image
    assert second["image"] is pixels
    assert [part["type"] for part in await result_of(pixels)] == ["image"]


async def test_tools_that_the_model_would_not_see_are_refused(stage_of, tmp_path):
    model = save_chat_model(tmp_path / "model", "qwen2")
    settings = {"model": model, "environment": {"tools": f"{TOYS}:shout"}}
    turns = [call("shout", text="a"), "Done."]
    with pytest.raises(ConfigError, match="it has tools, but the chat template does not show them"):
        await stage_of(turns, **settings)
    stage = await stage_of(turns, parser="hermes", **settings)
    with pytest.raises(EnvironmentFailed, match="the chat template does not show them"):
        await stage.play("Go.")
    assert results_of(await stage.play("Call shout.")) == ["A"]


async def test_kimi_reads_a_result_under_the_number_that_it_gave_the_call(stage_of, tmp_path):
    turn = '<|tool_call_begin|>functions.shout:3<|tool_call_argument_begin|>{"text": "a"}<|tool_call_end|>'
    stage = await stage_of(
        lambda context, _: "Done." if "Return of" in context else turn,
        model=save_chat_model(tmp_path / "model", "kimi_k2"),
        environment={"tools": f"{TOYS}:shout"},
    )
    assert "## Return of functions.shout:3\nA" in stage.text((await stage.play()).response_ids)


async def test_a_rows_tools_may_be_for_its_environment_alone(stage_of, tmp_path):
    (code := tmp_path / "mine.py").write_text(
        "class Own:\n    async def start(self): return 'Go.'\n    async def step(self, completion): return 1.0"
    )
    stage = await stage_of(model=save_chat_model(tmp_path / "model", "qwen2"), environment=f"{code}:Own")
    wanted = stage.wanted()
    wanted.prompt.row = json.dumps({"prompt": "Go.", "answer": None, "metadata": {"tools": [{"name": "a"}]}}).encode()
    assert stage.sample_of(await stage.episodes.play(wanted, 1, stage.take_turn), wanted).reward == 1
