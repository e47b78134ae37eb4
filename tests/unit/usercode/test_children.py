"""What users' code starts, forks and prints."""

import asyncio
import os
import socket
import subprocess
import sys

import psutil
import pytest

from rollout_service.usercode import lifeline
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool
from rollout_service.usercode.process import CallFailed
from tests.support.services import ROOT, eventually
from tests.unit.usercode.toy_jobs import AsyncJob, SyncJob


@pytest.fixture
async def pool_of(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    pools = []

    def pool_of(job, timeout=60, log=None):
        pools.append(ProcessPool(subject="the toy", job=job, arguments={}, size=1, timeout=timeout, log=log))
        return pools[-1]

    yield pool_of
    for pool in pools:
        pool.close()


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(pids):
    eventually(lambda: not any(map(is_alive, pids)), 30, every=0.01)


async def test_no_child_outlives_a_crash_a_timeout_or_the_pool(pool_of):
    pool = pool_of(AsyncJob, timeout=1)
    for ending in (b"os._exit(3)", b"time.sleep(600)", None):
        async with pool.pin(alone=False) as process:
            pids = await process.call(b"start_children()")
            assert list(map(is_alive, pids)) == [True] * 3
            if ending:
                with pytest.raises(CallFailed):
                    await process.call(ending)
            else:
                pool.close()
        assert_all_end(pids)


def test_no_child_outlives_an_owner_that_is_killed_with_its_own_children():
    program = """
import asyncio
from rollout_service.usercode.pool import ProcessPool
from tests.unit.usercode.toy_jobs import SyncJob
async def main():
    pool = ProcessPool(subject="the toy", job=SyncJob, arguments={}, size=1, timeout=600)
    print(*await pool.call(b"[os.getpid(), *start_children()]"), flush=True)
    await pool.call(b"time.sleep(600)")
asyncio.run(main())
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, env=environment, stdout=subprocess.PIPE) as owner:
        try:
            pids = list(map(int, owner.stdout.readline().split()))
            assert list(map(is_alive, pids)) == [True] * 4
            for child in psutil.Process(owner.pid).children():  # as Ray does when it ends an actor
                child.kill()
        finally:
            owner.kill()
    assert_all_end(pids)


def test_a_command_runs_until_its_lifeline_closes_whatever_the_default_timeout():
    socket.setdefaulttimeout(5)  # as a trainer or a tool may
    try:
        process = lifeline.spawn(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE)
    finally:
        socket.setdefaulttimeout(None)
    with process, process.lifeline:
        grandchild = int(process.stdout.readline())
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
    assert_all_end([process.pid, grandchild])
    assert lifeline.kill(process) == -9


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (b"os._exit(137)", "exited with code 137"),
        (b"os.kill(os.getpid(), 15)", "was killed by signal 15"),
        (b"os.kill(os.getppid(), 9) or time.sleep(600)", "was killed by signal 9"),
    ],
)
async def test_a_crash_is_reported_with_its_cause_also_if_the_keeper_is_killed(pool_of, ending, cause):
    with pytest.raises(CallFailed, match=cause):
        await pool_of(SyncJob).call(ending)


@pytest.mark.parametrize("job", [SyncJob, AsyncJob])
async def test_a_fork_ends_with_its_own_code_and_leaves_the_call_alone(pool_of, job):
    pool = pool_of(job)
    pid = await pool.call(b"os.getpid()")
    calls = {
        "code_of_fork(sys.exit)": 0,
        "code_of_fork(lambda: sys.exit(7))": 7,
        "code_of_fork(lambda: 1 / 0)": 1,
        "code_of_fork(lambda: None)": 0,
        "code_of_fork_in_a_task()": 7,
        "asyncio.to_thread(code_of_fork, lambda: sys.exit(7))": 7,
    }
    for call, code in calls.items():
        if job is AsyncJob or "to_thread" not in call:
            assert await pool.call(call.encode()) == code, call
    assert await pool.call(b"os.getpid()") == pid


async def test_what_is_printed_goes_to_a_bounded_log(pool_of, tmp_path, capfd):
    log = tmp_path / "logs/toy.log"
    pool = pool_of(SyncJob, log=OutputLog(log, 200_000))
    await pool.call(b"print('x' * 5_000_000, end='') or os.system('echo from a child >&2') or print('the end')")
    eventually(lambda: log.exists() and log.read_text().endswith("xfrom a child\nthe end\n"), 30)
    assert [file.stat().st_size <= 200_000 for file in log.parent.iterdir()] == [True, True]
    assert capfd.readouterr() == ("", "")


async def test_closing_answers_every_call_and_nothing_starts_after_it(pool_of, monkeypatch):
    running = pool_of(SyncJob)
    await running.start()
    starting = pool_of(AsyncJob)
    calls = [asyncio.ensure_future(pool.call(b"time.sleep(600)")) for pool in (running, starting) for _ in range(3)]
    await asyncio.sleep(0.05)
    running.close()
    starting.close()
    monkeypatch.delattr(subprocess, "Popen")
    calls.append(asyncio.ensure_future(running.call(b"7")))
    failures = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 30)
    assert list(map(str, failures)) == ["the toy was stopped"] * 7
    for alone in (False, True):
        with pytest.raises(CallFailed, match="the toy was stopped"):
            async with starting.pin(alone=alone):
                pass
