"""The trainer queue actor: holds samples until their group is settled, writes journal and history, serves batches."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable, Iterator

from msgspec import Raw, Struct
from msgspec.structs import replace

from rollout_service import wire
from rollout_service.actors.run_spec import RunSpec
from rollout_service.core.commands import Assemble, RecordEvaluation, RecordFailure, RecordHeldOut
from rollout_service.core.ledger import AnyEntry
from rollout_service.core.messages import Revision
from rollout_service.episodes.messages import Payload
from rollout_service.history.recorder import Recorder
from rollout_service.history.sample_table import SampleFate, SettledGroup
from rollout_service.history.writer import HeldOutGroup
from rollout_service.journal.follower import EndedEvaluation
from rollout_service.journal.pages import Pages
from rollout_service.journal.store import Commit, Store
from rollout_service.prompts.images import without_embedded_images
from rollout_service.prompts.table import Table
from rollout_service.protocol import PageQuery
from rollout_service.records import Ids
from rollout_service.wire import StoredGroup, TeacherScores


class Assembly(Struct, array_like=True):
    """The assembler's order to build a group from the samples and the row that the queue already has."""

    command: Assemble
    prompt_ids: Ids


class Changes(Struct):
    """The assembler's decisions since its last write. `failures` and `held_out` are for the history or an export."""

    entries: list[AnyEntry] = []
    assemblies: list[Assembly] = []
    failures: list[tuple[RecordFailure, Ids | None]] = []  # each with its prompt, if that can be rendered
    held_out: list[tuple[RecordHeldOut, Ids]] = []
    evaluations: list[RecordEvaluation] = []


