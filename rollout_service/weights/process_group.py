"""A torch.distributed group between a trainer (rank 0) and engines, apart from any group that either has."""

import contextlib
import datetime
import ipaddress
import socket
import uuid
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import distributed

from rollout_service.errors import WeightsRefused, describe
from rollout_service.protocol import Rendezvous

dist: Any = distributed  # which classes it has depends on the build
TIMEOUT = datetime.timedelta(minutes=5)


class RendezvousHost:
    """The trainer's store, listening on the one address that engines are told."""

    def __init__(self, address: str, backend: Literal["nccl", "gloo"]) -> None:
        listener = socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0])
        address, port = listener.getsockname()[:2]
        self.rendezvous = Rendezvous(uuid.uuid4().hex, address, port, backend)
        self.store = dist.TCPStore(
            address, port, None, True, TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )


class ProcessGroup:
    def __init__(self, store: Any, rendezvous: Rendezvous, rank: int, world_size: int) -> None:
        self.name = rendezvous.name
        self.backend = rendezvous.backend
        # The keys under which SGLang's side of the group looks for its peers.
        for prefix in (rendezvous.name, f"{rendezvous.name}/", "cuda/" if rendezvous.backend == "nccl" else "cpu/"):
            store = dist.PrefixStore(prefix, store)
        kind: Any = dist.ProcessGroupNCCL if rendezvous.backend == "nccl" else dist.ProcessGroupGloo
        options = kind.Options() if rendezvous.backend == "nccl" else kind._Options()
        options._timeout = TIMEOUT
        if rendezvous.backend == "gloo":
            own_address = rank == 0 or ipaddress.ip_address(rendezvous.address).is_loopback
            options._devices = [kind.create_device(rendezvous.address) if own_address else kind.create_default_device()]
        with _as_refusal():
            self._group = kind(store, rank, world_size, options)

    @classmethod
    def join(cls, rendezvous: Rendezvous, rank: int, world_size: int) -> "ProcessGroup":
        return cls(
            dist.TCPStore(rendezvous.address, rendezvous.port, world_size, False, TIMEOUT), rendezvous, rank, world_size
        )

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        with _as_refusal():
            for work in [self._group.broadcast([tensor]) for tensor in tensors]:
                work.wait()
            if self.backend == "nccl":
                torch.cuda.synchronize()

    def abort(self) -> None:
        self._group.abort()
        del self._group


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WeightsRefused(f"The tensors did not reach the engines. Send them again. {describe(error)}") from None
