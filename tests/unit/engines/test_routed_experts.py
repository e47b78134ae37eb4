import asyncio
import contextlib
import dataclasses
import itertools

import numpy as np
import pytest

from rollout_service.core.messages import Weights
from rollout_service.engines.errors import EngineFault, EngineUnusable
from rollout_service.engines.responses import Interrupted
from rollout_service.engines.tokens.routing import routing_in
from rollout_service.model.architecture import ExpertLayout, expert_layout
from rollout_service.records import TokenSequence
from tests.support.contract import PROMPT, Rig
from tests.support.fake_engine import marked_checkpoint
from tests.support.routing_engine import LAYOUT, RoutingEngine, expected_routing
from tests.support.words import WORDS


@pytest.fixture
def fake(tiny_model):
    with RoutingEngine(tiny_model) as fake:
        fake.model.stops = False
        yield fake


@pytest.fixture
def attach(fake, tiny_model, tmp_path):
    @contextlib.asynccontextmanager
    async def attach(**engine):
        rig = Rig(tiny_model, {"kind": "sglang", "urls": [fake.url]} | engine, tmp_path)
        rig.engine = type(rig.engine)(dataclasses.replace(rig.engine.spec, experts=LAYOUT))
        try:
            await rig.engine.connect()
            yield rig
        finally:
            rig.engine.stop()

    return attach


def check(response):
    fields = {name: getattr(response, name) for name in ("logprobs", "versions")}
    sequence = TokenSequence(prompt_ids=PROMPT, response_ids=response.ids, loss_mask=None, **fields)
    assert response.routed_experts.dtype == np.uint8
    assert response.routed_experts.tolist() == expected_routing(sequence).tolist()


async def has_tokens(fake, count=3):
    while not any(len(each.tokens) >= count for each in list(fake.generations.values())):
        await asyncio.sleep(0.002)


@pytest.mark.parametrize("cache", ["recompute", "keep"])
async def test_each_version_keeps_its_own_routing_across_updates(cache, attach, fake, tiny_model, tmp_path):
    async with attach(kv_cache_on_update=cache) as rig:
        sampling = asyncio.create_task(rig.sample(max_new_tokens=300, routed_experts=True))
        for version in (1, 2):
            await has_tokens(fake)
            await rig.load(marked_checkpoint(tiny_model, tmp_path / str(version), version))
        response = await sampling
    assert set(response.versions) == {0, 1, 2}
    check(response)


async def test_a_stop_string_across_an_interruption_cuts_the_routing_too(attach, fake):
    async with attach() as rig:
        request = rig.request(max_new_tokens=300, routed_experts=True)
        sampling = asyncio.create_task(rig.engine.sample(request))
        await has_tokens(fake)
        rig.engine.interrupt(request)
        with pytest.raises(Interrupted):
            await sampling
        made = request.made
        whole = await rig.sample(max_new_tokens=300)
        request.interrupted = False
        stop = " ".join(WORDS[token] for token in whole.ids[made - 1 : made + 1])
        request.sampling = request.sampling.model_copy(update={"stop": [stop]})
        response = await rig.engine.sample(request)
    assert len(response.ids) == made + 1
    check(response)


async def sampled_across_a_trainers_update(attach, fake):
    async with attach(observe_only=True) as rig:
        await rig.engine.load(Weights(0))
        sampling = asyncio.create_task(rig.sample(max_new_tokens=300, routed_experts=True))
        await has_tokens(fake)
        fake.model.marker, fake.label = 1, "1"
        await rig.engine.load(Weights(1, origin="label", fingerprint="1"))
        return await sampling


async def test_tokens_whose_routing_a_trainers_own_update_overwrote_are_made_again(attach, fake, caplog):
    response = await sampled_across_a_trainers_update(attach, fake)
    assert set(response.versions) == {1}
    check(response)
    assert "--pause-generation-mode abort" in caplog.text


@pytest.mark.parametrize(
    ("garble", "cause"),
    [
        (lambda routing: routing[1:], r"where int32 of the shape \(16, 2, 2\) are due"),
        (lambda routing: routing + 256, "not among the model's 256"),
        (lambda routing: routing - 1, "not among the model's 256"),
        (lambda routing: routing * 0, "expert 0 for every token.*moe_runner_backend triton"),
        (lambda routing: np.concatenate([routing[:-1], routing[-1:] * 0]), "the same expert twice"),
        (lambda routing: routing[..., [1, 1]], "the same expert twice"),
    ],
)
async def test_routing_that_cannot_be_the_models_is_the_engines_fault(garble, cause, attach, fake):
    fake.garble_routing = garble
    async with attach() as rig:
        with pytest.raises(EngineFault, match=cause):
            await rig.sample(routed_experts=True)


