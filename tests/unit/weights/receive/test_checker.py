"""Updates that would be served as other weights than the trainer has. They go through the client's own sender."""

import asyncio
import contextlib
import json
import shutil
import uuid

import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout_service import WeightsRefused
from rollout_service.core.messages import Weights, digests_differ
from rollout_service.model.files import inspect_model
from rollout_service.protocol import Rendezvous, SetWeights
from rollout_service.weights.format.adapter_base import AdapterBase
from rollout_service.weights.format.checkpoints import LanguageModelChecker, fingerprint
from rollout_service.weights.format.layout import Layout
from rollout_service.weights.receive.adapter_store import AdapterStore
from rollout_service.weights.receive.checker import UpdateChecker
from rollout_service.weights.send.sender import TensorSender
from tests.support import families, tiny
from tests.support.world import config_of

ANOTHER_BASE = "frozen base is not"
NOT_IN_THE_TOWER = r"(?!.*vision_tower).*\.(q_proj|v_proj|o_proj)"


class Link:
    """Hands a client's calls straight to the intake of a service on `start`."""

    def __init__(self, start, run_dir):
        config = config_of(model=str(start), engine={"lora": {"max_rank": 8, "alpha": 8}})
        checker = LanguageModelChecker(str(start))
        self.intake = UpdateChecker(config, inspect_model(str(start)), checker=checker, run_dir=run_dir)
        self.store = AdapterStore(run_dir)
        self.store.folder.mkdir(exist_ok=True)
        self.current = Weights(0)

    def upload_adapter(self, data):
        upload = uuid.uuid4().hex
        self.store.upload_path(upload).write_bytes(data)
        return upload

    def call(self, call, _kind=None):
        async def examine():
            async with self.intake.examined(call, self.current) as self.contents:
                return 0

        return asyncio.run(examine())

    def send(self, weights):
        TensorSender(self).send(SetWeights(id="1", version=1), weights, None)
        return self.contents

    def send_folder(self, folder, version=1):
        self.call(SetWeights(id="1", version=version, path=str(folder)))
        return self.contents


@pytest.fixture
def start(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "start")


@pytest.fixture
def link(start, tmp_path):
    return Link(start, tmp_path)


def adapted(folder, **options):
    return families.with_adapter(families.trained(folder, 0), 1, **options)


def reusing_a_buffer(model):
    buffer = torch.empty(2**17)
    for name, tensor in model.state_dict().items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    "form", [lambda it: it, lambda it: it.state_dict(), lambda it: it.named_parameters(), reusing_a_buffer]
)
def test_a_peft_model_is_taken_only_on_the_engines_base(link, start, form):
    assert link.send(form(adapted(start))).adapter
    on_merged = families.with_adapter(adapted(start, target_modules=["down_proj"]).merge_and_unload(), 1)
    with pytest.raises(WeightsRefused, match=rf"{ANOTHER_BASE}.* layers\.0\.mlp\.down_proj\.weight differs"):
        link.send(form(on_merged))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "glm4_moe", "mixtral", "qwen3_5", "gemma3", "gpt_oss"])
def test_one_changed_value_in_any_frozen_tensor_is_found(family, tmp_path):
    start = families.published(family, tmp_path / "start")
    link = Link(start, tmp_path)
    model = adapted(start, target_modules=NOT_IN_THE_TOWER)
    assert link.send(model).adapter == link.send(model.named_parameters()).adapter
    for name, weight in model.named_parameters():
        if not any(part in name for part in ("lora_", "layers.0.", "vision_tower", "projector")):
            before = weight.clone()
            weight.view(-1)[0] += 0.5
            with pytest.raises(WeightsRefused, match=ANOTHER_BASE):
                link.send(model)
            weight.copy_(before)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_a_base_in_another_dtype_is_the_same_base(stored, start, tmp_path):
    tiny.make_model(0).to(stored).save_pretrained(start)
    link = Link(start, tmp_path)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert link.send(adapted(start).to(dtype)).adapter


def test_after_full_weights_the_base_is_those(link, start, checkpoints):
    link.send(adapted(start))
    link.current = Weights(1, origin="folder", path=str(checkpoints[1]), fingerprint=fingerprint(checkpoints[1]))
    assert link.send(adapted(checkpoints[1])).adapter
    with pytest.raises(WeightsRefused, match=ANOTHER_BASE):
        link.send(adapted(start))


def test_an_adapter_that_is_merged_or_switched_off_is_refused(link, start):
    model = adapted(start)
    with model.disable_adapter(), pytest.raises(WeightsRefused, match="switched off"):
        link.send(model)
    model.merge_adapter()
    with pytest.raises(WeightsRefused, match=ANOTHER_BASE):
        link.send(model)


