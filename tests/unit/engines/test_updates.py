"""What a worker asks of SGLang in updates, under settings that the real server has only on GPUs or in old releases."""

import asyncio
import contextlib
import json

import pytest
from msgspec.structs import replace

from rollout_service.core.messages import Adapter, TransferRole, Weights
from rollout_service.engines.errors import EngineFault, EngineUnusable, Refusal
from rollout_service.engines.sglang.backend import SglangBackend
from rollout_service.engines.tokens.adapters import MAX_IN_USE
from rollout_service.protocol import TensorSpec
from rollout_service.weights.format.checkpoints import fingerprint
from tests.support.contract import running
from tests.support.fake_engine import FakeEngine, marked_checkpoint

EAGLE = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": "draft", "device": "cuda"}
MTP = EAGLE | {"speculative_draft_model_path": None}


@pytest.fixture
def fake(tiny_model):
    with FakeEngine(tiny_model) as fake:
        fake.model.stops = False
        yield fake


@pytest.fixture
def attach(fake, tiny_model, tmp_path):
    def attach(settings=None, sampling=None, **engine):
        fake.model.settings |= settings or {}
        return running(tiny_model, {"kind": "sglang", "urls": [fake.url]} | engine, tmp_path, sampling=sampling or {})

    return attach


def routes(fake):
    return [route for route, _ in fake.controls]


def folders_read(fake):
    return [body["model_path"] for route, body in fake.controls if route == "update_weights_from_disk"]


def role_for(weights):
    return TransferRole(rendezvous=None, rank=1, world_size=2, weights=weights)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def load_adapter(rig, version):
    """With the fake, its tokens have the log-prob -(version + 0.5)."""
    folder = rig.engine.spec.adapters / str(version)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"lora_alpha": version}))
    await rig.engine.load(Weights(version, adapter=Adapter(str(version), 0)))
    rig.version = version


async def begin_sample(rig, fake):
    """One that is still open when this returns, and until `fake.fault` is cleared."""
    fake.fault = None
    before = set(fake.generations)
    sample = asyncio.ensure_future(rig.sample(max_new_tokens=400))
    await until(lambda: any(each.tokens for rid, each in fake.generations.copy().items() if rid not in before))
    fake.fault = "freeze"
    return sample


async def test_adapters_pause_nothing_and_each_is_unloaded_after_its_last_request(attach, fake):
    async with attach(lora={"max_rank": 4}) as rig:
        fake.controls.clear()
        samples = []
        for version in range(1, MAX_IN_USE + 2):
            await load_adapter(rig, version)
            samples.append(await begin_sample(rig, fake))
        await until(lambda: len(fake.adapters) == MAX_IN_USE)
        fake.fault = None
        responses = await asyncio.gather(*samples)
        await until(lambda: len(fake.adapters) == 1)
    assert "pause_generation" not in routes(fake)
    assert [sorted(set(each.versions)) for each in responses] == [[1, 4], [2], [3], [4]]
    assert all((each.logprobs == -(each.versions + 0.5)).all() and len(each.ids) == 400 for each in responses)


async def test_full_weights_end_the_use_of_adapters(attach, fake, tiny_model, tmp_path):
    async with attach(lora={"max_rank": 4}) as rig:
        await load_adapter(rig, 1)
        sample = await begin_sample(rig, fake)
        await rig.load(marked_checkpoint(tiny_model, tmp_path / "full", 2))
        fake.fault = None
        response = await sample
        await until(lambda: not fake.adapters)
    assert set(response.versions) == {1, 2}
    assert (response.logprobs == -(response.versions + 0.5)).all()


async def test_a_server_that_has_lost_its_adapter_is_at_fault_and_one_left_behind_is_unloaded(attach, fake):
    async with attach(lora={"max_rank": 4}) as rig:
        await load_adapter(rig, 1)
        fake.adapters = {"rollout-of-a-dead-worker": 9, "someone-elses": 9}
        with pytest.raises(EngineFault, match="lost its adapter"):
            await rig.sample()
        with pytest.raises(EngineFault, match="lost its adapter"):
            await rig.engine.probe()
        assert (await rig.engine.connect()).loaded_weights == Weights(0)
        await load_adapter(rig, 1)
        assert set((await rig.sample()).logprobs) == {-1.5}
        await until(lambda: len(fake.adapters) == 2)
        assert "someone-elses" in fake.adapters


