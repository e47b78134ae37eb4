"""Sends weights from a trainer's memory: full weights by a transport, and an adapter by HTTP."""

import contextlib
import itertools
import json
import uuid
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, Protocol

import torch
from msgspec.structs import replace

from rollout_service.errors import RolloutError, describe
from rollout_service.protocol import Call, EndTransfer, GetLayout, SendTensors, SetWeights, TensorSpec, TransferPlan
from rollout_service.weights.format.conversion import Converter
from rollout_service.weights.format.layout import Layout
from rollout_service.weights.send import ranks
from rollout_service.weights.send.buckets import Bucket, Inspection, buckets_of, in_dtype
from rollout_service.weights.send.process_group import ProcessGroup, RendezvousHost, nccl_setup
from rollout_service.weights.send.source import Source, source_of
from rollout_service.weights.send.transport import Transport

BUCKETS_AHEAD = 2  # reading two shows whether the first is the last, so an update of one bucket is checked whole first


class ServiceLink(Protocol):
    """The part of the client's HTTP link that sending weights needs."""

    local_address: str

    def call(self, call: Call, kind: Any = None) -> Any: ...
    def upload_adapter(self, data: bytes) -> str: ...


class TensorSender:
    """Sends a trainer's tensors, and keeps its transport and the model's layout from one update to the next."""

    def __init__(self, link: ServiceLink) -> None:
        self._link = link
        self._transport: Transport | None = None
        self._joined: dict[str, str] = {}  # the name of the transport's group, under its backend
        self._model: tuple[Layout, Converter] | None = None

    def send(self, call: SetWeights, weights: object, address: str | None) -> int:
        """Sends one update, and returns the lineage. `address` is where the engines can reach this process."""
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
        reads_twice = isinstance(source.tensors, list) and not inspection.digest
        if reads_twice:
            ahead.clear()
            deque(buckets, maxlen=0)

        def to_send() -> Iterator[Bucket]:
            """Yields the buckets and keeps none. A second pass starts here, once the engines are ready for it."""
            while ahead:
                yield ahead.popleft()
            yield from buckets_of(read(), layout, converter) if reads_twice else buckets

        call = replace(call, digest=inspection.digest, partial=inspection.partial)
        narrow = (in_dtype(bucket, layout.dtype) for bucket in to_send())  # only now, so that digests are not changed
        return self._transfer(call, narrow, inspection, device=device, address=address or self._link.local_address)

    def _send_adapter(self, call: SetWeights, config: dict[str, Any], read: ranks.Reader) -> int:
        from safetensors.torch import save  # which PEFT needs too

        tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in read()}
        settings = json.dumps(config, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
        upload = self._link.upload_adapter(save(tensors, {"config": settings}))
        return int(self._link.call(replace(call, upload=upload), int))

    def _transfer(
        self, call: SetWeights, buckets: Iterator[Bucket], inspection: Inspection, *, device: torch.device, address: str
    ) -> int:
        backend: Literal["nccl", "gloo"] = "nccl" if device.type == "cuda" else "gloo"
        joined = self._joined.get(backend)
        host = RendezvousHost(address, backend)
        nccl = nccl_setup(device) if backend == "nccl" else None
        call = replace(call, rendezvous=host.rendezvous, joined=joined, nccl=nccl)
        plan = self._link.call(call, TransferPlan | int)
        if isinstance(plan, int):  # the engines have these weights already
            return plan
        try:
            if self._transport is None or plan.group != joined:
                self._transport = ProcessGroup(host.store, host.rendezvous, rank=0, world_size=plan.world_size)
                self._joined = {backend: plan.group}
            for bucket in buckets:
                specs = [TensorSpec(name, str(t.dtype).removeprefix("torch."), tuple(t.shape)) for name, t in bucket]
                self._link.call(SendTensors(id=uuid.uuid4().hex, transfer=call.id, tensors=specs))
                self._transport.send(bucket)
            end = EndTransfer(id=uuid.uuid4().hex, transfer=call.id, digest=inspection.digest)
            return int(self._link.call(end, int))
        except BaseException as error:
            self._abandon(call.id, error)
            raise

    def _abandon(self, transfer: str, error: BaseException) -> None:
        if self._transport is not None:
            self._transport.abort()
        self._transport = None
        self._joined = {}
        with contextlib.suppress(RolloutError):
            failure = f"the trainer broke off: {describe(error)}"
            self._link.call(EndTransfer(id=uuid.uuid4().hex, transfer=transfer, failure=failure), object)
