"""The base class of environments and agents as players, with their workspaces, `verify` and retries."""

import abc
import tempfile
import time

from rollout_service.config.players import PlayerConfig
from rollout_service.config.schema import Config
from rollout_service.core.messages import EpisodeError
from rollout_service.episodes.sampler import Sampler
from rollout_service.episodes.transcript import Episode
from rollout_service.errors import InfrastructureError, encodable
from rollout_service.rewards.forms.form import scores_in
from rollout_service.sandbox.workspaces import OpenWorkspace, WorkspaceLost, Workspaces
from rollout_service.usercode.job import JobError
from rollout_service.usercode.shortages import MachineFailed, raise_any_shortage

VERIFY = "verify"  # the name of its score, and of its note
TRIES = 3  # of an episode whose workspace is deleted, or whose agent is killed from outside or by another episode


class AgentFailed(Exception):
    """An agent's episode gave no sample, through no fault of the policy. Its group fails."""


class EnvironmentFailed(Exception):
    """An environment's episode gave no sample, through no fault of the policy. Its group fails."""


class Player(abc.ABC):
    """A worker's side of one environment or agent of the config."""

    _failure: type[AgentFailed | EnvironmentFailed]

    def __init__(self, config: Config, entry: PlayerConfig) -> None:
        self._workspaces = Workspaces(config, entry)

    @abc.abstractmethod
    async def start(self) -> None:
        """Imports users' code and tries its sandbox. Raises `ConfigError`. It may be called again."""

    @abc.abstractmethod
    async def close(self, seconds: float) -> None:
        """Ends the processes and removes the workspaces. Environments' `close` methods get this long to finish."""

    async def play(self, sampler: Sampler) -> Episode:
        """Plays and verifies one episode, and begins again if its workspace is deleted.

        Raises `AgentFailed`, `EnvironmentFailed`, `MachineFailed` after a shortage, or what the engine raised.
        """
        for _ in range(TRIES):
            began = time.monotonic()
            try:
                episode = await self._play(sampler, await sampler.images.row_for_players())
            except WorkspaceLost:
                continue
            except (self._failure, InfrastructureError) as error:
                raise_any_shortage(began)
                raise self._failure(str(error)) from None
            if not self._workspaces.are_used:  # or `watching` has checked, and knows who filled the disk
                raise_any_shortage(began)
            return episode
        raise MachineFailed(
            f"its workspace in {tempfile.gettempdir()} was deleted {TRIES} times. Set TMPDIR to another"
        )

    @abc.abstractmethod
    async def _play(self, sampler: Sampler, row: bytes) -> Episode:
        """Plays and verifies one episode, and begins again if its process is lost."""

    async def _verify(self, episode: Episode, workspace: OpenWorkspace) -> None:
        """Runs `verify`, and adds its score and the end of its output. Raises `InfrastructureError`.

        The policy's code runs inside that command, so a hang or an unreadable score is the episode's error.
        """
        result = await self._workspaces.verify(workspace)
        error = None
        if result.timed_out:
            message = f"verify took more than its timeout_seconds, {self._workspaces.verify_seconds:g} s"
            error = EpisodeError("verify_timeout", message, result.note)
        else:
            try:
                episode.reward_sum.add(VERIFY, 1.0, scores_in(result.score))
            except JobError as cause:
                error = EpisodeError("unusable", encodable(f"verify {cause}"), result.note)
        if error:
            episode.reward_sum.add_missing(VERIFY, 1.0)
            episode.error = episode.error or error
        episode.reward_sum.notes[VERIFY] = encodable(result.note)
