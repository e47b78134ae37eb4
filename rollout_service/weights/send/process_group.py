"""A torch.distributed group between a trainer (rank 0) and engines, apart from any group that either has."""

import contextlib
import datetime
import ipaddress
import os
import socket
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any, Literal

import torch
from torch import distributed

from rollout_service.errors import WeightsRefused, describe
from rollout_service.protocol import CUMEM, NcclSetup, Rendezvous
from rollout_service.weights.send.buckets import Bucket

dist: Any = distributed  # which classes it has depends on the build
TIMEOUT = datetime.timedelta(minutes=5)


class RendezvousHost:
    """The trainer's torch.distributed store, listening on the one address that engines are told."""

    def __init__(self, address: str, backend: Literal["nccl", "gloo"]) -> None:
        listener = socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0])
        address, port = listener.getsockname()[:2]
        self.rendezvous = Rendezvous(name=uuid.uuid4().hex, address=address, port=port, backend=backend)
        # With a socket of its own making, torch would listen on every address.
        self.store = dist.TCPStore(
            address, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )


class ProcessGroup:
    """The `Transport` by NCCL or gloo. The constructor waits for every rank. Failures are `WeightsRefused`."""

    def __init__(self, store: object, rendezvous: Rendezvous, *, rank: int, world_size: int) -> None:
        self.backend = rendezvous.backend
        # Engines make their side with torch's group helper, which looks for its peers under these prefixes.
        for prefix in (rendezvous.name, f"{rendezvous.name}/", "cuda/" if rendezvous.backend == "nccl" else "cpu/"):
            store = dist.PrefixStore(prefix, store)
        kind: Any = dist.ProcessGroupNCCL if rendezvous.backend == "nccl" else dist.ProcessGroupGloo
        options = kind.Options() if rendezvous.backend == "nccl" else kind._Options()
        options._timeout = TIMEOUT
        if rendezvous.backend == "gloo":
            own_address = rank == 0 or ipaddress.ip_address(rendezvous.address).is_loopback
            options._devices = [kind.create_device(rendezvous.address) if own_address else kind.create_default_device()]
        # By default, torch ends the whole process if a peer dies in a broadcast. It reads this as a group is made.
        with _as_refusal(), _variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"):
            self._group = kind(store, rank, world_size, options)

    @classmethod
    def join(cls, rendezvous: Rendezvous, rank: int, world_size: int) -> "ProcessGroup":
        """Makes an engine's side of the group."""
        store = dist.TCPStore(rendezvous.address, rendezvous.port, world_size, is_master=False, timeout=TIMEOUT)
        return cls(store, rendezvous, rank=rank, world_size=world_size)

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        """Copies rank 0's tensors into those of the other ranks, within `TIMEOUT`."""
        group = self._group
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                for work in [group.broadcast([tensor]) for tensor in tensors]:
                    work.wait(TIMEOUT)  # given no time, NCCL's returns at once, and never reports a failure
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        if tensors[0].is_cuda:
            torch.cuda.synchronize(tensors[0].device)  # the thread does not share this one's stream
        # NCCL connects its ranks in the first broadcast, and none of its timeouts covers that.
        threading.Thread(target=run, name="broadcast", daemon=True).start()
        seconds = TIMEOUT.total_seconds()
        with _as_refusal():
            if not wait([outcome], seconds).done:
                raise RuntimeError(f"A member of the group did not take part within {seconds:g} s.")
            outcome.result()

    def send(self, bucket: Bucket) -> None:
        self.broadcast([tensor for _, tensor in bucket])

    def abort(self) -> None:
        """Closes the connections, so that the other ranks stop waiting."""
        self._group.abort()
        del self._group


def nccl_setup(device: torch.device) -> NcclSetup:
    """Returns the trainer's NCCL setup, after turning cuMem off, as engines have it, if that is still possible."""
    # NCCL reads its settings once, at its first use.
    if not dist.is_initialized() or "nccl" not in dist.get_backend_config():
        os.environ.setdefault(CUMEM, "0")
    return NcclSetup(
        version=".".join(map(str, torch.cuda.nccl.version()[:3])),
        cumem=os.environ.get(CUMEM) != "0",
        gpus=[str(torch.cuda.get_device_properties(device).uuid)],
    )


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WeightsRefused(f"The tensors did not reach the engines. Send them again. {describe(error)}") from None