@pytest.mark.parametrize(
    ("partial", "backup", "restored"), [(True, False, True), (False, False, False), (True, True, False)]
)
async def test_what_an_update_leaves_out_comes_back_after_a_release(
    attach, fake, tiny_model, partial, backup, restored
):
    weights = Weights(1, origin="folder", path=f"{tiny_model}/", fingerprint=fingerprint(tiny_model), partial=partial)
    first = [str(tiny_model)] if restored else []
    async with attach({"enable_memory_saver": True, "enable_weights_cpu_backup": backup}) as rig:
        await rig.engine.set_pause("release")
        await rig.engine.load(weights)
        await rig.engine.set_pause(None)
        await rig.engine.load(replace(weights, version=2))
        assert folders_read(fake) == [*first, weights.path, weights.path]
        fake.controls.clear()
        await rig.engine.set_pause("release")
        await rig.engine.begin_transfer(role_for(Weights(3, origin="tensors", partial=partial)))
        assert folders_read(fake) == first


def resumed(fake):
    return [body.get("tags") for route, body in fake.controls if route == "resume_memory_occupation"]


async def test_each_kind_of_memory_is_resumed_once_for_each_release(attach, fake, tiny_model):
    weights = Weights(1, origin="folder", path=str(tiny_model), fingerprint=fingerprint(tiny_model))
    async with attach({}) as rig:
        await rig.engine.set_pause("release")
        await rig.engine.load(weights)
        await rig.engine.load(replace(weights, version=2))
        await rig.engine.set_pause("release")
        await rig.engine.set_pause(None)
    assert resumed(fake) == [["weights"], ["cuda_graph", "kv_cache"], ["cuda_graph", "kv_cache", "weights"]]


async def test_a_release_that_may_be_left_over_is_undone(attach, fake):
    async with attach({"enable_memory_saver": True, "version": "1.0.1"}):
        assert resumed(fake) == [None]


async def test_an_older_sglang_can_only_be_observed(attach, fake):
    settings = {"enable_memory_saver": True, "version": "0.5.23"}
    with pytest.raises(EngineUnusable, match=r"runs SGLang 0\.5\.23.*only 1\.0 or later"):
        await attach(settings).__aenter__()
    async with attach(settings, observe_only=True) as rig:
        await rig.engine.load(Weights(0))
        assert len((await rig.sample()).ids) == 12
    assert fake.controls == []


@pytest.mark.parametrize("settings", [EAGLE, MTP])
async def test_tensors_go_to_the_target_model_alone(attach, fake, settings):
    async with attach(settings) as rig:
        await rig.engine.begin_transfer(role_for(Weights(1)))
        with contextlib.suppress(Refusal):  # the fake takes none
            await rig.engine.receive([TensorSpec("a", "float32", (1,))], Weights(1))
    selectors = {route: body.get("selector") for route, body in fake.controls}
    assert (selectors["begin_weight_update"], selectors["update_weights_from_distributed"]) == ("target", "target")


async def test_what_would_ruin_a_draft_model_is_refused_while_the_engine_serves_on(attach, fake, tiny_model):
    async with attach(EAGLE | {"enable_memory_saver": True}) as rig:
        with pytest.raises(Refusal, match="Send the weights as tensors"):
            await rig.engine.load(Weights(1, origin="folder", path=str(tiny_model)))
        with pytest.raises(Refusal, match="enable_draft_weights_cpu_backup"):
            await rig.engine.set_pause("release")
        assert len((await rig.sample()).ids)
    assert "pause_generation" not in routes(fake)


@pytest.mark.parametrize(("algorithm", "draft"), [("EAGLE", None), ("EAGLE", "the model"), ("NGRAM", None)])
async def test_a_draft_in_the_checkpoint_is_read_again_after_a_release(attach, fake, tiny_model, algorithm, draft):
    model = str(tiny_model)
    settings = {"speculative_algorithm": algorithm, "speculative_draft_model_path": draft and model}
    async with attach(MTP | settings | {"model_path": model, "enable_memory_saver": True}) as rig:
        await rig.engine.set_pause("release")
        await rig.engine.begin_transfer(role_for(Weights(1, origin="tensors")))
    assert folders_read(fake) == ([] if algorithm == "NGRAM" else [model])


async def test_a_release_that_would_free_nothing_is_refused_while_the_engine_serves_on(attach, fake):
    async with attach({"device": "cuda"}) as rig:
        with pytest.raises(Refusal, match="enable_memory_saver"):
            await rig.engine.set_pause("release")
        assert len((await rig.sample()).ids) == 12
    assert "pause_generation" not in routes(fake)


