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
        self.rendezvous = Rendezvous(name=uuid.uuid4().hex, address=address, port=port, backend=backend)
        # With a socket of its own making, torch would listen on every address.
        self.store = dist.TCPStore(
            address, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )


class ProcessGroup:
    """Making one blocks until every rank has. Its failures are `WeightsRefused`."""

    def __init__(self, store: object, rendezvous: Rendezvous, *, rank: int, world_size: int) -> None:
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
        """An engine's side."""
        store = dist.TCPStore(rendezvous.address, rendezvous.port, world_size, is_master=False, timeout=TIMEOUT)
        return cls(store, rendezvous, rank=rank, world_size=world_size)

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        """From rank 0, into the other ranks' tensors."""
        with _as_refusal():
            for work in [self._group.broadcast([tensor]) for tensor in tensors]:
                work.wait()
            if self.backend == "nccl":
                torch.cuda.synchronize()

    def abort(self) -> None:
        """Closes the connections, so that the other ranks stop waiting."""
        self._group.abort()
        del self._group


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WeightsRefused(f"The tensors did not reach the engines. Send them again. {describe(error)}") from None
