import errno
import fcntl
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rollout_service import ConfigError, StorageError
from rollout_service.core import ledger
from rollout_service.journal import store as store_module
from rollout_service.journal.lock import lock
from rollout_service.journal.log import Rewrite
from rollout_service.journal.pages import Pages
from rollout_service.journal.store import Commit, Store
from rollout_service.protocol import PageQuery
from rollout_service.wire import StoredGroup, encode_sample
from tests.support.samples import sample_with
from tests.support.trees import sequence_of

IDENTITY = {"model": "abc", "batch.group_size": 1, "batch.max_staleness": 1}


def add_batch(store, payload=b"tokens"):
    group = store.ledger.issued
    entries = [
        ledger.Issued(group, group, group + 1),
        ledger.Accepted(group, ledger.Summary(0, lengths=[1])),
        ledger.Placed(group),
        ledger.Sealed(0, False),
    ]
    sample = encode_sample(sample_with([sequence_of([1], [2])], tensors={"payload": np.frombuffer(payload, np.uint8)}))
    commit(store, entries, [StoredGroup(group, "p:1", "p", 0, b"{}", [sample], [0.0])])


def commit(store, entries, groups=()):
    change = Commit(entries, list(groups))
    store.write(change)
    store.apply(change)


def reopened(folder, identity=IDENTITY):
    store = Store(folder, identity, 0)
    store.close()
    return store


@pytest.fixture
def written(tmp_path):
    """A journal of two batches: its path, its content, and where the second batch's record starts."""
    store = Store(tmp_path, IDENTITY, 0)
    add_batch(store)
    boundary = (tmp_path / "journal").stat().st_size
    add_batch(store)
    store.close()
    return tmp_path / "journal", (tmp_path / "journal").read_bytes(), boundary


@pytest.mark.parametrize("padding", [b"", b"\0" * 40])
def test_a_torn_last_write_is_dropped(written, padding):
    path, content, boundary = written
    for length in range(boundary, len(content) - 16):
        path.write_bytes(content[:length] + padding[: len(content) - 16 - length])
        survives = path.read_bytes() == content[:-16]  # the lost bytes may have been zeros
        assert reopened(path.parent).ledger.filling == 1 + survives


def test_any_other_damage_is_an_error_and_is_left_as_it_is(written):
    path, content, _ = written
    for position in range(len(content) - 16):
        damaged = content[:position] + bytes([content[position] ^ 0x55]) + content[position + 1 :]
        path.write_bytes(damaged)
        with pytest.raises(StorageError, match="is damaged"):
            reopened(path.parent)
        assert path.read_bytes() == damaged


def test_a_journal_without_its_first_record_is_damaged(written):
    path, content, _ = written
    path.write_bytes(content[: content.index(b"\n") + 1])
    with pytest.raises(StorageError, match="is damaged at byte 26"):
        reopened(path.parent)


def test_a_newer_format_is_refused(written):
    path, content, _ = written
    path.write_bytes(content.replace(b"journal 2\n", b"journal 3\n"))
    with pytest.raises(StorageError, match="format 3, from a newer release"):
        reopened(path.parent)


def test_changes_are_refused_by_name(written):
    folder = written[0].parent
    with pytest.raises(ConfigError, match=r"model \(its content differs\), batch.group_size \(1 to 4\)"):
        reopened(folder, IDENTITY | {"model": "other", "batch.group_size": 4})
    with pytest.raises(ConfigError, match="max_staleness"):
        reopened(folder, IDENTITY | {"batch.max_staleness": 0})
    assert reopened(folder, IDENTITY | {"batch.max_staleness": 2}).ledger.filling == 2


def test_a_run_that_accepted_nothing_takes_any_change(tmp_path):
    reopened(tmp_path)
    assert reopened(tmp_path, IDENTITY | {"batch.group_size": 4}).ledger.issued == 0


