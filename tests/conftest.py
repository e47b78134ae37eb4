import json

import numpy as np
import pytest

from rollout_service.rewards.calls import RewardCall, RewardSample
from rollout_service.rewards.scorer import RewardSum, Scorer
from tests.support import tiny
from tests.support.fake_engine import FakeEngine
from tests.support.services import Service, attached, ray_head
from tests.support.world import config_of


@pytest.fixture(scope="session", autouse=True)
def runs_outside_the_checkout(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLOUT_SERVICE_RUNS", str(tmp_path_factory.mktemp("runs")))
        yield


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Four models of one shape. Each has its position as its seed."""
    return [tiny.save_model(tmp_path_factory.mktemp("model"), seed) for seed in range(4)]


@pytest.fixture(scope="session")
def tiny_model(checkpoints):
    return checkpoints[0]


@pytest.fixture
def fake(tiny_model):
    with FakeEngine(tiny_model) as fake:
        yield fake


@pytest.fixture(scope="session")
def cluster():
    """One Ray for many tests saves seconds in each."""
    with ray_head("--include-dashboard=false") as (variables, _):
        yield variables


@pytest.fixture
def service_of(cluster, fake, tiny_model, tmp_path):
    def service_of(env=None, model=tiny_model, **changes):
        return Service(tmp_path, model, cluster | (env or {}), **{"engine": attached(fake)} | changes)

    return service_of


@pytest.fixture
def on_cluster(cluster, monkeypatch):
    """For tests that call `launch`."""
    for name, value in cluster.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
async def group_scorer_of(tmp_path):
    """Runs rewards as a worker does, in their own processes. `mine.py` is the file in `tmp_path`."""
    scorers = []

    def located(entry):
        if isinstance(entry, str):
            entry = {"function": entry}
        return entry | {"function": entry["function"].replace("mine.py", f"{tmp_path}/mine.py")}

    async def group_scorer_of(*entries, **settings):
        scorer = Scorer(config_of(rewards=[located(entry) for entry in entries], **settings))
        scorers.append(scorer)
        await scorer.start()

        async def score(completions, source="p", **row):
            ids = {"prompt_ids": np.array([8, 9], np.int32), "response_ids": np.arange(3, dtype=np.int32)}
            samples = [RewardSample(completion=text, finish_reason="stop", version=7, **ids) for text in completions]
            reward_sums = [RewardSum() for _ in samples]
            row = {"prompt": "q", "answer": "a", "metadata": {}} | row
            await scorer.score(RewardCall(json.dumps(row).encode(), source, samples), reward_sums)
            return reward_sums

        return score

    yield group_scorer_of
    for scorer in scorers:
        scorer.close()
