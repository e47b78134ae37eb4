"""How a client finds the token of its user's service. The sockets, the files and the guard are real."""

import asyncio
import contextlib
import io
import os
import socket
import subprocess
import sys

import pytest
from aiohttp import web

from rollout_service import InvalidRequest, ServiceUnavailable
from rollout_service.client import token_files
from rollout_service.client.address import link_to
from rollout_service.client.link import Link
from rollout_service.client.token_files import TokenFile, token_at
from rollout_service.protocol import TOKEN_VARIABLE, token_folder
from rollout_service.server.answers import guarded, json_answer
from rollout_service.server.credentials import Credentials
from tests.support.services import free_port

KILLED = """
import os, pathlib, socket, sys
from rollout_service.client import token_files
token_files.token_folder = lambda: pathlib.Path(sys.argv[1])
file = token_files.TokenFile(socket.create_server(("127.0.0.1", int(sys.argv[2]))), "stale")
file.write()
os._exit(0)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "token_folder", lambda: tmp_path / "tokens")
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    return tmp_path / "tokens"


@contextlib.asynccontextmanager
async def served(port, chosen=None, *, host="127.0.0.1", ours=True, listener=None):
    """Yields a service's credentials, and the tokens that it has been sent. One that is not `ours` leaves no file."""
    credentials, seen = Credentials(chosen), []

    async def answer(_):
        return json_answer("ok")

    async def handle(request):
        seen.append(request.headers.get("Authorization", "").removeprefix("Bearer "))
        return await guarded(answer, credentials)(request)

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    with listener or socket.create_server((host, port)) as sock, contextlib.ExitStack() as stack:
        if ours:
            stack.enter_context(credentials.published(sock))
        await web.SockSite(runner, sock).start()
        try:
            yield credentials, seen
        finally:
            await runner.cleanup()


def link_at(address, token=None):
    return Link(address, token, reconnect_seconds=60)


async def ask(link):
    return await asyncio.to_thread(link.get, "/v1/row", str)


async def test_each_name_of_a_service_finds_its_token_in_a_private_file(folder, tmp_path):
    port = free_port()
    (tmp_path / "address").write_text(f"http://127.0.0.1:{port}\n")
    async with served(port, "chosen-secret") as (credentials, seen):
        for address in (f"http://127.0.0.1:{port}", f"localhost:{port}", tmp_path):
            assert await ask(link_at(address)) == "ok"
        [file] = folder.iterdir()
        assert (folder.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)
        assert (set(seen), file.read_text()) == ({credentials.made}, f"{credentials.made}\n")
    assert not list(folder.iterdir())


def test_a_listener_on_all_addresses_is_found_from_its_own_machine_only():
    with socket.socket() as unbound:  # which is named 0.0.0.0, port 0
        file = TokenFile(unbound, "made")
    file.write()
    assert token_at(("127.0.1.1", 0), "127.0.0.1") == token_at(("192.0.2.7", 0), "192.0.2.7") == "made"
    assert token_at(("192.0.2.8", 0), "192.0.2.7") is token_at(("::1", 0), "::1") is None
    file.remove()


def test_no_variable_moves_the_folder(monkeypatch):
    before = token_folder()
    for name in ("HOME", "TMPDIR", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, "/nowhere")
    assert token_folder() == before


async def test_a_token_goes_only_to_the_listener_that_made_it():
    port, other_port = free_port(), free_port()
    async with (
        served(port) as (first, seen_by_first),
        served(other_port) as (second, seen_by_second),
        served(port, host="127.0.0.2", ours=False) as (_, seen_by_a_stranger),
    ):
        assert [await ask(link_at(f"127.0.0.1:{each}")) for each in (port, other_port)] == ["ok", "ok"]
        with pytest.raises(InvalidRequest, match=TOKEN_VARIABLE):
            await ask(link_at(f"127.0.0.2:{port}"))
    assert (seen_by_first, seen_by_second, seen_by_a_stranger) == ([first.made], [second.made], [""])


