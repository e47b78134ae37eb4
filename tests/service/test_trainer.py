"""One service with two engines, used as trainers use it. Each test starts from the step where the last one ended."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rollout_service
from rollout_service import BatchTimeout, ClientSuperseded, InvalidRequest, StepGone, WeightsRefused
from tests.support.broken import broken_checkpoint
from tests.support.fake_engine import FakeEngine, marked_checkpoint
from tests.support.services import Service, attached, eventually

START, TOKEN, ADMIN_KEY = 500, "trainer-secret", "engine-secret"


@pytest.fixture(scope="module")
def engines(tiny_model, tmp_path_factory):
    start = marked_checkpoint(tiny_model, tmp_path_factory.mktemp("start"), START)
    with FakeEngine(start, ADMIN_KEY) as first, FakeEngine(start, ADMIN_KEY) as second:
        yield first, second


@pytest.fixture(scope="module")
def service(cluster, engines, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    settings = {
        "engine": attached(*engines),
        "rows": 5000,
        "sampling": {"max_new_tokens": 60},
        "batch": {"groups": 6, "group_size": 2, "max_staleness": 2},
        "mask_truncated": True,
        "start_step": START,
        "evaluations": [{"path": str(folder / "train.jsonl"), "name": "held", "limit": 20, "samples": 4}],
    }
    keys = {"ROLLOUT_SERVICE_TOKEN": TOKEN, "SGLANG_ADMIN_API_KEY": ADMIN_KEY}
    with Service(folder, tiny_model, cluster | keys, **settings) as service:
        yield service


@pytest.fixture
def client(service):
    with service.connect(token=TOKEN) as client:
        yield client


@pytest.fixture
def weights(tiny_model, tmp_path):
    return lambda version: marked_checkpoint(tiny_model, tmp_path / str(version), version)


def ids_of(groups):
    return [(group.group_id, [sample.response_ids.tolist() for sample in group.samples]) for group in groups]


def check(batch):
    assert len(batch.groups) == 6
    for group in batch.groups:
        assert {sample.reward for sample in group.samples} == {0, 1}
        assert group.prompt_id == f"train:{group.metadata['row'] + 1}"
        for sample in group.samples:
            assert (sample.group_id, sample.reward) == (group.group_id, sample.response_ids[0] % 2)
            assert np.array_equal(sample.logprobs, -(sample.versions + 0.5))
            assert batch.step - 2 <= sample.versions.min() <= sample.versions.max() <= batch.step
            assert set(sample.loss_mask) == {sample.finish_reason == "stop"}
            assert (sample.advantage > 0) == (sample.reward == 1)


def test_training_with_prefetch_and_weights_every_other_step(client, weights):
    first, seen = client.status().next_step, []
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(client.batch, first)
        for step in range(first, first + 12):
            check(batch := upcoming.result())
            upcoming = pool.submit(client.batch, step + 1)
            seen += batch.groups
            if (step - first) % 2:
                client.update_weights(weights(step + 1), version=step + 1)
    assert len({group.prompt_id for group in seen}) == 72
    assert len({sample.seed for group in seen for sample in group.samples}) == 144


def test_a_batch_stays_until_it_is_acknowledged(client, weights):
    step = client.status().next_step
    assert ids_of(client.groups(step)) == ids_of(client.batch(step).groups) == ids_of(client.batch(step).groups)
    folder = weights(step + 1)
    client.update_weights(folder, version=step + 1)
    client.update_weights(folder, version=step + 1)
    with pytest.raises(StepGone):
        client.batch(step)


def test_waiting_on_the_trainer_is_named_and_survivable(client, service, weights):
    step = client.status().next_step
    with pytest.raises(BatchTimeout, match=f"newer weights.*needs version {step + 1}"):
        client.batch(step + 3, timeout=0.5)
    eventually(lambda: service.health()["activity"] == "waiting_for_trainer")
    assert service.health()["status"] == "ok"
    client.update_weights(weights(step + 1), version=step + 1)
    check(client.batch(step + 3))


def test_shards_are_disjoint_and_equal(client):
    step = client.status().next_step
    whole, shards = client.batch(step), [client.batch(step, rank=rank, world_size=4) for rank in range(4)]
    assert [len(shard.samples) for shard in shards] == [3] * 4
    assert sorted((s.seed, s.advantage) for shard in shards for s in shard.samples) == sorted(
        (s.seed, s.advantage) for s in whole.samples
    )
    assert {shard.loss_tokens for shard in shards} == {int(whole.to_torch()["loss_mask"].sum())}
    with pytest.raises(InvalidRequest, match="world_size 4 or 6"):
        client.batch(step + 100, rank=0, world_size=5)


def test_ranks_can_get_whole_groups_in_any_numbers(client):
    step = client.status().next_step
    groups = [(group.group_id, len(group.samples)) for group in client.batch(step).groups]
    shards = [client.batch(step, rank=rank, world_size=2, keep_groups=True) for rank in range(2)]
    assert sorted((group.group_id, len(group.samples)) for shard in shards for group in shard.groups) == sorted(groups)
    with pytest.raises(InvalidRequest, match=f"each of 12 ranks needs a group, and a batch has {len(groups)}"):
        client.batch(step + 100, rank=0, world_size=12, keep_groups=True)


def test_a_bad_folder_changes_nothing(client, tmp_path):
    before = client.status()
    client.batch(before.next_step)
    with pytest.raises(WeightsRefused, match="lacks"):
        client.update_weights(broken_checkpoint("partial", tmp_path), version=before.next_step + 1)
    assert (client.status().version, client.status().next_step) == (before.version, before.next_step)


def test_a_pause_takes_an_update(client, service, engines, weights):
    step = client.status().next_step
    client.batch(step)
    client.pause(release_memory=True)
    client.update_weights(weights(step + 1), version=step + 1)
    with pytest.raises(BatchTimeout, match=r"resume\(\)"):
        client.batch(step + 3, timeout=0.5)
    assert service.health()["activity"] == "paused"
    client.resume()
    check(client.batch(step + 3))


def test_evaluation(client, service):
    result = client.evaluate()
    assert (result.name, result.version, result.prompts) == ("held", client.status().version, 20)
    assert 0.2 < result.mean_reward == pytest.approx(result.pass_at_k[1])
    assert result.pass_at_k[4] > result.pass_at_k[2] > result.pass_at_k[1]
    assert service.metrics()["rollout_evaluation_reward", "held"] == result.mean_reward


def test_a_rewind_shuts_out_the_earlier_client(client, service, weights):
    step = client.status().next_step
    client.batch(step)
    client.update_weights(weights(step + 1), version=step + 1)
    with service.connect() as restarted:
        for _ in range(2):
            restarted.rewind(step, weights(step))
        check(batch := restarted.batch(step))
        assert {int(version) for sample in batch.samples for version in sample.versions} == {step}
    with pytest.raises(ClientSuperseded):
        client.ack(step)


async def test_the_async_client(service, weights):
    async with await rollout_service.connect_async(service.folder / "run") as client:
        step = (await client.status()).next_step
        ahead = asyncio.ensure_future(client.batch(step + 3))
        assert ids_of([group async for group in client.groups(step)]) == ids_of((await client.batch(step)).groups)
        await client.update_weights(weights(step + 1), version=step + 1)
        check(await ahead)


def test_the_metrics_agree_with_the_ledger(client, service):
    eventually(lambda: service.health()["activity"] == "waiting_for_trainer")
    groups, metrics = client.status().groups, service.metrics()
    assert groups.pop("issued") == sum(groups.values())
    rejected = sum(value for key, value in metrics.items() if key[:2] == ("rollout_groups_total", "rejected"))
    accepted = metrics["rollout_groups_total", "accepted", ""]
    assert rejected == groups["rejected"] > 0
    assert metrics["rollout_acceptance_rate",] == pytest.approx(accepted / (accepted + rejected))
    assert 0 < metrics["rollout_resubmission_budget_remaining",] <= 320


@pytest.mark.parametrize(
    ("route", "body", "expected"),
    [
        ("/v1/batch?step=-1", None, 400),
        ("/v1/batch?step=x", None, 400),
        ("/v1/batch?step=900&rank=2&world_size=2", None, 400),
        ("/v1/call", b"\xff{", 400),
        ("/v1/call", b"[" * 100_000, 400),
        ("/v1/call", b'{"call": "ack", "id": "a", "step": 1e99}', 400),
        ("/v1/call", b'{"call": "ack", "id": "b", "step": 9999}', 400),
        ("/v1/call", b'{"call": "set_weights", "id": "c", "version": 1}', 400),
        ("/v1/call", b'{"call": "set_weights", "id": "d", "version": 1, "path": "\\u0000"}', 422),
        ("/v1/call", b'{"call": "end_transfer", "id": "e", "transfer": "none"}', 422),
        ("/v1/call", b" " * (2**22 + 1), 413),
    ],
    ids=range(11),
)
def test_a_malformed_request_harms_nothing(service, route, body, expected):
    status, reply = service.request(route, body)
    assert (status, bool(json.loads(reply)["message"])) == (expected, True)
    assert service.health()["status"] == "ok"


def test_the_trainers_routes_need_the_token_and_no_secret_is_written(service):
    assert service.request("/v1/status", stranger=True)[0] == 401
    with pytest.raises(InvalidRequest, match="token"):
        service.connect(token="wrong")
    written = b"".join(path.read_bytes() for path in service.folder.rglob("*") if path.is_file())
    written += service.request("/health")[1] + service.request("/metrics")[1]
    assert b"Serving on" in written
    assert TOKEN.encode() not in written
    assert service.token.encode() not in written
    assert ADMIN_KEY.encode() not in written
