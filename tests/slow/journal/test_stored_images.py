import json

import pytest

from rollout_service import wire
from rollout_service.model.files import inspect_model
from rollout_service.protocol import Page
from tests.support.scripted_engine import ScriptedEngine
from tests.support.services import Service, attached, eventually
from tests.support.vision_models import picture, save_vision_model


def test_images_count_towards_the_byte_bound_and_outlive_a_restart_and_their_files(cluster, tmp_path):
    model = save_vision_model(tmp_path / "model")
    images = {f"{seed}.png": picture(seed, (196, 196)) for seed in range(20)}
    images["0.png"] = images["0.png"][:1000]
    for name, content in images.items():
        (tmp_path / name).write_bytes(content)
    rows = (json.dumps({"prompt": "<image>", "image": name}) for name in ["gone.png", *images])
    (tmp_path / "set.jsonl").write_text("\n".join(rows))
    size = len(images["1.png"])
    with ScriptedEngine(model, lambda *_: "Hi.") as engine:
        engine.model.vision = inspect_model(str(model)).vision
        settings = {"engine": attached(engine), "prompts": [f"{tmp_path}/set.jsonl"], "filters": [], "shuffle": False}
        service = Service(tmp_path, model, cluster, batch={"groups": 2, "max_staleness": 0}, **settings)
        with service, service.connect() as client:
            before = client.batch(0)
            held = eventually(lambda: service.metrics()["rollout_queued_bytes",])
            assert held == pytest.approx(2 * size, rel=0.1)
        assert "Skipping the prompt set:1: its image 1 (gone.png): there is no file" in service.output
        assert (
            "set:2 is set aside for the rest of this run: its image 1 (0.png): it cannot be decoded" in service.output
        )
        for name in ("1.png", "2.png"):
            (tmp_path / name).unlink()
        with service.start(), service.connect() as client:
            after = client.batch(0)
            added = client.add_rows([{"prompt": "<image>", "images": [picture(99, (56, 56))]}])
            plain = wire.decode(service.request("/v1/batch?step=0&whole=true")[1], Page)
            for step in range(1, 10):
                client.update_weights(model, version=step)
                late = client.batch(step)
    assert [group.prompt_id for group in late.groups if group.prompt_id in added] == ["set:22"]
    assert [1, 4, 4] in late.to_torch()["image_grid_thw"].tolist()
    assert [sample.images for sample in after.samples] == [sample.images for sample in before.samples]
    assert after.to_torch()["image_grid_thw"].tolist() == [[1, 14, 14]] * 8
    assert wire.decode_sample(plain.groups[0].samples[0]).images == before.samples[0].images
