"""Sequences whose equal ids may hide other images or other experts."""

import contextlib
import random

import numpy as np
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from rollout_service import InvalidRequest, token_logprobs
from rollout_service.model.files import inspect_model
from tests.support import vision_models
from tests.support.architectures import model_of
from tests.support.trees import (
    batch_of,
    loss_of,
    one_by_one,
    random_groups,
    relative_error,
    sequence_of,
    sequences_of,
    taken_gradients,
    through,
)
from tests.support.vision_models import VISION_FAMILIES, picture, processed

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
CAT, DOG, WIDE = picture(0, (96, 64)), picture(1, (96, 64)), picture(2, (160, 64))
# The text and its images. The trained part begins at the colon.
SEQUENCES = [
    (f"See {IMAGE}: a cat", [CAT]),
    (f"See {IMAGE}: a cow, or {IMAGE} a dog", [CAT, WIDE]),
    (f"See {IMAGE}: a cow, or {IMAGE} a hen", [CAT, WIDE]),
    (f"See {IMAGE}: a cat", [DOG]),
    (f"See {IMAGE}: wide", [WIDE]),
    ("See nothing: at all", []),
]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_images_get_the_gradients_of_the_processors_own_inputs(family, tmp_path):
    model = vision_models.load(vision_models.save_vision_model(tmp_path, family))
    vision = inspect_model(str(tmp_path)).vision
    inputs, group = {}, []
    for text, images in SEQUENCES:
        theirs = dict(processed(tmp_path, text, images))
        ids = theirs.pop("input_ids")[0].numpy()
        start = len(processed(tmp_path, text.partition(":")[0], images[:1])["input_ids"][0])
        sequence = sequence_of(ids[:start], ids[start:], images=images, loss_mask=ids[start:] != vision.image_token)
        inputs[sequence] = theirs
        group.append([sequence])
    batch = batch_of([group], vision=vision)
    expected = one_by_one(model, batch, inputs_of=inputs.get)
    [whole] = batch.micro_batches(9999, share_prefixes=True)
    assert len(whole["image_grid_thw"]) == 4  # of 7
    for form in ([whole], batch.micro_batches(40, share_prefixes=True), batch.micro_batches(1), [batch.to_torch()]):
        assert relative_error(through(model, form), expected) < 1e-4


def test_images_are_refused_by_a_model_without_its_vision_tower(tmp_path):
    vision_models.save_vision_model(tmp_path, "qwen3_5")
    ids = processed(tmp_path, f"{IMAGE} a cat", [CAT])["input_ids"][0]
    batch = batch_of([[[sequence_of(ids[:-2], ids[-2:], images=[CAT])]]], vision=inspect_model(str(tmp_path)).vision)
    with pytest.raises(InvalidRequest, match="Load the model with AutoModelForImageTextToText"):
        token_logprobs(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), batch.to_torch())


def routed_batch():
    """Each token's experts follow from its id and position, except that now and then an engine chose others."""
    chance = random.Random(2)
    batch = batch_of(random_groups(chance, 2, 4))
    for sequence in sequences_of(batch):
        ids = [*sequence.prompt_ids, *sequence.response_ids][:-1]
        seeds = [int(each) + position + (chance.random() < 0.1) for position, each in enumerate(ids)]
        rows = [[random.Random(2 * seed + layer).sample(range(4), 2) for layer in range(2)] for seed in seeds]
        sequence.routed_experts = np.array(rows, np.uint8)
    return batch


@contextlib.contextmanager
def watching_experts(model):
    """Yields a dict that gets the experts that each layer is handed."""
    seen = {}
    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(model.get_decoder().layers):
            for name, module in layer.named_modules():
                if name.endswith(".experts"):

                    def record(_, arguments, index=index):
                        [seen[index]] = [each for each in arguments if not each.is_floating_point()]

                    hooks.enter_context(module.register_forward_pre_hook(record))
        yield seen


MOE_TYPES = [
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "gpt_oss", "granitemoe", "minimax_m2", "mixtral"),
    *("olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_vl_moe"),
]


@pytest.mark.parametrize("kind", MOE_TYPES)
def test_each_family_takes_the_recorded_experts_and_weighs_its_own_choice_as_it_would_itself(kind, tmp_path):
    model = model_of(kind, tmp_path)
    batch = routed_batch()
    tensors = next(batch.micro_batches(1))
    with watching_experts(model) as seen:
        replayed = token_logprobs(model, tensors)
        assert seen
        assert all(torch.equal(each, tensors["routed_experts"][0, :, layer].long()) for layer, each in seen.items())
        own = token_logprobs(model, {name: each for name, each in tensors.items() if name != "routed_experts"})
    assert not torch.allclose(own, replayed, atol=1e-3)
    for layer, each in seen.items():
        tensors["routed_experts"][0, :, layer] = each
    torch.testing.assert_close(token_logprobs(model, tensors), own)
    shared = through(model, batch.micro_batches(60, share_prefixes=True))
    assert relative_error(shared, through(model, batch.micro_batches(1))) < 1e-4


def replayed_by_hand(model, batch):
    """The gradients of Qwen3-MoE's sequences one by one, with routers that are written out."""
    current = []

    def route(router, arguments, _output, layer):
        logits = arguments[0] @ router.weight.T
        chosen = torch.from_numpy(current[-1][:, layer]).long()
        weights = logits.softmax(-1).gather(1, chosen)
        return logits, weights / weights.sum(-1, keepdim=True), chosen

    def note(sequence):
        current.append(np.concatenate([sequence.routed_experts, sequence.routed_experts[:1]]))
        return {}

    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(model.model.layers):
            hooks.enter_context(layer.mlp.gate.register_forward_hook(lambda *each, i=index: route(*each, i)))
        return one_by_one(model, batch, inputs_of=note)


@pytest.mark.parametrize("checkpointing", ["none", "layers", "reentrant", "each part"])
def test_a_replay_has_the_right_gradients_and_ends_with_its_backward_pass(checkpointing, tmp_path):
    model = model_of("qwen3_moe", tmp_path, norm_topk_prob=True).train()
    batch = routed_batch()
    expected, plain = replayed_by_hand(model, batch), one_by_one(model, batch)
    if checkpointing == "each part":  # as accelerate does
        for layer in model.model.layers:
            layer.self_attn, layer.mlp = checkpoint_wrapper(layer.self_attn), checkpoint_wrapper(layer.mlp)
    elif checkpointing != "none":
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    parts = list(batch.micro_batches(40, share_prefixes=True))
    assert 1 < len(parts) < len(sequences_of(batch))
    sum(
        loss_of(token_logprobs(model, each)[each["loss_mask"]], each["advantages"][each["loss_mask"]]) for each in parts
    ).backward()
    for gradients, wanted in [(taken_gradients(model), expected), (one_by_one(model, batch), plain)]:
        assert relative_error(dict(zip(wanted, gradients.values(), strict=True)), wanted) < 1e-4


def test_a_dense_model_has_no_routing_to_replay_and_another_moe_is_refused(tmp_path):
    batch = routed_batch()
    dense = model_of("llama", tmp_path, num_experts_per_tok=None)
    assert relative_error(through(dense, batch.micro_batches(60, share_prefixes=True)), one_by_one(dense, batch)) < 1e-4
    for kind, changes, message in [
        ("qwen3_moe", {"num_hidden_layers": 3}, "that of another model"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, "group_limited_greedy"),
        ("phimoe", {}, "cannot replay the routing of PhimoeForCausalLM"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            token_logprobs(model_of(kind, tmp_path, **changes), batch.to_torch())
