import subprocess

import pytest

import rollout_service
from tests.support import tiny
from tests.support.environments import three_turns
from tests.support.live_updates import LiveUpdates
from tests.support.services import BIN, settings_in
from tests.support.words import WORDS


class TestLiveUpdates(LiveUpdates):
    pass


def test_the_demo_config_runs_on_sglang(sglang_version, tmp_path):
    command = [BIN / "rollout-service", "run", "demo", "engine.kind=sglang", "--batches", "1", "http.port=0"]
    result = subprocess.run([*command, f"run_dir={tmp_path}"], capture_output=True, text=True)
    assert (result.returncode, "Batch 0: 8 groups accepted" in result.stdout) == (0, True), result.stderr
    assert "server_args" in (tmp_path / "logs/engine-0.log").read_text()


def test_a_three_turn_episode_has_the_sampled_ids_and_their_log_probs(engine, on_cluster, tiny_model, tmp_path):
    sampling, batch = {"max_new_tokens": 12, "temperature": 0.7}, {"groups": 2, "group_size": 2, "max_staleness": 0}
    environment = three_turns(tmp_path)
    settings = settings_in(
        tmp_path,
        tiny_model,
        engine=engine,
        environment=environment,
        rewards=[],
        filters=[],
        sampling=sampling,
        batch=batch,
    )
    with rollout_service.launch(settings) as client:
        samples = client.batch(0).samples
    for sample in samples:
        own = sample.loss_mask
        said = " ".join(WORDS[token] for token in sample.response_ids[~own])
        assert (said, sample.scores["turns"]) == ("user w901 assistant user w902 assistant", 3)
        assert (set(sample.logprobs[~own]), set(sample.versions[~own]), set(sample.versions[own])) == ({0}, {-1}, {0})
        # One id that differed from what SGLang sampled or was sent would shift every later log-prob.
        expected = tiny.recomputed(0, sample.prompt_ids, sample.response_ids, 0.7)
        assert sample.logprobs[own] == pytest.approx(expected[own], abs=2e-3)
