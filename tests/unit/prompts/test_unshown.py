"""A row is not trained on without the tools or the images that it has."""

import dataclasses
import json

import pytest

from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.sampling import SamplingConfig
from rollout_service.model.files import inspect_model
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.prompts.table import load_table

SEARCH = {"name": "search", "parameters": {"type": "object"}}


@pytest.fixture
def fault_of(tiny_model, tmp_path):
    def fault_of(row, played=(), vision=None, **settings):
        (tmp_path / "p.jsonl").write_text(json.dumps({"prompt": "w1"} | row))
        table = load_table([PromptsConfig(path=tmp_path / "p.jsonl", **settings)], lambda _: False, tmp_path)
        model = dataclasses.replace(inspect_model(str(tiny_model)), vision=vision)
        return PromptSet(table, model, SamplingConfig(max_new_tokens=8), played=played).fault_of(0)

    return fault_of


@pytest.mark.parametrize("tools", [[SEARCH], json.dumps([SEARCH]), [{"title": "search"}], "[{'name': 'search'}]"])
def test_tools_must_reach_the_model_or_a_player(fault_of, tools):
    assert "`tools`" in fault_of({"tools": tools})
    assert fault_of({"tools": tools}, played={"p"}) is None
    assert fault_of({"tools": tools}, template="{tools} {prompt}") is None


def test_fields_that_only_have_such_a_name_are_metadata(fault_of):
    assert fault_of({"tools": ["hammer"], "image": "python:3.11"}) is None


def test_a_placeholder_needs_its_image_field(fault_of):
    row = {"prompt": "w1 <image>", "figure": "a.png"}
    assert "its images seem to be in 'figure'" in fault_of(row, vision=object())
