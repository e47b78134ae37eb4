"""The fake against the engines' contract, and a worker's engine code against the fake's faults."""

import asyncio
import time
import venv

import numpy as np
import pytest
import pytest_asyncio

from rollout_service.engines.errors import EngineFault, EngineUnusable, Refusal
from rollout_service.worker.gate import Gate
from tests.support import fake_engine
from tests.support.contract import EngineContract, Rig, running
from tests.support.fake_engine import FakeEngine, marked_checkpoint


class TestFake(EngineContract):
    def expected(self, checkpoint, response, temperature=1.0):
        return np.full(len(response.ids), -(checkpoint + 0.5))

    @pytest.fixture(scope="class")
    @classmethod
    def folders(cls, tiny_model, tmp_path_factory):
        return [marked_checkpoint(tiny_model, tmp_path_factory.mktemp("marked"), marker) for marker in range(2)]

    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    @classmethod
    async def rig(cls, tiny_model, tmp_path_factory):
        folder = tmp_path_factory.mktemp("fake")
        async with running(tiny_model, {"kind": "sglang", "python": fake_engine.interpreter(folder)}, folder) as rig:
            yield rig


@pytest.fixture
def fake(tiny_model):
    with FakeEngine(tiny_model, slots=2000) as fake:
        fake.model.stops = False
        yield fake


@pytest.fixture
async def rig(fake, tiny_model, tmp_path):
    async with running(
        tiny_model, {"kind": "sglang", "urls": [fake.url]}, tmp_path, budget={"stall_seconds": 2}
    ) as rig:
        yield rig


@pytest.mark.parametrize("has_loads", [True, False])
async def test_a_slow_engine_is_not_a_hung_one(rig, fake, has_loads):
    whole = await rig.sample(max_new_tokens=16)
    fake.model.step_seconds, fake.requests, fake.has_loads = 0.1, [], has_loads
    slow = await rig.sample(max_new_tokens=16)
    assert (len(fake.requests) == 1) == has_loads  # without readings, only an abort shows that it works
    assert (slow.ids.tolist(), slow.text) == (whole.ids.tolist(), whole.text)


async def test_requests_and_probes_wait_their_turn_on_an_engine_that_works(rig, fake):
    fake.model.step_seconds, fake.model.settings["max_running_requests"] = 0.1, 1
    samples = asyncio.gather(*(rig.sample(seed, max_new_tokens=10) for seed in range(3)))
    await asyncio.sleep(0.1)
    await rig.engine.probe()
    await samples
    assert len(fake.requests) == 3


async def test_a_swallowed_request_is_found_while_others_go_on(rig, fake):
    fake.model.step_seconds = 0.05
    other = asyncio.ensure_future(rig.sample(max_new_tokens=500))
    await asyncio.sleep(1)
    fake.fault = "swallow"
    with pytest.raises(EngineFault, match="no reply"):
        await rig.sample(max_new_tokens=500)
    assert (other.done(), len(fake.requests)) == (False, 2)
    other.cancel()


async def test_a_stall_of_the_worker_is_not_blamed_on_the_engine(rig):
    async with rig.engine.clock.timeout(1):
        await asyncio.sleep(0)
        time.sleep(1.5)
        assert "weight_version" in await rig.engine.api.get("model_info")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("swallow", "no reply"),
        ("hang", "no reply"),
        ("freeze", "did not answer a probe"),
        ("error", "500"),
        ("empty", "makes no tokens"),
        ("nan", "non-finite"),
    ],
)
async def test_a_faulty_engine_yields_no_sample(rig, fake, fault, cause):
    fake.fault = fault
    with pytest.raises(EngineFault, match=cause):
        await rig.sample()


async def test_tokens_of_an_engine_that_restarted_unnoticed_are_refused(rig, fake, tiny_model):
    await rig.load(tiny_model)
    fake.label = "default"
    with pytest.raises(EngineFault, match="where version 1 or later is due"):
        await rig.sample()
    with pytest.raises(EngineFault, match="was restarted"):
        await rig.engine.watch()


async def test_a_folder_that_was_overwritten_is_not_loaded_under_its_old_version(rig, tiny_model, tmp_path):
    await rig.load(marked_checkpoint(tiny_model, tmp_path / "latest", 1))
    loaded = rig.engine.loaded_weights
    marked_checkpoint(tiny_model, tmp_path / "latest", 2)
    with pytest.raises(Refusal, match="has been changed"):
        await rig.engine.load(loaded)


async def test_there_is_no_hidden_cap_on_requests(fake, tiny_model, tmp_path):
    async with running(tiny_model, {"kind": "sglang", "urls": [fake.url]}, tmp_path) as rig:
        await rig.engine.api.control("pause_generation", mode="retract")
        samples = asyncio.gather(*(rig.sample(seed, max_new_tokens=2) for seed in range(300)))
        while len(fake.generations) < 300:
            await asyncio.sleep(0.05)
        await rig.engine.api.control("continue_generation")
        assert len(await samples) == 300


async def test_a_connection_that_sat_idle_is_not_used_again(rig, fake):
    await rig.sample()
    used = {handler.transport for handler in fake._runner.server.connections}
    await asyncio.sleep(4.5)  # SGLang closes one at 5 s
    await rig.sample()
    assert used
    assert not used & {handler.transport for handler in fake._runner.server.connections}


async def test_an_interpreter_without_sglang_says_what_to_do(tiny_model, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    rig = Rig(tiny_model, {"kind": "sglang", "python": str(tmp_path / "bare/bin/python")}, tmp_path)
    with pytest.raises(EngineUnusable, match=r"Install rollout-service\[sglang\]"):
        await rig.engine.connect()


def first_entry(reply):
    return reply["meta_info"]["output_token_logprobs"][0]


@pytest.mark.parametrize(
    ("garble", "message"),
    [
        (lambda reply: reply["meta_info"].update(completion_tokens=9), "8 ids, but counted 9"),
        (lambda reply: reply.update(output_ids=reply["output_ids"][::-1]), "log-probs of other tokens"),
        (lambda reply: first_entry(reply).__setitem__(0, 0.5), "above 0"),
        (lambda reply: reply["meta_info"].update(output_token_sampling_logprobs=[0.5] * 8), "above 0"),
        (lambda reply: reply.pop("text"), "no text for 8 tokens"),
        (lambda reply: reply.update(text=""), "no text for 8 tokens"),
        (lambda reply: reply.update(text=None), "malformed"),
    ],
    ids=range(7),
)
async def test_a_reply_that_contradicts_itself_is_a_fault(rig, fake, garble, message):
    fake.garble = garble
    with pytest.raises(EngineFault, match=message):
        await rig.sample(max_new_tokens=8)


async def test_a_response_that_stops_at_once_needs_no_text(rig, fake):
    first = await rig.sample(max_new_tokens=1)
    fake.garble = lambda reply: first_entry(reply).__setitem__(0, 1e-7)  # a certain token, rounded
    for stop in ({"stop": [first.text]}, {"stop_token_ids": first.ids.tolist()}):
        response = await rig.sample(max_new_tokens=8, **stop)
        assert (response.text, len(response.ids), response.finish_reason) == ("", 1, "stop")


async def test_a_refusal_is_tried_again_twice(rig, fake):
    gate = Gate(rig.engine, slots=4, memory=None)
    fake.refusals = 1
    assert len((await gate.sample((0, 1), rig.request(max_new_tokens=4))).ids) == 4
    fake.refusals = 4
    with pytest.raises(Refusal, match="out of memory"):
        await gate.sample((0, 2), rig.request(max_new_tokens=4))
    assert fake.refusals == 1
