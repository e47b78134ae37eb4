"""What the adapter for slime and Miles makes of their flags and their router. Neither is needed here."""

import json
from argparse import Namespace
from dataclasses import make_dataclass

import pytest

from rollout_service import ConfigError
from rollout_service.trainers.slime import flags, layout, router
from tests.miles.weighing import ONE_STEP, OUR_ADVANTAGES
from tests.support.vision_models import save_vision_model
from tests.support.world import config_of

ROUTED = {"sampling": {"routed_experts": True}}
TWO_TEMPERATURES = {"prompts": [{"path": "a.txt"}, {"path": "b.txt", "sampling": {"temperature": 0.5}}]}
DEFAULTS = {
    "train_backend": "megatron",
    "actor_num_nodes": 1,
    "actor_num_gpus_per_node": 1,
    "micro_batch_size": 1,
    "global_batch_size": 4,
    "advantage_estimator": "grpo",
    "loss_type": "policy_loss",
    "calculate_per_token_loss": False,
    "log_passrate": False,
    "use_dynamic_batch_size": False,
    "use_dynamic_global_batch_size": False,
    "custom_reward_post_process_path": None,
    "custom_convert_samples_to_train_data_path": None,
}
FSDP = {"train_backend": "fsdp"}


def loaded(folder, settings, given):
    file = folder / "config.yaml"
    file.write_text(json.dumps({"model": "m", "prompts": ["p.txt"], "rewards": ["math"]} | settings))
    return flags.config_for(Namespace(**given), str(file), ["http://127.0.0.1:9"])


@pytest.mark.parametrize(
    ("settings", "given", "refusal"),
    [
        ({}, {"grpo_std_normalization": False, "pause_generation_mode": "retract"}, None),
        ({}, {"advantage_estimator": "ppo"}, None),
        ({"advantage": "normalized"}, {}, None),
        ({"advantage": "mean"}, {"grpo_std_normalization": False}, None),
        ({"advantage": "none"}, {"rewards_normalization": False}, None),
        ({"advantage": "leave_one_out"}, OUR_ADVANTAGES, None),
        ({"advantage": "mean"}, {}, "they are not mean"),
        ({"advantage": "leave_one_out"}, {}, "they are not leave_one_out"),
        ({"advantage": "mine.py:rank"}, {}, "Remove `advantage`"),
        ({"advantage": "mine.py:rank"}, OUR_ADVANTAGES, "may give a value for each turn"),
        ({"advantage": "mean"}, {"advantage_estimator": "ppo", "grpo_std_normalization": False}, "they are not mean"),
        ({"advantage": "none"}, {"rewards_normalization": False, "custom_reward_post_process_path": "a.b"}, "not none"),
        (TWO_TEMPERATURES, {}, "has one temperature"),
        (ROUTED, {}, None),
        (ROUTED, {"pause_generation_mode": "abort"}, None),
        (ROUTED, {"pause_generation_mode": "retract"}, "needs --pause-generation-mode abort"),
        (ROUTED, {"pause_generation_mode": "in_place"}, "needs --pause-generation-mode abort"),
        (
            ROUTED | {"batch": {"max_staleness": 1}},
            FSDP | {"pause_generation_mode": "abort"},
            "needs batch.max_staleness: 0",
        ),
        (ROUTED | {"batch": {"max_staleness": 0}}, FSDP | {"pause_generation_mode": "retract"}, None),
    ],
)
def test_settings_that_the_trainers_flags_would_undo_are_refused(tmp_path, settings, given, refusal):
    if refusal:
        with pytest.raises(ConfigError, match=refusal):
            loaded(tmp_path, settings, given)
    else:
        assert loaded(tmp_path, settings, given)[0].engine.observe_only


