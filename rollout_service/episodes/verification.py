"""Adds the score of `verify` to an episode."""

from rollout_service.core.messages import EpisodeError
from rollout_service.episodes.transcript import Episode
from rollout_service.errors import encodable
from rollout_service.rewards.forms.form import scores_in
from rollout_service.sandbox.workspaces import OpenWorkspace, Workspaces
from rollout_service.usercode.job import JobError

VERIFY = "verify"  # the name of its score, and of its note


async def add_verification(episode: Episode, workspaces: Workspaces, workspace: OpenWorkspace) -> None:
    """Runs `verify`, and adds its score and the end of its output. Raises `InfrastructureError`.

    The policy's code runs inside that command, so a hang or an unreadable score is the episode's error.
    """
    result = await workspaces.verify(workspace)
    error = None
    if result.timed_out:
        message = f"verify took more than its timeout_seconds, {workspaces.verify_seconds:g} s"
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
