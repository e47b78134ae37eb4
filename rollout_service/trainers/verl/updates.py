"""Has verl's ranks send their weights, and sends them again when an engine's crash calls for it."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from rollout_service.errors import WeightsNeeded, WeightsRefused

T = TypeVar("T")
TRIES = 3  # of an update. It is refused if the engines die during it, and a lasting cause only repeats
_log = logging.getLogger(__name__)


class WeightUpdates:
    """The updates of one run. `ranks` gives verl's group of `SendingWorker`s, once that exists."""

    def __init__(self, url: str, ranks: Callable[[], Any]) -> None:
        self._url = url
        self._ranks = ranks
        self._on_cpu = False

    def begin(self, version: int, *, rewind: bool) -> None:
        """Sends the weights that verl starts from, and so finds out how they can travel.

        Without `rewind`, the service compares them with its model's.
        """
        try:
            self._send(version, rewind=rewind, first=True)
        except WeightsRefused as error:  # NCCL needs the same build of torch in both environments
            self._on_cpu = True
            self._send(version, rewind=rewind, first=True)
            _log.warning("Weights go to the engines as CPU tensors, which is slower than NCCL. The cause: %s", error)

    def send(self, version: int) -> None:
        for _ in range(TRIES - 1):
            try:
                return self._send(version)
            except WeightsRefused as error:
                _log.warning("The update is tried again: %s", error)
        return self._send(version)

    def with_weights(self, version: int, call: Callable[[], T]) -> T:
        """Makes a call to the service, and sends the weights again whenever a restart has left no engine with them."""
        while True:  # the service bounds its engines' restarts
            try:
                return call()
            except WeightsNeeded:
                self.send(version)

    def _send(self, version: int, *, rewind: bool = False, first: bool = False) -> None:
        problems = self._ranks().send_to_service(self._url, version, rewind=rewind, first=first, on_cpu=self._on_cpu)
        if problem := next(filter(None, problems), None):
            raise problem.exception()
