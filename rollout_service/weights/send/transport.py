"""The interface of a transport, which carries a trainer's tensors to the engines, and the lookup of one by its name.

"torch" is a torch.distributed group. Any other name is an engine kind with a communicator of its own, whose
`engines/KIND/transport.py` has a function `connect(setup: TransportSetup) -> Transport`. That module runs in the
trainer's process, so it may import only torch, the client's dependencies and the communicator's library.
"""

import importlib
import re
from dataclasses import dataclass
from importlib import resources
from typing import Any, Protocol

import torch

from rollout_service.errors import WeightsRefused, describe
from rollout_service.protocol import Call, TransferPlan
from rollout_service.weights.send.buckets import Bucket
from rollout_service.weights.send.process_group import ProcessGroup, RendezvousHost


class ServiceLink(Protocol):
    """The part of the client's HTTP link that sending weights needs."""

    local_address: str

    def call(self, call: Call, kind: Any = None) -> Any: ...
    def upload_adapter(self, data: bytes) -> str: ...


class Transport(Protocol):
    """The trainer's end of a connection to all engines. It is kept between updates while the same engines are up."""

    def send(self, bucket: Bucket) -> None:
        """Delivers tensors whose names and shapes the service has just been told, or raises `WeightsRefused`."""

    def abort(self) -> None:
        """Closes the connection after a failure, so that no engine goes on waiting. Nothing is sent afterwards."""


@dataclass(frozen=True, kw_only=True)
class TransportSetup:
    """The arguments for connecting a transport. Each kind of transport uses those that it needs."""

    plan: TransferPlan
    device: torch.device  # where the buckets are
    link: ServiceLink
    host: RendezvousHost  # the address that engines were told. It listens for as long as someone holds its store


def open_transport(setup: TransportSetup) -> Transport:
    """Connects the transport that the service's plan names, or raises `WeightsRefused`."""
    name = setup.plan.transport
    if name == "torch":
        return ProcessGroup(setup.host.store, setup.host.rendezvous, rank=0, world_size=setup.plan.world_size)
    # The name came over the network, so it may only choose among this package's own files.
    kinds = resources.files("rollout_service") / "engines"
    if not (re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name) and (kinds / name / "transport.py").is_file()):
        raise WeightsRefused(f"The engines take tensors by the transport {name!r}, which this client does not have.")
    try:
        transport: Transport = importlib.import_module(f"rollout_service.engines.{name}.transport").connect(setup)
    except ImportError as error:
        raise WeightsRefused(
            f"The transport {name!r} needs a package that the trainer lacks ({describe(error)}). "
            "Install it, or send the weights as a folder."
        ) from None
    return transport
