"""Answers that make reasoning-gym's own scorers raise, hang, take all memory or run a program."""

import pytest

from rollout_service import rewards
from tests.adapters.test_data import rows_of

ANSWERS = [
    ("game_of_life", "{}", 0, None),
    ("boxnet", "[1, 2]", 0, None),
    ("countdown", "9**9**9**9", 0, None),
    ("countdown", "__import__('os')._exit(1)", 0.01, None),
    # If the memory were given, this would be a number, for which countdown has 0.05. It has 0.01 for what raises.
    ("countdown", "Integer('a' * 3 * 2**30 == 'a')", 0.01, None),
]


async def test_none_fails_its_group_even_alone_in_it(tmp_path, group_scorer_of):
    score = await group_scorer_of("reasoning_gym")
    for task, answer, reward, cause in ANSWERS:
        [row] = rows_of(tmp_path, reasoning_gym=task, limit=1)
        fields = {"prompt": row.prompt, "answer": row.answer, "metadata": row.metadata}
        [result] = await score([f"<answer>{answer}</answer>"], **fields)
        assert (result.reward, result.error and result.error.cause) == (reward, cause), answer
    assert (await score([row.answer], **fields))[0].reward == 1


@pytest.mark.parametrize(
    "task",
    [
        *("countdown", "puzzle24", "simple_integration", "intermediate_integration", "polynomial_multiplication"),
        *("string_insertion", "spiral_matrix", "binary_matrix", "n_queens"),
    ],
)
def test_a_scorer_that_evaluates_its_answer_runs_no_program_and_shows_no_variable(tmp_path, task):
    trace = tmp_path / "trace"
    opens = f"open('{trace}', 'w')"
    programs = [
        *(opens, f"[open][0]('{trace}', 'w')", f'sin("{opens}")', f'Float(1) + S("{opens}")', f'f"{{{opens}}}"'),
        *(f"(lambda: {opens})()", f"__import__('os').mkdir('{trace}')", f"sin.__new__.__builtins__['exec']({opens!r})"),
        *("oracle_answer", "oracle_answer.split()", "entry['answer']"),
    ]
    for row in rows_of(tmp_path, reasoning_gym=task, limit=3):
        fields = {"prompt": row.prompt, "answer": row.answer, "metadata": row.metadata}
        assert rewards.reasoning_gym(row.answer, **fields) == 1
        assert max(rewards.reasoning_gym(program, **fields) for program in programs) <= 0.01
    assert not trace.exists()


def test_a_python_list_keeps_its_partial_credit(tmp_path):
    [row] = rows_of(tmp_path, reasoning_gym="spiral_matrix", limit=1)
    as_list = f" [{', '.join(row.answer.split())}]"
    assert rewards.reasoning_gym(as_list, row.prompt, row.metadata, row.answer) == 0.1


def test_an_unsolved_integral_counts_only_where_the_tasks_own_answer_has_one():
    metadata = {"source_dataset": "intermediate_integration", "variable": "x", "integrand": "x*cos(x)"}
    unsolved, solved = "Integral(x*cos(x), x) + C", "x*sin(x) + cos(x) + C"
    pairs = [(solved, solved), (solved, unsolved), (unsolved, unsolved), (unsolved, solved)]
    assert [rewards.reasoning_gym(given, "", metadata, answer) for given, answer in pairs] == [1, 1, 1, 0]
