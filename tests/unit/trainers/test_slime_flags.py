"""What the adapter for slime and Miles makes of their flags and their router. Neither is needed here."""

from argparse import Namespace

import pytest

from rollout_service import ConfigError
from rollout_service.trainers import slime
from tests.support.world import config_of

ROUTED = {"engine": {"kind": "sglang"}, "sampling": {"routed_experts": True}}


@pytest.mark.parametrize(
    ("settings", "flags", "refusal"),
    [
        ({}, {"grpo_std_normalization": False, "pause_generation_mode": "retract"}, None),
        ({"advantage": "normalized"}, {}, None),
        ({"advantage": "mean"}, {"grpo_std_normalization": False}, None),
        ({"advantage": "none"}, {"rewards_normalization": False}, None),
        ({"advantage": "mean"}, {}, "they are not mean"),
        ({"advantage": "leave_one_out"}, {}, "they are not leave_one_out"),
        ({"advantage": "mine.py:rank"}, {}, "Remove `advantage`"),
        ({"advantage": "normalized"}, {"advantage_estimator": "ppo"}, "they are not normalized"),
        ({"advantage": "normalized"}, {"custom_reward_post_process_path": "a.b"}, "they are not normalized"),
        (ROUTED, {}, None),
        (ROUTED, {"pause_generation_mode": "abort"}, None),
        (ROUTED, {"pause_generation_mode": "retract"}, "needs --pause-generation-mode abort"),
        (ROUTED, {"pause_generation_mode": "in_place"}, "needs --pause-generation-mode abort"),
    ],
)
def test_settings_that_the_trainers_flags_would_undo_are_refused(settings, flags, refusal):
    if refusal:
        with pytest.raises(ConfigError, match=refusal):
            slime._check_config(config_of(**settings), Namespace(**flags))
    else:
        assert slime._check_config(config_of(**settings), Namespace(**flags)) is None


@pytest.mark.parametrize("route", ["workers", "list_workers"])
def test_the_ranks_of_one_server_are_one_engine(monkeypatch, route):
    listed = ["http://b:1@0", "http://a:1@0", "http://b:1@11", "http://c:1"]
    answer = {"workers": [{"url": url} for url in listed]} if route == "workers" else {"urls": listed}
    monkeypatch.setattr(slime, "_get", lambda _: answer)
    assert slime._engines_behind("router") == ["http://b:1", "http://a:1", "http://c:1"]
