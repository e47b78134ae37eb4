"""One run of a Qwen3-MoE model with routed experts and a teacher, each on a real SGLang, against transformers."""

import json
import re

import numpy as np
import pytest
import torch

import rollout_service
from rollout_service.config.teachers import TeacherConfig
from rollout_service.engines.errors import EngineUnusable
from rollout_service.model.files import inspect_model
from rollout_service.worker.teacher import TeacherServer
from tests.support import families, tiny
from tests.support.contract import PROMPT, engine_of, running
from tests.support.environments import three_turns
from tests.support.services import settings_in
from tests.support.words import WORDS

TOLERANCE = 1e-4
MOST_STEPS = 60


def sets_that_span(batches):
    """Those with a sample in which the weights changed in the middle of a turn."""
    return {
        batch.groups[0].source
        for batch in batches
        for sample in batch.samples
        if (np.diff(sample.versions)[sample.loss_mask[1:] & sample.loss_mask[:-1]] > 0).any()
    }


@pytest.fixture(scope="module")
def run(engine, cluster, checkpoints, tmp_path_factory):
    """Updates come while long samples are open. Gives the batches, and the model of each version."""
    folder = tmp_path_factory.mktemp("experts")
    start = families.published("qwen3_moe", folder / "start")
    (folder / "turns.jsonl").write_text("\n".join(json.dumps({"prompt": f"w{row} w2"}) for row in range(50)))
    settings = settings_in(
        folder,
        start,
        engine=engine | {"max_restarts": 0, "gpus_per_replica": 0},
        prompts=[
            {"path": str(folder / "train.jsonl"), "weight": 1},
            {"path": str(folder / "turns.jsonl"), "weight": 1, "sampling": {"max_new_tokens": 25, "temperature": 0.7}},
        ],
        environment=three_turns(folder, sets="turns"),
        sampling={"max_new_tokens": 100, "routed_experts": True},
        teachers=[{"name": "big", "model": str(checkpoints[1]), "dtype": "float32", "gpus_per_replica": 0}],
        batch={"groups": 1, "group_size": 2, "max_staleness": 3},
        filters=[],
    )
    models = [families.trained(start, 0)]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.items():
            patch.setenv(name, value)
        with rollout_service.launch(settings) as client:
            batches = []
            while len(batches) < MOST_STEPS and len(sets_that_span(batches)) < 2:
                batches.append(client.batch(len(batches)))
                models.append(families.trained(start, len(batches)))
                client.update_weights(models[-1], version=len(batches))
            yield batches, models, start


@torch.no_grad()
def routing_of(model, ids):
    logits = model(input_ids=ids[None], output_router_logits=True).router_logits
    return torch.stack(logits, 1).topk(2).indices.sort().values


def test_each_token_has_the_experts_of_the_weights_that_read_it(run):
    batches, models, _ = run
    assert sets_that_span(batches) == {"train", "turns"}
    for batch in batches:
        tensors = batch.to_torch()
        assert tensors["routed_experts"].dtype == torch.uint8
        for row, sample in enumerate(batch.samples):
            length = len(sample.prompt_ids) + len(sample.response_ids)
            assert sample.routed_experts.shape == (length - 1, 2, 2)
            ids, versions = tensors["input_ids"][row, :length], tensors["versions"][row, :length].numpy()
            # A token is read by the weights that make the next sampled one.
            sampled = np.flatnonzero(versions >= 0)
            read_by = versions[sampled[np.searchsorted(sampled, np.arange(length - 1), side="right")]]
            ours = tensors["routed_experts"][row, : length - 1].sort().values.long()
            for version in set(read_by.tolist()):
                own = torch.from_numpy(read_by == version)
                assert torch.equal(ours[own], routing_of(models[version], ids)[:-1][own])
                assert not torch.equal(ours, routing_of(models[version + 1], ids)[:-1])


def test_a_replay_of_the_routing_gives_the_sampled_log_probs_at_each_sets_temperature(run):
    batches, models, _ = run
    for batch in batches:
        [tensors] = batch.micro_batches(9999, share_prefixes=True)
        version = min(sample.versions[0] for sample in batch.samples)  # later ones read a cache of earlier weights
        logprobs = rollout_service.token_logprobs(models[version], tensors)
        assert (logprobs - tensors["logprobs"])[tensors["versions"] == version].abs().max() < TOLERANCE


def test_the_teachers_log_probs_are_at_temperature_1_and_the_policys_at_their_sets(run):
    batches, models, _ = run
    for batch in batches:
        tensors = batch.to_torch()
        temperature = {"train": 1.0, "turns": 0.7}[batch.groups[0].source]
        for row, sample in enumerate(batch.samples):
            mask = tensors["loss_mask"][row]
            expected = tiny.recomputed(1, sample.prompt_ids, sample.response_ids)[sample.loss_mask]
            assert tensors["big_logprobs"][row][mask].numpy() == pytest.approx(expected, abs=TOLERANCE)
            assert not tensors["big_logprobs"][row][~mask].any()
            assert tensors["temperatures"][row][mask].numpy() == pytest.approx(temperature)
            own = sample.versions == sample.versions[0]
            policy = families.logprobs_of(
                models[sample.versions[0]], sample.prompt_ids, sample.response_ids, temperature
            )
            assert sample.logprobs[own] == pytest.approx(policy[own], abs=TOLERANCE)


@pytest.fixture
def url(run):
    """That of the teacher's server."""
    log = (run[2].parent / "run/logs/teacher-big/engine-0.log").read_text()
    return "http://127.0.0.1:" + re.search(r"\Wport\W+(\d+)", log)[1]


async def test_the_last_token_of_the_vocabulary_is_scored_like_any_other(url, checkpoints, tmp_path):
    response = np.array([len(WORDS) - 1, 20, len(WORDS) - 1], np.int32)
    async with running(checkpoints[1], {"kind": "sglang", "urls": [url], "observe_only": True}, tmp_path) as rig:
        logprobs = await rig.engine.score(PROMPT, response)
    assert logprobs == pytest.approx(tiny.recomputed(1, PROMPT, response), abs=TOLERANCE)


async def test_an_attached_teachers_vocabulary_is_asked_of_its_server(run, url, tmp_path):
    async def attach(policy):
        spec = engine_of(policy, {"kind": "sglang", "urls": [url]}, tmp_path).spec
        server = TeacherServer(TeacherConfig(name="big", urls=[url]), spec, inspect_model(str(policy)))
        try:
            await server.connect()
        finally:
            server.stop()

    await attach(run[2])
    other = tiny.save_model(tmp_path / "other", 0)
    text = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(text.replace('"w7"', '"w_"').replace('"w8"', '"w7"').replace('"w_"', '"w8"'))
    with pytest.raises(EngineUnusable, match="another vocabulary than the policy: 'w8' is"):
        await attach(other)
