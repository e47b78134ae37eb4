"""`rollout-service check` with completions to score."""

import json
import re
import sys

import pytest

from rollout_service.cli import main
from tests.support.services import settings_in
from tests.unit.rewards.test_math import save_model

CODE = """
def parity(completion, metadata, response_ids, finish_reason):
    return {"reward": 1 / len(response_ids), "row": metadata["row"], "why": finish_reason}

def said(messages):
    return {"reward": 0, "said": " ".join(f"{each['role']}={each['content']}" for each in messages)}

def ranks(completions):
    return [sorted(completions).index(each) for each in completions]
"""


@pytest.fixture
def check(tmp_path, tiny_model, monkeypatch, capsys):
    def check(*arguments, lines=None):
        settings_in(tmp_path, tiny_model, rows=3, code=CODE)
        if lines is not None:
            (tmp_path / "given.jsonl").write_text("\n".join(map(json.dumps, lines)))
            arguments += ("--completions", str(tmp_path / "given.jsonl"))
        monkeypatch.setattr(sys, "argv", ["rollout-service", "check", str(tmp_path / "config.yaml"), *arguments])
        monkeypatch.setattr(main, "hide_torch", lambda: None)
        code = main.main()
        return code, "".join(capsys.readouterr())

    return check


def test_each_completion_shows_its_scores_or_its_failure(check):
    lines = [{"prompt_id": "train:3", "completion": "w1", "finish_reason": "length"}]
    code, output = check("--completion", "w1 w2", "--completion", "", "--prompt-id", "train:2", lines=lines)
    assert code == 1
    assert output.splitlines()[-6:] == [
        "Reward for 'w1 w2' on train:2: 0.5 {'parity': 0.5, 'row': 1.0}",
        "  why: stop",
        "Failed for '' on train:2: the reward parity raised ZeroDivisionError: division by zero",
        "Reward for 'w1' on train:3: 1 {'parity': 1.0, 'row': 2.0}",
        "  why: length",
        "1 of 3 completions could not be scored.",
    ]


def test_a_reward_gets_the_messages_of_a_run(check, tmp_path):
    code, output = check(f"rewards=[{tmp_path}/mine.py:said]", "prompts.0.system_prompt=w9", "--completion", "w2")
    assert (code, "said: system=w9 user=w0 w0 assistant=w2" in output) == (0, True), output


def test_a_prompts_completions_are_one_group(check, tmp_path):
    code, output = check(f"rewards=[{tmp_path}/mine.py:ranks]", "--completion", "w2", "--completion", "w1")
    assert code == 0
    assert "Reward for 'w2' on train:1: 1 {'ranks': 1.0}\nReward for 'w1' on train:1: 0 {'ranks': 0.0}\nOK" in output


@pytest.mark.parametrize(
    ("arguments", "lines", "message"),
    [
        (["--prompt-id", "train:1"], None, "needs --completion"),
        (["--completion", "w1", "--prompt-id", "train:4"], None, "There is no prompt 'train:4'"),
        (["--completions", "absent.jsonl"], None, "cannot read absent.jsonl"),
        ([], [], "has no completions"),
        ([], [{"completion": "w1"}, {"text": "w1"}], "line 2: Object contains unknown field `text`"),
    ],
)
def test_bad_input_is_refused(check, arguments, lines, message):
    code, output = check("rewards=[exact_match]", *arguments, lines=lines)
    assert code == 2
    assert message in output


def test_reasoning_that_the_prompt_opened_must_be_closed_as_in_a_run(check, tmp_path):
    model = save_model(tmp_path, "<think>\n")
    settings = (f"model={model}", "rewards=[math]", "prompts.0.answer_field=row")
    code, output = check(*settings, "--completion", "Try 0", "--completion", "Hm.</think>0")
    assert code == 0, output
    assert re.findall(r"on train:1: (\d)", output) == ["0", "1"]
    assert "opens <think>" in output


def test_check_tries_the_first_answer_of_a_stored_list_and_skips_a_blank_one(check, tmp_path):
    rows = [{"prompt": "w1", "answer": '[""]'}, {"prompt": "w2", "answer": '["7", "8"]'}]
    (tmp_path / "lists.jsonl").write_text("\n".join(map(json.dumps, rows)))
    code, output = check("rewards=[math]", f"prompts.0.path={tmp_path}/lists.jsonl")
    assert code == 0, output
    assert "lists:1: its answer is empty" in output
    assert "Reward for its own answer: 1 " in output
