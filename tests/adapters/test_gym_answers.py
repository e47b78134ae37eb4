"""Answers that make reasoning-gym's own scorers raise, hang, crash or take all memory."""

from tests.adapters.test_data import rows_of

ANSWERS = [
    ("game_of_life", "{}", 0, None),
    ("boxnet", "[1, 2]", 0, None),
    ("countdown", "9**9**9**9", 0, None),
    ("countdown", "__import__('os')._exit(1)", 0, "crash"),
    # If the memory were given, this would be a number, for which countdown has 0.05. It has 0.01 for what raises.
    ("countdown", "len(bytearray(3 * 2**30))", 0.01, None),
]


async def test_none_fails_its_group_even_alone_in_it(tmp_path, group_scorer_of):
    score = await group_scorer_of("reasoning_gym")
    for task, answer, reward, cause in ANSWERS:
        [row] = rows_of(tmp_path, reasoning_gym=task, limit=1)
        fields = {"prompt": row.prompt, "answer": row.answer, "metadata": row.metadata}
        [result] = await score([f"<answer>{answer}</answer>"], **fields)
        assert (result.reward, result.error and result.error.cause) == (reward, cause), answer
    assert (await score([row.answer], **fields))[0].reward == 1
