"""A run with images from a row, an environment and an agent, for each engine that makes tokens."""

import base64
import dataclasses
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from rollout_service import open_run
from rollout_service.cli import export
from rollout_service.cli.verify import verify
from rollout_service.config.loading import load_config
from tests.support import vision_models
from tests.support.services import Service, eventually
from tests.support.vision_models import largest_gap, picture, processed, save_vision_model

PHOTO = picture(1, (300, 200), "JPEG")  # it is scaled down
SCREEN = picture(2, (70, 130))
CODE = """
import base64, openai, pathlib, time
from concurrent.futures import ThreadPoolExecutor
HERE = pathlib.Path(__file__).parent

def parity(response_ids):
    return float(response_ids[0] % 2)

class Screen:
    async def start(self):
        self.turns = 0

    async def step(self, completion):
        self.turns += 1
        parts = [{"type": "text", "text": "Now "}, {"type": "image", "image": HERE / "screen.png"}]
        return 1.0 if self.turns == 2 else {"role": "user", "content": parts}

def wait_for(name):
    while not (HERE / name).exists():
        time.sleep(0.05)

def solve(prompt, metadata, seed):
    url = "data:image/png;base64," + base64.b64encode((HERE / "screen.png").read_bytes()).decode()
    screen = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    create = openai.OpenAI().chat.completions.create

    def after(messages, tokens):
        return [*messages, create(model="any", messages=messages, max_tokens=tokens).choices[0].message, screen]

    if metadata.get("late"):
        wait_for("go")
        long = ThreadPoolExecutor().submit(after, prompt, 300)
        after(prompt, 6)  # the long turn is under way once this has ended
        (HERE / f"begun-{seed}").touch()
        wait_for("updated")
        after(long.result(), 8)
    else:
        after(after(after(prompt, 5), 6), 7)
    return 1.0
"""
ROWS = {
    "two": {
        "prompt": "Is <image> like <image>?",
        "images": [{"bytes": base64.b64encode(PHOTO).decode()}, "screen.png"],
    },
    "screens": {"prompt": "Look."},
    "agent": {"prompt": "Act.", "image": "photo.jpg"},
    "text": {"prompt": "Only text."},
    "opened": {"prompt": "See <image>", "image": "photo.jpg"},
    "late": {"prompt": "Go on.", "image": "photo.jpg", "late": True},
}


def _sets(folder):
    """One for each row. The last has a batch to itself."""
    (folder / "photo.jpg").write_bytes(PHOTO)
    (folder / "screen.png").write_bytes(SCREEN)
    for name, row in ROWS.items():
        (folder / f"{name}.jsonl").write_text(json.dumps(row))
        yield {"path": f"{folder}/{name}.jsonl", "sampling": {"max_new_tokens": 300 if "late" in row else 24}}


def _in_order(batch):
    return dataclasses.replace(batch, groups=sorted(batch.groups, key=lambda group: group.group_id))


