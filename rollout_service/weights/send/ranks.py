"""Sends an update from a sharded model. Rank 0 leads and sends, and the other ranks help it gather each tensor.

They agree through torch.distributed's store. In a collective, a rank that stays away or an update that waits in
line would end in a watchdog's abort, with no word of the cause.
"""

import datetime
import itertools
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from torch import distributed
from torch.distributed.tensor import DTensor

from rollout_service.errors import InvalidRequest, RolloutError, describe
from rollout_service.protocol import Problem
from rollout_service.weights.send.source import Named

dist: Any = distributed  # which classes it has depends on the build
ROLL_CALL = datetime.timedelta(seconds=60)  # the others have just left the same optimizer step
ORDER = datetime.timedelta(hours=2)  # rank 0 may be saving a checkpoint, or waiting for an evaluation
_GATHER = "gather"
_Order = str | int | Problem  # `_GATHER`, or the call's outcome
_EVERY_RANK = "With a sharded model, every rank calls update_weights or rewind, with the same arguments."

Reader = Callable[[], Iterator[Named]]  # each call is one pass over the whole tensors


def together(tensors: list[Named], version: int, send: Callable[[Reader], int]) -> int:
    """Runs `send` on rank 0 while the other ranks gather for it. Every rank calls this, and gets the same outcome."""
    store = dist.PrefixStore("rollout_service", dist.distributed_c10d._get_default_store())
    purpose = f"version {version} with {len(tensors)} tensors"
    if dist.get_rank():
        return _follow(store, tensors, purpose)
    leader = _Leader(store, tensors)
    try:
        leader.call_the_roll(purpose)
        lineage = send(leader.read)
    except Exception as error:
        known = error if isinstance(error, RolloutError) else RolloutError(f"Rank 0 failed: {describe(error)}")
        leader.tell(Problem.of(known))
        raise
    leader.tell(lineage)
    return lineage


class _Leader:
    def __init__(self, store: Any, tensors: list[Named]) -> None:
        self._store = store
        self._tensors = tensors
        self._mailboxes: list[str] = []  # of the other ranks, for this call alone
        self._numbers = itertools.count()
        self._pass: Iterator[Named] = iter(())

    def call_the_roll(self, purpose: str) -> None:
        keys = {rank: f"present/{rank}" for rank in range(1, dist.get_world_size())}
        absent = []
        if not _appear(self._store, list(keys.values()), ROLL_CALL):
            absent = [rank for rank, key in keys.items() if not self._store.check([key])]
        purposes = {purpose}
        for rank in keys.keys() - absent:
            mailbox, _, theirs = _take(self._store, keys[rank]).decode().partition(" ")
            self._mailboxes.append(mailbox)
            purposes.add(theirs)
        if absent:
            raise InvalidRequest(f"Rank {absent[0]} did not join within {ROLL_CALL.total_seconds():g} s. {_EVERY_RANK}")
        if len(purposes) > 1:
            raise InvalidRequest(f"The ranks send {' and '.join(sorted(purposes))}. {_EVERY_RANK}")

    def read(self) -> Iterator[Named]:
        self.tell(_GATHER)
        self._pass = _gathered(self._tensors)
        return self._pass

    def tell(self, order: _Order) -> None:
        for _ in self._pass:  # the others always gather to the end
            pass
        number = next(self._numbers)
        for mailbox in self._mailboxes:
            self._store.set(f"{mailbox}/{number}", msgspec.json.encode(order))


def _follow(store: Any, tensors: list[Named], purpose: str) -> int:
    mailbox = uuid.uuid4().hex
    present = f"present/{dist.get_rank()}"
    store.set(present, f"{mailbox} {purpose}")
    number = 0
    while _appear(store, [f"{mailbox}/{number}"], ORDER):
        order = msgspec.json.decode(_take(store, f"{mailbox}/{number}"), type=_Order)
        if isinstance(order, Problem):
            raise order.exception()
        if isinstance(order, int):
            return order
        for _ in _gathered(tensors):
            pass
        number += 1
    store.delete_key(present)
    raise InvalidRequest(f"Nothing came from rank 0. {_EVERY_RANK}")


def _gathered(tensors: list[Named]) -> Iterator[Named]:
    for name, tensor in tensors:
        if isinstance(tensor, DTensor):
            shard: Any = tensor.detach().to(tensor.device_mesh.device_type)  # it may have been offloaded to the CPU
            yield name, shard.full_tensor()
        else:
            yield name, tensor


def _appear(store: Any, keys: list[str], timeout: datetime.timedelta) -> bool:
    try:
        store.wait(keys, timeout)
    except RuntimeError:
        return False
    return True


def _take(store: Any, key: str) -> bytes:
    value = bytes(store.get(key))
    store.delete_key(key)
    return value
