"""TRL's real gradient on made-up batches with several sequences for a sample, and what is refused at the start."""

import dataclasses
import types

import numpy as np
import pytest
import torch
import transformers

from rollout_service import Batch, ConfigError, Group, TokenSequence
from rollout_service.images.vision import vision_of
from rollout_service.trainers.trl import GRPOTrainer
from tests.adapters.trl_process import TOLERANCE, Checked, args_in, notes_of
from tests.support import tiny
from tests.support.samples import sample_with
from tests.support.vision_models import save_vision_model

LOSS_TYPES = ["grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]
STATUS = {"next_step": 0, "version": 0, "batch_groups": 2, "group_size": 4, "max_staleness": 1, "max_new_tokens": 8}
STATUS |= {"temperature": 0.8, "mixes_temperatures": False, "advantage": "normalized"}
STATUS |= {"routed_experts": False, "teachers": [], "images": False}
FITTING = {"per_device_train_batch_size": 4, "temperature": 0.8, "max_completion_length": 8, "max_steps": 1}
# For each sample, its sequences: the length of the prompt, and the response with 1 for a trained token.
SHAPES = [
    [(3, "111")],
    [(4, "11"), (9, "1100111"), (2, "1")],
    [(60, "110011"), (3, "111"), (4, "11")],
    [(5, "000"), (6, "1111")],
    [(2, "1111111")],
    [(7, "11"), (7, "111")],
    [(4, "")],
    [(3, "1"), (5, "10001"), (8, "11"), (2, "111")],
]


def sample_of(index, by_turn):
    """Its log-probs are near the first model's, so that some ratios are clipped and some are not."""
    random = np.random.default_rng(index)
    sequences, spans = [], []
    for length, marks in SHAPES[index]:
        prompt, response = (random.integers(5, 500, size, np.int32) for size in (length, len(marks)))
        mask = np.array([mark == "1" for mark in marks], bool)
        logprobs = tiny.recomputed(0, prompt, response, 0.8) + random.normal(0, 0.3, len(mask))
        spans += [(len(sequences), *edges) for edges in np.flatnonzero(np.diff([0, *mask, 0])).reshape(-1, 2)]
        arrays = {"logprobs": np.float32(logprobs * mask), "versions": mask.astype(np.int32) - 1, "loss_mask": mask}
        sequences.append(TokenSequence(prompt_ids=prompt, response_ids=response, **arrays))
    turns = {"turn_spans": spans, "turn_advantages": random.normal(size=len(spans)).tolist()} if by_turn else {}
    ending = "length" if index == 1 else "stop"
    return sample_with(sequences, reward=index % 3, advantage=random.normal(), finish_reason=ending, **turns)


def batch_of(*, by_turn=False, groups=2):
    samples = [sample_of(index, by_turn) for index in range(4 * groups)]
    row = {"prompt_id": "p", "source": "p", "epoch": 0, "prompt": "", "answer": None, "metadata": {}}
    stats = {"reward_before_filter": 0.0, "acceptance_rate": 1.0, "max_staleness": 0}
    made = [Group(group_id=index, samples=samples[4 * index :][:4], **row) for index in range(groups)]
    return Batch(step=0, groups=made, stats=stats, loss_tokens=0, _packs=True)


def serving(batch=None, **status):
    """Stands in for a client, and gives the same batch at each step."""
    return types.SimpleNamespace(
        status=lambda: types.SimpleNamespace(**STATUS | status), batch=lambda _: batch, update_weights=lambda *_: None
    )


def checked(model, folder, rollouts, **changes):
    trainer = Checked(model, rollouts, args_in(folder, **FITTING | {"save_strategy": "no"} | changes))
    notes = notes_of(trainer)
    print(f"largest error of the gradient: {max(notes['errors']):.1e}")
    assert len(notes["errors"]) == trainer.args.max_steps
    assert all(error < TOLERANCE for error in notes["errors"])
    return trainer, notes


@pytest.mark.parametrize("by_turn", [False, True], ids=["by_sample", "by_turn"])
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_each_loss_weighs_a_stale_sample_as_one(tiny_model, tmp_path, loss_type, level, by_turn):
    settings = {"loss_type": loss_type, "importance_sampling_level": level}
    settings |= {"epsilon_high": 1.1} if loss_type == "cispo" else {}
    checked(tiny_model, tmp_path, serving(batch_of(by_turn=by_turn)), **settings)


@pytest.mark.parametrize("max_staleness", [0, 1])
@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.5, "max_steps": 2, "loss_type": "grpo", "importance_sampling_level": "sequence"},
        {"top_entropy_quantile": 0.4},
        {"entropy_coef": 0.1},
        {"mask_truncated_completions": True},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "loss_type": "grpo"},
        {"per_device_train_batch_size": 2, "steps_per_generation": 4, "max_steps": 3, "beta": 0.5},
        {"num_iterations": 2, "max_steps": 3, "pad_to_multiple_of": 16},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_trls_other_settings_weigh_a_sample_as_one(tiny_model, tmp_path, settings, max_staleness):
    checked(tiny_model, tmp_path, serving(batch_of(), max_staleness=max_staleness), **settings)