def test_an_adapters_folder_is_refused_if_it_names_another_base(link, checkpoints, tmp_path):
    adapted(checkpoints[0]).save_pretrained(tmp_path / "on_a_copy")
    adapted(checkpoints[1]).save_pretrained(tmp_path / "on_another")
    assert link.send_folder(tmp_path / "on_a_copy").adapter
    with pytest.raises(WeightsRefused, match=f"was trained on {checkpoints[1]}"):
        link.send_folder(tmp_path / "on_another")


@pytest.mark.parametrize("shard_size", ["200KB", "1GB"])
def test_a_folder_with_full_weights_and_an_adapter_is_refused(link, start, tmp_path, shard_size):
    model = adapted(start)
    model.save_pretrained(tmp_path / "both")
    model.merge_and_unload().save_pretrained(tmp_path / "both", max_shard_size=shard_size)
    with pytest.raises(WeightsRefused, match="in separate folders"):
        link.send_folder(tmp_path / "both")


def test_a_folder_with_two_checkpoints_is_refused(link, start, tmp_path):
    folder = tmp_path / "twice"
    tiny.make_model(1).save_pretrained(folder, max_shard_size="200KB")
    shutil.copy(start / "model.safetensors", folder)
    with pytest.raises(WeightsRefused, match=r"both model\.safetensors and an index"):
        link.send_folder(folder)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(WeightsRefused, match="is in both"):
        link.send_folder(folder)


def test_without_the_starting_shapes_a_missing_layer_is_still_refused(start):
    layout = Layout(json.loads((start / "config.json").read_text()), {})
    names = list(load_file(start / "model.safetensors"))
    assert not layout.check_complete(names, "It", needs_buffers=True)
    with pytest.raises(WeightsRefused, match="first layer 1"):
        layout.check_complete([name for name in names if "layers.1." not in name], "It", needs_buffers=True)


def test_an_overwritten_starting_model_is_not_taken_for_the_first_version(link, start, checkpoints):
    shutil.copyfile(checkpoints[1] / "model.safetensors", start / "model.safetensors")
    with pytest.raises(WeightsRefused, match="have been changed"):
        link.send_folder(start, version=0)
    with pytest.raises(WeightsRefused, match="have been changed"):
        link.send(adapted(start))
    original = link.send_folder(checkpoints[0], version=0)
    assert original.digest == original.starting_digest
    assert digests_differ(link.send_folder(start, version=0).digest, original.starting_digest)


def test_a_quantized_model_takes_adapters_and_no_full_weights(start, tiny_model, tmp_path):
    tensors = {name: each.clone() for name, each in load_file(start / "model.safetensors").items()}
    for name in [name for name in tensors if "_proj" in name]:
        tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)}
    save_file(tensors, start / "model.safetensors")
    config = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    link = Link(start, tmp_path)
    assert link.send(adapted(tiny_model)).adapter
    for form in ({"path": str(start)}, {"rendezvous": Rendezvous("group", "127.0.0.1", 1, "gloo")}):
        with pytest.raises(WeightsRefused, match=r"quantized \(fp8\)"):
            link.call(SetWeights(id="1", version=1, **form))


def test_a_base_whose_four_bit_values_are_stored_as_floats_is_the_same_base(link, start):
    def as_bitsandbytes_holds(name, tensor):
        return torch.ones(tensor.numel() // 4, 1, dtype=torch.bfloat16) if "base_layer" in name else tensor

    tensors = {name: as_bitsandbytes_holds(name, each) for name, each in adapted(start).state_dict().items()}
    assert link.send(tensors).adapter
    tensors["base_model.model.model.norm.weight"] += 1
    with pytest.raises(WeightsRefused, match=ANOTHER_BASE):
        link.send(tensors)


@pytest.mark.parametrize(
    ("served", "trained", "same"),
    [
        ("org/X-8B-FP8", "org/X-8B", True),
        ("org/X-8B", "other/x-8b-unsloth-bnb-4bit", True),
        ("org/X-8B", "./start", True),
        ("org/X-8B-AWQ", "org/X-8B", False),
        ("org/X-8B-FP8", "org/X-8B-Base", False),
    ],
)
def test_a_quantized_copy_on_the_hub_is_the_same_base(served, trained, same):
    base = AdapterBase(served, Layout({}, {}), folder=None, changed=lambda: False)
    with contextlib.nullcontext() if same else pytest.raises(WeightsRefused, match="its name differs"):
        base.check_named(trained, "The adapter")
