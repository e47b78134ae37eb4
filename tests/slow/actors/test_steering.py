import asyncio
import json
from collections import Counter

import pytest

import rollout_service
from rollout_service import InvalidRequest, PromptsExhausted, open_run
from rollout_service.client import steering
from rollout_service.client.link import Link
from rollout_service.protocol import AddEngine, AddRows
from tests.support.fake_engine import FakeEngine
from tests.support.services import eventually
from tests.support.words import CONTEXT

EASY = 60
HARD = 40


def rows_of(count, word):
    return [{"prompt": f"{word} w{row}", "answer": "w1"} for row in range(count)]


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def test_each_change_outlasts_a_kill_and_no_row_is_lost_or_repeated(service_of, fake, tiny_model, tmp_path):
    def train(steps=1000):
        """The groups of so many further batches, or of all that are left."""
        groups = []
        first = client.status().next_step
        try:
            for step in range(first, first + steps):
                groups += client.batch(step).groups
                client.ack(step)
        except PromptsExhausted:
            pass
        trained.extend(groups)
        return groups

    def kill_and_resume():
        service.process.kill()
        service.process.wait()
        service.start()
        eventually(lambda: service.health().get("activity") not in (None, "starting"))

    trained = []
    prompts = [
        {"path": str(tmp_path / "train.jsonl"), "name": "easy", "weight": 1},
        {"path": write(tmp_path / "hard.jsonl", rows_of(HARD, "w7")), "weight": 0, "template": "w9 {prompt}"},
    ]
    batch = {"max_staleness": None, "max_queued": 1, "group_size": 2}
    service = service_of(prompts=prompts, rows=EASY, batch=batch, filters=[], epochs=1, http={"linger_seconds": 60})
    with FakeEngine(tiny_model) as other, service, service.connect() as client:
        fake.model.stops = other.model.stops = False
        link = Link(service.url, None, reconnect_seconds=60)
        assert {group.source for group in train(2)} == {"easy"}

        assert service.command("steer", "--weight", "hard=3")[0] == 0
        kill_and_resume()
        train(1)  # it was made before the change
        assert Counter(group.source for group in train(4)) == pytest.approx({"easy": 4, "hard": 12}, abs=1)

        code, output = service.command("add-rows", write(tmp_path / "more.jsonl", rows_of(5, "w8")), "--set", "hard")
        assert (code, output) == (0, "Added 5 rows, hard:41 to hard:45.\n")
        content, _ = steering.upload_of(rows_of(3, "w6"))
        repeated = AddRows(id="rows", upload=link.upload_rows(content), name="easy")
        assert link.call(repeated, dict) == {"name": "easy", "first": 61, "rows": 3}
        kill_and_resume()
        assert link.call(repeated, dict) == {"name": "easy", "first": 61, "rows": 3}
        assert link.row("hard:45").prompt == "w9 w8 w4"
        with pytest.raises(InvalidRequest, match="row 2: there is no field 'prompt'"):
            client.add_rows([{"prompt": "w1"}, {"question": "w2"}], "easy")

        with pytest.raises(InvalidRequest, match=r"no prompt to use: easy:63.*exceed the context"):
            client.steer(max_new_tokens=CONTEXT)
        client.steer(max_new_tokens={"hard": 12})
        kill_and_resume()
        assert client.status().max_new_tokens == 12
        train(1)
        lengths = {(group.source, len(sample.response_ids)) for group in train(2) for sample in group.samples}
        assert lengths == {("easy", 8), ("hard", 12)}

        assert link.call(AddEngine(id="engine", url=other.url), int) == 1
        kill_and_resume()
        assert link.call(AddEngine(id="engine", url=other.url), int) == 1
        eventually(lambda: service.health()["engines"] == ["serving", "serving"])

        assert service.command("drain-engine", 0)[0] == 0
        kill_and_resume()
        assert service.health()["engines"] == ["drained", "serving"]
        sent = len(fake.requests)
        train()  # until the hard set is used up, which ends the run
        client.steer(weights={"hard": 0})
        train()
        assert asyncio.run(add_asynchronously(service.url)) == ["easy:64"]
        assert [group.prompt for group in train()] == ["w5 w0"]
        assert len(fake.requests) == sent

    ids = [f"easy:{row + 1}" for row in range(EASY + 4)] + [f"hard:{row + 1}" for row in range(HARD + 5)]
    assert Counter((group.epoch, group.prompt_id) for group in trained) == Counter((0, name) for name in ids)
    assert [path.name for path in (tmp_path / "run" / "rows").iterdir()] == ["added"]
    run = open_run(tmp_path / "run")
    assert sorted(run.prompts()["prompt_id"].to_pylist()) == sorted(ids)
    assert sorted(run.samples()["prompt_id"].to_pylist()) == sorted(ids * 2)
    changes = run.changes().to_pylist()
    assert [(row["number"], row["kind"], row["source"], row["value"]) for row in changes] == [
        (1, "weight", "easy", 1),
        (1, "weight", "hard", 3),
        (2, "add_rows", "hard", 5),
        (3, "add_rows", "easy", 3),
        (4, "max_new_tokens", "hard", 12),
        (5, "add_engine", None, 1),
        (6, "drain_engine", None, 0),
        (7, "weight", "easy", 1),
        (7, "weight", "hard", 0),
        (8, "add_rows", "easy", 1),
    ]
    last_step = run.steps().to_pylist()[-1]
    assert (changes[-1]["step"], changes[-1]["first_prompt_id"]) == (last_step["step"], "easy:64")
    assert changes[0]["time"] < changes[-1]["time"] <= last_step["time"]


async def add_asynchronously(url):
    async with await rollout_service.connect_async(url) as client:
        return await client.add_rows(rows_of(1, "w5"), "easy")
