"""The model of the `transformers` engine, without its server."""

import shutil

import pytest

from rollout_service.engines.embedded.model import TransformersModel
from tests.support import tiny


def test_it_keeps_its_weights_when_the_files_that_it_read_are_overwritten(checkpoints, tmp_path):
    start, update = (shutil.copytree(checkpoints[seed], tmp_path / str(seed)) for seed in (0, 1))
    model = TransformersModel(path=str(start), device="cpu", dtype="auto", slots=1)
    for seed, folder in enumerate([start, update]):
        if seed:
            model.load(str(folder))
        shutil.copyfile(checkpoints[2] / "model.safetensors", folder / "model.safetensors")
        model.release_memory(True)
        model.release_memory(False)
        assert model.score([1, 5, 20, 30], 2) == pytest.approx(tiny.recomputed(seed, [1, 5], [20, 30]), abs=1e-4)
