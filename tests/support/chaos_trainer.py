"""The trainer that the chaos test kills. Its record is its checkpoint, and the test's view from the outside."""

import hashlib
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import rollout_service
from tests.support.fake_engine import marked_checkpoint

MAX_STALENESS = 2


def read_record(folder):
    path = folder / "record.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def history(record):
    """The batches that the trainer's present weights were trained on."""
    trained = []
    for event in record:
        if event["did"] != "fetch":
            trained[event["step"] :] = [event["groups"]] * (event["did"] == "train")
    return trained


def main(folder, url, model, seed, world_size):
    def note(did, step, groups=None):
        with (folder / "record.jsonl").open("a") as file:
            file.write(json.dumps({"did": did, "step": step, "groups": groups, "ranks": world_size}) + "\n")

    def weights(version):
        """Named for the rewinds so far, so that tokens of an abandoned line of weights would show."""
        rewinds = sum(event["did"] == "rewind" for event in record)
        path = folder / f"weights-{rewinds}-{version}"
        if not path.exists():
            marked_checkpoint(model, folder / "draft", 10_000 * rewinds + version).rename(path)
        return path

    pick, record = random.Random(seed), read_record(folder)
    step = len(history(record))
    with rollout_service.connect(url, reconnect_seconds=300) as client:
        if record and (record[-1]["did"] == "rewind" or pick.random() < 0.4):
            step = max(step - pick.randrange(4), 0)
            note("rewind", step)
            record = read_record(folder)
            client.rewind(step, weights(step))
        elif step:
            client.update_weights(weights(step), version=step)
        line = 10_000 * sum(event["did"] == "rewind" for event in record)
        ranks = [rollout_service.connect(url, reconnect_seconds=300) for _ in range(world_size)]
        while True:
            try:
                shards = fetch_shards(ranks, step) if world_size > 1 else []
                batch = client.batch(step)
            except rollout_service.PromptsExhausted:
                return
            if shards:
                assert len({len(shard.samples) for shard in shards}) == 1, "uneven shards"
                assert sorted(each for shard in shards for each in contents(shard)) == sorted(contents(batch))
            for group in batch.groups:
                for sample in group.samples:
                    check(sample, group.source, step=step, line=line)
            groups = [
                [group.group_id, group.epoch, group.metadata["row"], digest(ids_of(group))] for group in batch.groups
            ]
            note("fetch", step, groups)
            time.sleep(pick.uniform(0, 0.2))
            note("train", step, groups)
            step += 1
            client.update_weights(weights(step), version=step)


def fetch_shards(ranks, step):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(lambda rank: ranks[rank].batch(step, rank=rank, world_size=len(ranks)), range(len(ranks))))


def contents(batch):
    for group in batch.groups:
        for sample in group.samples:
            yield (
                group.group_id,
                sample.seed,
                sample.advantage,
                digest([each.response_ids for each in sample.sequences]),
            )


def check(sample, source, *, step, line):
    turns = 0
    for sequence in sample.sequences:
        versions = sequence.versions[sequence.loss_mask]
        assert np.array_equal(sequence.logprobs[sequence.loss_mask], -(line + versions + 0.5)), "wrong weights"
        assert step - MAX_STALENESS <= versions.min() <= versions.max() <= step, "too stale"
        positions = len(sequence.prompt_ids) + np.arange(len(sequence.response_ids))
        taught = -(sequence.response_ids + positions / 2**12) * sequence.loss_mask
        assert np.array_equal(sequence.per_token["big_logprobs"], taught), "not the teacher's log-probs"
        turns += np.count_nonzero(np.diff([0, *sequence.loss_mask.astype(int)]) == 1)
    expected = (2, 2 - sample.seed % 2) if source == "agent" else (1, 1)  # with an even seed it rewrites its history
    assert (turns, len(sample.sequences)) == expected, "a turn was lost or repeated"


def ids_of(group):
    return [sequence.response_ids for sample in group.samples for sequence in sample.sequences]


def digest(ids):
    return hashlib.sha256(np.concatenate(ids).astype(np.int32).tobytes()).hexdigest()[:12]


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
