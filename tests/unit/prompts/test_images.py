"""Rows with images, from the file to the ids and to what a worker prepares."""

import base64
import io
import json
import os
import shutil
import struct
import zlib

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.sampling import SamplingConfig
from rollout_service.core.messages import Generate
from rollout_service.episodes.images import EpisodeImages, ImageLoader
from rollout_service.episodes.messages import GenerateRequest, prompt_of
from rollout_service.errors import ConfigError
from rollout_service.images import files, sources
from rollout_service.images.vision import BadImage
from rollout_service.model.files import inspect_model
from rollout_service.prompts.fields import to_row
from rollout_service.prompts.images import without_embedded_images
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.prompts.table import load_table
from rollout_service.wire import decode_row
from tests.support.chat_models import dialogue_of
from tests.support.vision_models import picture, processed, rendered, save_vision_model, url_of
from tests.support.world import config_of

WIDE = picture(0, (112, 56))  # the model takes both at these sizes
TALL = picture(1, (56, 140))
IMAGE = {"type": "image"}


def said(*parts):
    return [{"role": "user", "content": [text(part) if isinstance(part, str) else part for part in parts]}]


def text(words):
    return {"type": "text", "text": words}


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def set_of(model, tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/wide.png").write_bytes(WIDE)
    (tmp_path / "pictures/tall.png").write_bytes(TALL)

    def set_of(*rows, suffix=".jsonl", model=model, **settings):
        path = tmp_path / f"train{suffix}"
        if suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(list(rows)), path)
        elif rows:
            path.write_text("\n".join(map(json.dumps, rows)))
        source = PromptsConfig(**({"path": path} if rows else {}) | settings)
        table = load_table([source], lambda _: False, tmp_path)
        return PromptSet(table, inspect_model(str(model)), SamplingConfig(max_new_tokens=8))

    return set_of


async def prepared(prompts, model):
    """The first row's images, as a worker gets them."""
    prompts.ids(0)
    generate = Generate(group_id=0, row=0, evaluation=None, seeds={0: 1}, lineage=0, least_version=0)
    wanted = GenerateRequest(generate, prompt_of(prompts, 0, config_of()))
    images = await EpisodeImages(ImageLoader(dialogue_of(model)[0]), wanted, prompts.table.source_of(0)).of_the_row()
    return [np.asarray(PIL.Image.open(io.BytesIO(image.png))) for image in images]


async def assert_shown(prompts, model, messages):
    assert prompts.fault_of(0) is None
    assert prompts.ids(0).tolist() == processed(model, rendered(model, messages), [WIDE, TALL])["input_ids"][0].tolist()
    for ours, original in zip(await prepared(prompts, model), [WIDE, TALL], strict=True):
        assert np.array_equal(ours, PIL.Image.open(io.BytesIO(original)))


