"""The routes, with the makers' own SDKs as clients."""

import asyncio
import gc
import io
import tracemalloc

import aiohttp
import anthropic
import openai
import pytest

from rollout_service.engines.errors import Refusal
from rollout_service.episodes.agents import routes
from rollout_service.model.template import EXAMPLE_TOOL
from tests.episodes import clients as sdk_clients
from tests.episodes.clients import HI, Clients
from tests.support.chat_models import save_chat_model

clients_of = sdk_clients.clients_of
LONG = [{"role": "user", "content": "x" * 5000}]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_full_context_gives_the_error_that_each_sdks_users_catch(clients_of, stream):
    clients = await clients_of()
    for ask in (clients.chat, clients.respond):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 4096 tokens") as raised:
            await ask(LONG, stream=stream)
        assert raised.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 50\d\d tokens > 4095 maximum"):
        await clients.message(LONG, stream=stream)
    assert (await clients.chat()).choices[0].message.content == "Hello."


async def test_the_runs_sampling_wins_and_a_request_may_lower_its_limit(clients_of):
    clients = await clients_of(lambda *_: "x" * 500, sampling={"temperature": 0.7, "max_new_tokens": 50})
    chat = await clients.chat(temperature=0, top_p=0.1, seed=3, max_tokens=9999)
    response = await clients.respond(max_output_tokens=20)
    message = await clients.message(max_tokens=5)
    asked = [request.sampling for request in clients.stage.requests]
    assert [(each.temperature, each.top_p, each.max_new_tokens) for each in asked] == [(0.7, 1, n) for n in (50, 20, 5)]
    assert (chat.choices[0].finish_reason, chat.usage.completion_tokens) == ("length", 50)
    assert chat.usage.prompt_tokens == len(clients.stage.requests[0].prompt_ids)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 5)


async def test_a_stop_string_ends_the_text_and_is_named(clients_of):
    clients = await clients_of(lambda *_: "one END two")
    assert (await clients.chat(stop="END")).choices[0].message.content == "one "
    message = await clients.message(stop_sequences=["END"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one ", "stop_sequence", "END")


async def test_the_runs_own_stop_string_is_kept_if_the_config_says_so(clients_of):
    clients = await clients_of(lambda *_: "<calc>1</calc> two", sampling={"stop": "</calc>", "keep_stop_text": True})
    assert (await clients.chat()).choices[0].message.content == "<calc>1</calc>"


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "tide_table", "arguments": {"city": }}\n</tool_call>',
        '<tool_call>\n{"name": "tide_table", "argum',
        '<tool_call>\n{"name": "no_such_tool", "arguments": {}}\n</tool_call>',
        '<tool_call>\n{"name": "tide_table", "arguments": {}}\n</tool_call>\n<tool_call>\n[]\n</tool_call>',
    ],
)
async def test_a_malformed_call_reaches_the_agent_as_text_and_is_counted(clients_of, text):
    clients = await clients_of(lambda *_: text)
    [choice] = (await clients.chat(tools=[EXAMPLE_TOOL])).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")
    assert (await clients.episode()).malformed_calls == 1


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
NAMED = {"type": "function", "function": {"name": "tide_table"}}


