"""What coding harnesses ask of the routes. The requests are written here, in the harnesses' forms."""

import asyncio
import json
import tracemalloc

import aiohttp
import anthropic
import openai
import pytest

from rollout_service.engines.errors import Refusal
from rollout_service.episodes.agents import routes
from rollout_service.model.files import inspect_model
from rollout_service.model.template import EXAMPLE_TOOL
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.prompts.table import load_table
from tests.episodes import clients as sdk_clients
from tests.episodes.clients import HI
from tests.support.chat_models import dialogue_of, save_chat_model
from tests.support.world import config_of

clients_of = sdk_clients.clients_of
PARAMETERS = EXAMPLE_TOOL["function"]["parameters"]
TIDES = {"name": "tide_table", "input_schema": PARAMETERS}
FUNCTION = {"type": "function", "name": "tide_table", "parameters": PARAMETERS}


def call(name="tide_table", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def said(role, content):
    return {"role": role, "content": content}


def result(block, content):
    return {"type": "tool_result", "tool_use_id": block.id, "content": content}


async def post(clients, path, body):
    async def pieces():
        for start in range(0, len(body), 2**16):
            yield body[start : start + 2**16]

    async with aiohttp.ClientSession(headers={"X-Api-Key": clients.key}) as session:
        reply = await session.post(clients.url + path, data=pieces(), headers={"Content-Length": str(len(body))})
        return reply.status, await reply.json()


@pytest.mark.parametrize(
    ("family", "end", "first", "second"),
    [
        (
            "qwen3",
            "<|im_end|>",
            "Hi<|im_end|>\n<|im_start|>system\nOne.",
            "system\nTwo.<|im_end|>\n<|im_start|>user\nOn.",
        ),
        ("qwen3_5_nothink", "<|im_end|>", "user\nHi\n\nOne.<|im_end|>", "user\nTwo.\n\nOn.<|im_end|>"),
        ("gptoss", "<|return|>", "user<|message|>Hi\n\nOne.<|end|>", "user<|message|>Two.\n\nOn.<|end|>"),
        ("deepseekv3", "<\uff5cend\u2581of\u2581sentence\uff5c>", "Hi\n\nOne.", "Two.\n\nOn."),
    ],
)
async def test_a_later_system_message_is_read_in_its_place(clients_of, tmp_path, family, end, first, second):
    model = save_chat_model(tmp_path / "model", family)
    clients = await clients_of(lambda context, _: "</think>" * context.endswith("<think>\n") + "Hello.", model)
    clients.stage.script.end = end
    messages = [said("system", "Be brief."), *HI, said("system", "One.")]
    await clients.chat(messages)
    messages += [said("assistant", "Hello."), said("developer", "Two."), said("user", "On.")]
    await clients.chat(messages)
    assert first in clients.seen().partition("Hello.")[0]
    assert second in clients.seen().partition("Hello.")[2]
    assert len(await clients.sequences()) == 1
    await clients.chat(messages[1:])  # it is rendered afresh
    assert second in clients.seen().partition("Hello.")[2]


def test_a_system_message_among_results_follows_them(tmp_path):
    dialogue, source = dialogue_of(save_chat_model(tmp_path, "qwen3_5_nothink"))
    new = [said("tool", "one"), said("system", "Hurry."), said("tool", "two")]
    text = dialogue.decode(dialogue.continuation(new, source, last_token=0, calls=[], tools=[EXAMPLE_TOOL]))
    assert "one\n</tool_response>\n<tool_response>\ntwo\n</tool_response>\nuser\nHurry." in text


@pytest.mark.parametrize("family", ["gptoss", "qwen3_5_nothink"])
def test_a_rows_later_system_messages_are_read_too(tmp_path, family):
    model = save_chat_model(tmp_path / "model", family)
    messages = [said("system", "One."), said("system", "Two."), *HI, said("developer", "Three.")]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": messages, "answer": "1"}))
    config = config_of(model=str(model), prompts=[{"path": str(tmp_path / "rows.jsonl")}])
    table = load_table(config.prompts, lambda _: False, tmp_path)
    text = PromptSet(table, inspect_model(str(model)), config.sampling).text(0)
    assert ("One.\n\nTwo." in text, "Hi\n\nThree." in text) == (True, True)


async def test_the_billing_line_is_not_seen_and_splits_nothing(clients_of):
    clients = await clients_of()
    messages = list(HI)
    for stamp in "abc":
        texts = [f"x-anthropic-billing-header: cch={stamp};", "You mend code."]
        reply = await clients.message(messages, system=[{"type": "text", "text": text} for text in texts])
        messages += [said("assistant", reply.content), *HI]
    assert clients.seen().startswith("<|im_start|>system\nYou mend code.<|im_end|>")
    assert len(await clients.sequences()) == 1


async def test_results_are_shown_in_the_order_of_their_calls(clients_of):
    clients = await clients_of([call(city="Oslo") + call(city="Bergen"), "So."])
    oslo, bergen = (await clients.message(tools=[TIDES], max_tokens=200)).content
    results = said("user", [result(bergen, "40 m"), result(oslo, "11 m")])
    for question in (HI[0], said("user", "Rendered afresh.")):
        await clients.message([question, said("assistant", [oslo, bergen]), results], tools=[TIDES])
        assert clients.seen().index("11 m") < clients.seen().index("40 m")
        assert [each["content"] for each in clients.conversation.turns[-1].messages[2:4]] == ["11 m", "40 m"]


@pytest.mark.parametrize("key", ["tool_call_id", "name"])
def test_an_environments_results_are_shown_in_the_order_of_their_calls(chat_model, key):
    dialogue, source = dialogue_of(chat_model)
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "abc"]
    new = [said("tool", f"from {name}") | {key: name} for name in "cab"]
    text = dialogue.decode(dialogue.continuation(new, source, last_token=0, calls=calls, tools=[]))
    assert text.index("from a") < text.index("from b") < text.index("from c")


