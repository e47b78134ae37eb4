"""A reward's requests: which go through a proxy, and how much of a reply is read."""

import contextlib
import gzip
import os

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from rollout_service.config.variables import exempt_loopback, proxy_for
from rollout_service.usercode.process import CallFailed

PROXY = "http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        for each in (name, name.upper()):
            monkeypatch.setenv(each, "")  # so that it is restored
            monkeypatch.delenv(each)
    return monkeypatch


@contextlib.asynccontextmanager
async def serving(handler):
    async with RawTestServer(handler) as server:
        yield f"127.0.0.1:{server.port}"


@pytest.mark.parametrize(
    ("host", "proxy"),
    [
        *[(host, PROXY) for host in ("judge.test", "notcorp.test", "192.0.2.200", "one.test:2")],
        *[(host, None) for host in ("a.corp.test", "corp.test:443", "192.0.2.7:80", "one.test:1")],
        *[(host, None) for host in ("localhost:1", "a.localhost", "127.0.0.2", "[::1]:80", "0.0.0.0")],
    ],
)
def test_which_hosts_go_through_the_proxy(variables, host, proxy):
    variables.setenv("HTTPS_PROXY", "127.0.0.1:9")
    variables.setenv("NO_PROXY", ".corp.test, 192.0.2.0/25,one.test:1")
    assert (proxy_for(f"https://{host}/v1"), proxy_for(f"http://{host}/v1")) == (proxy, None)


def test_other_programs_are_told_not_to_proxy_loopback(variables):
    exempt_loopback()
    assert "NO_PROXY" not in os.environ
    variables.setenv("HTTP_PROXY", PROXY)
    variables.setenv("NO_PROXY", "corp.test,localhost")
    exempt_loopback()
    assert os.environ["no_proxy"] == os.environ["NO_PROXY"] == "corp.test,localhost,127.0.0.1,::1"


async def test_a_reward_asks_through_the_proxy_unless_its_server_is_on_loopback(group_scorer_of, variables):
    seen = []

    async def proxy(request):
        seen.append((request.method, request.host, request.headers["Proxy-Authorization"]))
        return web.json_response(0.25, status=407 if request.method == "CONNECT" else 200)

    async def own(_):
        return web.json_response(0.5)

    async def reward_of(url):
        score = await group_scorer_of({"function": "remote", "args": {"url": url, "tries": 1}})
        return (await score(["a"]))[0].reward

    async with serving(proxy) as address, serving(own) as direct:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            variables.setenv(name, f"http://me:made-up@{address}")
        assert (await reward_of("http://judge.test/score"), await reward_of(f"http://{direct}")) == (0.25, 0.5)
        with pytest.raises(CallFailed, match="407") as raised:
            await reward_of("https://judge.test/score")
    assert "made-up" not in str(raised.value)
    login = "Basic bWU6bWFkZS11cA=="
    assert [(method, host.removesuffix(":443"), sent) for method, host, sent in seen] == [
        ("POST", "judge.test", login),
        ("CONNECT", "judge.test", login),
    ]


@pytest.mark.parametrize("compressed", [False, True])
async def test_a_reply_without_end_is_refused(group_scorer_of, compressed):
    async def answer(request):
        if compressed:
            return web.Response(body=gzip.compress(b" " * 2**25), headers={"Content-Encoding": "gzip"})
        response = web.StreamResponse()
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            while True:
                await response.write(b" " * 2**20)
        return response

    async with serving(answer) as address:
        score = await group_scorer_of({"function": "remote", "args": {"url": f"http://{address}"}})
        with pytest.raises(CallFailed, match="more than 4 MiB from its server"):
            await score(["a"])