async def test_a_dense_layer_may_be_all_zeros(attach, fake):
    fake.garble_routing = lambda routing: routing * [[0], [1]]
    async with attach() as rig:
        routing = (await rig.sample(routed_experts=True)).routed_experts
    assert (routing[:, 0].tolist(), routing[:, 1, 1].tolist()) == ([[0, 0]] * 16, [128] * 16)


def test_a_repeat_is_found_between_any_two_of_a_tokens_experts():
    layout = ExpertLayout(layers=3, top_k=4, experts=300)
    right = np.argsort(np.random.default_rng(0).random((5, 3, 300)))[..., :4].astype("<i4")
    assert routing_in(right.tobytes(), 5, layout).tolist() == right.tolist()
    for one, other in itertools.combinations(range(4), 2):
        wrong = right.copy()
        wrong[3, 2, one] = wrong[3, 2, other]
        with pytest.raises(EngineFault, match="twice"):
            routing_in(wrong.tobytes(), 5, layout)


def test_with_one_expert_for_each_token_only_a_long_run_of_zeros_is_a_fault():
    layout = ExpertLayout(layers=2, top_k=1, experts=4)
    assert routing_in(bytes(8), 1, layout).tolist() == [[[0], [0]]]
    with pytest.raises(EngineFault, match="expert 0 for every token"):
        routing_in(bytes(8 * 200), 200, layout)


@pytest.mark.parametrize(("retractions", "requests"), [(1, 2), (None, 2), (0, 1)])
async def test_without_spans_a_request_that_may_have_been_retracted_is_made_again(retractions, requests, attach, fake):
    fake.hidden = ["weight_versions"]
    fake.garble = lambda reply: reply["meta_info"].update(total_retractions=retractions)
    response = await sampled_across_a_trainers_update(attach, fake)
    assert (len(fake.requests), set(response.versions)) == (requests, {requests - 1})


async def test_a_server_whose_kernel_records_no_routing_is_refused_by_name(attach, fake):
    fake.model.settings["moe_runner_backend"] = "flashinfer_trtllm"
    with pytest.raises(EngineUnusable, match="flashinfer_trtllm records no routing"):
        await attach().__aenter__()


async def test_a_server_without_the_flag_is_refused_by_name(attach, fake):
    del fake.model.settings["enable_return_routed_experts"]
    with pytest.raises(EngineUnusable, match="--enable-return-routed-experts"):
        await attach().__aenter__()


@pytest.mark.parametrize(
    ("config", "dtype"),
    [({"num_experts": 128}, np.uint8), ({"n_routed_experts": 256}, np.uint8), ({"num_local_experts": 257}, np.int16)],
)
def test_the_type_is_the_smallest_that_holds_each_expert(config, dtype):
    assert expert_layout(config | {"num_experts_per_tok": 8, "num_hidden_layers": 48}).dtype is dtype
    assert expert_layout({"num_hidden_layers": 48}) is None


@pytest.mark.parametrize(
    ("config", "routed"),
    [
        ({"model_type": "mixtral"}, [0, 1, 2, 3]),
        ({"model_type": "deepseek_v3", "first_k_dense_replace": 1}, [1, 2, 3]),
        ({"model_type": "deepseek_v2", "first_k_dense_replace": 1, "moe_layer_freq": 2}, [2]),
        ({"model_type": "deepseek_v3"}, [3]),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2, "mlp_only_layers": [3]}, [1]),
        (
            {"model_type": "glm4_moe_lite", "first_k_dense_replace": 0, "mlp_layer_types": ["dense", *["sparse"] * 3]},
            [1, 2, 3],
        ),
        ({"model_type": "of_next_year"}, []),
    ],
)
def test_a_layer_of_zeros_is_a_fault_unless_it_may_be_dense(config, routed):
    layout = expert_layout(config | {"num_hidden_layers": 4, "num_experts": 8, "num_experts_per_tok": 2})
    refused = []
    for layer in range(4):
        routing = np.tile(np.array([1, 2], "<i4"), (3, 4, 1))
        routing[:, layer] = 0
        try:
            routing_in(routing.tobytes(), 3, layout)
        except EngineFault as fault:
            refused.append(str(fault).partition(",")[0])
    assert refused == [f"it recorded no routing in layer {layer}" for layer in routed]