@pytest.mark.parametrize(
    ("returned", "sequences"),
    [
        ({"city": "cd /work && ls  \nb", "days": "3", "odd": 1, "all": False}, 1),
        ({"city": "ls\nb", "days": 3}, 1),
        ({"city": "ls", "days": 3}, 2),
        ({"days": 3}, 2),
    ],
)
async def test_a_call_that_the_client_has_only_tidied_is_the_same_call(clients_of, returned, sequences):
    clients = await clients_of([call(city="cd /work && ls  \nb", days="3", odd=1), "So."])
    [block] = (await clients.message(tools=[TIDES], max_tokens=200)).content
    block.input = returned
    await clients.message([*HI, said("assistant", [block]), said("user", [result(block, "6")])], tools=[TIDES])
    assert len(await clients.sequences()) == sequences


async def test_a_deferred_tool_is_read_where_it_is_found_and_can_then_be_called(clients_of):
    clients = await clients_of([call("search"), call(city="Brest"), "So."])
    search = {"name": "search", "input_schema": {"type": "object"}}
    [found] = (await clients.message(tools=[search, {"name": "unseen", "defer_loading": True}])).content
    reference = {"type": "tool_reference", "tool_name": "tide_table"}
    messages = [*HI, said("assistant", [found]), said("user", [result(found, [reference])])]
    [block] = (await clients.message(messages, tools=[search, TIDES | {"defer_loading": True}])).content
    assert (block.name, block.input) == ("tide_table", {"city": "Brest"})
    before, _, after = clients.seen().partition("<tool_response>")
    assert ("tide_table" in before, "unseen" in before, json.dumps(PARAMETERS) in after) == (False, False, True)
    assert len(await clients.sequences()) == 1
    with pytest.raises(anthropic.BadRequestError, match="'tide_table', which is not among the tools"):
        await clients.message(messages, tools=[search])


async def test_a_system_message_may_add_a_tool(clients_of):
    clients = await clients_of([call(city="Brest")])
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TIDES}}
    [block] = (await clients.message([*HI, said("system", [addition])])).content
    assert (block.name, json.dumps(PARAMETERS) in clients.seen()) == ("tide_table", True)


async def test_counted_tokens_are_those_of_the_turn_and_use_none_up(clients_of):
    clients = await clients_of(lambda *_: "<think>\nHm.\n</think>\n\nHello.", max_turns=2)
    messages = list(HI)
    for _ in range(2):
        counted = await clients.anthropic.messages.count_tokens(model="any", messages=messages, tools=[TIDES])
        also = await clients.openai.responses.input_tokens.count(model="any", input=messages, tools=[FUNCTION])
        reply = await clients.message(messages, tools=[TIDES])
        assert counted.input_tokens == also.input_tokens == reply.usage.input_tokens
        messages += [said("assistant", "Hello."), *HI]
    assert len(clients.stage.requests) == 2


