"""One started server: the contract of every engine, and vLLM's own traps."""

import asyncio
import contextlib
import json
import shutil

import numpy as np
import psutil
import pytest
import pytest_asyncio
import torch

from rollout_service.config.sampling import SamplingConfig
from rollout_service.engines.api import Api, Keys
from rollout_service.engines.errors import Refusal
from rollout_service.engines.tokens.backend import UNKNOWN_LABEL, SegmentRequest
from tests.support import tiny
from tests.support.contract import PROMPT, EngineContract, running
from tests.support.words import CONTEXT, WORDS

TOLERANCE = 1e-4
LONG_PROMPT = np.arange(10, 110, dtype=np.int32)  # several blocks of the prefix cache


def long_request(name):
    return SegmentRequest(id=name, context=PROMPT, max_new_tokens=900, sampling=SamplingConfig(), seed=3)


class TestVllm(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def folders(cls, checkpoints):
        return checkpoints

    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    @classmethod
    async def rig(cls, engine, tiny_model, tmp_path_factory):
        """Its model's files ask for a sampling that would show in every log-prob."""
        model = shutil.copytree(tiny_model, tmp_path_factory.mktemp("defaults") / "model")
        defaults = {"do_sample": True, "temperature": 0.1, "top_k": 2, "repetition_penalty": 2.0, "max_new_tokens": 2}
        (model / "generation_config.json").write_text(json.dumps(defaults))
        async with running(model, engine, tmp_path_factory.mktemp("logs"), sampling={"top_k": 5}) as rig:
            yield rig

    async def test_every_route_needs_the_key(self, rig):
        for keys in (Keys(), Keys(api="made-up")):
            with contextlib.closing(Api(rig.engine.api.url, keys)) as stranger:
                for route in ("pause", "collective_rpc", "update_weight_version", "sleep", "inference/v1/generate"):
                    with pytest.raises(Refusal, match="answered 401"):
                        await stranger.control(route)
        assert await rig.engine.api.get("is_paused") == {"is_paused": False}

    async def test_it_listens_only_on_loopback_and_reports_no_usage(self, rig):
        processes = psutil.Process(rig.engine._process._process.pid).children(recursive=True)
        sockets = [each for process in processes for each in process.net_connections()]
        assert {address.ip for each in sockets for address in (each.laddr, each.raddr) if address} == {"127.0.0.1"}
        variables = (await rig.engine.api.get("server_info"))["vllm_env"]
        assert (variables["VLLM_NO_USAGE_STATS"], variables["VLLM_HOST_IP"]) == (True, "127.0.0.1")

    @pytest.mark.parametrize("temperature", [0, 0.3, 1, 1.7])
    @pytest.mark.parametrize("cut", [{}, {"top_k": 3}, {"top_p": 0.5}, {"top_k": 20, "top_p": 0.8}])
    async def test_every_sampling_has_our_convention(self, rig, folders, temperature, cut):
        await rig.load(folders[0])
        response = await rig.sample(temperature=temperature, max_new_tokens=30, **cut)
        assert response.logprobs == pytest.approx(self.expected(0, response, temperature or 1), abs=TOLERANCE)

    async def test_top_k_still_truncates_beside_a_request_that_does_not(self, rig, folders):
        await rig.load(folders[0])
        cut, whole = await asyncio.gather(rig.sample(top_k=3, max_new_tokens=60), rig.sample(max_new_tokens=60))
        model = tiny.make_model(0)

        def worst_rank(response):
            ids = torch.tensor([*PROMPT, *response.ids]).long()
            logits = model(ids[None]).logits[0, len(PROMPT) - 1 : -1]
            return int((logits > logits.gather(1, ids[len(PROMPT) :, None])).sum(1).max())

        assert worst_rank(cut) == 2 < worst_rank(whole)

    async def test_a_continued_response_is_the_one_that_was_not_interrupted(self, rig):
        whole = await rig.sample(7, max_new_tokens=40)
        rest = await rig.sample(7, np.concatenate([PROMPT, whole.ids[:15]]), max_new_tokens=25)
        assert rest.ids.tolist() == whole.ids[15:].tolist()

    async def test_a_response_that_the_context_would_cut_is_refused(self, rig):
        prompt = np.full(CONTEXT - 5, 9, np.int32)
        with pytest.raises(Refusal, match=f"exceed its context of {CONTEXT}"):
            await rig.sample(prompt=prompt, max_new_tokens=6)
        assert len((await rig.sample(prompt=prompt, max_new_tokens=5)).ids) == 5

    async def test_more_stop_strings_are_taken_than_vllms_default_allows(self, rig):
        response = await rig.sample(stop=[f"{digit} " for digit in range(10)])
        assert response.finish_reason == "stop"

    async def test_an_update_leaves_no_cache_of_the_old_weights(self, rig, folders):
        for seed in (0, 1):
            await rig.load(folders[seed])
            response = await rig.sample(prompt=LONG_PROMPT)
            assert set(response.versions) == {rig.version}
            assert response.logprobs == pytest.approx(tiny.recomputed(seed, LONG_PROMPT, response.ids), abs=TOLERANCE)

    async def test_an_abort_ends_only_its_request_even_if_it_comes_first(self, rig, folders):
        await rig.load(folders[0])
        backend = rig.engine.backend
        bystander = asyncio.ensure_future(backend.generate(long_request("a")))
        abort = asyncio.ensure_future(backend.abort("b"))
        await asyncio.sleep(0.05)
        aborted = await backend.generate(long_request("b"))
        await abort
        assert (aborted.finish, (await bystander).finish != "abort") == ("abort", True)

    async def test_the_load_counts_open_requests_and_their_memory(self, rig):
        backend = rig.engine.backend
        before = await backend.read_load()
        requests = asyncio.gather(*(backend.generate(long_request(name)) for name in "cd"))
        while (load := await backend.read_load()).running < 2:
            assert not requests.done()
        await asyncio.gather(backend.abort("c"), backend.abort("d"), requests)
        assert 0 < load.used_tokens < 2 * CONTEXT < rig.info.memory
        assert load.steps > before.steps

    @pytest.mark.parametrize("lengths", [(5, 1), (5, 3), (100, 40), (CONTEXT - 30, 30)])
    async def test_given_tokens_are_scored_up_to_a_full_context(self, rig, folders, lengths):
        await rig.load(folders[1])
        prompt, response = (np.random.default_rng(n).integers(len(WORDS), size=n, dtype=np.int32) for n in lengths)
        for _ in range(2):  # the second finds the first in the prefix cache
            scores = await rig.engine.score(prompt, response)
            assert scores == pytest.approx(tiny.recomputed(1, prompt, response), abs=TOLERANCE)

    async def test_weights_that_a_load_has_mixed_are_never_served(self, rig, folders, tmp_path):
        wrong = tiny.make_model(2)
        wrong.model.norm.weight.data = wrong.model.norm.weight.data[:5]
        wrong.save_pretrained(tmp_path)
        with pytest.raises(Refusal):
            await rig.load(tmp_path)
        assert (await rig.engine.backend.served_model()).label == UNKNOWN_LABEL
        assert (await rig.engine.connect()).loaded_weights is None  # as after a restart of the assembler
        assert await rig.engine.api.get("is_paused") == {"is_paused": True}
        await rig.load(folders[1])
        response = await rig.sample()
        assert response.logprobs == pytest.approx(self.expected(1, response), abs=TOLERANCE)
