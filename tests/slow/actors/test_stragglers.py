"""Samples leave a slow or drained engine with their tokens. The fake's tokens follow from seed and position alone."""

import pytest

from tests.support.environments import three_turns
from tests.support.fake_engine import FakeEngine
from tests.support.services import attached, eventually

TOKENS = 200


def continued(fake):
    return [body for body in fake.requests if body["sampling_params"]["max_new_tokens"] < TOKENS]


def assert_kept(bodies, samples):
    """Each request that went on from another engine's tokens was sent the very ids that were delivered."""
    sequences = [[*sample.prompt_ids, *sample.response_ids] for sample in samples]
    assert bodies
    assert all(any(ids[: len(body["input_ids"])] == body["input_ids"] for ids in sequences) for body in bodies)


@pytest.fixture
def slow(tiny_model, fake):
    with FakeEngine(tiny_model, step_seconds=1) as slow:
        fake.model.stops = slow.model.stops = False
        slow.model.marker = 7  # which tells its tokens from the other's
        yield slow


@pytest.fixture
def settings(fake, slow):
    batch = {"max_staleness": 0, "groups": 2}
    return {"engine": attached(slow, fake), "filters": [], "sampling": {"max_new_tokens": TOKENS}, "batch": batch}


@pytest.mark.parametrize("episodes", [False, True])
def test_a_slow_engine_is_named_and_its_samples_go_on_elsewhere(service_of, settings, fake, slow, tmp_path, episodes):
    settings |= {"environment": three_turns(tmp_path)} if episodes else {}
    with service_of(**settings) as service, service.connect() as client:
        eventually(lambda: service.health()["engines"] == ["serving"] * 2 or slow.requests)
        if not (slow.requests and fake.requests):  # the engine that connected first took the whole batch
            slow.model.step_seconds = 0.002
            client.batch(0)
            slow.model.step_seconds = 1
            client.update_weights(service.settings["model"], version=1)
            slow.model.marker = 7
        samples = client.batch(client.status().version, timeout=100).samples
        health, metrics = service.health(), service.metrics()
    assert (health["status"], health["engines"]) == ("degraded", ["slow", "serving"])
    assert health["cause"].startswith("engine 0 is slow: it makes ")
    assert [metrics["rollout_engine_slow", engine] for engine in "01"] == [1, 0]
    assert {int(sample.loss_mask.sum()) for sample in samples} == {TOKENS * (3 if episodes else 1)}
    assert any({-7.5, -0.5} <= set(sample.logprobs.tolist()) for sample in samples)
    assert_kept(continued(fake), samples)


def test_a_drain_does_not_wait_for_long_samples(service_of, settings, fake, slow):
    with service_of(**settings | {"engine": attached(slow)}) as service, service.connect() as client:
        eventually(lambda: slow.generations and all(sequence.tokens for sequence in list(slow.generations.values())))
        assert service.command("add-engine", fake.url)[0] == 0
        assert "Engine 0 is drained" in service.command("drain-engine", 0)[1]
        samples = client.batch(0).samples
    assert [(sample.logprobs[0], sample.logprobs[-1], len(sample.text.split())) for sample in samples] == [
        (-7.5, -0.5, TOKENS)
    ] * 8
    assert_kept(continued(fake), samples)
