from tests.support.environments import three_turns
from tests.support.fake_engine import FakeEngine, marked_checkpoint
from tests.support.services import attached, eventually
from tests.support.words import WORDS


def test_a_slow_tool_holds_no_slot_and_its_episode_spans_an_update(service_of, fake, tiny_model, tmp_path):
    rows = ["w807", "w808", *(f"w{row}" for row in range(100))]
    batch = {"groups": 2, "group_size": 2, "max_staleness": 1}
    with FakeEngine(tiny_model) as other:
        settings = {"engine": attached(fake, other) | {"concurrency": 1}, "environment": three_turns(tmp_path)}
        service = service_of(rows=rows, rewards=[], filters=[], shuffle=False, batch=batch, **settings)
        with service, service.connect() as client:
            assert "w807" not in [group.prompt for group in client.batch(0).groups]
            eventually(
                lambda: sum(WORDS.index("w807") in r["input_ids"][:5] for r in fake.requests + other.requests) == 2
            )
            client.update_weights(marked_checkpoint(tiny_model, tmp_path / "1", 1), version=1)
            eventually(lambda: (fake.model.marker, other.model.marker) == (1, 1))
            (tmp_path / "go").touch()
            later = client.batch(1)
            assert client.status().groups["failed"] == 1
    [slow] = [group for group in later.groups if group.prompt == "w807"]
    assert later.stats["max_staleness"] == 1
    for sample in slow.samples:
        assert set(sample.versions.tolist()) == {0, -1, 1}
        assert sample.loss_mask.tolist() == (sample.versions >= 0).tolist()
        assert sample.logprobs.tolist() == [-(v + 0.5) if v >= 0 else 0 for v in sample.versions]
        whole = [*sample.prompt_ids, *sample.response_ids]
        later_turns = [
            sum(len(ids := r["input_ids"]) > len(sample.prompt_ids) and ids == whole[: len(ids)] for r in e.requests)
            for e in (fake, other)
        ]
        assert sorted(later_turns) == [0, 2]
