"""The trainer's side of an update by torch.distributed."""

import contextlib
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from msgspec.structs import replace

from rollout_service.errors import InvalidRequest, RolloutError, describe
from rollout_service.protocol import Call, EndTransfer, SendTensors, SetWeights, TensorSpec, TransferPlan
from rollout_service.weights.process_group import ProcessGroup, RendezvousHost

BUCKET_BYTES = 256 * 2**20  # what an engine holds beside its weights
_Bucket = list[tuple[str, torch.Tensor]]


class TensorSender:
    """Keeps its process group from one update to the next."""

    def __init__(self, call: Callable[[Call, Any], Any]) -> None:
        """`call` makes a call to the service, and gives its answer as the type that it is told."""
        self._call = call
        self._group: ProcessGroup | None = None

    def send(self, call: SetWeights, tensors: Iterable[object], address: str) -> int:
        """Returns the lineage. `address` is where the engines can reach this process."""
        buckets = _buckets(tensors)
        first = next(buckets, None)
        if not first:
            raise InvalidRequest("There are no tensors to send. Was the iterator used up already?")
        backend: Literal["nccl", "gloo"] = "nccl" if first[0][1].is_cuda else "gloo"
        joined = self._group.name if self._group and self._group.backend == backend else None
        host = RendezvousHost(address, backend)
        plan = self._call(replace(call, rendezvous=host.rendezvous, joined=joined), TransferPlan | int)
        if isinstance(plan, int):  # a repeat of a rewind that has taken effect
            return plan
        try:
            if plan.group != joined:
                self._group = ProcessGroup(host.store, host.rendezvous, rank=0, world_size=plan.world_size)
            for bucket in itertools.chain([first], buckets):
                self._send_bucket(call.id, bucket)
            return int(self._call(EndTransfer(id=uuid.uuid4().hex, transfer=call.id), int))
        except BaseException as error:
            self._abandon(call.id, error)
            raise

    def _send_bucket(self, transfer: str, bucket: _Bucket) -> None:
        assert self._group
        specs = [TensorSpec(name, str(t.dtype).removeprefix("torch."), tuple(t.shape)) for name, t in bucket]
        self._call(SendTensors(id=uuid.uuid4().hex, transfer=transfer, tensors=specs), None)
        self._group.broadcast([tensor for _, tensor in bucket])

    def _abandon(self, transfer: str, error: BaseException) -> None:
        if self._group:
            self._group.abort()  # which frees any engine that waits in a broadcast
        self._group = None
        with contextlib.suppress(RolloutError):
            failure = f"the trainer broke off: {describe(error)}"
            self._call(EndTransfer(id=uuid.uuid4().hex, transfer=transfer, failure=failure), object)


def _buckets(tensors: Iterable[object]) -> Iterator[_Bucket]:
    bucket: _Bucket = []
    size = 0
    for item in tensors:
        if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], torch.Tensor)):
            raise InvalidRequest("Weights are a folder, or pairs of name and tensor such as model.named_parameters().")
        # A copy, since an iterator that gathers shards may reuse its buffer.
        bucket.append((str(item[0]), item[1].detach().clone(memory_format=torch.contiguous_format)))
        size += item[1].nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket = []
            size = 0
    if bucket:
        yield bucket
