"""What an engine is sent for images, and what becomes of an image token that the model samples."""

import msgspec
import numpy as np
import pytest

from rollout_service.engines.embedded.server import Token
from rollout_service.engines.errors import Refusal
from rollout_service.images.files import prepare
from tests.support.contract import running
from tests.support.fake_engine import VISION
from tests.support.services import attached
from tests.support.vision_models import picture, url_of

IMAGE = prepare(picture(0), VISION, None)
ONE_TOKEN = [9, VISION.start_token, VISION.image_token, VISION.end_token]


@pytest.fixture
async def ask(fake, tiny_model, tmp_path):
    fake.model.stops = False
    async with running(tiny_model, attached(fake), tmp_path) as rig:

        async def ask():
            request = rig.request(prompt=VISION.expanded(np.array(ONE_TOKEN, np.int32), [IMAGE.tokens]))
            request.images = [IMAGE.png]
            request.vision = VISION
            return await rig.engine.sample(request)

        yield ask


def stray_when(fake, condition, token=VISION.image_token):
    usual = fake.model._token
    fake.model._token = lambda each: Token(token, -1.0, 0.0) if condition(each) else usual(each)


async def test_the_engine_is_sent_bytes_and_one_token_for_each_image(ask, fake):
    await ask()
    [body] = fake.requests
    assert (body["input_ids"], body["image_data"]) == (ONE_TOKEN, [url_of(IMAGE.png)])


async def test_an_engine_that_expands_an_image_otherwise_is_not_believed(ask, fake):
    fake.model.vision = msgspec.structs.replace(VISION, min_pixels=20000)
    with pytest.raises(Refusal, match="other tokens of the prompt and its images"):
        await ask()


@pytest.mark.parametrize("token", VISION.placeholders)
async def test_a_stray_token_is_drawn_again_and_never_sent_or_delivered(ask, fake, token):
    stray_when(fake, lambda each: len(each.tokens) == 5 and each.sampling_seed == 1, token)
    response = await ask()
    assert (len(response.ids), len(response.logprobs), len(response.text.split())) == (12, 12, 12)
    assert token not in response.ids
    assert [body["input_ids"] for body in fake.requests] == [ONE_TOKEN, ONE_TOKEN + response.ids[:5].tolist()]


async def test_a_model_that_insists_on_one_is_cut_off_or_refused(ask, fake):
    stray_when(fake, lambda each: each.length == len(ONE_TOKEN) + IMAGE.tokens + 2)
    response = await ask()
    assert (len(response.ids), response.finish_reason) == (3, "length")
    stray_when(fake, lambda _: True)
    with pytest.raises(Refusal, match="begins its response with an image token"):
        await ask()
