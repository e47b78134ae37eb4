"""A Qwen3-VL-MoE model as it is published, whose samples have both images and routed experts."""

import json

import pytest
import torch

import rollout_service
from rollout_service import WeightsRefused
from tests.support import vision_models
from tests.support.docs import code_in
from tests.support.services import settings_in
from tests.support.vision_models import largest_gap, picture, save_vision_model

SCREEN = """
import pathlib

class Screen:
    async def start(self):
        self.turns = 0

    async def step(self, completion):
        self.turns += 1
        image = {"type": "image", "image": pathlib.Path(__file__).with_name("screen.png")}
        return 1.0 if self.turns == 2 else {"role": "user", "content": [image]}
"""
INPUTS = ("input_ids", "attention_mask", "position_ids", "pixel_values", "image_grid_thw", "mm_token_type_ids")


@torch.no_grad()
def check(batch, model):
    tensors = batch.to_torch()
    assert len(tensors["image_grid_thw"]) == 4
    assert set(tensors["versions"][tensors["loss_mask"]].tolist()) == {batch.step}
    assert largest_gap(model, tensors, batch.step) < 1e-4
    logits = model(**{key: tensors[key] for key in INPUTS}, output_router_logits=True).router_logits
    theirs = torch.stack(logits, 1).topk(2).indices.sort().values.view(tensors["routed_experts"].shape)
    for row, length in enumerate(tensors["attention_mask"].sum(1)):
        assert torch.equal(tensors["routed_experts"][row, : length - 1].sort().values.long(), theirs[row, : length - 1])


def test_experts_and_log_probs_are_those_of_transformers_after_each_kind_of_update(engine, on_cluster, tmp_path):
    folders = [save_vision_model(tmp_path / f"model-{seed}", "qwen3_vl_moe", seed) for seed in range(3)]
    models = list(map(vision_models.load, folders))
    (tmp_path / "photo.png").write_bytes(picture(1))
    (tmp_path / "screen.png").write_bytes(picture(2, (70, 130)))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "See <image>", "image": "photo.png"}))
    (tmp_path / "screen.py").write_text(SCREEN)
    settings = settings_in(
        tmp_path,
        folders[0],
        engine=engine | {"max_restarts": 0},
        prompts=str(tmp_path / "rows.jsonl"),
        environment=f"{tmp_path}/screen.py:Screen",
        sampling={"max_new_tokens": 12, "routed_experts": True},
        batch={"groups": 1, "group_size": 2, "max_staleness": 0},
        filters=[],
    )
    with rollout_service.launch(settings) as client:
        check(client.batch(0), models[0])
        client.update_weights(models[1], version=1)
        check(client.batch(1), models[1])

        models[2].save_pretrained(tmp_path / "saved")
        with pytest.raises(WeightsRefused, match="saves this family's experts transposed"):
            client.update_weights(tmp_path / "saved", version=2)
        [recipe] = code_in("weights.md", "Tested models", "python")
        exec(recipe, {"model": models[2], "folder": tmp_path / "saved"})
        client.update_weights(tmp_path / "saved", version=2)
        check(client.batch(2), models[2])
