import asyncio
import contextlib

import pytest

from rollout_service.engines.http import LARGE_BODIES_AT_ONCE, LARGE_BODY_BYTES, HttpPool

WHOLE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 400 Bad\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nn\r\n1\r\no\r\n0\r\n\r\n"


@contextlib.asynccontextmanager
async def pool_for(*answers):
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
        with contextlib.closing(HttpPool(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")) as pool:
            yield lambda: pool.request("route", None, None), connections


async def test_answers_may_come_in_pieces_and_share_a_connection():
    async with pool_for(WHOLE, CHUNKED) as (get, connections):
        assert [await get(), await get(), len(connections)] == [(200, b"ok"), (400, b"no"), 1]


@pytest.mark.parametrize("answer", [WHOLE[:-1], b"SSH-2.0\r\n\r\n", b""])
async def test_half_an_answer_is_an_error(answer):
    async with pool_for(answer) as (get, _):
        with pytest.raises(ConnectionError):
            await get()


async def test_a_cancelled_request_leaves_no_answer_for_the_next():
    async with pool_for(None, WHOLE) as (get, connections):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(get(), 0.5)
        assert [await get(), len(connections)] == [(200, b"ok"), 2]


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
        with contextlib.closing(HttpPool(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")) as pool:
            answers = asyncio.gather(*(pool.request("", None, None) for _ in range(clients)), return_exceptions=True)
            await until_sent(LARGE_BODIES_AT_ONCE)
            sent[0].close()
            for finished in range(1, clients):
                await until_sent(min(LARGE_BODIES_AT_ONCE + finished, clients))
                sent[finished].write(b"!")
            lengths = [len(answer[1]) for answer in await answers if not isinstance(answer, ConnectionError)]
            assert not any(connection.reusable for connection in pool._idle)  # the server may be about to close them
    assert lengths == [size + 1] * (clients - 1)