class Queue:
    def __init__(self, spec: RunSpec, tables: dict[str | None, Table]) -> None:
        spec.enter_process()
        self._spec = spec
        self._tables = tables
        self._staged: dict[int, dict[int, Raw]] = {}  # by group and attempt
        self._staged_images: dict[int, dict[bytes, bytes]] = {}  # by group and key
        self._staged_held_out: dict[tuple[str, int], dict[int, Raw]] = {}  # by evaluation and row, and attempt
        self._asked_at: dict[int, float] = {}  # by step: when the trainer first asked for a batch that is not full
        self._changed = asyncio.Event()
        self._writing = asyncio.Lock()
        self._recorder: Recorder | None = None
        if spec.config.history:
            self._recorder = Recorder(spec.run_dir, spec.config.history)

    async def open(self) -> bytes:
        """Opens or resumes the journal, and returns the encoded ledger."""
        spec = self._spec
        self._store = await asyncio.to_thread(
            Store,
            spec.run_dir,
            spec.identity,
            spec.config.start_step,
            self._recorder,
            self._tables[None].sources,
        )
        temperature = spec.config.temperature or 1.0  # greedy tokens have the log-probs of 1
        self._pages = Pages(self._store, packs=spec.model.packs, shares=spec.model.shares, temperature=temperature)
        self._tables[None].follow(self._store.ledger)
        return wire.encode(self._store.ledger)

    async def close(self) -> None:
        """Stops all writes, and returns once the history is complete."""
        if self._recorder:
            await self._writing.acquire()  # for good: no batch may be made that the history would lack
            await asyncio.to_thread(self._recorder.close)

    async def ping(self) -> None:
        pass

    async def check_journal(self) -> None:
        """Raises `StorageError` if the journal is gone. A run that waits for its trainer would not notice."""
        self._store.check_in_place()

    async def store(self, payloads: bytes) -> None:
        """Stages a worker's samples. Those of a group that has been closed meanwhile are dropped."""
        for payload in wire.decode(payloads, list[Payload]):
            sample = payload.sample.copy()  # or one sample would keep its whole bundle in memory
            if payload.held_out:
                self._staged_held_out.setdefault(payload.held_out, {})[payload.attempt] = sample
            elif not self._is_closed(payload.group_id):
                self._staged.setdefault(payload.group_id, {})[payload.attempt] = sample
                if payload.images:
                    self._staged_images.setdefault(payload.group_id, {}).update(payload.images)

    async def group(self, assembly: bytes) -> bytes | None:
        """Returns a complete group, encoded, for users' code or a teacher, or None if it has been discarded."""
        wanted = wire.decode(assembly, Assembly)
        _, row = self._tables[None].visit_of(wanted.command.ticket)
        while row >= len(self._tables[None]):  # it has been added, and the commit that says so is still on its way
            await self._changed.wait()
        return wire.encode(self._assemble(wanted)) if wanted.command.group_id in self._staged else None

    async def add_teacher_scores(self, assembly: bytes, teacher: str, encoded: bytes) -> None:
        """Writes a `TeacherScores` into each of the group's samples, unless it has been discarded meanwhile."""
        command = wire.decode(assembly, Assembly).command
        [entry] = [entry for entry in self._spec.config.teachers if entry.name == teacher]
        if staged := self._staged.get(command.group_id):
            for attempt, scores in zip(command.attempts, wire.decode(encoded, list[TeacherScores]), strict=True):
                sample = wire.decode_sample(staged[attempt])
                for sequence, logprobs in zip(sample.sequences, scores.logprobs, strict=True):
                    sequence.per_token[entry.column] = logprobs
                sample.scores[entry.kl_score] = scores.kl
                staged[attempt] = wire.encode_sample(sample)

    async def commit(self, encoded: bytes) -> None:
        """Journals the assembler's encoded `Changes`, and then makes them visible to trainers."""
        async with self._writing:
            await self._commit(wire.decode(encoded, Changes))

    async def _commit(self, changes: Changes) -> None:
        self._tables[None].follow(self._store.ledger)
        journalled = [each for each in changes.assemblies if each.command.kept or self._spec.keep_rejected]
        groups = [self._assemble(assembly) for assembly in journalled]
        if self._spec.keep_failed:
            for failure, prompt_ids in changes.failures:
                groups.append(replace(self._failed(failure, prompt_ids), rejected_for=f"failed: {failure.cause}"))
        now = time.time()
        commit = Commit(
            entries=changes.entries,
            groups=groups,
            time=now,
            waits={step: time.monotonic() - asked_at for step, asked_at in self._asked_at.items()},
            evaluations=[EndedEvaluation(each.result, each.lineage, now) for each in changes.evaluations],
        )
        await asyncio.to_thread(self._write, commit)
        if self._recorder:
            for happening in self._for_the_history(changes):
                self._recorder.tell(happening)
        lineage = self._store.ledger.weights.lineage
        self._store.apply(commit)
        ledger = self._store.ledger
        self._tables[None].follow(ledger)
        for group_id in [group_id for group_id in self._staged if self._is_closed(group_id)]:
            del self._staged[group_id]
            self._staged_images.pop(group_id, None)
        for step in [step for step in self._asked_at if step < ledger.filling or lineage != ledger.weights.lineage]:
            del self._asked_at[step]
        self._changed.set()
        self._changed = asyncio.Event()

    async def page(self, query: PageQuery) -> bytes | None:
        """Returns an encoded `Page` of a batch, or None if there is none within `query.wait` seconds."""
        page = self._pages.page(query)
        if query.step == self._store.ledger.filling:
            self._asked_at.setdefault(query.step, time.monotonic())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(query.wait):
                while not page:
                    await self._changed.wait()
                    page = self._pages.page(query)
        return wire.encode(page) if page else None

    def _is_closed(self, group_id: int) -> bool:
        return group_id < self._store.ledger.issued and group_id not in self._store.ledger.open

    def _write(self, commit: Commit) -> None:
        if self._recorder:
            self._recorder.wait_for_room()
        self._store.write(commit)

    def _assemble(self, assembly: Assembly) -> StoredGroup:
        command = assembly.command
        samples = _revised(self._staged[command.group_id], command.attempts, command.revisions)
        group = self._group_of(None, command.group_id, command.ticket, samples, assembly.prompt_ids)
        return replace(group, advantages=command.advantages, rejected_for=command.rejected_for)

    def _failed(self, failure: RecordFailure, prompt_ids: Ids | None) -> StoredGroup:
        """Builds a failed group from the samples that it had finished."""
        staged = self._staged.get(failure.group_id, {})
        samples = _revised(staged, staged, failure.revisions)
        return self._group_of(None, failure.group_id, failure.ticket, samples, prompt_ids)

    def _for_the_history(self, changes: Changes) -> Iterator[SettledGroup | HeldOutGroup]:
        """Yields the rejected, failed and held-out groups. The history learns of the others from the journal."""
        for assembly in changes.assemblies:
            if not assembly.command.kept:
                yield SettledGroup(self._assemble(assembly), "rejected", assembly.command.rejected_for)
        for failure, prompt_ids in changes.failures:
            yield SettledGroup(self._failed(failure, prompt_ids), "failed", reason=failure.reason, cause=failure.cause)
        for held_out, prompt_ids in changes.held_out:
            samples = self._take_held_out(held_out)
            group = self._group_of(held_out.evaluation, held_out.row, held_out.row, samples, prompt_ids)
            fate: SampleFate = "failed" if held_out.cause else "evaluated"
            settled = SettledGroup(group, fate, reason=held_out.reason, cause=held_out.cause)
            yield HeldOutGroup(settled, held_out.weights, first=held_out.first, last=held_out.last)

    def _take_held_out(self, held_out: RecordHeldOut) -> list[Raw]:
        """Removes and returns the staged samples of one held-out group.

        Attempts are numbered in order, so lower ones are left from an abandoned round, and higher ones belong to the
        next.
        """
        key = (held_out.evaluation, held_out.row)
        staged = self._staged_held_out.pop(key, {})
        newest = max(held_out.attempts, default=-1)
        if later := {attempt: sample for attempt, sample in staged.items() if attempt > newest}:
            self._staged_held_out[key] = later
        return _revised(staged, [attempt for attempt in held_out.attempts if attempt in staged], held_out.revisions)

    def _group_of(
        self, evaluation: str | None, group_id: int, ticket: int, samples: list[Raw], prompt_ids: Ids | None
    ) -> StoredGroup:
        """Builds a stored group from its samples and its row. Its advantages are NaN."""
        prompts = self._tables[evaluation]
        epoch, row = prompts.visit_of(ticket)
        group = StoredGroup(
            group_id=group_id,
            prompt_id=prompts.name(row),
            source=prompts.source_of(row).label,
            epoch=epoch,
            row=prompts.row(row),
            samples=samples,
            advantages=[math.nan] * len(samples),
            prompt_ids=prompt_ids,
        )
        if vision := self._spec.model.vision:
            group.row = without_embedded_images(group.row, prompts.source_of(row))
            if not evaluation and group_id in self._staged_images:
                group.images = wire.images_for(samples, self._staged_images[group_id])
                group.vision = vision
        return group


def _revised(staged: dict[int, Raw], attempts: Iterable[int], revisions: dict[int, Revision]) -> list[Raw]:
    """Returns these attempts' samples with any revised rewards written in. The others are not decoded."""
    samples = []
    for attempt in attempts:
        encoded = staged[attempt]
        if revision := revisions.get(attempt):
            sample = wire.decode_sample(encoded)
            sample.reward = revision.reward
            sample.scores |= revision.scores
            sample.turn_advantages = revision.turn_advantages
            encoded = wire.encode_sample(sample)
        samples.append(encoded)
    return samples
