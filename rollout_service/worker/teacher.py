"""One server of a teacher: its start, its timeout, and the scoring of a group on it."""

import asyncio
from dataclasses import replace

import numpy as np

from rollout_service import clock
from rollout_service.config.teachers import TeacherConfig
from rollout_service.engines.engine import EngineSpec, within
from rollout_service.engines.errors import EngineFault, EngineUnusable, Refusal
from rollout_service.engines.kinds import engine_class
from rollout_service.engines.tokens.engine import TokenEngine
from rollout_service.model.files import ModelFiles
from rollout_service.model.tokenizer import describe_difference, load_tokenizer, probes_of
from rollout_service.records import Floats, Group, Sample, TokenSequence
from rollout_service.wire import TeacherScores

_LOOKS_IN_A_TIMEOUT = 8
_TRIAL = np.zeros(1, np.int32)


class TeacherServer:
    """An engine that only scores tokens. `spec` is a policy's, with the teacher's address, keys, GPUs and files."""

    def __init__(self, entry: TeacherConfig, spec: EngineSpec, policy: ModelFiles) -> None:
        assert policy.folder
        self._entry = entry
        self._tokenizer_folder = policy.folder
        self._vision = policy.vision
        self._seconds = entry.timeout_seconds or spec.config.budget.stall_seconds / 2
        settings = entry.engine_beside(spec.config.engine)
        config = spec.config.model_copy(update={"model": entry.model or entry.name, "engine": settings})
        logs = spec.logs / f"teacher-{entry.name}"
        engine = engine_class(settings)(replace(spec, config=config, logs=logs, only_scores=True))
        assert isinstance(engine, TokenEngine)
        self._engine = engine
        self._vocabulary = spec.vocabulary
        self._requests = 0  # that are open
        self._answered_at = 0.0

    async def connect(self) -> None:
        """Starts or reaches the server, and tries it, so that no group is blamed if it can score nothing."""
        await self._engine.connect()
        if self._engine.started_on_other_weights:
            raise EngineUnusable(f"the files of {self._entry.model} have been changed since the run began")
        try:
            await within(self._seconds, "scoring two tokens", self._engine.score(_TRIAL, _TRIAL))
        except Refusal as refusal:
            raise EngineUnusable(f"it scores no tokens: {refusal}") from None
        if self._entry.urls:
            await within(self._seconds, "tokenizing", self._check_vocabulary())
        if not self._vocabulary:  # it has at least these
            self._vocabulary = len(await asyncio.to_thread(load_tokenizer, self._tokenizer_folder))

    async def watch(self) -> None:
        """Runs until the server has died, or has answered none of its requests for too long, and then raises."""
        watching = asyncio.create_task(self._engine.watch())
        try:
            while not self._requests or clock.now() - self._answered_at < self._seconds:
                if (await asyncio.wait([watching], timeout=self._seconds / _LOOKS_IN_A_TIMEOUT))[0]:
                    return watching.result()
        finally:
            watching.cancel()
        raise EngineFault(f"it has scored nothing for {self._seconds:g} s. If it is only slow, raise timeout_seconds")

    async def score(self, group: Group) -> list[TeacherScores]:
        """Returns the teacher's log-probs and the reverse KL of each sample. Raises `Refusal` for a bad group."""
        tasks = [asyncio.create_task(self._score(sample)) for sample in group.samples]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def explain(self, fault: EngineFault) -> str:
        """Returns why the server is down, for the log and `/health`."""
        return await self._engine.explain(fault)

    def stop(self) -> None:
        self._engine.stop()

    async def _score(self, sample: Sample) -> TeacherScores:
        columns = []
        gaps = []
        for sequence in sample.sequences:
            sampled = sequence.versions >= 0
            columns.append(np.where(sampled, await self._logprobs(sequence), np.float32(0)))
            gaps.append((sequence.logprobs - columns[-1])[sampled])
        return TeacherScores(columns, float(np.concatenate(gaps).mean()))

    async def _logprobs(self, sequence: TokenSequence) -> Floats:
        assert self._vocabulary
        largest = max(sequence.prompt_ids.max(), sequence.response_ids.max())
        if largest >= self._vocabulary:  # padding of the policy's embeddings. It would kill the server
            raise Refusal(f"the token id {largest} is outside its vocabulary of {self._vocabulary}")
        if not self._requests:
            self._answered_at = clock.now()
        self._requests += 1
        try:
            logprobs = await self._engine.score(
                sequence.prompt_ids, sequence.response_ids, images=sequence.images, vision=self._vision
            )
        finally:
            self._requests -= 1
        self._answered_at = clock.now()
        return logprobs

    async def _check_vocabulary(self) -> None:
        probes = await asyncio.to_thread(probes_of, self._tokenizer_folder)
        try:
            answers = await self._engine.backend.tokenize(list(probes))
        except Refusal as refusal:
            if self._entry.model:  # whose files have been compared
                return
            raise EngineUnusable(f"its vocabulary cannot be checked, so give its model too: {refusal}") from None
        for (text, number), ids in zip(probes.items(), answers, strict=False):
            if ids != [number]:
                raise EngineUnusable(describe_difference(text, number, ids))
