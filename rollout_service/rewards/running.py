"""One reward as a worker calls it, and which of its failures count against the sample instead of failing the group."""

import asyncio
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.core.messages import EpisodeError, ErrorCause
from rollout_service.rewards.calls import RewardCall, RewardSample, RewardTraits
from rollout_service.rewards.forms.form import Scores
from rollout_service.rewards.job import ASK_A_SERVER, reward_pool
from rollout_service.rewards.slots import Slots
from rollout_service.usercode.calls import Misstep
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.process import CallFailed

Result = Scores | EpisodeError | None  # for one sample. None: the reward does not apply to it
_HANGS_AND_CRASHES: dict[Misstep | None, ErrorCause] = {"timeout": "reward_timeout", "crash": "crash"}
_ALL_MISSTEPS: dict[Misstep | None, ErrorCause] = {
    **_HANGS_AND_CRASHES,
    "exception": "exception",
    "unusable": "unusable",
}


class RunningReward:
    """The processes of `config.rewards[index]`. Those with one `run_dir` share the reward's `concurrency`."""

    def __init__(self, config: Config, index: int, *, log: OutputLog | None, run_dir: Path | None) -> None:
        self.entry = entry = config.rewards[index]
        self.pool = reward_pool(config, index, log)
        self.searches = 0  # for the samples that it fails on, under way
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
        """Gives a result for each sample. Raises `CallFailed` for a failure that fails the group."""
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
        """Tries each sample alone, and then scores those that did no harm together, as they may be compared."""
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
        return replace(
            call,
            row=call.row if traits.wants_row else b"",
            samples=[_wanted_of_sample(sample, traits) for sample in call.samples],
            rendered=call.rendered if self.entry.prompt_as == "rendered" else None,
            system_prompt=call.system_prompt if traits.wants_messages or self.entry.prompt_as == "messages" else None,
        )


def _wanted_of_sample(sample: RewardSample, traits: RewardTraits) -> RewardSample:
    return replace(
        sample,
        prompt_ids=sample.prompt_ids if traits.wants_ids else None,
        response_ids=sample.response_ids if traits.wants_ids else None,
        tensors=sample.tensors if traits.wants_tensors else {},
        tagged=sample.tagged if traits.wants_tagged else None,
        messages=sample.messages if traits.wants_messages else None,
        replies=sample.replies if traits.wants_replies else None,
        response=sample.response if traits.wants_response else None,
    )
