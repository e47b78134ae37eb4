"""What a worker relies on in any token engine. The fake, the embedded engine and real servers run these tests."""

import asyncio
import contextlib

import numpy as np
import pytest

from rollout_service.config.sampling import SamplingConfig
from rollout_service.core.messages import Weights
from rollout_service.engines.api import Keys
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.errors import Refusal
from rollout_service.engines.kinds import engine_class
from rollout_service.engines.responses import Request
from rollout_service.engines.server_process import ServerProcess
from rollout_service.weights.format import checkpoints as checks
from tests.support import tiny
from tests.support.words import CONTEXT, EOS, WORDS
from tests.support.world import config_of

PROMPT = np.array([1, 4, 20, 30, 5], np.int32)


def engine_of(model, settings, logs, **others):
    config = config_of(model=str(model), engine=settings, **others)
    spec = EngineSpec(
        config=config,
        index=0,
        url=next(iter(config.engine.urls), None),
        gpus=0,
        keys=Keys(),
        run_id="test",
        logs=logs,
        adapters=logs / "adapters",
        vocabulary=len(WORDS),
        decode=lambda ids: " ".join(WORDS[i] for i in ids if i > EOS),
    )
    return engine_class(config.engine)(spec)


def start_server(model, settings, log):
    """A server as a worker starts it, to attach to."""
    engine = engine_of(model, settings, log.parent)
    return ServerProcess(engine.command(str(model)), engine.spec, log)


class Rig:
    """One engine, driven as a worker drives it."""

    def __init__(self, model, settings, logs, **others):
        self.engine, self.version = engine_of(model, settings, logs, **others), 0

    def request(self, seed=1, prompt=PROMPT, **sampling):
        sampling = SamplingConfig(**{"max_new_tokens": 12} | sampling)
        return Request(prompt_ids=prompt, sampling=sampling, seed=seed, lineage=0, least_version=self.version)

    async def sample(self, *arguments, **sampling):
        return await self.engine.sample(self.request(*arguments, **sampling))

    async def load(self, folder):
        self.version += 1
        await self.engine.load(Weights(self.version, 0, "folder", str(folder), checks.fingerprint(str(folder))))

    async def interrupted(self, interruption, **sampling):
        """Long samples with `interruption` in their midst. Engines differ in speed, so it tries several delays."""
        for delay in (0.05, 0.2, 0.02, 0.5, 0.1, 1):
            samples = asyncio.gather(*(self.sample(seed, max_new_tokens=300, **sampling) for seed in range(4)))
            await asyncio.sleep(delay)
            await interruption()
            yield await samples


@contextlib.asynccontextmanager
async def running(model, settings, logs, **others):
    rig = Rig(model, settings, logs, **others)
    try:
        rig.info = await rig.engine.connect()
        yield rig
    finally:
        rig.engine.stop()


