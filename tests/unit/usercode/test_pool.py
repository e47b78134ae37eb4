"""The pool itself, with real processes and toy jobs."""

import asyncio

import pytest

from rollout_service import ConfigError
from rollout_service.usercode.pool import ProcessPool
from rollout_service.usercode.process import CallFailed, Culprit, ProcessLost
from tests.support.services import ROOT
from tests.unit.usercode.toy_jobs import AsyncJob, SyncJob

PID = b"os.getpid()"
CRASH = b"os._exit(3)"


@pytest.fixture
async def pool_of(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # for the toy jobs, ahead of any installed package called tests
    pools = []

    async def pool_of(job, size=1, timeout=60, **arguments):
        pool = ProcessPool(subject="the toy", job=job, arguments=arguments, size=size, timeout=timeout)
        pools.append(pool)
        await pool.start()
        return pool

    yield pool_of
    for pool in pools:
        pool.close()


@pytest.mark.parametrize("job", [SyncJob, AsyncJob])
async def test_a_job_gets_its_arguments_and_each_call_its_row(pool_of, job):
    pool = await pool_of(job, on_load="{'colour': 'red'}")
    assert pool.traits == {"colour": "red"}
    rows = [b"one", b"one", b"two", b"one"]
    assert await asyncio.gather(*(pool.call(b"row", row) for row in rows)) == rows


@pytest.mark.parametrize(
    ("on_load", "message"),
    [("refuse()", "It will not do."), ("os._exit(3)", "While being imported, the toy crashed: exited with code 3.")],
)
async def test_a_job_that_cannot_be_loaded_is_a_config_error(pool_of, on_load, message):
    with pytest.raises(ConfigError) as raised:
        await pool_of(SyncJob, on_load=on_load)
    assert str(raised.value) == message


@pytest.mark.parametrize("job", [SyncJob, AsyncJob])
async def test_only_the_guilty_call_fails(pool_of, job):
    pool = await pool_of(job, timeout=0.5)
    payloads = [b"complain()", b"1 / 0", CRASH, b"time.sleep(600)", b"7"]
    *failures, innocent = await asyncio.gather(*map(pool.call, payloads), return_exceptions=True)
    assert innocent == 7
    assert {type(failure) for failure in failures} == {CallFailed}
    assert list(map(str, failures)) == [
        "the toy did it wrong",
        "the toy raised ZeroDivisionError: division by zero",
        "the toy crashed: exited with code 3",
        "the toy did not return within 0.5 s",
    ]


async def test_a_process_is_added_for_calls_that_wait_behind_a_slow_one(pool_of):
    pool = await pool_of(SyncJob, size=2)
    first_pid = await pool.call(PID)
    slow = asyncio.ensure_future(pool.call(b"time.sleep(600)"))
    pids = await asyncio.gather(*(pool.call(PID) for _ in range(5)))
    assert not slow.done()
    slow.cancel()
    assert len(set(pids)) == 1
    assert first_pid not in pids


async def test_pins_take_the_shared_processes_in_turn_and_keep_their_state(pool_of):
    pool = await pool_of(AsyncJob, size=2)
    async with pool.pin(alone=False) as first, pool.pin(alone=False) as second, pool.pin(alone=False) as third:
        await first.call(b"state.append(1)")
        assert [await pinned.call(b"state") for pinned in (first, second, third)] == [[1], [], [1]]


async def test_a_pin_that_is_alone_shares_its_process_with_nobody(pool_of):
    pool = await pool_of(AsyncJob)

    async def pid_of(alone):
        async with pool.pin(alone=alone) as pinned:
            return await pinned.call(PID)

    async with pool.pin(alone=True) as pinned:
        solitary_pid = await pinned.call(PID)
        next_alone = asyncio.ensure_future(pid_of(alone=True))
        assert await pid_of(alone=False) != solitary_pid
        done, _ = await asyncio.wait([next_alone], timeout=0.2)
        assert not done
    assert await next_alone == solitary_pid


async def test_a_pin_ends_with_its_process_and_tells_which_call_was_running(pool_of):
    pool = await pool_of(AsyncJob)
    async with pool.pin(alone=False) as guilty, pool.pin(alone=False) as idle:
        waiting = asyncio.ensure_future(idle.call(b"asyncio.sleep(600)"))
        await idle.call(b"7")
        await idle.call(b"7")
        with pytest.raises(Culprit, match="the toy crashed"):
            await guilty.call(CRASH)
        with pytest.raises(ProcessLost) as innocent:
            await waiting
        assert not isinstance(innocent.value, Culprit)
        async with pool.pin(alone=False) as fresh:
            assert await fresh.call(b"7") == 7
        with pytest.raises(ProcessLost, match="the toy's process was lost"):
            await idle.call(b"7")


async def test_settling_waits_for_calls_that_nobody_else_waits_for(pool_of, tmp_path):
    pool = await pool_of(AsyncJob)
    async with pool.pin(alone=False) as pinned:
        pinned.notify(f"time.sleep(0.2) or os.mkdir('{tmp_path}/done')".encode())
    await pool.settle(60)
    assert (tmp_path / "done").exists()
