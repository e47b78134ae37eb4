"""The trainer's side of an update that is no folder: full weights go by torch.distributed, and an adapter by HTTP."""

import contextlib
import itertools
import json
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

import torch
from msgspec.structs import replace

from rollout_service.errors import RolloutError, describe
from rollout_service.protocol import Call, EndTransfer, GetLayout, SendTensors, SetWeights, TensorSpec, TransferPlan
from rollout_service.weights.format.conversion import Converter
from rollout_service.weights.format.layout import Layout
from rollout_service.weights.send import ranks
from rollout_service.weights.send.buckets import Bucket, Inspection, buckets_of
from rollout_service.weights.send.process_group import ProcessGroup, RendezvousHost, nccl_setup
from rollout_service.weights.send.source import Source, source_of

BUCKETS_AHEAD = 2  # it takes the second to learn that the first was not the last


@dataclass(frozen=True, kw_only=True)
class _Transfer:
    call: SetWeights
    device: torch.device  # of the buckets
    address: str


class ServiceLink(Protocol):
    local_address: str

    def call(self, call: Call, kind: Any = None) -> Any: ...
    def upload_adapter(self, data: bytes) -> str: ...


class TensorSender:
    """Keeps its process group, and what it knows of the model, from one update to the next."""

    def __init__(self, link: ServiceLink) -> None:
        self._link = link
        self._group: ProcessGroup | None = None
        self._model: tuple[Layout, Converter] | None = None

    def send(self, call: SetWeights, weights: object, address: str | None) -> int:
        """Returns the lineage. `address` is where the engines can reach this process."""
        source = source_of(weights)
        send = partial(self._send, call, source, address)
        if source.sharded:
            return ranks.together(list(source.tensors), call.version, send)
        return send(lambda: iter(source.tensors))

    def _send(self, call: SetWeights, source: Source, address: str | None, read: ranks.Reader) -> int:
        if source.adapter_config:
            return self._send_adapter(call, source.adapter_config, read)
        if not self._model:
            layout = self._link.call(GetLayout(id=uuid.uuid4().hex), Layout)
            self._model = layout, Converter(layout)
        layout, converter = self._model
        inspection = Inspection(layout)
        buckets = inspection.of(buckets_of(read(), layout, converter))
        # Reading ahead refuses what can be refused before any engine halts. A generator can be read only once.
        ahead = deque(itertools.islice(buckets, BUCKETS_AHEAD))
        device = ahead[0][0][1].device
        if isinstance(source.tensors, list) and not inspection.digest:
            ahead.clear()
            deque(buckets, maxlen=0)
            buckets = _later(lambda: buckets_of(read(), layout, converter))
        call = replace(call, digest=inspection.digest, partial=inspection.partial)
        transfer = _Transfer(call=call, device=device, address=address or self._link.local_address)
        return self._broadcast(transfer, itertools.chain(_emptied(ahead), buckets), inspection)

    def _send_adapter(self, call: SetWeights, config: dict[str, Any], read: ranks.Reader) -> int:
        from safetensors.torch import save  # which PEFT needs too

        tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in read()}
        settings = json.dumps(config, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
        upload = self._link.upload_adapter(save(tensors, {"config": settings}))
        return int(self._link.call(replace(call, upload=upload), int))

    def _broadcast(self, transfer: _Transfer, buckets: Iterator[Bucket], inspection: Inspection) -> int:
        on_a_gpu = transfer.device.type == "cuda"
        backend: Literal["nccl", "gloo"] = "nccl" if on_a_gpu else "gloo"
        joined = self._group.name if self._group and self._group.backend == backend else None
        host = RendezvousHost(transfer.address, backend)
        nccl = nccl_setup(transfer.device) if on_a_gpu else None
        call = replace(transfer.call, rendezvous=host.rendezvous, joined=joined, nccl=nccl)
        plan = self._link.call(call, TransferPlan | int)
        if isinstance(plan, int):  # the engines have these weights already
            return plan
        try:
            if plan.group != joined:
                self._group = ProcessGroup(host.store, host.rendezvous, rank=0, world_size=plan.world_size)
            for bucket in buckets:
                self._send_bucket(call.id, bucket)
            end = EndTransfer(id=uuid.uuid4().hex, transfer=call.id, digest=inspection.digest)
            return int(self._link.call(end, int))
        except BaseException as error:
            self._abandon(call.id, error)
            raise

    def _send_bucket(self, transfer: str, bucket: Bucket) -> None:
        assert self._group
        specs = [TensorSpec(name, str(t.dtype).removeprefix("torch."), tuple(t.shape)) for name, t in bucket]
        self._link.call(SendTensors(id=uuid.uuid4().hex, transfer=transfer, tensors=specs))
        self._group.broadcast([tensor for _, tensor in bucket])

    def _abandon(self, transfer: str, error: BaseException) -> None:
        if self._group:
            self._group.abort()  # which frees any engine that waits in a broadcast
        self._group = None
        with contextlib.suppress(RolloutError):
            failure = f"the trainer broke off: {describe(error)}"
            self._link.call(EndTransfer(id=uuid.uuid4().hex, transfer=transfer, failure=failure), object)


def _emptied(buckets: deque[Bucket]) -> Iterator[Bucket]:
    """Each bucket's memory is free once it has been sent."""
    while buckets:
        yield buckets.popleft()


def _later(begin: Callable[[], Iterable[Bucket]]) -> Iterator[Bucket]:
    """Other ranks begin to gather only once the engines are ready."""
    yield from begin()
