"""An engine never serves other weights than the starting model's as the first version, nor corrupts quantized ones."""

import contextlib
import shutil
from dataclasses import replace

import pytest

from rollout_service.config.teachers import TeacherConfig
from rollout_service.core.messages import Weights
from rollout_service.engines.errors import EngineUnusable, Refusal
from rollout_service.model.files import inspect_model
from rollout_service.weights.format.checkpoints import fingerprint
from rollout_service.worker.teacher import TeacherServer
from tests.support.contract import engine_of
from tests.support.fake_engine import interpreter


@pytest.fixture
def start(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "start")


@pytest.fixture
def overwrite(start, checkpoints):
    return lambda seed=1: shutil.copyfile(checkpoints[seed] / "model.safetensors", start / "model.safetensors")


@pytest.fixture
def engine_on(start, tmp_path):
    with contextlib.ExitStack() as stack:

        def engine_on(quantization=None, **settings):
            engine = engine_of(start, {"kind": "sglang"} | settings, tmp_path)
            engine.spec = replace(engine.spec, model=replace(inspect_model(str(start)), quantization=quantization))
            stack.callback(engine.stop)
            return engine

        yield engine_on


def folder_weights(folder, **others):
    return Weights(1, origin="folder", path=str(folder), fingerprint=fingerprint(folder), **others)


@pytest.mark.parametrize("attached", [False, True])
async def test_an_engine_that_restarts_on_changed_files_waits_for_other_weights(
    attached, engine_on, fake, overwrite, start, tmp_path
):
    engine = engine_on(**{"urls": [fake.url]} if attached else {"python": interpreter(tmp_path)})
    assert (await engine.connect()).loaded_weights == Weights(0)
    overwrite()
    engine.stop()
    assert (await engine.connect()).loaded_weights is None
    for weights in (Weights(0), folder_weights(start, partial=True)):
        with pytest.raises(Refusal, match="have been changed since the run began"):
            await engine.load(weights)
    await engine.load(folder_weights(start))
    assert engine.loaded_weights.version == 1
    engine.stop()


async def test_a_release_of_memory_reloads_the_starting_model_only_as_it_was(engine_on, fake, overwrite):
    fake.model.settings["enable_memory_saver"] = True
    engine = engine_on(urls=[fake.url])
    await engine.connect()
    await engine.set_pause("release")
    overwrite()
    await engine.set_pause(None)
    with pytest.raises(Refusal, match="have been changed"):
        await engine.load(Weights(0))
    assert engine.loaded_weights is None
    overwrite(0)
    await engine.load(Weights(0))
    assert engine.loaded_weights == Weights(0)
    engine.stop()


async def test_a_teacher_does_not_start_on_changed_files(engine_on, start, overwrite, tmp_path):
    spec = engine_on(python=interpreter(tmp_path)).spec
    teacher = TeacherServer(TeacherConfig(name="ref", model=str(start)), spec, spec.model)
    overwrite()
    try:
        with pytest.raises(EngineUnusable, match="have been changed since the run began"):
            await teacher.connect()
    finally:
        teacher.stop()


@pytest.mark.parametrize("known_to", ["the server", "the service"])
async def test_a_quantized_server_is_never_asked_to_load_or_lose_its_weights(known_to, engine_on, fake, start):
    fake.model.settings |= {"enable_memory_saver": True, "quantization": "fp8" if known_to == "the server" else None}
    engine = engine_on("fp8" if known_to == "the service" else None, urls=[fake.url])
    assert "quantized weights (fp8)" in (await engine.connect()).no_tensors
    fake.controls.clear()
    for call in (engine.load(folder_weights(start)), engine.set_pause("release")):
        with pytest.raises(Refusal, match="quantized"):
            await call
    assert (fake.controls, engine.loaded_weights) == ([], Weights(0))
    engine.stop()


@pytest.mark.parametrize("attached", [False, True])
async def test_a_teacher_may_have_settings_that_only_harm_sampling(attached, engine_on, fake, start, tmp_path):
    flags = {"speculative_algorithm": "NGRAM", "device": "cpu", "enable_lmcache": True}
    fake.model.settings |= flags
    spec = engine_on(python=interpreter(tmp_path)).spec
    entry = TeacherConfig(name="ref", model=str(start), **{"urls": [fake.url]} if attached else {"args": flags})
    teacher = TeacherServer(entry, replace(spec, url=fake.url if attached else None), spec.model)
    try:
        assert (await teacher._engine.connect()).capacity
    finally:
        teacher.stop()
