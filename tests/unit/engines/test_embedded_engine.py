import asyncio

import pytest
import pytest_asyncio
import torch

from tests.support import tiny
from tests.support.contract import PROMPT, EngineContract, running


class TestTransformers(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def folders(cls, checkpoints):
        return checkpoints

    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    @classmethod
    async def rig(cls, tiny_model, tmp_path_factory):
        async with running(tiny_model, {}, tmp_path_factory.mktemp("logs"), sampling={"top_k": 5}) as rig:
            yield rig

    async def test_batching_changes_no_sample(self, rig, folders):
        await rig.load(folders[0])
        requests = [{"seed": n, "prompt": PROMPT[: 2 + n % 4], "max_new_tokens": 3 + 5 * n} for n in range(8)]
        together = await asyncio.gather(*(rig.sample(**request) for request in requests))
        for request, response in zip(requests, together, strict=True):
            assert response.ids.tolist() == (await rig.sample(**request)).ids.tolist()
            assert response.logprobs == pytest.approx(tiny.recomputed(0, request["prompt"], response.ids), abs=1e-3)

    async def test_renormalized_log_probs_are_those_sampled_from(self, rig, folders):
        await rig.load(folders[0])
        response = await rig.sample(top_k=5, max_new_tokens=1)
        best = tiny.make_model(0)(torch.tensor(PROMPT)[None].long()).logits[0, -1].detach().topk(5)
        expected = dict(zip(best.indices.tolist(), best.values.log_softmax(0).tolist(), strict=True))
        assert response.per_token["renormalized_logprobs"][0] == pytest.approx(expected[response.ids[0]], abs=1e-4)
