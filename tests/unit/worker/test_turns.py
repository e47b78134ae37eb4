"""One sample's turns: what the assembler is told of them, and how they are recalled and relayed."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from rollout_service.core.messages import Generate, Generated, Recalled, Resumed
from rollout_service.engines.errors import EngineFault
from rollout_service.engines.responses import Interrupted
from rollout_service.worker.turns import SampleTurns


class HeldGate:
    """A gate whose turns last until the test ends or interrupts them."""

    def __init__(self):
        self.open = asyncio.Queue()
        self.leave = Mock()

    async def sample(self, _, request):
        request.ended = asyncio.get_running_loop().create_future()
        self.open.put_nowait(request.ended)
        return await request.ended

    sample_as_guest = sample

    def interrupt(self, _, request):
        request.ended.set_exception(Interrupted())


def response(tokens):
    return Mock(ids=[0] * tokens)


@pytest.fixture
def gate():
    return HeldGate()


@pytest.fixture
def events():
    return []


@pytest.fixture
def turns(gate, events):
    generate = Generate(group_id=3, row=0, evaluation=None, seeds={7: 1}, lineage=0, least_version=0)
    return SampleTurns(generate, 7, gate=gate, outbox=Mock(add=events.append))


def take(turns):
    return asyncio.create_task(turns.take(Mock(begun=None)))


async def test_parallel_turns_free_the_slot_together_and_the_next_turn_takes_it_again(turns, gate, events):
    for task, tokens in zip([take(turns), take(turns)], (2, 3), strict=True):
        assert events == []
        (await gate.open.get()).set_result(response(tokens))
        await task
    task = take(turns)
    (await gate.open.get()).set_result(response(1))
    await task
    assert events == [Generated(7, 5), Resumed(7), Generated(7, 1)]


async def test_a_recalled_turn_is_handed_back(turns, gate, events):
    task = take(turns)
    await gate.open.get()
    turns.interrupt()
    with pytest.raises(Interrupted):
        await task
    assert events == [Recalled(7, b"")]
    gate.leave.assert_called_once_with((3, 7))


async def test_a_relayed_turn_goes_on_at_its_host_and_comes_back_if_that_fails(turns, gate, events):
    host = Mock(take_turn=AsyncMock(side_effect=[response(4), EngineFault("down")]))
    task = take(turns)
    await gate.open.get()
    turns.relay(host)
    await task
    task = take(turns)
    (await gate.open.get()).set_result(response(1))
    await task
    assert (events, host.take_turn.await_count) == ([Generated(7, 4), Resumed(7), Generated(7, 1)], 2)