@pytest.mark.parametrize(
    ("settings", "given", "rule"),
    [
        ({}, {}, "normalized"),
        ({}, {"grpo_std_normalization": False}, "mean"),
        ({}, {"advantage_estimator": "reinforce_plus_plus_baseline"}, "mean"),
        ({}, {"advantage_estimator": "ppo"}, "none"),
        ({"advantage": "leave_one_out"}, {}, "leave_one_out"),
    ],
)
def test_the_services_advantages_follow_the_flags_unless_the_config_has_a_rule(tmp_path, settings, given, rule):
    config, overrides = loaded(tmp_path, settings, OUR_ADVANTAGES | given)
    assert config.advantage.function == rule
    assert (f"advantage={rule}" in overrides) == (not settings)


@pytest.fixture
def layout_of(monkeypatch, tiny_model):
    def layout_of(trainer, given, model=tiny_model, player="agent"):
        fields = [] if trainer.startswith("old") else ["rollout_id"]
        monkeypatch.setattr(layout, "row_class", lambda: make_dataclass("Sample", fields))
        monkeypatch.setattr(layout, "is_miles", lambda: trainer.endswith("miles"))
        players = {"agent": {"function": "mine.py:solve"}, "environment": "mine.py:Game"}
        return layout.layout_for(
            Namespace(**DEFAULTS | given), config_of(model=str(model), **{player: players[player]})
        )

    return layout_of


@pytest.mark.parametrize(
    ("trainer", "given", "advice"),
    [
        ("old slime", OUR_ADVANTAGES, "use slime 0.3.1 or later"),
        ("slime", {}, "add --custom-reward-post-process-path rollout_service.trainers.slime.sample_advantages"),
        ("slime", OUR_ADVANTAGES | {"log_passrate": True}, "remove --log-passrate"),
        ("miles", {"global_batch_size": 3}, "set --global-batch-size to 4"),
        ("miles", {"delay_split_train_data_by_dp": True}, "remove --delay-split-train-data-by-dp"),
        ("miles", {"use_dynamic_global_batch_size": True}, "add --custom-reward-post-process-path"),
        ("miles", FSDP, "add --use-dynamic-global-batch-size.*; add --custom-reward-post-process-path"),
        ("old miles", OUR_ADVANTAGES, "add --use-dynamic-global-batch-size"),
        ("miles", ONE_STEP | {"use_kl_loss": True, "entropy_coef": 0.1}, "remove --use-kl-loss and --entropy-coef"),
        ("miles", ONE_STEP | {"advantage_estimator": "ppo"}, "add --calculate-per-token-loss, or remove --advantage"),
        ("miles", ONE_STEP | {"loss_type": "custom_loss"}, "or remove --loss-type custom_loss"),
        ("miles", ONE_STEP | {"custom_convert_samples_to_train_data_path": "a.b"}, "remove --custom-convert"),
    ],
)
def test_flags_that_would_weigh_an_agents_sample_wrongly_are_refused_with_those_that_fit(
    layout_of, trainer, given, advice
):
    with pytest.raises(ConfigError, match=advice):
        layout_of(trainer, given)
    assert layout_of(trainer, given, player="environment") == layout.RowLayout(step_samples=4)


def test_a_loss_by_tokens_may_have_any_terms(layout_of):
    given = ONE_STEP | FSDP | {"use_kl_loss": True, "calculate_per_token_loss": True, "actor_num_gpus_per_node": 2}
    assert layout_of("miles", given) == layout.RowLayout(step_samples=4, row_multiple=2)


def test_only_miles_counts_rows_if_a_batch_may_have_images(layout_of, tmp_path):
    model = save_vision_model(tmp_path)
    assert layout_of("slime", OUR_ADVANTAGES, model).shares_ids
    assert layout_of("miles", {}).shares_ids
    with pytest.raises(ConfigError, match="add --use-dynamic-global-batch-size"):
        layout_of("miles", {}, model)


@pytest.mark.parametrize("route", ["workers", "list_workers"])
def test_the_ranks_of_one_server_are_one_engine(monkeypatch, route):
    listed = ["http://b:1@0", "http://a:1@0", "http://b:1@11", "http://c:1"]
    answer = {"workers": [{"url": url} for url in listed]} if route == "workers" else {"urls": listed}
    monkeypatch.setattr(router, "_get", lambda _: answer)
    assert router.engines_behind("router") == ["http://b:1", "http://a:1", "http://c:1"]