@pytest.mark.parametrize("ready", [True, False], ids=["quick rewrite", "slow rewrite"])
def test_disk_use_is_bounded_and_compaction_loses_nothing(tmp_path, monkeypatch, ready):
    monkeypatch.setattr(Rewrite, "ready", ready)
    monkeypatch.setattr(store_module, "SLACK_BYTES", 10_000)
    monkeypatch.setattr(ledger, "REWINDABLE_GROUPS", 50)
    store = Store(tmp_path, IDENTITY, 0)
    for step in range(400):
        add_batch(store, b"x" * 1000)
        commit(store, [ledger.Acknowledged(step)])
        assert (tmp_path / "journal").stat().st_size < 30_000
    store.close()
    again = reopened(tmp_path)
    assert (again.ledger, again.groups) == (store.ledger, store.groups)
    assert (list(again.groups), again.ledger.earliest_rewind) == ([399], 349)


@pytest.mark.parametrize("crash", [False, True])
def test_commits_go_on_during_a_rewrite_and_none_is_lost(tmp_path, monkeypatch, crash):
    monkeypatch.setattr(store_module, "SLACK_BYTES", 10_000)
    store = Store(tmp_path, IDENTITY, 0)
    go_on = threading.Event()
    catch_up = Rewrite._catch_up
    monkeypatch.setattr(Rewrite, "_catch_up", lambda rewrite: go_on.wait() and catch_up(rewrite))
    while not (tmp_path / "journal.new").exists():
        add_batch(store, b"x" * 1000)
    for _ in range(5):
        add_batch(store)
    if crash:
        shutil.copytree(tmp_path, tmp_path / "crashed")
    go_on.set()
    while not crash and (tmp_path / "journal.new").exists():
        add_batch(store)
    store.close()
    again = reopened(tmp_path / "crashed" if crash else tmp_path)
    assert (again.ledger, again.groups) == (store.ledger, store.groups)


def test_a_full_disk_is_a_clear_error(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = Store(tmp_path, IDENTITY, 0)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="The disk is full"):
        add_batch(store)
    assert not store.groups


def test_a_second_holder_is_refused(tmp_path):
    with lock(tmp_path / "lock", 0), pytest.raises(StorageError, match="in use by another service"):
        lock(tmp_path / "lock", 0)


def test_the_lock_and_a_plain_flock_exclude_each_other(tmp_path):
    """A service of an earlier release takes a plain flock, and keeps the file open while it waits."""
    with (tmp_path / "lock").open("a") as file:
        with lock(tmp_path / "lock", 0), pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(StorageError, match="in use by another service"):
            lock(tmp_path / "lock", 0)


def test_another_thread_may_release_the_lock(tmp_path):
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(lock, tmp_path / "lock", 0).result()
        with pytest.raises(StorageError, match="in use by another service"):
            lock(tmp_path / "lock", 0)
        held.close()
        lock(tmp_path / "lock", 0).close()


def test_the_lock_of_a_killed_holder_is_free(tmp_path):
    code = (
        "import pathlib, sys; from rollout_service.journal.lock import lock;"
        "held = lock(pathlib.Path(sys.argv[1]), 0); print('held', flush=True); input()"
    )
    command = [sys.executable, "-c", code, tmp_path / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(StorageError, match="in use by another service"):
            lock(tmp_path / "lock", 0)
        holder.kill()
    lock(tmp_path / "lock", 0).close()


def test_a_file_system_without_flock_is_refused(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.raises(StorageError, match=r"Cannot use .*: Function not implemented"):
        lock(tmp_path / "lock", 0)


@pytest.mark.parametrize("harm", ["folder", "file", "replaced"])
def test_a_journal_that_is_no_longer_in_its_folder_is_noticed(tmp_path, harm):
    folder = tmp_path / "run"
    store = Store(folder, IDENTITY, 0)
    add_batch(store)
    store.check_in_place()
    if harm == "file":
        (folder / "journal").unlink()
    else:
        shutil.rmtree(folder)
    if harm == "replaced":
        reopened(folder)
    for action in (store.check_in_place, lambda: add_batch(store), lambda: Pages(store).page(PageQuery(0))):
        with pytest.raises(StorageError, match="was deleted, moved or replaced"):
            action()
    assert store.ledger.filling == 1
    store.close()
