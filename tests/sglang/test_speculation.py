"""Why speculative decoding on a CPU is refused, shown on the real server."""

import os

import pytest

from rollout_service.engines.errors import EngineUnusable
from tests.support import families, forking_sglang, speculating_sglang
from tests.support.contract import PROMPT, running


async def test_on_a_cpu_it_ignores_the_temperature_so_a_run_is_refused(engine, tiny_model, tmp_path):
    python = forking_sglang.interpreter(os.environ["ROLLOUT_SGLANG_PYTHON"], tmp_path, speculating_sglang.__file__)
    args = {"speculative_algorithm": "NGRAM", "speculative_ngram_max_bfs_breadth": 1, "speculative_num_draft_tokens": 2}
    settings = engine | {"python": python, "args": args}
    async with running(tiny_model, settings, tmp_path, sampling={"temperature": 0}) as rig:
        responses = [await rig.sample(seed, temperature=1.0) for seed in range(4)]
        with pytest.raises(EngineUnusable, match="device cpu takes the likeliest token"):
            await running(tiny_model, {"kind": "sglang", "urls": [rig.engine.api.url]}, tmp_path).__aenter__()
    model = families.trained(tiny_model, 0)
    for response in responses:
        assert response.logprobs == pytest.approx(families.logprobs_of(model, PROMPT, response.ids), abs=1e-3)
        sharpened = families.logprobs_of(model, PROMPT, response.ids, temperature=1e-5)
        assert (sharpened[1:] > -1).all()  # each is the likeliest, but for the first, which the prefill draws
    assert sum(response.logprobs[1:].sum() for response in responses) < -50  # which chance would never give