CODEX_TOOLS = [
    {"type": "namespace", "name": "sea", "description": "Of the sea.", "tools": [FUNCTION]},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}},
    {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
]
FOUND = [{"type": "namespace", "name": "sky", "description": "", "tools": [FUNCTION | {"defer_loading": True}]}]


@pytest.mark.parametrize("history", ["items", "references", "previous"])
@pytest.mark.parametrize("stream", [False, True])
async def test_each_kind_of_tool_is_called_in_its_own_form(clients_of, history, stream):
    steps = [
        (call("sea__tide_table", days=1), {"type": "function_call", "namespace": "sea", "name": "tide_table"}),
        (call("tool_search", query="sky"), {"type": "tool_search_call", "arguments": {"query": "sky"}}),
        (call("patch", input="+a\n"), {"type": "custom_tool_call", "name": "patch", "input": "+a\n"}),
        (call("patch", text=1), {"type": "custom_tool_call", "input": '{"text": 1}'}),
        (call("sky__tide_table"), {"type": "function_call", "namespace": "sky", "arguments": "{}"}),
        ("So.", {"type": "message"}),
    ]
    clients = await clients_of([f"<think>\nHm.\n</think>\n\n{text}" for text, _ in steps])
    items, options = list(HI), {}
    for _, expected in steps:
        response = await clients.respond(items, tools=CODEX_TOOLS, stream=stream, **options)
        response = [event async for event in response][-1].response if stream else response
        output = [item.to_dict() for item in response.output]
        assert output[-1].items() >= expected.items()
        if history == "previous":
            items, options = [], {"previous_response_id": response.id}
        else:
            items += output if history == "items" else [{"type": "item_reference", "id": each["id"]} for each in output]
        answer = {"type": f"{expected['type']}_output", "output": "done"}
        if expected["type"] == "tool_search_call":
            answer = {"type": "tool_search_output", "tools": FOUND}
        items.append(answer | {"call_id": output[-1].get("call_id")})
    before, _, after = clients.seen().partition("<tool_response>")
    assert all(each in before for each in ("Of the sea.", "start: X"))
    assert ("sky__" in before, '"name": "sky__tide_table"' in after) == (False, True)
    assert len(await clients.sequences()) == 1


async def test_two_tools_with_one_name_for_the_model_are_refused(clients_of):
    clients = await clients_of()
    with pytest.raises(openai.BadRequestError, match="two would have the name sea__tide_table"):
        await clients.respond(tools=[*CODEX_TOOLS, FUNCTION | {"name": "sea__tide_table"}])


async def test_a_long_turns_stream_has_events_and_its_id_can_be_gone_on_from(clients_of, monkeypatch):
    monkeypatch.setattr(routes, "PING_SECONDS", 0.01)
    clients = await clients_of()
    released = asyncio.Event()
    clients.stage.before_turn = released.wait
    events = []
    async with clients.openai.responses.stream(model="any", input=HI) as stream:
        async for event in stream:
            events.append(event)
            if len(events) == 5:
                released.set()
    assert [event.type for event in events[:5]] == ["response.created", *["response.in_progress"] * 4]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-1].response.id, events[-1].response.output_text) == (events[0].response.id, "Hello.")
    await clients.respond(previous_response_id=events[0].response.id)
    assert len(await clients.sequences()) == 1


async def test_a_long_turns_message_has_pings_and_its_usage(clients_of, monkeypatch):
    monkeypatch.setattr(routes, "PING_SECONDS", 0.01)
    clients = await clients_of()
    released = asyncio.Event()
    clients.stage.before_turn = released.wait
    async with aiohttp.ClientSession(headers={"X-Api-Key": clients.key}) as session:
        reply = await session.post(f"{clients.url}/v1/messages", json={"messages": HI, "stream": True})
        names = [(await reply.content.readuntil(b"\n\n")).split()[1] for _ in range(26)]
    assert names == [b"message_start", *[b"ping"] * 23, b"message_delta", b"ping"]
    async with clients.anthropic.messages.stream(model="any", messages=HI, max_tokens=99) as stream:
        released.set()
        message = await stream.get_final_message()
    assert (message.content[0].text, message.usage.input_tokens) == ("Hello.", len(clients.stage.sampled[0][0]))


