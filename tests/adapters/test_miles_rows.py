"""Each row has the images, the routing and the teacher's log-probs of its own sequence, in Miles's real type."""

from argparse import Namespace

import numpy as np
import pytest
import torch
from miles.utils.types import Sample

from rollout_service import Batch, ConfigError, Group, TokenSequence
from rollout_service.images.vision import vision_of
from rollout_service.trainers.slime.images import ImageInputs
from rollout_service.trainers.slime.layout import RowLayout
from rollout_service.trainers.slime.rows import rows_of
from tests.support.samples import sample_with
from tests.support.vision_models import picture, processed, save_vision_model

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
FIRST, SECOND = picture(0, (112, 56)), picture(1, (56, 84))
# The first sample has three sequences, and the second has one.
PROMPTS = [(f"{IMAGE} or {IMAGE}?", [FIRST, SECOND]), ("Text.", []), (IMAGE, [SECOND]), (f"And {IMAGE}", [SECOND])]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def sequences(model):
    def sequence(number, text, images):
        prompt_ids = processed(model, text, images)["input_ids"][0].numpy().astype(np.int32)
        length = number + 1
        return TokenSequence(
            prompt_ids=prompt_ids,
            response_ids=np.full(length, 70 + number, np.int32),
            logprobs=np.full(length, -1.0 - number, np.float32),
            versions=np.zeros(length, np.int32),
            loss_mask=np.ones(length, bool),
            per_token={"big_logprobs": np.full(length, -10.0 - number, np.float32)},
            routed_experts=np.random.default_rng(number).integers(0, 256, (len(prompt_ids) + number, 2, 2), np.uint8),
            images=images,
        )

    return [sequence(number, *prompt) for number, prompt in enumerate(PROMPTS)]


@pytest.fixture(scope="module")
def rows(model, sequences):
    samples = [sample_with(sequences[:3], reward=1.0), sample_with(sequences[3:])]
    row = {"prompt_id": "p", "source": "p", "epoch": 0, "prompt": "", "answer": None, "metadata": {}}
    group = Group(group_id=0, samples=samples, _vision=vision_of(model)[0], **row)
    batch = Batch(step=0, groups=[group], stats={}, loss_tokens=10)
    images = ImageInputs(Namespace(), vision_of(model)[0])
    layout = RowLayout(step_samples=2, row_multiple=5)
    [rows] = rows_of(batch, layout, images, reward_key=None, teacher_column="big_logprobs")
    return rows


def test_a_row_has_the_columns_of_its_own_sequence(rows, sequences):
    assert [row.reward for row in rows] == [1, 1, 1, 0, 0]
    for number, (row, sequence) in enumerate(zip(rows[:4], sequences, strict=True)):
        assert type(row) is Sample
        row.validate()
        assert row.tokens == [*sequence.prompt_ids, *[70 + number] * (number + 1)]
        assert row.rollout_log_probs == [-1 - number] * (number + 1)
        assert row.teacher_log_probs == [-10 - number] * (number + 1)
        assert row.rollout_routed_experts.tolist() == sequence.routed_experts.tolist()


def test_a_rows_images_are_the_processors(rows, model):
    assert rows[1].multimodal_train_inputs is None
    assert len({row.multimodal_train_inputs["pixel_values"].data_ptr() for row in rows[2:4]}) == 1
    for number in (0, 2):
        expected = processed(model, *PROMPTS[number])
        expected = {name: expected[name] for name in ("pixel_values", "image_grid_thw")}
        torch.testing.assert_close(rows[number].multimodal_train_inputs, expected)


def test_a_filler_has_every_column_and_no_image_or_loss(rows, model):
    filler = rows[4]
    filler.validate()
    assert (filler.loss_mask, filler.teacher_log_probs, filler.multimodal_train_inputs) == ([0], [0], None)
    assert filler.rollout_routed_experts.shape == (1, 2, 2)
    assert vision_of(model)[0].image_token not in filler.tokens


def test_packed_images_on_fsdp_are_refused(model, sequences):
    args = Namespace(train_backend="fsdp", use_dynamic_batch_size=True, max_tokens_per_gpu=4096)
    vision, _ = vision_of(model)
    assert ImageInputs(args, None).of(sequences[1]) is None
    with pytest.raises(ConfigError, match="--max-tokens-per-gpu 1"):
        ImageInputs(args, vision)


def test_on_fsdp_a_sequence_of_text_ends_with_an_image_that_has_no_loss(model, sequences):
    vision, _ = vision_of(model)
    args = Namespace(train_backend="fsdp", use_dynamic_batch_size=False, micro_batch_size=1, qkv_format="thd")
    args.data_pad_size_multiplier = 128
    images = ImageInputs(args, vision)
    assert images.fitted(sequences[0]) is sequences[0]
    text = sequences[1]
    fitted = images.fitted(text)
    assert fitted.response_ids.tolist() == [71, 71, vision.start_token, *[vision.image_token] * 4, vision.end_token]
    assert fitted.loss_mask.tolist() == [True] * 2 + [False] * 6
    assert fitted.per_token["big_logprobs"].tolist() == [-11] * 2 + [0] * 6
    assert fitted.routed_experts[:-6].tolist() == text.routed_experts.tolist()
    inputs = images.of(fitted)
    assert (inputs["image_grid_thw"].tolist(), inputs["position_ids"].shape) == ([[1, 4, 4]], (4, 1, 128))
