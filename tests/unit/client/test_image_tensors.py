"""Each family's tensors against transformers' own, and the `transformers` engine's model against those."""

import msgspec
import numpy as np
import pytest
import torch
import transformers

from rollout_service import Batch, Group, TokenSequence, token_logprobs
from rollout_service.engines.embedded.model import TransformersModel
from rollout_service.engines.embedded.server import Generation
from rollout_service.images.files import prepare
from rollout_service.model.files import inspect_model
from rollout_service.trainers.grpo.policy import load_policy
from rollout_service.trainers.grpo.ranks import Ranks
from rollout_service.trainers.grpo.train import parse_options
from tests.support import vision_models
from tests.support.samples import sample_with
from tests.support.vision_models import VISION_FAMILIES, largest_gap, picture, processed, save_vision_model, url_of

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
# The first two have the same ids. One image is scaled down, and one up.
PROMPTS = [
    (f"{IMAGE} or {IMAGE}?", [picture(0, (500, 170)), picture(1, (20, 45))]),
    (f"{IMAGE} or {IMAGE}?", [picture(2, (500, 170)), picture(1, (20, 45))]),
    ("Only text.", []),
]


class Made:
    """A batch that the engine's model has sampled in one pass."""

    def __init__(self, folder):
        self.folder = folder
        self.vision = inspect_model(str(folder)).vision
        self.engine = TransformersModel(path=str(folder), device="cpu", dtype="float32", slots=4)
        self.model = vision_models.load(folder)
        generations = [self._generation(*prompt) for prompt in PROMPTS]
        for step in range(4):
            running = generations[: 3 if step < 2 else 2]
            for generation, token in zip(running, self.engine.step(running), strict=True):
                generation.tokens.append(token)
        row = {"prompt_id": "p:1", "source": "p", "epoch": 0, "prompt": "", "answer": None, "metadata": {}}
        group = Group(group_id=0, samples=list(map(self._sample, generations)), _vision=self.vision, **row)
        self.batch = Batch(step=0, groups=[group], stats={}, loss_tokens=0)

    def _generation(self, text, images):
        generation = Generation(self.engine._tokenizer.encode(text), temperature=0)
        urls = [url_of(prepare(image, self.vision, None).png) for image in images]
        generation.prompt, generation.images = self.engine.expand(generation.prompt, urls)
        return generation

    def _sample(self, generation):
        sequence = TokenSequence(
            prompt_ids=np.array(generation.prompt, np.int32),
            response_ids=np.array(generation.output, np.int32),
            logprobs=np.array([token.logprob for token in generation.tokens], np.float32),
            versions=np.zeros(len(generation.tokens), np.int32),
            loss_mask=np.ones(len(generation.tokens), bool),
            images=list(generation.images),
        )
        return sample_with([sequence])


def made_by(folder, family):
    return Made(save_vision_model(folder, family))


@pytest.fixture
async def made(tmp_path):
    return made_by(tmp_path, "qwen2_5_vl")


@pytest.mark.parametrize("family", VISION_FAMILIES)
async def test_ids_pixels_positions_and_log_probs_are_those_of_transformers(tmp_path, family):
    made = made_by(tmp_path, family)
    tensors = made.batch.to_torch()
    theirs = [processed(tmp_path, *prompt) for prompt in PROMPTS]
    for sample, each in zip(made.batch.samples, theirs, strict=True):
        assert sample.prompt_ids.tolist() == each["input_ids"][0].tolist()
    for key in ("pixel_values", "image_grid_thw"):
        torch.testing.assert_close(tensors[key], torch.cat([each[key] for each in theirs[:2]]), atol=1e-6, rtol=0)
    assert largest_gap(made.model, tensors) < 1e-4
    del tensors["position_ids"]  # the model then works them out for itself
    assert largest_gap(made.model, tensors) < 1e-4
    if not family.startswith("qwen3_5"):  # linear attention carries its state from one sequence to the next
        assert largest_gap(made.model, made.batch.to_torch(packed=True)) < 1e-4


async def test_micro_batches_have_their_own_pixels_and_a_filler_has_no_image_token(made):
    batch = Batch(step=0, groups=made.batch.groups, stats={}, loss_tokens=0, _lengths_by_rank=[[50] * 4])
    parts = list(batch.micro_batches(50))
    assert sorted(len(part.get("image_grid_thw", ())) for part in parts) == [0, 0, 2, 2]
    for part in parts:
        assert part["position_ids"].shape == (4, *part["input_ids"].shape)
        assert torch.equal(part["input_ids"] == made.vision.image_token, part["mm_token_type_ids"].bool())
        assert largest_gap(made.model, part) < 1e-4


async def test_a_batch_with_no_image_keeps_its_form_and_packs_once_its_positions_are_expanded(made):
    [group] = made.batch.groups
    group = msgspec.structs.replace(group, samples=group.samples[2:] * 2, _vision=None)
    tensors = Batch(step=0, groups=[group], stats={}, loss_tokens=0).to_torch(packed=True)
    assert tensors["position_ids"].shape == tensors["input_ids"].shape
    assert largest_gap(made.model, tensors) > 0.01
    assert largest_gap(made.model, tensors | {"position_ids": tensors["position_ids"].expand(4, -1, -1)}) < 1e-4


async def test_a_prefix_is_shared_only_with_the_same_images(made):
    [tensors] = made.batch.micro_batches(9999, share_prefixes=True)
    assert len(tensors["image_grid_thw"]) == 4  # the second image is the same, but follows another
    options = parse_options(["demo", "--model", str(made.folder), "--images"])
    logprobs = token_logprobs(load_policy(options, Ranks(0, 1, torch.device("cpu"))), tensors)
    torch.testing.assert_close(logprobs, tensors["logprobs"], atol=1e-4, rtol=0)


async def test_the_engine_scores_given_tokens_with_their_images(made):
    sample = made.batch.samples[0]
    ids = [*sample.prompt_ids.tolist(), *sample.response_ids.tolist()]
    scored = made.engine.score(ids, len(sample.prompt_ids), tuple(sample.images))
    assert scored == pytest.approx(sample.logprobs, abs=1e-4)


async def test_the_engine_keeps_its_vision_tower_through_an_update_of_the_language_model_alone(tmp_path):
    made = made_by(tmp_path / "start", "qwen3_5")
    before = {name: tensor.clone() for name, tensor in made.engine._model.state_dict().items()}
    trained = transformers.AutoModelForCausalLM.from_pretrained(made.folder)
    for parameter in trained.parameters():
        parameter.data += 1
    trained.save_pretrained(tmp_path / "trained")
    made.engine.load(str(tmp_path / "trained"))
    for name, tensor in made.engine._model.state_dict().items():
        assert torch.equal(tensor, before[name] if ".visual." in name else before[name] + 1), name
