"""All of a run's rewards, weighed into one."""

from dataclasses import dataclass, field
from pathlib import Path

from rollout_service.config.schema import Config
from rollout_service.core.batching.missing_scores import never_answered
from rollout_service.core.messages import EpisodeError
from rollout_service.errors import encodable, shorten
from rollout_service.records import ERROR_NOTE
from rollout_service.rewards.calls import RewardCall
from rollout_service.rewards.forms.form import Scores
from rollout_service.rewards.running import RunningReward
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.process import CallFailed

ERROR_CHARACTERS = 4000  # of an error's message, and of the end of its trace. Both pass through the assembler


@dataclass(slots=True)
class RewardSum:
    """A sample's reward, and the unweighted scores and the notes by name."""

    reward: float = 0.0
    scores: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    missing: dict[str, float] = field(default_factory=dict)  # the weights of the scores that `add_missing` has added
    error: EpisodeError | None = None  # the first that `add_error` has added
    reward_failed: bool = False  # whether one of `config.rewards` has hung, crashed or raised on the sample
    unanswered: dict[str, str] = field(default_factory=dict)  # as in `Scored`

    def add_error(self, error: EpisodeError, label: str = "episode") -> None:
        """Notes what went wrong. The first error is the sample's, and a later one becomes the note `label.error`."""
        message = encodable(shorten(error.message, ERROR_CHARACTERS))
        name = f"{label}.{ERROR_NOTE}" if self.error else ERROR_NOTE
        if not self.error and ERROR_NOTE in self.notes:  # users' code has taken the name
            self.notes[f"reward.{ERROR_NOTE}"] = self.notes[ERROR_NOTE]
        self.notes[name] = f"{error.cause}: {message}"
        self.error = self.error or EpisodeError(error.cause, message, encodable(error.trace[-ERROR_CHARACTERS:]))

    def add_missing(self, label: str, weight: float, so_far: float = 0.0) -> None:
        """Stands in for a score that the sample never got. It falls to the group's lowest, if that is below 0."""
        self.add(label, weight, {"reward": so_far})
        self.missing[label] = weight

    def add(self, label: str, weight: float, named: Scores, reserved: frozenset[str] = frozenset()) -> None:
        """Adds one function's scores. A further name that is taken, or `reserved`, becomes `label.name`."""
        self.scores[label] = float(named.pop("reward"))
        self.reward += weight * self.scores[label]
        for name, value in named.items():
            if isinstance(value, str):
                self.notes[f"{label}.{name}" if name in self.notes else name] = value
            else:
                taken = name in self.scores or name in reserved
                self.scores[f"{label}.{name}" if taken else name] = value


class Scorer:
    """Scores samples with every reward that applies to them. Each reward has a pool of processes.

    What they print goes to `log`. The scorers that have one `run_dir` share each reward's `concurrency`.
    """

    def __init__(self, config: Config, log: OutputLog | None = None, run_dir: Path | None = None) -> None:
        self._rewards = [RunningReward(config, index, log=log, run_dir=run_dir) for index in range(len(config.rewards))]
        self._labels = frozenset(entry.label for entry in config.rewards)

    @property
    def searching(self) -> bool:
        """Whether a reward for whole groups is looking for the samples that it fails on, which takes some timeouts."""
        return any(reward.searches for reward in self._rewards)

    async def start(self) -> None:
        """Imports the functions. Raises `ConfigError` for one that cannot be used."""
        for reward in self._rewards:
            await reward.start()

    def wants_response(self, source: str) -> bool:
        """Whether any reward of this set reads an episode's whole response, which must be decoded for it."""
        return any(reward.entry.applies_to(source) and reward.traits.wants_response for reward in self._rewards)

    async def score(self, call: RewardCall, reward_sums: list[RewardSum], *, part_of_group: bool = False) -> None:
        """Adds to each sample's `RewardSum`. Raises `CallFailed` if their group fails.

        A reward that hangs or crashes on all of a group fails it. For a `part_of_group`, that is left to the core.
        """
        rewards = [reward for reward in self._rewards if reward.entry.applies_to(call.source)]
        for reward in rewards:
            entry = reward.entry
            for result, reward_sum in zip(await reward.ask(call), reward_sums, strict=True):
                if isinstance(result, EpisodeError):
                    reward_sum.add_missing(entry.label, entry.weight)
                    reward_sum.add_error(result, entry.label)
                    reward_sum.reward_failed = True
                    if reward.must_answer_once:
                        reward_sum.unanswered[entry.label] = result.message
                elif result:
                    reward_sum.add(entry.label, entry.weight, result, reserved=self._labels)
            if not part_of_group and (cause := never_answered(each.unanswered for each in reward_sums)):
                raise CallFailed(cause)
        for reward_sum in reward_sums:
            if reward_sum.error and len(reward_sum.scores) == len(reward_sum.missing):  # nothing has scored it
                for reward in rewards:
                    if reward.entry.label not in reward_sum.scores:
                        reward_sum.add_missing(reward.entry.label, reward.entry.weight)
            elif rewards and not reward_sum.scores:
                raise CallFailed("every reward returned None for one of its samples")

    def gather_for(self, seconds: float) -> None:
        """Sets how long a sample may wait for others to be scored with, over all the rewards in turn."""
        for reward in self._rewards:
            reward.pool.gather_seconds = seconds / len(self._rewards)

    def close(self) -> None:
        for reward in self._rewards:
            reward.pool.close()
