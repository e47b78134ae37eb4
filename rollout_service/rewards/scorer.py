"""A worker's scoring: it calls each reward's processes, and sums a sample's scores, each times its coefficient."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.core.messages import EpisodeError, ErrorCause, never_answered
from rollout_service.errors import encodable, shorten
from rollout_service.records import ERROR_NOTE
from rollout_service.rewards.calls import RewardCall, RewardSample, RewardTraits
from rollout_service.rewards.forms.form import Scores
from rollout_service.rewards.job import ASK_A_SERVER, reward_pool
from rollout_service.rewards.slots import Slots
from rollout_service.usercode.job import Misstep
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.process import CallFailed

Result = Scores | EpisodeError | None  # for one sample. None: the reward does not apply to it
_HANGS_AND_CRASHES: dict[Misstep | None, ErrorCause] = {"timeout": "reward_timeout", "crash": "crash"}
_ALL_MISSTEPS: dict[Misstep | None, ErrorCause] = {
    **_HANGS_AND_CRASHES,
    "exception": "exception",
    "unusable": "unusable",
}
ERROR_CHARACTERS = 4000  # of an error's message, and of the end of its trace. Both pass through the assembler


class RunningReward:
    """Calls `config.rewards[index]` in its processes, and decides which failures count against a sample.

    Any other failure fails the group. All instances with the same `run_dir` share the reward's `concurrency`.
    """

    def __init__(self, config: Config, index: int, *, log: OutputLog | None, run_dir: Path | None) -> None:
        self.entry = entry = config.rewards[index]
        self.pool = reward_pool(config, index, log)
        self.searches = 0  # how many searches for the samples that make it fail are under way
        # Whether hanging or crashing on all of a group fails it. In reasoning-gym, only an answer can cause that.
        self.must_answer_once = entry.on_error == "fail" and entry.function != "reasoning_gym"
        self._slot_folder = run_dir / "slots" / str(index) if run_dir else None
        self._slots: Slots | None = None  # if the reward has a limit
        self._sample_errors = _HANGS_AND_CRASHES
        if entry.on_error == "zero":
            self._sample_errors = _ALL_MISSTEPS
        elif entry.function in ASK_A_SERVER:  # the server is to blame
            self._sample_errors = {}

    @property
    def traits(self) -> RewardTraits:
        """The function's traits. They are read each time, since a restarted process imports it afresh."""
        return msgspec.convert(self.pool.traits, RewardTraits)

    async def start(self) -> None:
        """Imports the function. Raises `ConfigError` if it cannot be used."""
        await self.pool.start()
        if not self._slots and (limit := self.traits.concurrency):
            self._slots = Slots(limit, self._slot_folder)

    async def ask(self, call: RewardCall) -> list[Result]:
        """Returns a result for each sample. Raises `CallFailed` for a failure that fails the group."""
        traits = self.traits
        call = self._only_wanted(call, traits)
        if len(call.samples) == 1:
            return await self._ask_about(call.samples, call)
        if not traits.whole_group:
            answers = await asyncio.gather(*(self._ask_about([sample], call) for sample in call.samples))
            return [result for [result] in answers]
        results = await self._ask_about(call.samples, call)
        if not isinstance(results[0], EpisodeError):
            return results
        self.searches += 1
        try:
            return await self._ask_without_culprits(call)
        finally:
            self.searches -= 1

    async def _ask_without_culprits(self, call: RewardCall) -> list[Result]:
        """Retries a failed group: finds the samples that fail when scored alone, and scores the rest together."""
        errors = await asyncio.gather(*(self._error_alone(sample, call) for sample in call.samples))
        harmless = [sample for sample, error in zip(call.samples, errors, strict=True) if not error]
        results = iter(await self._ask_about(harmless, call) if harmless else [])
        return [error or next(results) for error in errors]

    async def _error_alone(self, sample: RewardSample, call: RewardCall) -> EpisodeError | None:
        try:
            [result] = await self._ask_about([sample], call)
        except CallFailed as failure:
            if not failure.misstep:
                raise
            return None  # the function may need more than one sample
        return result if isinstance(result, EpisodeError) else None

    async def _ask_about(self, samples: list[RewardSample], call: RewardCall) -> list[Result]:
        payload = wire.encode(replace(call, row=b"", samples=samples))  # the row travels beside it
        results: list[Result]
        try:
            if self._slots:
                results = await self._slots.run(lambda: self.pool.call(payload, call.row))
            else:
                results = await self.pool.call(payload, call.row)
        except CallFailed as failure:
            cause = self._sample_errors.get(failure.misstep)
            if not cause:
                raise
            results = [EpisodeError(cause, str(failure), failure.trace)] * len(samples)
        return results

    def _only_wanted(self, call: RewardCall, traits: RewardTraits) -> RewardCall:
        wants_messages = "messages" in traits.sample_fields or self.entry.prompt_as == "messages"
        return replace(
            call,
            row=call.row if traits.wants_row else b"",
            samples=[sample.with_only(traits.sample_fields) for sample in call.samples],
            rendered=call.rendered if self.entry.prompt_as == "rendered" else None,
            system_prompt=call.system_prompt if wants_messages else None,
        )


