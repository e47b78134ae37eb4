from dataclasses import replace

import pytest

from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.sampling import SamplingConfig
from rollout_service.model.files import context_of, inspect_model
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.prompts.table import load_table
from tests.support.commands import YARN, model_with
from tests.support.words import CONTEXT


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({}, 4096),
        ({"rope_scaling": YARN}, 16384),
        ({"rope_parameters": YARN, "rope_scaling": None}, 16384),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, 8192),
        ({"rope_scaling": YARN, "max_position_embeddings": 16384}, 16384),  # as DeepSeek and gpt-oss state it
        ({"rope_scaling": YARN, "max_position_embeddings": 5120}, 16384),  # as Qwen3 does
        ({"rope_scaling": YARN | {"factor": None}}, 4096),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, 8192),
        ({"rope_scaling": {"rope_type": "linear", "factor": 8}, "model_type": "gemma3_text"}, 4096),
        ({"rope_scaling": YARN | {"rope_type": "llama3"}}, 4096),
        ({"text_config": {"max_position_embeddings": 4096, "rope_parameters": YARN}}, 16384),
        ({"max_position_embeddings": None, "n_positions": 1024}, 1024),
        ({"max_position_embeddings": None}, None),
    ],
)
def test_the_context_of_a_config(config, context):
    assert context_of({"max_position_embeddings": 4096} | config) == context


def test_overrides_are_merged_into_the_scaling_under_either_name(tmp_path):
    model = str(model_with(tmp_path, rope_scaling=YARN))
    assert inspect_model(model, overrides={"rope_parameters": {"factor": 2}}).context == 8192
    assert inspect_model(model, overrides={"rope_scaling": None}).context == 4096
    model = str(model_with(tmp_path, text_config={"max_position_embeddings": 4096}))
    assert inspect_model(model, overrides={"text_config": {"rope_parameters": YARN}}).context == 16384


def test_a_quantized_checkpoint_is_recognised(tmp_path):
    assert inspect_model(str(model_with(tmp_path, quantization_config={"quant_method": "fp8"}))).quantization == "fp8"
    assert inspect_model(str(model_with(tmp_path))).quantization is None
    (tmp_path / "hf_quant_config.json").write_text("{}")
    assert inspect_model(str(tmp_path)).quantization == "modelopt"


@pytest.fixture
def too_long_for_the_model(tmp_path, tiny_model):
    def prompts(attached):
        (tmp_path / "p.txt").write_text("w1")
        table = load_table([PromptsConfig(path=tmp_path / "p.txt")], lambda _: False, tmp_path)
        model = replace(inspect_model(str(tiny_model)), attached=attached)
        return PromptSet(table, model, SamplingConfig(max_new_tokens=CONTEXT))

    return prompts


def test_the_smallest_context_that_an_engine_reports_replaces_the_models(too_long_for_the_model):
    prompts = too_long_for_the_model(attached=False)
    assert prompts.length(0) is None
    prompts.fit(2 * CONTEXT)
    assert (prompts.length(0), prompts.skipped) == (4, {})
    for context in (CONTEXT + 3, 2 * CONTEXT):
        prompts.fit(context)
        assert prompts.length(0) is None


def test_no_prompt_is_too_long_until_an_attached_server_has_answered(too_long_for_the_model):
    prompts = too_long_for_the_model(attached=True)
    assert prompts.length(prompts.first_usable()) == 4
    prompts.fit(None)
    assert prompts.length(0) is None
