"""Adapters that SGLang would take and get wrong are refused, or rewritten."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout_service import WeightsRefused
from rollout_service.config.engines.base import LoraConfig
from rollout_service.weights.format.adapters import plain_adapter
from rollout_service.weights.format.checkpoints import LanguageModelChecker
from rollout_service.weights.format.layout import OF_THE_BASE
from rollout_service.weights.receive.adapter_store import AdapterStore
from rollout_service.weights.send.source import source_of
from tests.support import families, tiny

Q = "base_model.model.model.layers.1.self_attn.q_proj"


def adapted(**options):
    return families.with_adapter(tiny.make_model(0), 1, **options)


def read(folder, start, **lora):
    return plain_adapter(folder, LoraConfig(**{"max_rank": 8} | lora), LanguageModelChecker(str(start)).layout())


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "alpha_pattern": {"v_proj": 3}, "rank_pattern": {"layers.0.self_attn.q_proj": 7}},
        {"target_modules": r".*\.1\..*(k|up)_proj"},
        {"target_modules": "all-linear", "exclude_modules": ["down_proj"]},
    ],
)
def test_the_plain_form_computes_the_same(options, tiny_model, tmp_path):
    model = adapted(**options)
    model.save_pretrained(tmp_path / "given")
    store = AdapterStore(tmp_path)
    adapter = read(tmp_path / "given", tiny_model)
    copy = peft.PeftModel.from_pretrained(tiny.make_model(0), store.folder / store.add(adapter).adapter)
    expected = families.logprobs_of(model, [1, 5], [20, 30, 40])
    assert families.logprobs_of(copy, [1, 5], [20, 30, 40]) == pytest.approx(expected, abs=1e-5)
    assert {"layers.1.self_attn.q_proj", "layers.1.self_attn.k_proj", "layers.1.self_attn.v_proj"} <= set(
        adapter.factors
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"r": 9}, "Raise engine.lora.max_rank"),
        ({"use_dora": True}, "uses use_dora"),
        ({"modules_to_save": ["norm"]}, "uses modules_to_save"),
        ({"init_lora_weights": "pissa"}, "uses init_lora_weights=pissa"),
        ({"target_modules": ["q_proj", "lm_head"]}, "may only have lora_A and lora_B"),
    ],
)
def test_what_engines_cannot_serve_is_refused(options, words, tiny_model, tmp_path):
    adapted(**options).save_pretrained(tmp_path)
    with pytest.raises(WeightsRefused, match=words):
        read(tmp_path, tiny_model)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda t: {k: v for k, v in t.items() if ".layers.0." in k}, "lacks 6 of its tensors"),
        (lambda t: {k: v for k, v in t.items() if k != f"{Q}.lora_B.weight"}, "lacks 1 of its tensors"),
        (lambda t: {k.replace("self_attn", "attention"): v for k, v in t.items()}, "no linear layer"),
        (lambda t: t | {f"{Q}.lora_A.weight": torch.ones(4, 5)}, r"shape \[4, 5\], not \[4, 64\]"),
        (lambda t: t | {f"{Q}.lora_A.weight": torch.full((4, 64), torch.nan)}, "has a NaN"),
        (lambda t: {}, "lacks"),
    ],
)
def test_a_damaged_adapter_is_refused(damage, words, tiny_model, tmp_path):
    adapted().save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file(damage({name: tensor.clone() for name, tensor in load_file(file).items()}), file)
    with pytest.raises(WeightsRefused, match=words):
        read(tmp_path, tiny_model)


def test_the_settings_say_which_layers_and_what_scale(tiny_model, tmp_path):
    adapted().save_pretrained(tmp_path)
    with pytest.raises(WeightsRefused, match=r"engine\.lora\.target_modules is q_proj"):
        read(tmp_path, tiny_model, target_modules=["q_proj"])
    config = source_of(peft.get_peft_model_state_dict(adapted())).adapter_config
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(WeightsRefused, match=r"set engine\.lora\.alpha"):
        read(tmp_path, tiny_model)
    assert read(tmp_path, tiny_model, alpha=12).scale == 3
    (tmp_path / "adapter_config.json").write_text("[]")
    with pytest.raises(WeightsRefused, match="not a whole PEFT adapter"):
        read(tmp_path, tiny_model)


def test_adapters_on_a_moe_models_experts_are_refused(tmp_path):
    start = families.published("qwen3_moe", tmp_path / "start")
    model = families.with_adapter(families.trained(start, 0), 1, target_parameters=["mlp.experts.down_proj"])
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(WeightsRefused, match="not on a MoE model's experts"):
        read(tmp_path / "adapter", start)


def test_only_the_active_adapter_is_sent_and_nothing_that_is_trained_is_left_behind():
    model = adapted()
    saved = peft.get_peft_model_state_dict(model)
    model.add_adapter("reference", peft.LoraConfig(r=2, target_modules=["k_proj"]))
    for weights in (model, torch.nn.DataParallel(model).named_parameters()):
        source = source_of(weights)
        sent = {name for name, _ in source.tensors if not name.startswith(OF_THE_BASE)}
        assert (sent, source.adapter_config["r"]) == (saved.keys(), 4)
    with pytest.raises(WeightsRefused, match="several adapters: default, reference"):
        source_of(model.state_dict())
    model.get_input_embeddings().requires_grad_(True)
    with pytest.raises(WeightsRefused, match=r"embed_tokens\.weight is trained beside"):
        source_of(model)