@pytest.mark.parametrize("packs", [True, False])
def test_short_branches_are_packed_beside_a_long_sequence_if_the_model_allows(tiny_model, tmp_path, packs):
    rollouts = serving(dataclasses.replace(batch_of(), _packs=packs))
    settings = FITTING | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "pad_to_multiple_of": 4}
    trainer = GRPOTrainer(str(tiny_model), rollouts, args_in(tmp_path, **settings))
    shapes = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    trainer.train()
    assert len(shapes) == 8
    assert max(shapes, key=lambda shape: shape[1]) == ((1, 78) if packs else (3, 68))


def test_a_moe_models_balancing_loss_is_that_of_the_sequences(tiny_model, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=tiny.make_model(0).config.vocab_size, **sizes, **heads)
    model = transformers.MixtralForCausalLM(config)
    batch = batch_of()
    tensors = {name: batch.to_torch()[name] for name in ("input_ids", "attention_mask")}
    expected = model(**tensors, output_router_logits=True).aux_loss.item()
    args = args_in(tmp_path, **FITTING | {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    (trainer := GRPOTrainer(model, serving(batch), args, processing_class=tokenizer)).train()
    assert trainer.state.log_history[0]["aux_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("loss_type", ["grpo", "dapo"])
def test_a_short_last_batch_is_trained_on(tiny_model, tmp_path, loss_type):
    trainer, _ = checked(tiny_model, tmp_path, serving(batch_of(groups=1)), loss_type=loss_type)
    assert trainer.state.log_history[0]["reward"] == np.mean([0, 1, 2, 0])


def test_a_batch_with_nothing_to_train_on_changes_nothing(tiny_model, tmp_path):
    batch = batch_of()
    for sample in batch.samples:
        for sequence in sample.sequences:
            sequence.loss_mask[:] = False
    (trainer := GRPOTrainer(str(tiny_model), serving(batch), args_in(tmp_path, **FITTING, beta=0.1))).train()
    torch.testing.assert_close(trainer.model.state_dict(), tiny.make_model(0).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("status", "settings", "named"),
    [
        ({"mixes_temperatures": True}, {}, "differ in their sampling.temperature"),
        ({"routed_experts": True}, {}, "Remove the service's sampling.routed_experts"),
        ({"teachers": ["big"]}, {}, r"Remove the service's teachers \(big\)"),
        ({"advantage": "mine.py:ranks"}, {"scale_rewards": "none"}, "`advantage: mine.py:ranks` and TRL's"),
        ({"advantage": "mean"}, {"scale_rewards": "batch"}, "both choose the advantages"),
        ({"advantage": "none"}, {"multi_objective_aggregation": "normalize_then_sum"}, "both choose the advantages"),
        ({"temperature": 0.0}, {}, "Set temperature=1,"),
        ({}, {"max_steps": -1}, "Set max_steps"),
        ({}, {"use_vllm": True}, "Leave out use_vllm:"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(tiny_model, tmp_path, status, settings, named):
    with pytest.raises(ConfigError, match=named) as refusal:
        GRPOTrainer(str(tiny_model), serving(**status), args_in(tmp_path, **FITTING | settings))
    assert len(str(refusal.value).splitlines()) == 2


@pytest.mark.parametrize("option", ["reward_funcs", "train_dataset", "tools", "environment_factory", "rollout_func"])
def test_an_argument_whose_work_the_service_does_is_refused(tiny_model, tmp_path, option):
    with pytest.raises(ConfigError, match=f"Leave out {option}:"):
        GRPOTrainer(str(tiny_model), serving(), args_in(tmp_path, **FITTING), **{option: [len]})


def test_two_rules_for_the_advantage_that_agree_are_accepted(tiny_model, tmp_path):
    args = args_in(tmp_path, **FITTING, scale_rewards="none")
    (trainer := GRPOTrainer(str(tiny_model), serving(batch_of(), advantage="mean"), args)).train()
    assert list(trainer._logs["advantages"]) == [-0.75, 0.25, 1.25, -0.75, 0, 1, -1, 0]


def test_a_model_without_a_vision_tower_does_not_train_on_images(tiny_model, tmp_path):
    batch = batch_of()
    batch.groups[0]._vision, _ = vision_of(save_vision_model(tmp_path / "vision"))
    with pytest.raises(ConfigError, match="no vision tower"):
        GRPOTrainer(str(tiny_model), serving(images=True), args_in(tmp_path, **FITTING))
    with pytest.raises(ConfigError, match="no vision tower"):
        GRPOTrainer(str(tiny_model), serving(batch), args_in(tmp_path, **FITTING)).train()