class ImageRuns:
    """The tests share one service, and run in their order."""

    @pytest.fixture(scope="class")
    @classmethod
    def folders(cls, tmp_path_factory):
        return [save_vision_model(tmp_path_factory.mktemp("vision"), seed=seed) for seed in range(2)]

    @pytest.fixture(scope="class")
    @classmethod
    def service(cls, engine, cluster, folders, tmp_path_factory):
        folder = tmp_path_factory.mktemp("images")
        service = Service(
            folder,
            folders[0],
            cluster,
            code=CODE,
            engine=engine,
            prompts=list(_sets(folder)),
            environment={"function": f"{folder}/mine.py:Screen", "sets": ["screens", "opened"]},
            agent={"function": f"{folder}/mine.py:solve", "sets": ["agent", "late"]},
            teachers=[{"name": "big", "model": str(folders[1]), "dtype": "float32"}],
            filters=[],
            shuffle=False,
            epochs=1,
            batch={"groups": 5, "group_size": 2, "max_staleness": 1},
        )
        with service:
            yield service

    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, service):
        with service.connect() as client:
            client.batch(0, timeout=180)  # it would never be full if a row failed
            yield client

    def test_an_episode_with_an_image_in_its_second_turn_has_the_processors_ids_and_pixels(self, client, folders):
        batch = _in_order(client.batch(0))
        tensors = batch.to_torch()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folders[0])
        for sample in batch.groups[1].samples:
            # Random bytes do not survive decoding, so the model's own tokens are put in afterwards.
            turns = np.split(sample.response_ids, np.flatnonzero(np.diff(sample.loss_mask)) + 1)[::2]
            messages = [each | {"content": "\0"} if each["role"] == "assistant" else each for each in sample.messages]
            theirs = processed(folders[0], vision_models.rendered(folders[0], messages[:-1]), [SCREEN])
            ids = theirs["input_ids"][0].tolist()
            place = ids.index(*tokenizer.encode("\0"))
            first = [token for token in turns[0].tolist() if token != tokenizer.eos_token_id]
            assert [*sample.prompt_ids, *sample.response_ids] == [*ids[:place], *first, *ids[place + 1 :], *turns[1]]
        originals = [PHOTO, SCREEN] * 2 + [SCREEN] * 2 + [PHOTO, SCREEN, SCREEN] * 2 + [PHOTO, SCREEN] * 2
        theirs = processed(folders[0], "<|image_pad|> " * len(originals), originals)
        assert torch.equal(tensors["image_grid_thw"], theirs["image_grid_thw"])
        torch.testing.assert_close(tensors["pixel_values"], theirs["pixel_values"], atol=1e-6, rtol=0)

    def test_log_probs_are_those_of_transformers_in_every_form(self, client, folders):
        batch = client.batch(0)
        shards = [client.batch(0, rank=rank, world_size=5) for rank in range(5)]
        forms = {
            "padded": [batch.to_torch()],
            "packed": [batch.to_torch(packed=True)],
            "micro-batches of shards": [each for shard in shards for each in shard.micro_batches(400)],
        }
        model = vision_models.load(folders[0])
        for name, parts in forms.items():
            gap = max(largest_gap(model, tensors) for tensors in parts)
            tokens = sum(int(tensors["loss_mask"].sum()) for tensors in parts)
            print(f"{name}: {tokens} tokens, largest gap {gap:.2g}")
            assert (tokens, gap) == (batch.loss_tokens, pytest.approx(0, abs=1e-4))

    def test_a_teacher_sees_the_images_too(self, client, folders):
        tensors = client.batch(0).to_torch()
        taught = tensors | {"logprobs": tensors["big_logprobs"]}
        assert largest_gap(vision_models.load(folders[1]), taught) < 1e-4

    def test_a_group_holds_each_image_once_and_the_history_none(self, service, client):
        groups = _in_order(client.batch(0)).groups
        distinct = [{id(image) for sample in group.samples for image in sample.images} for group in groups]
        assert list(map(len, distinct)) == [2, 1, 2, 0, 2]
        assert groups[0].metadata == {"images": [None, "screen.png"]}
        held = sum(len(image) for group in groups for image in {*group.samples[0].images})
        assert held < len(service.request("/v1/batch?step=0&whole=true&compact=true")[1]) < held + 2**15
        history = eventually(lambda: open_run(service.folder / "run").samples(0).to_pylist())
        assert max(len(row["prompt"] + row["metadata"] + (row["messages"] or "")) for row in history) < 2000
        for group in groups:
            status, page = service.request(f"/page/group?step=0&group={group.group_id}")
            assert (status, len(page) < 10_000) == (200, True)

    def test_an_export_has_each_image_once_and_verify_reads_it(self, service, client, tmp_path, capsys):
        groups, _ = export._batch(client._link, 0)
        export._write(tmp_path, 0, groups, [])
        rows = pq.read_table(tmp_path / "batch-000000.parquet").to_pylist()
        exported = [[(tmp_path / path).read_bytes() for path in row["images"][-1]] for row in rows]
        assert exported == [sample.images for sample in client.batch(0).samples]
        assert len(list((tmp_path / "images").iterdir())) == 2
        for source in (str(tmp_path), service.url):
            assert verify(load_config(service.folder / "config.yaml"), source, None, None, 64) == 0
            assert "The log-probs match" in capsys.readouterr().out

    def test_a_sample_spans_an_update_that_changes_the_vision_tower_too(self, service, client, folders):
        (service.folder / "go").touch()
        eventually(lambda: len(list(service.folder.glob("begun-*"))) == 2, every=0.01)
        client.update_weights(folders[1], version=1)
        (service.folder / "updated").touch()
        batch = client.batch(1)
        print("tokens by version:", [np.bincount(sample.versions[sample.loss_mask]) for sample in batch.samples])
        assert all(
            {0, 1} <= {*np.concatenate([each.versions for each in sample.sequences])} for sample in batch.samples
        )
        for version, folder in enumerate(folders):
            gap = largest_gap(vision_models.load(folder), batch.to_torch(), version)
            print(f"version {version}: largest gap {gap:.2g}")
            assert gap < 1e-4
