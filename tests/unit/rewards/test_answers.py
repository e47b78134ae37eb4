"""What the built-in rewards that compare answers agree on: lists of accepted answers, and the model's reasoning."""

import json

import pytest

from rollout_service import rewards, wire
from rollout_service.model.reasoning import CLOSING_OF
from rollout_service.rewards import gym_scoring
from rollout_service.rewards.calls import RewardCall, RewardSample
from rollout_service.rewards.job import RewardJob
from tests.support.world import config_of

COMPARING = pytest.mark.parametrize(
    "reward",
    [rewards.math, rewards.exact_match, lambda completion, answer: rewards.regex(completion, r"(?s)(.*)", answer)],
    ids=["math", "exact_match", "regex"],
)


@COMPARING
@pytest.mark.parametrize("stored", [list, tuple, json.dumps, repr, lambda answers: json.dumps(answers, indent=2)])
@pytest.mark.parametrize("accepted", [[r"\{2, 5\}"], ["1", "2"], [r"\frac{1}{3}", "[1, 2]", "", "π"]])
def test_a_list_of_accepted_answers_may_be_stored_as_text(reward, stored, accepted):
    assert [reward(each, stored(accepted)) for each in accepted] == [bool(each) for each in accepted]
    assert [reward(wrong, stored(accepted)) for wrong in ("5", "1, 2", "12", "")] == [0, 0, 0, 0]


@COMPARING
@pytest.mark.parametrize("latex", [r"\frac{1}{2}", r"2 \times 3", r"\sqrt{2}", r"\beta"])
def test_a_stored_list_keeps_latex_whose_backslashes_were_not_doubled(reward, latex):
    assert [reward(given, f'["{latex}", "7"]') for given in (latex, "7", "8")] == [1, 1, 0]


@COMPARING
def test_a_list_may_mix_text_and_numbers(reward):
    assert [reward(given, '["x", 0.50, null]') for given in ("x", "0.50", "None")] == [1, 1, 0]


@COMPARING
@pytest.mark.parametrize("answer", ["[1, 2]", "[1.5,2]", "(1, 2)", "[1, 2)", "[1, 2, 3]", "[[1, 2], [3, 4]]", "[x, 2]"])
def test_an_interval_a_tuple_or_a_vector_is_one_answer(reward, answer):
    assert [reward(given, answer) for given in (answer, "2", "[3, 4]")] == [1, 0, 0]


def test_exact_match_takes_the_very_text_of_a_list_too():
    assert rewards.exact_match('["a", "b"]', '["a", "b"]') == 1
    assert rewards.exact_match("12", "['1' '2']") == 0  # Python would join NumPy's members


@COMPARING
@pytest.mark.parametrize(("opening", "closing"), CLOSING_OF.items())
def test_only_what_follows_the_reasoning_is_compared(reward, opening, closing):
    for completion in (f"{opening}5{closing}\n\n8", f"5{closing}8"):
        assert [reward(completion, answer) for answer in ("8", "5")] == [1, 0]
    assert reward(f"{opening}8", "8") == 0


@pytest.mark.parametrize(
    ("completion", "pattern", "score"),
    [
        ("<think>5</think>8", r"(\d+)", 1),
        ("<think>8</think>5", r"(\d+)", 0),
        ("<think><answer>8</answer>", "<answer>(.*)</answer>", 0),
        ("<think>Hm.</think>\n\nYes", "^Yes", 1),
        ("<think>Hm.</think><answer>8</answer>", "^<think>.*</think><answer>(.*)</answer>$", 1),
        ("<think>Hm.<answer>8</answer>", "^<think>.*</think><answer>(.*)</answer>$", 0),
        ("[THINK]Hm.[/THINK]8", r"\[THINK\].+\[/THINK\]", 1),
        ("<think>Hm.</think>8", "</?think>", 1),
    ],
)
def test_a_pattern_sees_the_reasoning_only_if_it_names_its_marks(completion, pattern, score):
    assert rewards.regex(completion, pattern, "8") == score


@pytest.mark.parametrize(
    ("completion", "scored"),
    [
        ("<think><answer>5</answer></think>8", ["8"]),
        ("<think>Hm.</think>In <answer> tags: <answer>8</answer>", ["8"]),
        ("<think><answer>8</answer>", []),
    ],
)
def test_reasoning_gym_scores_nothing_in_the_reasoning(monkeypatch, completion, scored):
    given = []
    monkeypatch.setattr(gym_scoring, "score", lambda task, answer, entry: given.append(answer) or 1.0)
    assert rewards.reasoning_gym(completion, "Go.", {"source_dataset": "chain_sum"}, "8") == len(scored)
    assert given == scored


@pytest.mark.parametrize(("finish_reason", "score"), [("stop", 1), ("length", 0)])
def test_a_run_tells_math_that_a_sample_was_cut_off(finish_reason, score):
    job = RewardJob(config_of(rewards=["math"]), 0)
    call = RewardCall(b"", "p", [RewardSample("Add them. That makes 8, and", finish_reason)])
    row = json.dumps({"prompt": "q", "answer": '["8"]', "metadata": {}})
    assert job(wire.encode(call), row.encode()) == [{"reward": score}]