@pytest.mark.asyncio(loop_scope="module")
class EngineContract:
    """Subclasses give the fixtures `rig`, and `folders`: checkpoints whose log-probs `expected` knows."""

    samplings = ({}, {"temperature": 0.6}, {"temperature": 0.6, "top_p": 0.9, "top_k": 5})  # that the kind must take

    def expected(self, checkpoint, response, temperature=1.0):
        return tiny.recomputed(checkpoint, PROMPT, response.ids, temperature)

    async def test_ids_come_with_log_probs_versions_and_text(self, rig, folders):
        await rig.load(folders[0])
        response = await rig.sample()
        assert len(response.ids) == len(response.logprobs) == len(response.versions)
        assert (response.finish_reason, len(response.ids)) == ("length", 12) or response.ids[-1] == EOS
        assert set(response.versions) == {rig.version}
        assert response.text.split() == [WORDS[token] for token in response.ids if token > EOS]

    async def test_log_probs_are_after_temperature_and_before_truncation(self, rig, folders):
        await rig.load(folders[0])
        for sampling in self.samplings:
            response = await rig.sample(**sampling)
            expected = self.expected(0, response, sampling.get("temperature", 1))
            assert response.logprobs == pytest.approx(expected, abs=1e-3), sampling

    async def test_seeds_decide_the_sample(self, rig):
        first, again, other = [(await rig.sample(seed)).ids.tolist() for seed in (5, 5, 6)]
        assert first != other
        assert first == again

    async def test_a_stop_token_is_in_the_ids_and_not_in_the_text(self, rig):
        response = await rig.sample(stop_token_ids=list(range(3, len(WORDS))))
        assert (response.finish_reason, len(response.ids), response.text) == ("stop", 1, "")

    async def test_a_stop_string_ends_the_sample(self, rig):
        response = await rig.sample(stop=["33"], max_new_tokens=500)
        assert (response.finish_reason, "33" in response.text) == ("stop", False)
        assert ["33" in WORDS[token] for token in response.ids] == [False] * (len(response.ids) - 1) + [True]

    async def test_a_prompt_beyond_the_context_is_refused(self, rig):
        with pytest.raises(Refusal):
            await rig.sample(prompt=np.full(CONTEXT + 10, 9, np.int32))
        assert len((await rig.sample()).ids)

    async def test_an_aborted_sample_keeps_its_tokens_and_goes_on(self, rig, folders, monkeypatch):
        await rig.load(folders[0])
        asked, generate = [], rig.engine.backend.generate
        monkeypatch.setattr(rig.engine.backend, "generate", lambda request: asked.append(request) or generate(request))

        async def pause_and_resume():
            await rig.engine.set_pause("release")
            await rig.engine.set_pause(None)

        async for responses in rig.interrupted(pause_and_resume):
            for response in responses:
                assert len(response.ids) == 300 or response.ids[-1] == EOS
                assert response.logprobs == pytest.approx(self.expected(0, response), abs=1e-3)
                assert response.text.split() == [WORDS[token] for token in response.ids if token > EOS]
            if continued := [request for request in asked if request.made]:
                break
        assert continued
        assert {len(request.context) + request.max_new_tokens for request in continued} == {305}

    async def test_each_span_has_the_log_probs_of_its_own_weights(self, rig, folders):
        await rig.load(folders[rig.version % 2 ^ 1])

        async for responses in rig.interrupted(lambda: rig.load(folders[rig.version % 2 ^ 1])):
            if spanning := [response for response in responses if len(set(response.versions)) == 2]:
                break
        assert spanning
        for response in spanning:
            by_checkpoint, own = np.stack([self.expected(seed, response) for seed in (0, 1)]), response.versions % 2
            assert response.logprobs == pytest.approx(np.choose(own, by_checkpoint), abs=1e-3)
            assert np.abs(response.logprobs - np.choose(1 - own, by_checkpoint)).mean() > 0.5

    async def test_a_kept_cache_spans_an_update_too(self, rig, folders, monkeypatch):
        await rig.load(folders[rig.version % 2 ^ 1])
        monkeypatch.setattr(rig.engine, "keeps_cache", True)
        async for responses in rig.interrupted(lambda: rig.load(folders[rig.version % 2 ^ 1])):
            if spanning := [response for response in responses if len(set(response.versions)) == 2]:
                break
        response = spanning[0]
        assert set(response.versions) == {rig.version - 1, rig.version}
        assert len(response.ids) == 300 or response.ids[-1] == EOS

    async def test_after_a_failed_load_nothing_is_served_until_one_succeeds(self, rig, folders, tmp_path):
        with pytest.raises(Refusal):
            await rig.load(tmp_path)
        waiting = asyncio.ensure_future(rig.sample())
        assert not (await asyncio.wait([waiting], timeout=0.5))[0]
        await rig.load(folders[1])
        response = await waiting
        assert response.logprobs == pytest.approx(self.expected(1, response), abs=1e-3)

    async def test_control_routes_need_the_admin_key(self, rig):
        stranger = type(rig.engine.backend)(rig.engine.spec, rig.engine.api.url, Keys())
        with contextlib.closing(stranger.api), pytest.raises(Refusal, match="answered 401"):
            await stranger.pause("recompute")