async def test_a_hierarchical_cache_is_drained_and_flushed_before_an_update(attach, fake, tiny_model, tmp_path):
    async with attach({"enable_hierarchical_cache": True}) as rig:
        sample = await begin_sample(rig, fake)
        fake.controls.clear()
        fake.busy_flushes = 2
        await rig.load(marked_checkpoint(tiny_model, tmp_path / "new", 1))
        fake.fault = None
        response = await sample
    assert fake.controls[0] == ("pause_generation", {"mode": "abort"})
    assert routes(fake)[1:] == [*["flush_cache"] * 3, "update_weights_from_disk", "continue_generation"]
    assert (len(response.ids), set(response.versions)) == (400, {0, 1})
    assert (response.logprobs == -(response.versions + 0.5)).all()


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize(
    ("settings", "in_flight"),
    [
        ({"disable_overlap_schedule": True}, 0),
        ({"disable_overlap_schedule": False}, 1),
        ({"disable_overlap_schedule": True, "pp_size": 2}, 1),
        (MTP | {"disable_overlap_schedule": False, "speculative_num_draft_tokens": 4}, 4),
    ],
)
async def test_a_step_that_is_in_flight_at_a_pause_in_place_keeps_its_version(
    attach, fake, tiny_model, tmp_path, settings, in_flight, observed
):
    def count_the_step_late(reply):
        spans = reply["meta_info"]["weight_versions"]
        if len(spans) == 2:
            spans[0]["end"] = spans[1]["start"] = max(spans[0]["end"] - in_flight, 0)

    fake.garble = count_the_step_late
    folder = marked_checkpoint(tiny_model, tmp_path / "new", 1)
    async with attach(settings, **{"observe_only": True} if observed else {"kv_cache_on_update": "keep"}) as rig:
        if observed:
            await rig.engine.load(Weights(0))
        sample = asyncio.ensure_future(rig.sample(max_new_tokens=400))
        await until(lambda: any(len(each.tokens) > in_flight for each in fake.generations.copy().values()))
        fake.fault = "freeze"
        if observed:
            await rig.engine.api.control("update_weights_from_disk", model_path=str(folder), weight_version="1")
            await rig.engine.load(Weights(1, origin="label", fingerprint="1"))
        else:
            await rig.load(folder)
        fake.fault = None
        response = await sample
    assert (set(response.versions), response.oldest_version) == ({0, 1}, 0)
    assert (response.logprobs == -(response.versions + 0.5)).all()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"dp_size": 2}, "data parallel"),
        ({"pp_size": 2}, "pipeline"),
        ({"dp_size": 2, "enable_dp_attention": True}, ""),
    ],
)
async def test_an_engine_says_why_it_can_take_no_tensors(attach, settings, words):
    async with attach(settings) as rig:
        assert words in rig.info.no_tensors if words else rig.info.no_tensors is None


@pytest.mark.parametrize("on", [True, False])
async def test_seeds_and_the_sampling_mask_can_be_turned_off(attach, fake, on):
    async with attach(sampling={"top_k": 5}, seeds=on, renormalized_logprobs=on) as rig:
        await rig.sample(top_k=5)
    [body] = fake.requests
    assert ("sampling_seed" in body["sampling_params"], "return_sampling_mask" in body) == (on, on)


@pytest.mark.parametrize("observed", [True, False])
async def test_without_spans_no_token_is_given_a_newer_version_than_its_own(
    attach, fake, tiny_model, tmp_path, observed
):
    async def update(version):
        folder = marked_checkpoint(tiny_model, tmp_path / str(version), version)
        if not observed:
            return await rig.load(folder)
        await rig.engine.api.control("update_weights_from_disk", model_path=str(folder), weight_version=str(version))
        rig.version = version
        return await rig.engine.load(Weights(version, origin="label", fingerprint=str(version)))

    fake.hidden = ["weight_versions"]
    async with attach(observe_only=observed) as rig:
        await update(1)
        sample = await begin_sample(rig, fake)
        await update(2)
        fake.fault = None
        spanning = await sample
        assert (set(spanning.logprobs), set(spanning.versions)) == ({-1.5, -2.5}, {1})
        assert set((await rig.sample()).versions) == {2}
        fake.hidden = ["weight_versions", "weight_version"]
        with pytest.raises(EngineFault, match="does not say which weights"):
            await rig.sample()


async def test_a_server_that_stays_paused_is_taken_only_while_its_weights_are_unknown(attach, fake, monkeypatch):
    async def refuse(self, request):
        raise Refusal("it is paused", 503)

    monkeypatch.setattr(SglangBackend, "generate", refuse)
    with pytest.raises(EngineFault, match="it is paused"):
        await attach().__aenter__()
    fake.label = "unknown"
    async with attach() as rig:
        assert rig.info.loaded_weights is None


async def test_a_server_that_gives_no_text_has_its_ids_decoded_and_cut_at_a_stop_string(attach, monkeypatch):
    async with attach() as rig:
        whole = await rig.sample()
        generate = rig.engine.backend.generate

        async def ids_alone(request):
            request.sampling = request.sampling.model_copy(update={"stop": []})
            segment = await generate(request)
            segment.text = None
            return segment

        monkeypatch.setattr(rig.engine.backend, "generate", ids_alone)
        assert (await rig.sample()).text == whole.text
        words = whole.text.split()
        cut = await rig.sample(stop=[f"{words[4]} {words[5]}"])
    assert (cut.text.split(), len(cut.ids), cut.finish_reason) == (words[:4], 6, "stop")
