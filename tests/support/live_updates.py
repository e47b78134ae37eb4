"""Weight updates through a whole service, on an engine that really computes. Subclasses give the fixture `engine`."""

import psutil
import pytest
import torch

import rollout_service
from rollout_service import WeightsNeeded, WeightsRefused
from rollout_service.weights.send import buckets
from tests.support import tiny
from tests.support.broken import BROKEN, broken_checkpoint
from tests.support.families import with_adapter
from tests.support.services import settings_in, title_of


class Run:
    def __init__(self, client):
        self.client, self.seeds = client, {0: 0}  # the model's seed, by version

    def send(self, weights, seed):
        step = self.client.status().next_step
        self.client.batch(step)
        self.client.update_weights(weights, version=step + 1)
        self.seeds[step + 1] = seed

    def check(self):
        """Every token of the next batches has the log-prob of its own version's weights. Returns their samples."""
        status = self.client.status()
        samples = [s for step in range(status.next_step, status.version + 2) for s in self.client.batch(step).samples]
        for sample in samples:
            for version in set(sample.versions.tolist()):
                expected = tiny.recomputed(self.seeds[version], sample.prompt_ids, sample.response_ids, 0.7)
                own = sample.versions == version
                assert sample.logprobs[own] == pytest.approx(expected[own], abs=2e-3)
        assert max(sample.versions.max() for sample in samples) == status.version
        return samples


def kill_the_engine():
    names = ("-m sglang.launch_server", "-m rollout_vllm", "-m rollout_service.engines.embedded")
    titles = {child: title_of(child) for child in psutil.Process().children(recursive=True)}
    [engine] = [child for child, title in titles.items() if any(n in title for n in names) and "lifeline" not in title]
    engine.kill()


class LiveUpdates:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, engine, tiny_model, tmp_path_factory):
        sampling, batch = {"max_new_tokens": 200, "temperature": 0.7}, {"groups": 2, "group_size": 2}
        folder = tmp_path_factory.mktemp("live")
        settings = settings_in(
            folder, tiny_model, engine=engine | {"concurrency": 4}, sampling=sampling, batch=batch, filters=[]
        )
        with rollout_service.launch(settings) as client:
            yield Run(client)

    @pytest.mark.parametrize("as_tensors", [False, True])
    def test_a_sample_that_spans_an_update_has_each_spans_own_log_probs(self, run, checkpoints, as_tensors):
        models = [tiny.make_model(seed) for seed in range(4)]
        for attempt in range(8):
            for seed in (attempt % 2, 2, 3):  # back to back, so that the engine is busy when the later ones come
                run.send(models[seed].named_parameters() if as_tensors else checkpoints[seed], seed)
            if spanning := [sample for sample in run.check() if len(set(sample.versions)) > 1]:
                break
        sample = spanning[0]
        newest = tiny.recomputed(run.seeds[sample.versions[-1]], sample.prompt_ids, sample.response_ids, 0.7)
        older = sample.versions != sample.versions[-1]
        assert abs(sample.logprobs - newest)[older].mean() > 0.5

    def test_a_broken_checkpoint_changes_nothing(self, run, tmp_path):
        before = run.client.status()
        for kind, words in BROKEN.items():
            with pytest.raises(WeightsRefused, match=words):
                run.send(broken_checkpoint(kind, tmp_path / kind), 3)
        assert (run.client.status().version, run.client.status().next_step) == (before.version, before.next_step)
        run.check()

    def test_tensors_that_are_refused_change_nothing(self, run, monkeypatch):
        monkeypatch.setattr(buckets, "BUCKET_BYTES", 1000)
        run.send(tiny.make_model(1).state_dict(), 1)  # which no engine could get back, had it halted
        good = tiny.make_model(2).state_dict()
        for words, tensors in {
            "lacks 18": dict(list(good.items())[:3]),
            "has no tensor 'extra'": good | {"extra": torch.ones(2)},
            "has the shape": good | {"lm_head.weight": torch.ones(2, 2)},
            "has a NaN": good | {"lm_head.weight": good["lm_head.weight"] / 0},
            "Set engine.lora": with_adapter(tiny.make_model(1), 1),
        }.items():
            with pytest.raises(WeightsRefused, match=words):
                run.send(tensors, 2)
        run.check()

    def test_a_version_names_one_set_of_weights(self, run, checkpoints):
        for current in (tiny.make_model(1), checkpoints[1]):
            run.send(current, 1)
            version = run.client.status().version
            for other in (checkpoints[2], tiny.make_model(2)):
                with pytest.raises(WeightsRefused, match=f"Version {version} is the current one"):
                    run.client.update_weights(other, version)
            for same in (tiny.make_model(1), checkpoints[1]):
                run.client.update_weights(same, version)
            run.check()

    @pytest.mark.parametrize("fault", ["lacks 12", "not its own"])
    def test_after_a_generator_has_failed_halfway_only_a_whole_update_helps(self, run, monkeypatch, fault):
        monkeypatch.setattr(buckets, "BUCKET_BYTES", 1000)
        run.send(tiny.make_model(1).state_dict(), 1)
        version = run.client.status().version
        run.client.batch(version)
        tensors = list(tiny.make_model(2).named_parameters())
        sent, claimed = (tensors[:9], version + 1) if fault == "lacks 12" else (tensors, version)
        with pytest.raises(WeightsRefused, match=fault):
            run.client.update_weights(iter(sent), claimed)
        run.client.ack(version)
        with pytest.raises(WeightsNeeded, match=f"version={version}"):
            run.client.batch(version + 1)
        run.client.update_weights(tiny.make_model(1).named_parameters(), version=version)
        run.check()

    def test_an_update_while_memory_is_released(self, run, checkpoints):
        for weights, seed in ((checkpoints[2], 2), (tiny.make_model(3).state_dict(), 3)):
            run.client.batch(run.client.status().next_step)
            run.client.pause(release_memory=True)
            run.send(weights, seed)
            run.client.resume()
            run.check()

    def test_a_killed_engine_comes_back_on_the_current_weights(self, run, checkpoints):
        run.send(checkpoints[1], 1)
        run.send(checkpoints[2], 2)
        kill_the_engine()
        run.check()
        assert run.client.status().groups["failed"] == 0
