import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_service import RolloutError, StorageError, WeightsRefused
from tests.support.fake_engine import FakeEngine, marked_checkpoint
from tests.support.services import BIN, attached, eventually


def test_samples_move_off_a_faulty_engine_which_rejoins_on_the_current_weights(service_of, fake, tiny_model, tmp_path):
    with FakeEngine(tiny_model) as other:
        settings = {"engine": attached(fake, other), "budget": {"stall_seconds": 6}, "batch": {"max_staleness": 0}}
        with service_of(**settings) as service, service.connect() as client:
            client.batch(0)
            for step, fault in enumerate(["error", "nan", "empty", "hang", "swallow", None], 1):
                eventually(lambda: service.health()["engines"] == ["serving"] * 2)
                fake.fault = fault
                client.update_weights(marked_checkpoint(tiny_model, tmp_path / str(step), step), version=step)
                assert {float(p) for sample in client.batch(step).samples for p in sample.logprobs} == {-(step + 0.5)}
                fake.fault = None
            assert client.status().groups["failed"] == 0
            eventually(lambda: fake.model.marker == 6)


def test_an_engine_that_refuses_control_calls_goes_on_until_the_run_dir_is_gone(service_of, tiny_model):
    locked = FakeEngine(tiny_model, "a key that the service lacks")
    with locked, service_of(engine=attached(locked)) as service, service.connect() as client:
        client.batch(0)
        with pytest.raises(RolloutError, match=r"cannot be paused.*SGLANG_ADMIN_API_KEY"):
            client.pause(release_memory=True)
        with pytest.raises(WeightsRefused, match="SGLANG_ADMIN_API_KEY"):
            client.update_weights(tiny_model, version=1)
        assert len(client.batch(1).groups) == 4
        eventually(lambda: service.health()["engines"] == ["serving"])

        (service.folder / "run").rename(service.folder / "gone")  # which holds this batch
        with pytest.raises(StorageError, match="was deleted, moved or replaced"):
            client.batch(1)
        assert service.process.wait(60) == 1


def test_the_engine_sees_the_configured_concurrency_and_control_calls_get_through(service_of, fake):
    fake.model.step_seconds = 0.5
    fake.model.settings["max_running_requests"] = 2000
    settings = {"engine": attached(fake) | {"concurrency": 1100}, "batch": {"groups": 300}, "rows": 2000}
    with service_of(sampling={"max_new_tokens": 500}, **settings) as service, service.connect() as client:
        fake.model.stops = False
        eventually(lambda: len(fake.generations) >= 1100)
        with ThreadPoolExecutor(1100) as pool:
            waiting = [pool.submit(service.request, "/v1/batch?step=0&wait=5") for _ in range(1100)]
            client.pause()
            assert {call.result()[0] for call in waiting} == {200}
        assert fake.most_at_once == 1100


def test_a_group_streams_before_its_batch_is_full(service_of):
    code = "import time\ndef parity(metadata):\n    time.sleep(600 * (metadata['row'] == 3))\n    return 1"
    settings = {"code": code, "filters": [], "shuffle": False, "batch": {"max_staleness": 0, "group_size": 1}}
    with service_of(**settings) as service, service.connect() as client:
        stream = client.groups(0)
        assert sorted(next(stream).metadata["row"] for _ in range(3)) == [0, 1, 2]
        assert client.status().ready_batches == 0

        second = [BIN / "rollout-service", "run", service.folder / "config.yaml", "http.port=0"]
        refused = subprocess.run(second, env=service.env, capture_output=True, text=True, timeout=60)
        assert (refused.returncode, "in use by another service" in refused.stderr) == (1, True)
        assert service.stop() == 0