async def test_a_refusal_in_a_stream_that_has_begun_is_raised_and_reported(clients_of, monkeypatch):
    async def refuse():
        await released.wait()
        raise Refusal("too many stop strings")

    monkeypatch.setattr(routes, "PING_SECONDS", 0.01)
    clients = await clients_of()
    released = asyncio.Event()
    clients.stage.before_turn = refuse
    streams = [await ask(stream=True) for ask in (clients.respond, clients.chat, clients.message)]
    released.set()
    async for event in streams[0]:
        if event.type == "response.failed":
            break
    assert event.response.error.code == "invalid_prompt"
    for stream in streams:
        with pytest.raises((openai.APIError, anthropic.APIError), match="too many stop strings"):
            _ = [event async for event in stream]
    assert clients.reasons == ["engine"] * 3


def histories(text, arguments):
    """The same call and result in each API. `arguments` are JSON text."""
    function = {"name": "tide_table", "arguments": arguments}
    chat = [{"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}, said("tool", text)]
    items = [{"type": "function_call", "call_id": "a", **function}]
    items.append({"type": "function_call_output", "call_id": "a", "output": text})
    blocks = [said("assistant", [{"type": "tool_use", "id": "a", "name": "tide_table", "input": "ARGUMENTS"}])]
    blocks.append(said("user", [{"type": "tool_result", "tool_use_id": "a", "content": text}]))
    return {
        "/v1/chat/completions": json.dumps({"messages": HI + chat}).encode(),
        "/v1/responses": json.dumps({"input": HI + items}).encode(),
        "/v1/messages": json.dumps({"messages": HI + blocks}).replace('"ARGUMENTS"', arguments).encode(),
    }


async def test_half_of_a_surrogate_pair_is_cleaned(clients_of):
    clients = await clients_of()
    for path, body in histories("\U0001f30a \ud83c, \udf0a \\ud83c", '{"city": "a\\ud83c"}').items():
        for each in (body, body.replace(b" \\udf0a", " \udf0a".encode(errors="surrogatepass"))):
            assert (await post(clients, path, each))[0] == 200
            assert "\U0001f30a \ufffd, \ufffd \\ud83c" in clients.seen()
            assert '{"city": "a\ufffd"}' in clients.seen()


@pytest.mark.parametrize(("depth", "status"), [(100, 200), (101, 400), (700, 400), (100_000, 400)])
async def test_arguments_that_are_nested_too_deeply_are_refused(clients_of, depth, status):
    clients = await clients_of()
    for path, body in histories("6", '{"a":' * depth + "1" + "}" * depth).items():
        assert (await post(clients, path, body))[0] == status
    assert not clients.conversation.over.done()


async def test_a_schema_that_is_nested_too_deeply_is_refused(clients_of):
    clients = await clients_of()
    body = json.dumps({"messages": HI, "tools": [{"name": "a", "input_schema": {"a": "DEEP"}}]})
    status, error = await post(clients, "/v1/messages", body.replace('"DEEP"', "[" * 700 + "]" * 700).encode())
    assert (status, "nested" in error["error"]["message"]) == (400, True)


@pytest.mark.parametrize("value", ["[" * 100 + "]" * 100, "[" * 700 + "]" * 700, '"\\ud83c"'], ids=range(3))
async def test_the_same_from_the_model_is_a_malformed_call(clients_of, value):
    text = call(city="VALUE").replace('"VALUE"', value)
    clients = await clients_of(lambda *_: text, sampling={"max_new_tokens": 2000})
    [block] = (await clients.message(tools=[TIDES], max_tokens=2000)).content
    assert (block.text, (await clients.episode()).malformed_calls) == (text, 1)


async def test_a_result_of_50_mb_is_refused_without_being_held(clients_of):
    clients = await clients_of()
    body = histories("x" * 50_000_000, "{}")["/v1/messages"]
    tracemalloc.start()
    try:
        status, error = await post(clients, "/v1/messages", body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (status, error["error"]["type"], clients.reasons) == (413, "request_too_large", ["too_large"])
    assert peak < 10_000_000


async def test_the_room_for_images_is_none_for_text(clients_of, monkeypatch):
    clients = await clients_of()
    monkeypatch.setattr(routes, "MAX_BODY_BYTES", 1000)  # the server has its larger limit
    with pytest.raises(openai.APIStatusError, match="more than 1000 characters of text"):
        await clients.chat([said("user", "x" * 1001)])
