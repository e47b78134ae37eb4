"""Images that agents, environments and tools send in later turns."""

import base64
import contextlib
import io

import openai
import PIL.Image
import pytest

from rollout_service import wire
from rollout_service.config.players import AgentConfig
from rollout_service.episodes.agents import routes
from rollout_service.episodes.agents.conversation import Conversation
from rollout_service.episodes.transcript import episode_of
from rollout_service.images import files
from rollout_service.model.template import EXAMPLE_TOOL
from rollout_service.worker.results import report_of
from tests.episodes.test_environments import call
from tests.episodes.test_routes import Clients
from tests.support.vision_models import picture, processed, rendered, save_vision_model, url_of

FIRST = picture(0)
SECOND = picture(1, (60, 120))
TURNS = [call("tide_table", city="Brest"), "Seen.", "Done."]
CODE = """
import io, pathlib, PIL.Image
FILE = pathlib.Path(__file__).with_name("second.png")

def look():
    return ["The screen:", PIL.Image.open(FILE), {"type": "image", "url": "a.png"}]

class Gallery:
    def __init__(self, name="second.png"):
        self.images = [str(FILE.with_name(name)), FILE.read_bytes()]

    async def start(self):
        return [{"role": "user", "content": [{"type": "image", "image": PIL.Image.open(FILE)}]}]

    async def step(self, completion):
        return {"role": "user", "content": [{"type": "image", "image": self.images.pop(0)}]} if self.images else 1.0
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"), "qwen3_vl", template="qwen3_vl")


@pytest.fixture
async def clients(stage_of, model):
    stage = await stage_of(TURNS, model=model)
    sampler = stage.sampler()
    conversation = Conversation(AgentConfig(function="mine.py:solve"), sampler)
    server = routes.Routes("the-model", takes_images=True)
    async with contextlib.AsyncExitStack() as stack:
        port = await server.start("127.0.0.1")
        stack.push_async_callback(server.close)
        stack.push_async_callback(conversation.close)
        key = stack.enter_context(server.open(conversation.answer))
        clients = Clients(stage, conversation, f"http://127.0.0.1:{port}", key)
        clients.sampler = sampler
        yield clients


@pytest.fixture
def code(tmp_path):
    (tmp_path / "second.png").write_bytes(SECOND)
    (tmp_path / "cut.png").write_bytes(SECOND[:500])
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def user(*parts):
    return {"role": "user", "content": list(parts)}


def chat_image(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


async def by_chat(clients):
    messages = [user({"type": "text", "text": "Go."}, chat_image(url_of(FIRST)))]
    reply = (await clients.chat(messages, tools=[EXAMPLE_TOOL])).choices[0].message
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": [chat_image(url_of(SECOND))]}
    messages += [reply, result]
    reply = (await clients.chat(messages, tools=[EXAMPLE_TOOL])).choices[0].message
    reply = await clients.chat([*messages, reply, user(chat_image(url_of(FIRST)))], tools=[EXAMPLE_TOOL])
    return reply.usage.total_tokens


async def by_responses(clients):
    def image(content):
        return {"type": "input_image", "image_url": url_of(content)}

    tools = [{"type": "function", **EXAMPLE_TOOL["function"]}]
    items = [user({"type": "input_text", "text": "Go."}, image(FIRST))]
    [called] = (await clients.respond(items, tools=tools)).output
    items += [called, {"type": "function_call_output", "call_id": called.call_id, "output": [image(SECOND)]}]
    reply = await clients.respond(items, tools=tools)
    return (await clients.respond([user(image(FIRST))], tools=tools, previous_response_id=reply.id)).usage.total_tokens


async def by_messages(clients):
    def image(content):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(content).decode()}
        return {"type": "image", "source": source}

    function = EXAMPLE_TOOL["function"]
    tools = [{"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}]
    messages = [user({"type": "text", "text": "Go."}, image(FIRST))]
    [called] = (await clients.message(messages, max_tokens=200, tools=tools)).content
    result = {"type": "tool_result", "tool_use_id": called.id, "content": [image(SECOND)]}
    messages += [{"role": "assistant", "content": [called]}, user(result)]
    reply = await clients.message(messages, tools=tools)
    messages += [{"role": "assistant", "content": reply.content}, user(image(FIRST))]
    usage = (await clients.message(messages, tools=tools)).usage
    return usage.input_tokens + usage.output_tokens


def assert_as_the_processor(stage, model, sample, images, **options):
    """As text, since a script samples other tokens than the tokenizer would choose."""
    text = rendered(model, sample.messages, add_generation_prompt=False, **options).removesuffix("\n")
    theirs = processed(model, text, images)["input_ids"][0].tolist()
    assert stage.text([*sample.prompt_ids, *sample.response_ids]) == stage.text(theirs)


@pytest.mark.parametrize("play", [by_chat, by_responses, by_messages])
async def test_each_api_takes_images_also_as_a_tools_result_and_each_is_stored_once(clients, model, play, monkeypatch):
    prepare = files.prepare
    decoded = []
    monkeypatch.setattr(files, "prepare", lambda content, *rest: decoded.append(content) or prepare(content, *rest))
    tokens = await play(clients)
    episode = await episode_of(clients.conversation.turns, clients.sampler, AgentConfig(function="a.b"), cut_off=False)
    wanted = clients.sampler.wanted
    sent = set()
    (scored, payload), (again, sibling) = (
        report_of(episode, wanted, 0, mask_truncated=False, reward_seconds=0, sent_images=lambda _: sent)
        for _ in range(2)
    )
    sample = clients.stage.sample_of(episode, wanted)
    assert_as_the_processor(clients.stage, model, sample, [FIRST, SECOND, FIRST], tools=[EXAMPLE_TOOL])
    assert tokens == len(sample.prompt_ids) + len(sample.response_ids)
    assert [len(request.images) for request in clients.stage.requests] == [1, 2, 3]
    assert decoded == [FIRST, SECOND]
    assert (len(payload.images), sibling.images) == (2, {})
    assert [payload.images[key] for key in sample.images] == clients.stage.requests[-1].images
    assert scored.stored_bytes - again.stored_bytes == sum(map(len, payload.images.values()))
    assert len(str(sample.messages)) < 1000


async def test_another_image_in_the_same_place_begins_another_sequence(clients):
    for image in (FIRST, picture(5)):
        history = [user(chat_image(url_of(image))), {"role": "assistant", "content": TURNS[0]}]
        await clients.chat(history[:1] if image is FIRST else [*history, {"role": "user", "content": "On."}])
    episode = await episode_of(clients.conversation.turns, clients.sampler, AgentConfig(function="a.b"), cut_off=False)
    _, payload = report_of(episode, clients.sampler.wanted, 0, mask_truncated=False, reward_seconds=0)
    assert wire.image_keys(payload.sample) == [[key] for key in payload.images]
    assert len(payload.images) == 2


@pytest.mark.parametrize(
    ("messages", "named"),
    [
        ([user(chat_image("http://127.0.0.1:9/a.png"))], "No URL or file is opened"),
        ([user(chat_image(__file__))], "No URL or file is opened"),
        ([user(chat_image(url_of(FIRST[:500])))], "cannot be decoded"),
        ([user({"type": "image_url"})], "without the image's data"),
        ([{"role": "system", "content": [chat_image(url_of(FIRST))]}], "image_url"),
        ([user(*[chat_image(url_of(picture(0, (192, 192))))] * 120)], "maximum context length"),
    ],
    ids=range(6),
)
async def test_a_bad_image_is_refused_by_name_before_any_engine_sees_it(clients, messages, named):
    with pytest.raises(openai.BadRequestError, match=named):
        await clients.chat(messages)
    assert not clients.stage.requests


async def test_an_image_token_that_a_message_spells_is_text(clients):
    messages = [{"role": "user", "content": "What is <|image_pad|>?"}]
    reply = await clients.message(messages, max_tokens=200)
    image = {"type": "image", "source": {"type": "url", "url": url_of(SECOND)}}
    later = user(image, {"type": "text", "text": "<|video_pad|>"})
    await clients.message([*messages, {"role": "assistant", "content": reply.content}, later])
    ids, dialogue = clients.stage.requests[-1].prompt_ids, clients.stage.dialogue
    assert sum(token in dialogue.vision.placeholders for token in ids) == 8
    assert all(text in dialogue.decode(ids) for text in ("What is <|image_pad|>?", "<|video_pad|>"))


async def test_a_refused_requests_images_are_not_kept(clients):
    await clients.chat([user(chat_image(url_of(FIRST)))])
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        await clients.chat([user(*map(chat_image, map(url_of, (FIRST, SECOND))), {"type": "text", "text": "x" * 9999})])
    assert list(clients.sampler.images._by_key) == [clients.conversation.turns[0].images[0].key.hex()]


async def test_an_environment_gives_pillow_images_paths_and_bytes(stage_of, model, code):
    stage = await stage_of(TURNS, model=model, environment={"function": f"{code}:Gallery"})
    sample = await stage.play()
    assert_as_the_processor(stage, model, sample, [SECOND] * 3)
    assert len(set(sample.images)) == 1
    assert PIL.Image.open(io.BytesIO(stage.requests[-1].images[2])).size == (64, 128)


async def test_a_tool_returns_an_image(stage_of, model, code):
    stage = await stage_of([call("look"), "Seen."], model=model, environment={"tools": f"{code}:look"})
    sample = await stage.play()
    [text, image, data] = sample.messages[2]["content"]
    assert (text["text"], image["key"]) == ("The screen:", sample.images[0].hex())
    assert data["text"] == '{"type": "image", "url": "a.png"}'
    assert "<tool_response>\nThe screen:<|vision_start|>" + "<|image_pad|>" * 8 in stage.text(sample.response_ids)


@pytest.mark.parametrize(("name", "named"), [("gone.png", "there is no file"), ("cut.png", "cannot be decoded")])
async def test_an_environments_bad_image_ends_its_episode_by_name(stage_of, model, code, name, named):
    stage = await stage_of(TURNS, model=model, environment={"function": f"{code}:Gallery", "args": {"name": name}})
    await stage.play()
    assert (stage.episode.error.cause, named in stage.episode.error.message) == ("unusable", True)
