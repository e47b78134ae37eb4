"""Commands that start no Ray."""

import subprocess

import pytest

from tests.support.services import BIN, settings_in


@pytest.fixture
def command(tmp_path, tiny_model):
    def command(name, *overrides, **changes):
        settings_in(tmp_path, tiny_model, **changes)
        words = [BIN / "rollout-service", name, tmp_path / "config.yaml", *overrides]
        result = subprocess.run(words, capture_output=True, text=True, timeout=120)
        assert "Traceback" not in result.stderr
        return result.returncode, result.stdout + result.stderr

    return command


def test_check_reports_on_prompts_and_tries_the_reward(command):
    code, output = command("check", "rewards=[exact_match]", rows=["w1 \x1b[2J", "w2", "w2", "w3 " * 2000])
    assert code == 0
    assert "4 rows, 1 duplicates, 1 over-long" in output
    assert "will be skipped: train:4" in output
    assert r"<s> user w1 \x1b[2J assistant" in output
    assert "Reward for its own answer: 1 " in output


def test_check_fails_on_a_reward_that_does(command):
    code, output = command("check", code="def parity(metadata): return metadata['absent']")
    assert (code, output.splitlines()[-1]) == (
        2,
        "ConfigError: On the prompt train:1, the reward parity raised KeyError: 'absent'",
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batch.grops=2", "Did you mean batch.groups?"),
        ("prompts=[no.csv]", "no.csv"),
    ],
)
def test_run_refuses_bad_settings(command, override, message):
    code, output = command("run", override)
    assert code == 2
    assert message in output
