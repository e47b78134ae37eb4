"""MCP servers as an environment's tools."""

import asyncio
import socket
import subprocess
import sys
import types

import aiohttp
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from rollout_service import ConfigError
from rollout_service.episodes.environments.mcp_servers import import_mcp
from rollout_service.episodes.environments.process import environment_pool
from rollout_service.episodes.player import EnvironmentFailed
from tests.episodes.test_environment_errors import results_of
from tests.episodes.test_environments import TOYS, call
from tests.support.vision_models import save_vision_model

COMMAND = [sys.executable, str(TOYS.with_name("toy_server.py"))]
SERVER = {"mcp": COMMAND}


@pytest.fixture
def remote():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([*COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()])
        process.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    yield process
    process.kill()
    process.wait()


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_each_episode_has_a_server_of_its_own(stage_of, monkeypatch):
    monkeypatch.setenv("LIBRARY", "north")
    monkeypatch.setenv("LIBRARY_API_KEY", "made-up")
    calls = [
        call("note", text="a") + call("note", text="b") + call("shout", text="c"),
        call("run", command="echo $LIBRARY$LIBRARY_API_KEY") + call("note", text="") + call("note"),
    ]
    stage = await stage_of(
        [*calls, "Done."], environment={"tools": [SERVER, f"{TOYS}:shout"]}, sampling={"max_new_tokens": 400}
    )
    for sample in await asyncio.gather(stage.play(), stage.play()):
        *good, refused, invalid = results_of(sample)
        assert good == ["a", "a,b", "C", "north"]
        assert (refused[:7], "a note needs text" in refused, invalid[:7]) == ("Error: ", True, "Error: ")
    prompt = stage.text(sample.prompt_ids)
    assert '"name": "note", "description": "Keeps a note, and gives all of them.", "parameters": {' in prompt
    assert '"required": ["text"]' in prompt


@pytest.mark.parametrize(("last", "cause"), [("Done.", None), (call("freeze"), "timeout"), (call("die"), "crash")])
async def test_nothing_is_left_running_however_the_episode_ends(stage_of, last, cause):
    stage = await stage_of([call("leave_a_child"), last], environment={"tools": [SERVER], "timeout_seconds": 15})
    [pids] = results_of(await stage.play())
    error = stage.episode.error
    assert (error and error.cause) == cause
    assert cause != "crash" or error.trace == "My last words."
    while any(map(is_running, pids.split())):  # the environment's process lives on
        await asyncio.sleep(0.02)


async def test_a_server_at_a_url_serves_until_it_is_gone(stage_of, remote):
    stage = await stage_of([call("note", text="a"), "Done."], environment={"tools": [{"mcp": remote.url}]})
    assert results_of(await stage.play()) == ["a"]
    stage.before_turn = lambda: (remote.kill(), remote.wait())
    for _ in ("in a call", "at the start"):
        with pytest.raises(EnvironmentFailed, match=f"the MCP server {remote.url} cannot be reached"):
            await stage.play()
    await (await stage_of(environment={"tools": [{"mcp": remote.url}]})).episodes.start()  # a worker may restart now
    with pytest.raises(ConfigError, match="cannot be reached"):  # but a run does not begin
        await environment_pool(stage.config, 0).start()


async def test_a_gateways_error_is_not_the_policys(stage_of, remote):
    async def forward(request):
        if stage.requests:
            return web.Response(status=503)
        headers = {name: value for name, value in request.headers.items() if name != "Host"}
        async with aiohttp.request(request.method, remote.url, data=await request.read(), headers=headers) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)

    stage = types.SimpleNamespace(requests=[])
    async with RawTestServer(forward) as gateway:
        url = str(gateway.make_url("/mcp?key=made-up"))
        stage = await stage_of([call("note", text="a")], environment={"tools": [{"mcp": url}]})
        with pytest.raises(EnvironmentFailed, match="/mcp cannot be reached") as failure:
            await stage.play()
    assert (len(stage.requests), "made-up" in str(failure.value)) == (1, False)


async def test_an_image_reaches_the_model(stage_of, tmp_path):
    model = save_vision_model(tmp_path / "model", "qwen3_vl", template="qwen3_vl")
    stage = await stage_of([call("look"), "Seen."], model, environment={"tools": [SERVER]})
    sample = await stage.play()
    text, image = sample.messages[2]["content"]
    assert (text["text"], image["key"]) == ("The screen:", sample.images[0].hex())


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([{"mcp": ["no-such-program"]}], "`no-such-program` did not start: .*not found"),
        ([{"mcp": [sys.executable, "-c", "import no_such_module"]}], "No module named 'no_such_module'"),
        ([SERVER, SERVER], "two are called note"),
    ],
)
async def test_servers_that_cannot_be_used_are_refused(stage_of, tools, cause):
    with pytest.raises(ConfigError, match=cause):
        await stage_of(environment={"tools": tools})


async def test_a_server_that_never_answers_is_refused(stage_of):
    with pytest.raises(ConfigError, match="did not list its tools within 1 s"):
        await stage_of(environment={"tools": [{"mcp": ["sleep", "600"]}], "timeout_seconds": 1})


def test_the_extra_is_named_when_the_package_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ConfigError, match=r"rollout-service\[mcp\]"):
        import_mcp()
