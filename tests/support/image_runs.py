"""A run with images from a row, an environment and an agent, for each engine that makes tokens."""

import base64
import json

import numpy as np
import pytest
import torch
import transformers

from rollout_service import open_run
from tests.support import vision_models
from tests.support.services import ROOT, Service, eventually
from tests.support.vision_models import largest_gap, picture, processed, save_vision_model

PHOTO = picture(1, (300, 200), "JPEG")  # it is scaled down
SCREEN = picture(2, (70, 130))
CODE = """
import base64, pathlib, time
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

def solve(prompt, metadata):
    import openai
    while not (HERE / f"go-{metadata['step']}").exists():
        time.sleep(0.05)
    url = "data:image/png;base64," + base64.b64encode((HERE / "screen.png").read_bytes()).decode()
    for tokens in metadata["turns"]:
        (HERE / f"asking-{tokens}").touch()
        reply = openai.OpenAI().chat.completions.create(model="any", messages=prompt, max_tokens=tokens)
        prompt += [reply.choices[0].message, {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    return 1.0
"""


def _sets(folder):
    """Two batches of three groups. The agent's second row waits until the first batch has been read."""
    (folder / "photo.jpg").write_bytes(PHOTO)
    (folder / "screen.png").write_bytes(SCREEN)
    embedded = {"bytes": base64.b64encode(PHOTO).decode(), "path": None}
    sets = {
        "rows": [{"prompt": "Is <image> like <image>?", "images": [embedded, "screen.png"]}, {"prompt": "Only text."}],
        "screens": [{"prompt": "Look."}],
        "agents": [
            {"prompt": "Act.", "image": "photo.jpg", "step": 0, "turns": [5, 6, 7]},
            {"prompt": "Go on.", "image": "photo.jpg", "step": 1, "turns": [400]},
        ],
    }
    order = [("rows", 0), ("screens", 0), ("agents", 0), ("rows", 1), ("rows", 0), ("agents", 1)]
    entries = []
    for index, (name, row) in enumerate(order):
        (folder / f"{name}{index}.jsonl").write_text(json.dumps(sets[name][row]))
        limit = sum(sets[name][row].get("turns", [24]))
        entries.append({"path": str(folder / f"{name}{index}.jsonl"), "sampling": {"max_new_tokens": limit}})
    return entries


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
        (folder / "go-0").touch()
        service = Service(
            folder,
            folders[0],
            cluster | {"PYTHONPATH": str(ROOT)},
            code=CODE,
            engine=engine,
            prompts=_sets(folder),
            environment={"function": f"{folder}/mine.py:Screen", "sets": ["screens1"]},
            agent={"function": f"{folder}/mine.py:solve", "sets": ["agents2", "agents5"]},
            filters=[],
            shuffle=False,
            epochs=1,
            batch={"groups": 3, "group_size": 2, "max_staleness": 1},
        )
        with service:
            yield service

    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, service):
        with service.connect() as client:
            yield client

    def test_an_episode_with_an_image_in_its_second_turn_has_the_processors_ids_and_pixels(self, client, folders):
        batch = client.batch(0)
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
        originals = [PHOTO, SCREEN] * 2 + [SCREEN] * 2 + [PHOTO, SCREEN, SCREEN] * 2
        theirs = processed(folders[0], "<|image_pad|> " * len(originals), originals)
        assert torch.equal(tensors["image_grid_thw"], theirs["image_grid_thw"])
        torch.testing.assert_close(tensors["pixel_values"], theirs["pixel_values"], atol=1e-6, rtol=0)

    def test_log_probs_are_those_of_transformers_in_every_form(self, client, folders):
        batch = client.batch(0)
        shards = [client.batch(0, rank=rank, world_size=3) for rank in range(3)]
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

    def test_a_group_holds_each_image_once_and_the_history_none(self, service, client):
        groups = client.batch(0).groups
        distinct = [{id(image) for sample in group.samples for image in sample.images} for group in groups]
        assert list(map(len, distinct)) == [2, 1, 2]
        assert groups[0].metadata == {"images": [None, "screen.png"]}
        held = sum(len(image) for group in groups for image in {*group.samples[0].images})
        assert held < len(service.request("/v1/batch?step=0&whole=true&compact=true")[1]) < held + 2**15
        history = eventually(lambda: open_run(service.folder / "run").samples(0).to_pylist())
        assert max(len(row["prompt"] + row["metadata"] + (row["messages"] or "")) for row in history) < 2000
        for group in groups:
            status, page = service.request(f"/page/group?step=0&group={group.group_id}")
            assert (status, len(page) < 10_000) == (200, True)

    def test_a_sample_spans_an_update_that_changes_the_vision_tower_too(self, service, client, folders):
        (service.folder / "go-1").touch()
        eventually((service.folder / "asking-400").exists, every=0.01)
        client.pause()
        client.resume()
        client.update_weights(folders[1], version=1)
        batch = client.batch(1)
        print([np.bincount(s.versions) for s in batch.samples])
        assert any(set(sample.versions) == {0, 1} for sample in batch.groups[2].samples)
        for version, folder in enumerate(folders):
            gap = largest_gap(vision_models.load(folder), batch.to_torch(), version)
            print(f"version {version}: largest gap {gap:.2g}")
            assert gap < 1e-4
