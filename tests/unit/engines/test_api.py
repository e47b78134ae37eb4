import asyncio
import contextlib

import pytest

from rollout_service.engines.api import LARGE_BODIES_AT_ONCE, LARGE_BODY_BYTES, Api, Keys
from rollout_service.engines.errors import EngineFault, Refusal

WHOLE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 400 Bad\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nn\r\n1\r\no\r\n0\r\n\r\n"


def api_of(server):
    return Api(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", Keys())


@contextlib.asynccontextmanager
async def api_for(*answers):
    """None is an answer that never comes. After the last, the server hangs up."""
    script, connections = list(answers), []

    async def serve(reader, writer):
        connections.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while script:
                await reader.readuntil(b"\r\n\r\n")
                for byte in script.pop(0) or b"":
                    writer.write(bytes([byte]))
                    await asyncio.sleep(0)

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        with contextlib.closing(api_of(server)) as api:
            yield lambda: api.request("route", b"", None), connections


async def test_answers_may_come_in_pieces_and_share_a_connection():
    async with api_for(WHOLE, CHUNKED) as (get, connections):
        assert await get() == b"ok"
        with pytest.raises(Refusal, match="answered 400: no"):
            await get()
        assert len(connections) == 1


@pytest.mark.parametrize("answer", [WHOLE[:-1], b"SSH-2.0\r\n\r\n", b""])
async def test_half_an_answer_is_an_error(answer):
    async with api_for(answer) as (get, _):
        with pytest.raises(EngineFault):
            await get()


async def test_a_cancelled_request_leaves_no_answer_for_the_next():
    async with api_for(None, WHOLE) as (get, connections):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(get(), 0.5)
        assert [await get(), len(connections)] == [b"ok", 2]


async def test_large_answers_wait_in_the_server_and_one_that_breaks_off_makes_room():
    size, clients, sent = 64 * LARGE_BODY_BYTES, 5, []  # far more than the kernel buffers

    async def serve(reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (size + 1) + bytes(size))
            await writer.drain()
            sent.append(writer)
            await reader.read()

    async def until_sent(count):
        while len(sent) < count:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.3)
        assert len(sent) == count

    async with await asyncio.start_server(serve, "127.0.0.1") as server, asyncio.timeout(60):
        with contextlib.closing(api_of(server)) as api:
            answers = asyncio.gather(*(api.request("", None, None) for _ in range(clients)), return_exceptions=True)
            await until_sent(LARGE_BODIES_AT_ONCE)
            sent[0].close()
            for finished in range(1, clients):
                await until_sent(min(LARGE_BODIES_AT_ONCE + finished, clients))
                sent[finished].write(b"!")
            lengths = [len(answer) for answer in await answers if not isinstance(answer, EngineFault)]
            assert not any(api._session.connector._conns.values())  # the server may be about to close them
    assert lengths == [size + 1] * (clients - 1)


async def test_a_request_that_is_open_when_the_client_is_closed_still_ends():
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        api.close()
        await asyncio.sleep(0.05)
        writer.write(WHOLE)
        await reader.read()
        hung_up.set()
        writer.close()

    hung_up = asyncio.Event()
    async with await asyncio.start_server(serve, "127.0.0.1") as server, asyncio.timeout(60):
        api = api_of(server)
        assert await api.request("abort", b"", None) == b"ok"
        await hung_up.wait()
