"""Plays the assembler and the queue's actor around a real journal and history, with made-up samples."""

import contextlib
import json
import math
import time

import numpy as np

from rollout_service import Evaluation, Sample, TokenSequence, wire
from rollout_service.config.schema import HistoryConfig
from rollout_service.core import ledger
from rollout_service.core.messages import Weights
from rollout_service.history.recorder import Recorder
from rollout_service.history.sample_table import SettledGroup
from rollout_service.history.writer import HeldOutGroup
from rollout_service.journal.follower import EndedEvaluation
from rollout_service.journal.store import Commit, Store


class Recording:
    """Leaving it stops the run in good order."""

    def __init__(self, run_dir, max_bytes=2**40, history=True, tokens=True):
        self.recorder = Recorder(run_dir, HistoryConfig(max_bytes=max_bytes, tokens=tokens)) if history else None
        self.store = Store(run_dir, {}, 0, self.recorder)
        self.commit([ledger.Started()])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.closing(self.store):
            if self.recorder:
                self.recorder.close()

    def written(self):
        self.recorder.barrier()()

    def commit(self, entries, groups=(), evaluations=()):
        change = Commit(entries, list(groups), time=time.time(), evaluations=list(evaluations))
        self.store.write(change)
        self.store.apply(change)

    def batch(self, *groups, seal=True):
        """Each group is the keywords of `group_of`, and perhaps `rejected_for` or `failed`."""
        entries, kept = [], []
        for group_id, fields in enumerate(groups, self.store.ledger.issued):
            fields = dict(fields)
            cause = fields.pop("failed", None)
            stored, summary = group_of(group_id, version=self.store.ledger.weights.version, **fields)
            entries.append(ledger.Issued(group_id, group_id, group_id + 1))
            if cause or stored.rejected_for:
                fate, reason = ("failed", "reward") if cause else ("rejected", stored.rejected_for)
                entries.append(ledger.Dropped(group_id, fate, reason, summary))
                if self.recorder:
                    self.recorder.tell(SettledGroup(stored, fate, reason, cause))
            else:
                entries += [ledger.Accepted(group_id, summary), ledger.Placed(group_id)]
                kept.append(stored)
        self.commit(entries + [ledger.Sealed(0, False)] * seal, kept)

    def update(self):
        state = self.store.ledger
        self.commit([ledger.Updated(Weights(state.filling, state.weights.lineage))])

    def rewind(self, step):
        self.commit([ledger.Rewound(Weights(step, self.store.ledger.weights.lineage + 1), "call")])

    def evaluate(self, name, *groups):
        weights = self.store.ledger.weights
        rewards = [reward for group in groups for reward in group["rewards"]]
        for row, fields in enumerate(groups):
            stored, _ = group_of(row, version=weights.version, prompt_id=f"{name}:{row + 1}", **fields)
            self.recorder.tell(
                HeldOutGroup(SettledGroup(stored, "evaluated"), weights, first=not row, last=row == len(groups) - 1)
            )
        result = Evaluation(name, weights.version, len(groups), 0, np.mean(rewards).item(), {1: 0.5})
        self.commit([], evaluations=[EndedEvaluation(result, weights.lineage, time.time())])


def group_of(
    group_id, *, version, rewards=(0.0, 1.0), prompt_id="train:1", prompt="q", rejected_for=None, tokens=3, **fields
):
    """Further fields are the samples', but for `metadata`. A function among them is given the sample's index."""
    row = {"prompt": prompt, "answer": "42", "metadata": fields.pop("metadata", {})}
    draw = np.random.default_rng(group_id)
    samples = []
    for index, reward in enumerate(rewards):
        sample = {
            "group_id": group_id,
            "prompt_ids": np.empty(0, np.int32),
            "response_ids": draw.integers(0, 150_000, tokens, np.int32),
            "logprobs": -draw.random(tokens, np.float32),
            "versions": np.full(tokens, version, np.int32),
            "loss_mask": np.ones(tokens, bool),
            "text": f"answer {group_id}.{index}",
            "finish_reason": "stop",
            "seed": index,
            "reward": reward,
            "scores": {} if math.isnan(reward) else {"math": reward},
        }
        sample |= {name: value(index) if callable(value) else value for name, value in fields.items()}
        arrays = {name: sample.pop(name) for name in TokenSequence.__struct_fields__ if name in sample}
        samples.append(Sample(sequences=[TokenSequence(**arrays)], **sample))
    source = prompt_id.partition(":")[0]
    stored = wire.StoredGroup(
        group_id=group_id,
        prompt_id=prompt_id,
        source=source,
        epoch=0,
        row=json.dumps(row).encode(),
        samples=list(map(wire.encode_sample, samples)),
        advantages=[0.0] * len(samples),
        rejected_for=rejected_for,
        prompt_ids=np.array([7, 8], np.int32),
    )
    summary = ledger.Summary(version, lengths=[tokens] * len(samples), prompt_id=prompt_id, source=source)
    if samples and not any(map(math.isnan, rewards)):
        summary.rejected_for, summary.rewards, summary.oldest_version = rejected_for, list(rewards), version
        summary.mean_reward = sum(rewards) / len(rewards)
        summary.scores = {name: (sum(s.scores[name] for s in samples), len(samples)) for name in samples[0].scores}
        summary.passes = {name: sum(s.scores[name] >= 1 for s in samples) for name in samples[0].scores}
        summary.turns, summary.sampled_tokens = len(samples), tokens * len(samples)
        summary.surprisal = -sum(float(sample.logprobs.sum()) for sample in samples)
    return stored, summary