async def test_a_client_may_start_first_and_follows_a_restart():
    port, made = free_port(), set()
    link = link_at(f"127.0.0.1:{port}")
    for _ in range(2):
        answer = asyncio.ensure_future(ask(link))
        async with served(port) as (credentials, _):
            assert await answer == "ok"
        made.add(credentials.made)
    assert len(made) == 2


async def test_a_request_that_comes_before_the_file_is_made_again(monkeypatch):
    looked, loop = asyncio.Event(), asyncio.get_running_loop()

    def look(*where):
        found = token_at(*where)
        loop.call_soon_threadsafe(looked.set)
        return found

    monkeypatch.setattr("rollout_service.client.link.token_at", look)
    listener = socket.create_server(("127.0.0.1", port := free_port()))
    answer = asyncio.ensure_future(ask(link_at(f"127.0.0.1:{port}")))
    await looked.wait()
    async with served(port, listener=listener) as (credentials, seen):
        assert (await answer, seen) == ("ok", ["", credentials.made])


async def test_a_killed_services_file_is_not_used_and_is_cleared_away(folder, monkeypatch):
    port = free_port()
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", KILLED, folder, str(port)], check=True)
    [stale] = folder.iterdir()
    monkeypatch.setenv(TOKEN_VARIABLE, "for-a-tunnel")
    async with served(port, "for-a-tunnel", ours=False) as (_, seen):
        assert (await ask(link_at(f"127.0.0.1:{port}")), seen) == ("ok", ["for-a-tunnel"])
    async with served(free_port()):
        assert not stale.exists()


async def test_a_found_token_comes_after_a_given_one_and_before_the_environments(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "of-another-service")
    async with served(port := free_port()):
        assert await ask(link_at(f"127.0.0.1:{port}")) == "ok"
        with pytest.raises(InvalidRequest, match="token"):
            await ask(link_at(f"127.0.0.1:{port}", "wrong"))


async def test_a_deleted_file_comes_back(folder):
    async with served(port := free_port()):
        next(folder.iterdir()).unlink()
        folder.rmdir()
        assert await ask(link_at(f"127.0.0.1:{port}")) == "ok"


@pytest.mark.parametrize("flaw", ["open to others", "a link", "another user's", "a file"])
async def test_a_folder_that_is_not_private_gets_no_token_and_the_link_still_serves(folder, flaw, monkeypatch, caplog):
    real = folder.with_name("real")
    real.mkdir(mode=0o700)
    if flaw == "a link":
        folder.symlink_to(real)
    elif flaw == "a file":
        folder.touch(mode=0o600)
    else:
        real = real.rename(folder)
        if flaw == "open to others":
            folder.chmod(0o755)
        else:
            monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    async with served(port := free_port()) as (credentials, _):
        link = link_at(link_to(f"http://127.0.0.1:{port}", credentials.made))
        assert (await ask(link), link.url, list(real.iterdir())) == ("ok", f"http://127.0.0.1:{port}", [])
    assert TOKEN_VARIABLE in caplog.text


def test_no_error_quotes_a_links_token():
    with pytest.raises(ServiceUnavailable) as raised:
        Link(link_to(f"http://127.0.0.1:{free_port()}", "made-up"), None, reconnect_seconds=0).get("/v1/status", str)
    assert "made-up" not in str(raised.value)


@pytest.mark.parametrize(
    ("chosen", "terminal", "shown"), [(None, False, True), ("secret", True, True), ("secret", False, False)]
)
def test_the_printed_link_never_has_a_chosen_token(chosen, terminal, shown):
    credentials, stream = Credentials(chosen), io.StringIO()
    stream.isatty = lambda: terminal
    credentials.announce("http://127.0.0.1:1", stream)
    assert stream.getvalue() == f"Serving on http://127.0.0.1:1{f'/#token={credentials.made}' if shown else ''}\n"
