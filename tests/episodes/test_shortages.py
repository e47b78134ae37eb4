"""A temporary folder that is cleaned or full, and a low limit on open files. None is held against the policy."""

import asyncio
import contextlib
import errno
import os
import resource
import shutil
import subprocess
import tempfile

import pytest

from rollout_service.episodes.agents.function import failure_of
from rollout_service.usercode import shortages
from rollout_service.usercode.shortages import MachineFailed
from tests.episodes.shells import COMMAND, FUNCTION, both_kinds

VERIFIED = {"verify": {"command": ["test", "-s", "done"]}}


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monitor = shortages.shortage_monitor()
    monkeypatch.setattr(monitor, "_folder", str(folder))
    return folder


@pytest.fixture
def small_disk(temporary):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", temporary]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield temporary
    subprocess.run(["umount", "--lazy", temporary], check=True)


def fill(folder):
    with contextlib.suppress(OSError):
        (folder / "another-program").write_bytes(bytes(2**23))


def at_turn(stage, number, action):
    start = len(stage.requests)
    stage.before_turn = lambda: action() if len(stage.requests) - start == number else None


@both_kinds
async def test_an_episode_begins_again_if_the_folder_is_cleaned(temporary, shell_of, kind):
    shell = await shell_of(kind | VERIFIED, rewards=[])
    for clean in (shutil.rmtree, lambda folder: [os.unlink(file) for file in folder.glob("*/*/canary")]):
        at_turn(shell, 2, lambda clean=clean: clean(temporary) and None)
        turns = len(shell.requests)
        assert await shell.says("echo 1 >done", "cat done") == ["", "1"]
        assert (shell.sample.reward, shell.episode.error, len(shell.requests) - turns > 3) == (1, None, True)


@both_kinds
@pytest.mark.parametrize("turn", [0, 1])
async def test_a_full_disk_fails_the_group_by_name_and_the_next_episode_runs(small_disk, shell_of, kind, turn):
    shell = await shell_of(kind | VERIFIED, rewards=[])
    at_turn(shell, 1, lambda: fill(small_disk)) if turn else fill(small_disk)
    with pytest.raises(MachineFailed, match=f"the disk of the temporary folder {small_disk} was full"):
        await shell.says("echo 1 >done")
    (small_disk / "another-program").unlink()
    shell.before_turn = lambda: None
    await shell.says("echo 1 >done")
    assert shell.sample.reward == 1


async def test_a_policy_that_fills_the_disk_or_only_says_so_is_scored(small_disk, shell_of):
    shell = await shell_of(COMMAND | VERIFIED, rewards=[])
    for line in ("echo No space left on device, Too many open files", "head -c 9000000 /dev/zero >big; echo 1 >done"):
        await shell.says(line)
        assert shell.sample.scores == {"verify": 0}


@pytest.fixture
def few_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (300, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


async def test_episodes_take_turns_under_a_low_limit(few_files, stage_of, caplog):
    stage = await stage_of(lambda *_: "done", agent=FUNCTION | {"sandbox": "none"})
    stage.before_turn = lambda: asyncio.sleep(0.2)
    samples = await asyncio.gather(*(stage.play() for _ in range(160)))
    assert [sample.notes for sample in samples] == [{}] * 160
    assert (stage.episodes.turns_at_once(512), stage.episodes.turns_at_once(8)) == (24, 8)
    assert "kept to 12 episodes at once. The limit is 300 open files" in caplog.text


def test_an_agent_that_runs_out_of_files_is_not_scored():
    wrapped = ConnectionError("Connection error.")
    wrapped.__cause__ = OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    assert (failure_of(wrapped).cause, "raise it with ulimit -n" in failure_of(wrapped).error) == (None, True)
    assert failure_of(ValueError("[Errno 24] Too many open files")).cause == "exception"
