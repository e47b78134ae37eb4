"""Sends weights from a trainer's memory: full weights by a transport, and an adapter by HTTP."""

import contextlib
import itertools
import json
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal

import torch
from msgspec.structs import replace

from rollout_service.errors import RolloutError, describe
from rollout_service.protocol import EndTransfer, GetLayout, SendTensors, SetWeights, TensorSpec, TransferPlan
from rollout_service.weights.format.conversion import Converter
from rollout_service.weights.format.layout import Layout
from rollout_service.weights.send import ranks
from rollout_service.weights.send.buckets import Bucket, Inspection, buckets_of
from rollout_service.weights.send.process_group import RendezvousHost, nccl_setup
from rollout_service.weights.send.source import Source, source_of
from rollout_service.weights.send.transport import ServiceLink, Transport, TransportSetup, open_transport

BUCKETS_AHEAD = 2  # reading two shows whether the first is the last, so an update of one bucket is checked whole first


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
        if isinstance(source.tensors, list) and not inspection.digest:
            ahead.clear()
            deque(buckets, maxlen=0)
            buckets = _later(lambda: buckets_of(read(), layout, converter))
        call = replace(call, digest=inspection.digest, partial=inspection.partial)
        buckets = itertools.chain(_emptied(ahead), buckets)
        return self._transfer(call, buckets, inspection, device=device, address=address or self._link.local_address)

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
                self._transport = open_transport(TransportSetup(plan=plan, device=device, link=self._link, host=host))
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


def _emptied(buckets: deque[Bucket]) -> Iterator[Bucket]:
    """Yields the buckets and drops each, so that its memory is free once it has been sent."""
    while buckets:
        yield buckets.popleft()


def _later(begin: Callable[[], Iterable[Bucket]]) -> Iterator[Bucket]:
    """Calls `begin` at the first read, so that other ranks start to gather only once the engines are ready."""
    yield from begin()
