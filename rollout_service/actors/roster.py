"""Keeps the list of a run's engines in the run folder, once one has been added or drained.

It is a file of its own, since the GPUs are reserved before the journal is opened.
"""

import logging
from pathlib import Path

import msgspec
from msgspec import Struct

from rollout_service.config.engines.base import EngineConfig
from rollout_service.disk import replacing
from rollout_service.errors import StorageError, storage_errors

_log = logging.getLogger(__name__)


class Member(Struct, omit_defaults=True):
    """One engine in the roster. It stays there when it is drained, so that the engines keep their numbers."""

    url: str | None = None  # of the server, if it is attached
    call: str | None = None  # the id of the call that added it, so that a repeat adds no other
    drained: bool = False


class _Stored(Struct):
    configured: list[str | None]  # the config's engines at the time, to tell whether it has been edited since
    engines: list[Member]


class Roster:
    """The run's engines as they were left, unless `engine.replicas` or `engine.urls` has been edited since."""

    def __init__(self, run_dir: Path, config: EngineConfig) -> None:
        self._path = run_dir / "engines.json"
        self._configured: list[str | None] = [*config.urls] or [None] * config.replicas
        self.members = self._left_behind() or [Member(url) for url in self._configured]

    @property
    def in_use(self) -> list[int]:
        """The numbers of the engines that have not been drained."""
        return [index for index, member in enumerate(self.members) if not member.drained]

    def add(self, member: Member) -> None:
        """Adds an engine, and blocks until that is on disk."""
        self._store([*self.members, member])

    def drain(self, index: int) -> None:
        """Marks an engine as drained, and blocks until that is on disk."""
        members = self.members.copy()
        members[index] = msgspec.structs.replace(members[index], drained=True)
        self._store(members)

    def _store(self, members: list[Member]) -> None:
        with storage_errors(self._path), replacing(self._path) as draft:
            draft.write_bytes(msgspec.json.encode(_Stored(self._configured, members)))
        self.members = members

    def _left_behind(self) -> list[Member] | None:
        with storage_errors(self._path):
            if not self._path.exists():
                return None
            try:
                stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)
            except msgspec.DecodeError as error:
                raise StorageError(f"{self._path} is damaged ({error}). Delete it for the config's engines.") from None
            if stored.configured != self._configured:
                _log.warning("engine.replicas or engine.urls was edited, so the run has the config's engines again.")
            elif all(member.drained for member in stored.engines):
                _log.warning("Every engine had been drained, so the run has the config's engines again.")
            else:
                _log.warning("The run has its engines as they were left. For the config's, delete %s.", self._path)
                return stored.engines
            self._path.unlink()
            return None