@dataclass(slots=True)
class RewardSum:
    """A sample's total reward, with each function's score before its coefficient, and the notes, by name."""

    reward: float = 0.0
    scores: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    missing: dict[str, float] = field(default_factory=dict)  # the coefficients of the scores from `add_missing`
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

    def add_missing(self, label: str, coefficient: float, so_far: float = 0.0) -> None:
        """Adds a placeholder for a score that the sample never got. It later falls to the group's lowest below 0."""
        self.add(label, coefficient, {"reward": so_far})
        self.missing[label] = coefficient

    def add(self, label: str, coefficient: float, named: Scores, reserved: frozenset[str] = frozenset()) -> None:
        """Adds one function's scores. A further name that is taken, or `reserved`, becomes `label.name`."""
        self.scores[label] = float(named.pop("reward"))
        self.reward += coefficient * self.scores[label]
        for name, value in named.items():
            if isinstance(value, str):
                self.notes[f"{label}.{name}" if name in self.notes else name] = value
            else:
                taken = name in self.scores or name in reserved
                self.scores[f"{label}.{name}" if taken else name] = value


class Scorer:
    """Scores samples with every reward that applies to them. Each reward has a pool of processes.

    What the rewards print goes to `log`. Scorers with the same `run_dir` share each reward's `concurrency`.
    """

    def __init__(self, config: Config, log: OutputLog | None = None, run_dir: Path | None = None) -> None:
        self._rewards = [RunningReward(config, index, log=log, run_dir=run_dir) for index in range(len(config.rewards))]
        self._labels = frozenset(entry.label for entry in config.rewards)

    @property
    def searching(self) -> bool:
        """Whether a whole-group reward is searching for the samples that it fails on, which can take some timeouts."""
        return any(reward.searches for reward in self._rewards)

    async def start(self) -> None:
        """Imports the functions. Raises `ConfigError` for one that cannot be used."""
        for reward in self._rewards:
            await reward.start()

    def wants_response(self, source: str) -> bool:
        """Whether any reward of this set reads an episode's whole response, which must be decoded for it."""
        return any(each.entry.applies_to(source) and "response" in each.traits.sample_fields for each in self._rewards)

    async def score(self, call: RewardCall, reward_sums: list[RewardSum], *, part_of_group: bool = False) -> None:
        """Adds each reward's scores to the samples' `RewardSum`s. Raises `CallFailed` if their group fails.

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
        """Sets how long a sample may wait to be batched with others for scoring, in total over all the rewards."""
        for reward in self._rewards:
            reward.pool.gather_seconds = seconds / len(self._rewards)

    def close(self) -> None:
        for reward in self._rewards:
            reward.pool.close()
