"""The interface of a transport, which carries a trainer's tensors to the engines. `ProcessGroup` is one."""

from typing import Protocol

from rollout_service.weights.send.buckets import Bucket


class Transport(Protocol):
    """The trainer's end of a connection to all engines. It is kept between updates while the same engines are up."""

    def send(self, bucket: Bucket) -> None:
        """Delivers tensors whose names and shapes the service has just been told, or raises `WeightsRefused`."""

    def abort(self) -> None:
        """Closes the connection after a failure, so that no engine goes on waiting. Nothing is sent afterwards."""
