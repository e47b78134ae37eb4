"""The default micro-batches of each kind of model give every sequence the log-probs that it has alone."""

import pytest
import torch

from rollout_service.model.architecture import PACKED_TYPES
from rollout_service.model.files import inspect_model
from tests.support.architectures import LONG_ROPE, model_of


@torch.no_grad()
def gap_of(model):
    """How far a sequence of 5 tokens moves when it is packed behind one of 9."""
    ids = torch.arange(10, 24)[None]
    positions = torch.cat([torch.arange(9), torch.arange(5)])[None]
    packed = model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 9:]
    return float((packed - model(input_ids=ids[:, 9:], use_cache=False).logits).abs().max())


@pytest.mark.parametrize("kind", sorted(PACKED_TYPES))
def test_each_type_that_is_packed_keeps_its_sequences_apart(kind, tmp_path):
    assert gap_of(model_of(kind, tmp_path)) < 1e-4
    assert inspect_model(str(tmp_path)).packs


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_next", {}),
        ("qwen3_5", {}),
        ("qwen2_5_vl", {}),
        ("mamba", {}),
        ("bloom", {}),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 8}),
    ],
)
def test_a_model_whose_sequences_would_mix_is_not_packed(kind, changes, tmp_path):
    assert gap_of(model_of(kind, tmp_path, **changes)) > 1e-3
    assert not inspect_model(str(tmp_path)).packs
