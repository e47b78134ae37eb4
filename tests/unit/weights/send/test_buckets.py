"""From what a trainer hands over to what is broadcast."""

import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from rollout_service import InvalidRequest, WeightsRefused
from rollout_service.weights.format.checkpoints import LanguageModelChecker
from rollout_service.weights.format.conversion import Converter
from rollout_service.weights.format.layout import Layout
from rollout_service.weights.send import buckets
from rollout_service.weights.send.source import source_of
from tests.support import families, tiny, vision_models


def sent(weights, start):
    layout = LanguageModelChecker(str(start)).layout()
    return list(
        buckets.Inspection(layout).of(buckets.buckets_of(source_of(weights).tensors, layout, Converter(layout)))
    )


def same(parts, folder):
    saved = load_file(folder / "model.safetensors")
    tensors = dict(pair for bucket in parts for pair in bucket)
    return tensors.keys() == saved.keys() and all(torch.equal(tensors[name], saved[name]) for name in saved)


def test_a_checkpoint_with_fused_experts_is_sent_fused(tmp_path):
    model = families.trained(families.published("qwen3_moe", tmp_path / "start"), 1)
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert same(sent(model, tmp_path / "fused"), tmp_path / "fused")


def test_gemma_3_is_sent_under_the_names_that_it_was_published_with(tmp_path):
    file = families.published("gemma3", tmp_path) / "model.safetensors"
    assert any(name.startswith("vision_tower.vision_model.") for name in load_file(file))
    assert same(sent(families.trained(tmp_path, 0).named_parameters(), tmp_path), tmp_path)


def test_a_multimodal_model_may_be_trained_whole(tmp_path):
    start = families.published("qwen3_5", tmp_path / "start")
    model = transformers.AutoModelForImageTextToText.from_pretrained(start)
    model.save_pretrained(tmp_path / "saved")
    assert same(sent(model, start), tmp_path / "saved")


@pytest.mark.parametrize("family", vision_models.VISION_FAMILIES)
def test_a_vision_model_is_sent_whole_and_as_it_is_published(tmp_path, family):
    model = vision_models.load(vision_models.save_vision_model(tmp_path, family))
    assert same(sent(model, tmp_path), tmp_path)
    unseen = Layout(LanguageModelChecker(str(tmp_path)).layout().config, shapes={})  # as with attached engines
    assert same(buckets.buckets_of(model.named_parameters(), unseen, Converter(unseen)), tmp_path)


def test_a_generator_may_reuse_its_buffer_and_no_attention_layer_is_split(tiny_model, monkeypatch):
    def gathered():
        buffer = torch.empty(10**5)
        for name, tensor in tiny.make_model(0).named_parameters():
            yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor.detach())

    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    parts = sent(gathered(), tiny_model)
    assert same(parts, tiny_model)
    assert [len(part) for part in parts if "self_attn" in part[0][0]] == [4, 4]


def test_what_is_no_set_of_weights_is_refused(tiny_model):
    model = tiny.make_model(0)
    for weights, words in ((3, "Weights are"), (model.parameters(), "Weights are"), ([], "no tensors")):
        with pytest.raises(InvalidRequest, match=words):
            sent(weights, tiny_model)
    with pytest.raises(WeightsRefused, match="twice"):
        sent([*model.named_parameters()] * 2, tiny_model)
    with pytest.raises(InvalidRequest, match="meta device"):
        sent(model.to("meta"), tiny_model)


def test_a_tied_model_is_sent_from_a_transformers_that_has_no_conversions(tmp_path, monkeypatch):
    model = families.trained(families.published("qwen3", tmp_path), 0)
    assert model.config.tie_word_embeddings
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    monkeypatch.setitem(sys.modules, "transformers.core_model_loading", None)
    assert same(sent(model.state_dict(), tmp_path), tmp_path)