VERL = [{"role": "user", "content": "Is <image> like <image>?"}]
BETWEEN = said("Is ", IMAGE, " like ", IMAGE, "?")
PATHS = ["pictures/wide.png", "pictures/tall.png"]
LAYOUTS = {
    "verl's bytes": {"prompt": VERL, "images": [{"bytes": WIDE, "path": "gone.png"}, {"bytes": TALL, "path": None}]},
    "verl's paths": {"prompt": VERL, "images": [{"image": PATHS[0]}, {"path": PATHS[1]}]},
    "bare bytes": {"prompt": VERL[0]["content"], "images": [WIDE, TALL]},
    "a spreadsheet's header": {"PROMPT": VERL, "IMAGES ": PATHS},
    "a list as text": {"prompt": VERL, "images": json.dumps(PATHS)},
    "TRL's parts": {"prompt": BETWEEN, "images": [{"bytes": WIDE}, {"bytes": TALL}]},
    "OpenAI's parts": {"prompt": said("Is ", by_url(url_of(WIDE)), " like ", by_url(PATHS[1]), "?")},
    "some of each": {"prompt": said("Is ", IMAGE, " like ", IMAGE | {"image": PATHS[1]}, "?"), "image": PATHS[0]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_each_layout_gives_the_processors_ids(set_of, model, layout):
    prompts = set_of(LAYOUTS[layout], suffix=".parquet")
    await assert_shown(prompts, model, BETWEEN)
    kept = without_embedded_images(prompts.table.row(0), prompts.table.source_of(0))
    assert len(kept) < 300
    assert prompts.stored_bytes(0) == len(kept) + prompts.ids(0).nbytes


async def test_without_placeholders_images_come_first_and_templates_still_apply(set_of, model, tmp_path):
    row = {"prompt": "Alike?", "Photos": [f"file://{tmp_path}/{PATHS[0]}", url_of(TALL)]}
    prompts = set_of(row, image_field="photos", template="{prompt} Be brief.")
    await assert_shown(prompts, model, said(IMAGE, IMAGE, "Alike? Be brief."))
    with pytest.raises(ConfigError, match=r"no field 'photo'.*Check image_field"):
        set_of(row, image_field="photo")


def test_metadata_may_have_keys_that_are_not_text():
    row = to_row({"prompt": "Hi", "metadata": {1: 2}}, PromptsConfig(path="rows.parquet"), needs_answer=False)
    assert row.metadata == {1: 2}


async def test_paths_begin_at_the_folder_of_a_pattern_or_else_the_working_directory(
    set_of, model, tmp_path, monkeypatch
):
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/a.jsonl").write_text(json.dumps({"prompt": VERL, "images": [f"../{PATHS[0]}", "tall.png"]}))
    monkeypatch.chdir(tmp_path / "pictures")
    await assert_shown(set_of(path=tmp_path / "shards/*.jsonl"), model, BETWEEN)


def with_size(png, width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("images", "fault"),
    [
        (["gone.png"], "its image 1 (gone.png): there is no file"),
        (["pipe.png"], "there is no file"),
        ([url_of(b"not an image")], "its image 1: it is not a PNG"),
        (["data:image/png;base64,A"], "not valid base64"),
        ([url_of(with_size(WIDE, 9000, 9000))], "too large"),
        ([url_of(with_size(WIDE, 90000, 90000))], "too large"),
        (["huge.png"], "too large: 65 MiB"),
        ([url_of(picture(0, (1, 300)))], "1 by 300 pixels"),
        (["http://127.0.0.1:9/a.png"], "is a URL, and none is fetched"),
        ([None], "where a path, bytes or a data URL is expected"),
        ([], "its field 'images' is empty"),
        (PATHS, "<image> 1 times, and the row has 2 images"),
    ],
    ids=range(12),
)
def test_a_bad_image_makes_its_row_unusable_by_name(set_of, tmp_path, caplog, images, fault):
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "huge.png").touch()
    os.truncate(tmp_path / "huge.png", sources.MAX_IMAGE_BYTES + 2**20)
    prompts = set_of({"prompt": "<image>", "images": images}, {"prompt": "<image>", "images": PATHS[:1]})
    assert [prompts.length(row) is None for row in range(2)] == [True, False]
    assert "Skipping the prompt train:1" in caplog.text
    assert fault in prompts.skipped[0]


def test_an_image_token_that_a_row_spells_is_text(set_of):
    prompts = set_of(
        {"prompt": "<image><|image_pad|>", "images": PATHS[:1]}, {"prompt": "<image>", "images": PATHS[:1]}
    )
    assert prompts.length(0) == prompts.length(1) + len("<|image_pad|>")
    assert "<|vision_end|><|image_pad|>" in prompts.text(0)


def test_other_faults_of_a_row_with_images(set_of):
    row = {"prompt": "<image>", "images": PATHS[:1]}
    assert "image or video token" in set_of(row, system_prompt="<|image_pad|>").fault_of(0)
    assert "need a chat template" in set_of(row, chat=False).fault_of(0)
    assert "2 empty image parts" in set_of(row | {"prompt": BETWEEN}).fault_of(0)
    assert "too large" in set_of(row | {"images": [WIDE + bytes(13 * 2**20)]}, suffix=".parquet").fault_of(0)


def test_image_tokens_count_towards_the_length_and_max_pixels_lowers_them(set_of):
    row = {"prompt": "<image>", "image": url_of(picture(0, (196, 196)))}
    text_tokens = set_of({"prompt": "ab"}).length(0)  # as many as the two around an image
    assert set_of(row).length(0) == text_tokens + 49
    assert set_of(row, max_tokens=text_tokens + 48).fault_of(0).startswith("too long")
    assert set_of(row, max_pixels=112 * 112).length(0) == text_tokens + 16


async def test_only_a_worker_decodes_pixels_and_no_file_is_opened_at_the_start(set_of, model, tmp_path):
    prompts = set_of({"prompt": "<image>", "images": ["late.png"]})
    (tmp_path / "late.png").write_bytes(WIDE[:2000])
    assert prompts.length(0)
    with pytest.raises(BadImage, match=r"its image 1 \(late.png\): it cannot be decoded"):
        await prepared(prompts, model)
    (tmp_path / "late.png").unlink()
    with pytest.raises(BadImage, match="can no longer be read"):
        await prepared(prompts, model)


def test_an_image_is_turned_upright_and_laid_on_white(model):
    vision = inspect_model(str(model)).vision
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    clear = files.as_png(PIL.Image.new("RGBA", (56, 56)))
    photo, drawing = (
        PIL.Image.open(io.BytesIO(files.prepare(content, vision, None).png))
        for content in (picture(0, (112, 56), "JPEG", exif=turned), clear)
    )
    assert (photo.size, dict(photo.getexif())) == ((56, 112), {})
    assert (drawing.mode, drawing.getcolors()) == ("RGB", [(56 * 56, (255, 255, 255))])


def test_a_field_that_is_not_an_image_is_left_alone(set_of):
    plain = set_of({"prompt": "Fix it."}).ids(0).tolist()
    assert set_of({"prompt": "Fix it.", "image": "python:3.11"}).ids(0).tolist() == plain
    assert set_of({"prompt": "docker run <image> fails", "image": "python:3.11"}).fault_of(0) is None
    assert "set image_field: false" in set_of({"prompt": "Fix it.", "image": "gone.png"}).fault_of(0)
    assert set_of({"prompt": "Fix it.", "image": PATHS[0]}, image_field=False).ids(0).tolist() == plain


@pytest.mark.parametrize(("family", "cause"), [(None, "takes only text"), ("gemma3", "not supported for gemma3")])
def test_another_model_runs_on_the_text_only_if_told_to(set_of, tiny_model, tmp_path, family, cause):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    if family:
        config = json.loads((other / "config.json").read_text()) | {"model_type": family, "vision_config": {}}
        (other / "config.json").write_text(json.dumps(config))
    row = {"prompt": "w1 <image>", "images": [{"bytes": WIDE}]}
    fault = set_of(row, suffix=".parquet", model=other).fault_of(0)
    assert cause in fault
    assert "set image_field: false" in fault
    prompts = set_of(row, row, suffix=".parquet", model=other, image_field=False)
    assert all(map(prompts.length, range(2)))
    assert prompts.image_files(0) is None
    assert decode_row(prompts.table.row(0)).metadata == {"images": [{"bytes": base64.b64encode(WIDE).decode()}]}
    assert cause in set_of({"prompt": said(by_url(PATHS[0]))}, model=other).fault_of(0)


def test_the_same_question_about_another_image_is_no_duplicate(tmp_path):
    rows = [
        json.dumps({"prompt": "<image>", "image": name, "id": n}) for n, name in enumerate(["a.png", "b.png", "a.png"])
    ]
    (tmp_path / "set.jsonl").write_text("\n".join(rows))
    assert load_table([PromptsConfig(path=tmp_path / "set.jsonl")], lambda _: False, tmp_path).duplicates == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"image": [[0, 255], [255, 0]]}, "its image 1: it is an array of numbers"),
        ({"images": [[[[0.5] * 3] * 2] * 2]}, "its image 1: it is an array of numbers"),
        ({"image": "scan.dcm"}, "its image 1 (scan.dcm)"),
    ],
)
def test_a_row_whose_image_cannot_be_read_does_not_run_as_text(set_of, fields, cause):
    assert cause in set_of({"prompt": "Which side is darker?", **fields}).fault_of(0)


def test_a_trainer_can_be_told_beforehand_whether_images_may_come(set_of, model, tiny_model):
    plain = {"prompt": "Hello", "images": []}
    shown = {"prompt": "<image>Hello", "images": ["pictures/wide.png"]}
    assert set_of(plain, shown).may_show_images
    assert set_of({"prompt": [{"role": "user", "content": [by_url(url_of(WIDE))]}]}).may_show_images
    assert not set_of(plain).may_show_images
    assert not set_of(shown, image_field=False).may_show_images
    assert not set_of(shown, model=tiny_model).may_show_images
    table = set_of(plain).table
    assert PromptSet(table, inspect_model(str(model)), SamplingConfig(), played=["train"]).may_show_images


@pytest.mark.parametrize("kind", ["video", "audio"])
def test_a_row_with_video_or_audio_does_not_run_as_text(set_of, kind):
    question = f"<{kind}>What happens?"
    prompts = set_of({"prompt": question, f"{kind}s": ["clip"]}, {"prompt": question, f"{kind}s": []})
    assert (prompts.length(0), prompts.length(1) > 0) == (None, True)
    assert f"it has {kind}" in prompts.skipped[0]