@pytest.mark.parametrize(
    ("ask", "options", "named"),
    [
        ("chat", {"n": 2}, "n is not"),
        ("chat", {"logprobs": True}, "logprobs"),
        ("chat", {"response_format": {"type": "json_object"}}, "response_format"),
        ("chat", {"tools": [EXAMPLE_TOOL], "tool_choice": NAMED}, "tool_choice"),
        ("chat", {"messages": IMAGE}, "takes only text"),
        ("chat", {"extra_body": {"guided_regex": "a"}}, "guided_regex"),
        ("chat", {"messages": []}, "empty"),
        ("chat", {"messages": [{"role": "wizard", "content": ""}]}, "wizard"),
        ("chat", {"max_tokens": 0}, "max_tokens"),
        ("respond", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("respond", {"text": {"format": {"type": "json_object"}}}, "text.format"),
        ("respond", {"background": True}, "background"),
        ("respond", {"previous_response_id": "resp_1"}, "no such response"),
        ("respond", {"messages": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        ("message", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("message", {"tool_choice": {"type": "tool", "name": "a"}}, "tool_choice"),
        ("message", {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(clients_of, ask, options, named):
    clients = await clients_of()
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=named):
        await getattr(clients, ask)(**options)
    assert not clients.stage.requests


async def test_values_that_ask_for_nothing_are_taken(clients_of):
    clients = await clients_of()
    chat = await clients.chat(n=1, logprobs=False, response_format={"type": "text"}, stop=None, tools=None, user="u")
    assert chat.choices[0].message.content == "Hello."


async def test_tools_that_the_template_would_drop_are_refused(clients_of, tmp_path):
    clients = await clients_of(model=save_chat_model(tmp_path / "model", "phi4"))
    with pytest.raises(openai.BadRequestError, match="the chat template does not show them"):
        await clients.chat(tools=[EXAMPLE_TOOL])
    result = [*HI, {"role": "assistant", "content": "Hello."}, {"role": "tool", "content": "5"}]
    with pytest.raises(openai.BadRequestError, match="leaves out a message with the role"):
        await clients.chat(result)


async def test_what_the_engine_refuses_is_the_agents_to_handle(clients_of):
    async def refuse():
        raise Refusal("too many stop strings")

    clients = await clients_of()
    clients.stage.before_turn = refuse
    with pytest.raises(openai.BadRequestError, match="too many stop strings"):
        await clients.chat()
    assert not clients.conversation.over.done()


async def test_of_a_huge_message_only_the_start_is_tokenized(clients_of):
    clients = await clients_of()
    with pytest.raises(openai.BadRequestError, match=r"resulted in 40\d\d\d tokens"):
        await clients.chat([{"role": "user", "content": "x" * 20_000_000}])


REFUSED = {
    "context_full": lambda clients: clients.chat(LONG),
    "unsupported": lambda clients: clients.respond(tools=[{"type": "web_search"}], stream=True),
    "bad_request": lambda clients: clients.chat([{"role": "wizard", "content": ""}]),
    "bad_image": lambda clients: clients.chat(IMAGE, stream=True),
    "unknown_path": lambda clients: clients.openai.embeddings.create(model="any", input="Hi"),
}


@pytest.mark.parametrize("reason", REFUSED)
async def test_every_refusal_is_reported_and_max_turns_of_them_end_the_episode(clients_of, reason):
    clients = await clients_of(max_turns=3)
    for _ in range(3):
        assert not clients.conversation.over.done()
        with pytest.raises(openai.APIStatusError) as raised:
            await REFUSED[reason](clients)
    assert clients.conversation.over.result() is None
    assert clients.reasons == [reason] * 3
    assert str(clients.conversation.last_refusal) == raised.value.body["message"]


@pytest.mark.parametrize("max_turns", [1, 3])
async def test_an_agent_that_shortens_its_history_gets_all_its_turns(clients_of, max_turns):
    clients = await clients_of(max_turns=max_turns)
    for _ in range(max_turns):
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            await clients.chat(LONG)
        await clients.chat()
    assert (len(clients.conversation.turns), clients.conversation.last_refusal) == (max_turns, None)


async def test_the_end_is_no_refusal_and_is_not_retried_and_eight_more_requests_ignore_it(clients_of):
    clients = await clients_of(max_turns=1)
    clients.openai = clients.openai.with_options(max_retries=9)
    clients.anthropic = clients.anthropic.with_options(max_retries=9)
    await clients.chat()
    for ask in [clients.chat, clients.respond, clients.message] * 3:  # the first meets the limit
        assert not clients.conversation.ignored_the_end.done()
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="The episode is over"):
            await ask()
    assert clients.conversation.ignored_the_end.done()
    assert (clients.reasons, clients.conversation.last_refusal) == ([], None)


async def test_nothing_of_a_refused_request_is_kept(clients_of):
    async def ask(letter):
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            await clients.chat([{"role": "user", "content": letter * 4_000_000}])

    clients = await clients_of()
    await ask("a")
    tracemalloc.start()
    try:
        for letter in "bcd":
            await ask(letter)
        await clients.openai.close()  # a connection holds its last request
        await asyncio.sleep(0.05)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 2_000_000
    finally:
        tracemalloc.stop()


async def test_a_key_opens_its_own_episode_and_dies_with_it(clients_of):
    clients = await clients_of()
    with clients.server.open(clients.conversation.answer) as key:
        other = Clients(clients.stage, None, clients.url, key)
        assert [model.id async for model in other.openai.models.list()] == ["the-model"]
        with pytest.raises(openai.NotFoundError, match="POST /v1/embeddings is not supported"):
            await other.openai.embeddings.create(model="any", input="Hi")
    for ask in (other.chat, other.respond, other.openai.models.list):
        with pytest.raises(openai.AuthenticationError):
            await ask()
    with pytest.raises(anthropic.AuthenticationError):
        await other.message()
    assert not clients.stage.requests


@pytest.mark.parametrize(
    ("body", "status"), [(b"{", 400), (b"[]", 400), (b'"\xff"', 400), (b" " * (2**25 + 1), 413)], ids=range(4)
)
async def test_a_body_that_cannot_be_read_gets_the_apis_own_error(clients_of, body, status):
    clients = await clients_of()
    async with aiohttp.ClientSession(headers={"X-Api-Key": clients.key}) as session:
        reply = await session.post(f"{clients.url}/v1/messages", data=io.BytesIO(body))
        assert (reply.status, (await reply.json())["type"]) == (status, "error")


async def test_an_sdk_that_times_out_and_retries_gets_the_turn_that_was_begun(clients_of):
    clients = await clients_of()
    released = asyncio.Event()
    clients.stage.before_turn = released.wait

    async def on_request(request):
        if request.headers["X-Stainless-Retry-Count"] == "2":
            released.set()

    http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [on_request]})
    clients.openai = clients.openai.with_options(max_retries=9, timeout=0.3, http_client=http)
    assert (await clients.chat()).choices[0].message.content == "Hello."
    assert (len(clients.stage.requests), len(clients.conversation.turns)) == (1, 1)


async def test_a_stream_is_kept_alive_during_a_long_turn(clients_of, monkeypatch):
    monkeypatch.setattr(routes, "PING_SECONDS", 0.01)
    clients = await clients_of()
    released = asyncio.Event()
    clients.stage.before_turn = released.wait
    chunks, events = await clients.chat(stream=True), await clients.message(stream=True)  # so their headers have come
    released.set()
    assert [chunk.choices[0].delta.content async for chunk in chunks] == ["Hello.", None]
    assert [event.delta.text async for event in events if event.type == "content_block_delta"] == ["Hello."]


async def test_replies_are_valid_by_the_sdks_own_types(clients_of):
    call = '<tool_call>\n{"name": "tide_table", "arguments": {"city": "Brest"}}\n</tool_call>'
    clients = await clients_of(lambda *_: f"<think>\nHm.\n</think>\n\nSo.\n{call}")
    options = {"api_key": clients.key, "_strict_response_validation": True}
    clients.openai = openai.AsyncOpenAI(base_url=f"{clients.url}/v1", **options)
    clients.anthropic = anthropic.AsyncAnthropic(base_url=clients.url, **options)
    function = EXAMPLE_TOOL["function"]
    tools = {
        clients.chat: EXAMPLE_TOOL,
        clients.respond: {"type": "function", **function},
        clients.message: {"name": function["name"], "input_schema": function["parameters"]},
    }
    for ask, tool in tools.items():
        assert "Brest" in (await ask(tools=[tool])).model_dump_json()
        assert "Brest" in "".join([event.model_dump_json() async for event in await ask(tools=[tool], stream=True)])
