"""What the service learns from a model's files, and what it fetches of a hub id."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects
from safetensors.numpy import load_file, save_file

from rollout_service import ConfigError
from rollout_service.config.engines.sglang import quantization_by
from rollout_service.model import fingerprints
from rollout_service.model.files import (
    check_tokenizer,
    copy_tokenizer,
    folder_of,
    has_changed,
    has_weights,
    inspect_model,
)
from tests.support import tiny

OWN_CODE = {"AutoConfig": "configuration_x.Config", "AutoModelForCausalLM": "modeling_x.Model"}


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "packs"),
    [
        ({}, True),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, True),
        ({"model_type": "falcon_h1"}, False),
        ({"model_type": "of_next_year"}, False),
        ({"model_type": "of_next_year", "text_config": {"model_type": "llama"}}, False),
        ({"auto_map": OWN_CODE}, False),
        ({"rope_scaling": {"type": "longrope"}}, False),
        ({"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}}, False),
    ],
)
def test_only_a_model_that_is_known_to_keep_sequences_apart_is_packed(model, changes, packs):
    edit(model / "config.json", **changes)
    assert inspect_model(str(model)).packs is inspect_model(str(model)).shares is packs


def merge_into_one_layer(model):
    tensors = {name: each.copy() for name, each in load_file(model / "model.safetensors").items()}
    tensors["model.layers.1.self_attn.v_proj.weight"] += 0.01
    save_file(tensors, model / "model.safetensors", {"format": "pt"})


def save_in_shards(model):
    (model / "model.safetensors").unlink()
    tiny.make_model(1).save_pretrained(model, max_shard_size="200KB")


@pytest.mark.parametrize(
    "change",
    [
        merge_into_one_layer,
        save_in_shards,
        lambda model: (model / "adapter_config.json").write_text("{}"),
        lambda model: edit(model / "config.json", rms_norm_eps=0.1),
    ],
)
def test_a_change_to_what_an_engine_would_load_is_seen_until_it_is_undone(model, tiny_model, change):
    watched = inspect_model(str(model)).watched
    change(model)
    assert has_changed(str(model), watched)
    shutil.rmtree(model)
    shutil.copytree(tiny_model, model, copy_function=shutil.copyfile)
    (model / "README.md").write_text("")
    assert not has_changed(str(model), watched)


def test_of_a_model_that_makes_tensors_only_the_weights_that_it_had_are_watched(tmp_path):
    (tmp_path / "policy.pt").write_text("old")
    (tmp_path / "log.txt").write_text("")
    watched = {
        path: inspect_model(str(path), makes_tokens=False).watched for path in (tmp_path, tmp_path / "policy.pt")
    }
    (tmp_path / "log.txt").write_text("a line")
    (tmp_path / "later.pt").write_text("later")
    assert [has_changed(str(path), each) for path, each in watched.items()] == [False, False]
    (tmp_path / "policy.pt").write_text("new")
    assert [has_changed(str(path), each) for path, each in watched.items()] == [True, True]


def test_a_starting_model_with_an_adapter_beside_it_is_refused(model):
    (model / "adapter_config.json").write_text("{}")
    with pytest.raises(ConfigError, match="has a LoRA adapter"):
        inspect_model(str(model))


def test_quantization_is_read_from_each_flag_that_asks_for_it():
    flags = [
        {"quantization": "fp8"},
        {"quantize_and_serve": True},
        {"quantization": "unquant"},
        {"kv_cache_dtype": "x"},
    ]
    assert list(map(quantization_by, flags)) == ["fp8", "quantize_and_serve", None, None]


@pytest.fixture
def cache(model, tmp_path, monkeypatch):
    """The cache of a hub that has `model`, with code of its own, under any id."""
    edit(model / "config.json", auto_map=OWN_CODE)
    for name in ("configuration_x.py", "modeling_x.py", "layers.py"):
        (model / name).write_text("")
    cache = tmp_path / "cache"
    cache.mkdir()

    def download(_, **patterns):
        for name in filter_repo_objects([path.name for path in model.iterdir()], **patterns):
            shutil.copy(model / name, cache)
        return str(cache)

    def cached(_, name):
        return str(cache / name) if (cache / name).exists() else None

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    return cache


def test_an_engine_gets_a_hub_models_code_also_if_the_rest_is_cached(cache):
    for _ in range(2):
        assert len(list(folder_of("org/x", with_weights=True).glob("*.py"))) == 3
        (cache / "modeling_x.py").unlink()


def test_a_cached_model_without_its_code_still_needs_no_network(cache, model):
    folder_of("org/x", with_weights=True)
    (cache / "modeling_x.py").unlink()
    shutil.rmtree(model)
    assert folder_of("org/x", with_weights=True) == cache


def test_a_cache_that_is_still_filling_is_not_watched(cache, model):
    save_in_shards(model)
    folder_of("org/x", with_weights=True)
    whole = inspect_model("org/x").watched
    (cache / "pytorch_model.bin").write_text("the same weights, which another program has fetched")
    assert inspect_model("org/x").watched == whole != ()
    min(cache.glob("*.safetensors")).unlink()
    assert inspect_model("org/x").watched == ()


@pytest.mark.parametrize(
    ("small", "name", "place"), [(True, "layer.20", 7777), (False, "norm.20", 3), (False, "layer.21", -1)]
)
def test_a_change_to_one_value_is_seen(model, monkeypatch, small, name, place):
    monkeypatch.setattr(fingerprints, "_WATCHED_PIECES", 0)
    if not small:
        monkeypatch.setattr(fingerprints, "_WHOLE_BYTES", 0)
    sizes = {"layer": 50_000, "norm": 8}
    tensors = {f"{kind}.{layer}": np.ones(size, np.float32) for kind, size in sizes.items() for layer in range(40)}
    save_file(tensors, model / "model.safetensors")
    watched = inspect_model(str(model)).watched
    assert not has_changed(str(model), watched)
    tensors[name][place] = 2
    save_file(tensors, model / "model.safetensors")
    assert has_changed(str(model), watched)


def test_a_copy_of_the_tokenizer_is_whole_and_a_changed_one_is_refused(model, tmp_path):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("tools")
    files = inspect_model(str(model))
    copy_tokenizer(model, tmp_path / "copy")
    (model / "chat_template.jinja").write_text("other")
    check_tokenizer(str(tmp_path / "copy"), files)
    assert not has_weights(tmp_path / "copy")
    with pytest.raises(ConfigError, match="is not the one the run began with"):
        check_tokenizer(str(model), files)
