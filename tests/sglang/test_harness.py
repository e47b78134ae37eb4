"""The real mini-swe-agent on real SGLang. The model is random, so the harness answers each turn with a complaint."""

import os

import pytest
import torch
import transformers

import rollout_service
from tests.harnesses.coding import TASKS, agent_of
from tests.support import families
from tests.support.chat_models import save_chat_model
from tests.support.services import BIN, settings_in


def test_a_harnesss_logprobs_are_those_of_transformers(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    folder = save_chat_model(tmp_path / "model", "qwen3", context=8192)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder, num_key_value_heads=1, head_dim=64, **sizes)
    config.update({"initializer_range": 0.15, "bos_token_id": None})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    TASKS["write_tasks"](tmp_path / "tasks")
    settings = settings_in(
        tmp_path,
        folder,
        prompts=[{"path": str(tmp_path / "tasks/train.jsonl")}],
        engine=engine,
        agent=agent_of("mini_swe_agent", max_turns=2),
        rewards=[],
        filters=[],
        sampling={"max_new_tokens": 24, "temperature": 0.7},
        batch={"groups": 1, "group_size": 2, "max_staleness": 0},
    )
    with rollout_service.launch(settings) as client:
        batch = client.batch(0)
    assert (batch.metrics["mean_turns"], [sample.scores for sample in batch.samples]) == (2, [{"verify": 0}] * 2)
    for sequence in (sequence for sample in batch.samples for sequence in sample.sequences):
        expected = families.logprobs_of(model, sequence.prompt_ids, sequence.response_ids, 0.7)
        own = sequence.loss_mask
        assert own.any()
        assert sequence.logprobs[own] == pytest.approx(expected[own], abs=2e-3)
