"""Writes a small set of coding tasks: python configs/coding_tasks.py runs/coding-tasks

Each task is a git repository whose program has one bug, and a hidden test. This script has the solutions, so it is
not part of the package, which a sandbox can read.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Program(NamedTuple):
    """A function of the command line's words. Each bug is a right piece of its code, and a wrong one."""

    purpose: str
    code: str
    bugs: list[tuple[str, str]]
    inputs: list[str]


PROGRAMS = {
    "median": Program(
        purpose="prints the median of its numbers",
        code="""values = sorted(map(float, words))
middle = len(values) // 2
if len(values) % 2:
    return values[middle]
return (values[middle - 1] + values[middle]) / 2""",
        bugs=[("sorted(map", "list(map"), ("middle - 1", "middle"), (") / 2", ") // 2")],
        inputs=["3 1 2", "4 1 2 3", "9 2 7 4 5", "10 1", "6 8 1 3", "5"],
    ),
    "runs": Program(
        purpose="prints a word with each run of one letter as the letter and its count",
        code="""counts = []
for letter in words[0]:
    if counts and counts[-1][0] == letter:
        counts[-1][1] += 1
    else:
        counts.append([letter, 1])
return "".join(f"{letter}{count}" for letter, count in counts)""",
        bugs=[("counts[-1][0]", "counts[0][0]"), ("[letter, 1]", "[letter, 0]"), ("+= 1", "= 2")],
        inputs=["aaabbc", "abba", "zzzzz", "mississippi", "xyyyx"],
    ),
    "leap": Program(
        purpose="prints those of its years that are leap years",
        code="""years = map(int, words)
return [year for year in years if year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)]""",
        bugs=[("% 400", "% 200"), (" or ", " and "), ("% 4 == 0", "% 2 == 0")],
        inputs=["1800 2000 2022", "1900 2024", "2200 2400 1998", "1996 1997", "1600 1400 2026"],
    ),
    "clock": Program(
        purpose="prints the time on a 24-hour clock, a number of minutes after a given time",
        code="""hours, minutes = map(int, words[0].split(":"))
total = (hours * 60 + minutes + int(words[1])) % 1440
return f"{total // 60:02}:{total % 60:02}\"""",
        bugs=[("% 1440", "% 720"), ("hours * 60", "hours * 100"), ("60:02}:", "60}:")],
        inputs=["13:30 45", "08:05 10", "23:50 20", "00:00 900", "17:59 1"],
    ),
    "brackets": Program(
        purpose="prints whether the round brackets in a word are balanced",
        code="""depth = 0
for letter in words[0]:
    depth += {"(": 1, ")": -1}.get(letter, 0)
    if depth < 0:
        return False
return depth == 0""",
        bugs=[("depth < 0", "depth < -1"), ("depth == 0", "depth >= 0"), ("letter, 0", "letter, 1")],
        inputs=[")(", "(()", "(a)", "())(", "((b)c", "x(y)z", "()()"],
    ),
}
HELD_OUT = "brackets"

_SOURCE = '''"""This program {purpose}."""

import sys


def solve(words):
    {code}


if __name__ == "__main__":
    print(solve(sys.argv[1:]))
'''
# The program runs in a process of its own, so it cannot pass by ending or patching the test.
_TEST = """import os
import subprocess
import sys

os.remove("hidden_test.py")  # or the program could read what it should print
for words, expected in {cases}.items():
    done = subprocess.run([sys.executable, "{name}.py", *words.split()], capture_output=True, text=True)
    assert done.stdout.strip() == expected, f"{{words}} gave {{done.stdout}}{{done.stderr}}"
print("All cases pass.")
"""
_COMMIT = {
    **dict.fromkeys(["GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"], "coding_tasks.py"),
    **dict.fromkeys(["GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL"], ""),
    **dict.fromkeys(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"], "2026-01-01T00:00:00Z"),
    "GIT_CONFIG_GLOBAL": os.devnull,
}


def source_of(program: Program) -> str:
    """The program without a bug."""
    return _SOURCE.format(purpose=program.purpose, code=program.code.replace("\n", "\n    "))


def outputs_of(source: str, inputs: list[str]) -> dict[str, str]:
    """What the program prints for each input."""
    names: dict = {"__name__": "task"}
    exec(source, names)
    return {words: str(names["solve"](words.split())) for words in inputs}


def write_task(folder: Path, name: str, number: int) -> dict[str, str]:
    """Writes the program with one of its bugs, and gives the task's row."""
    program = PROGRAMS[name]
    right = source_of(program)
    wrong = right.replace(*program.bugs[number], 1)
    expected = outputs_of(right, program.inputs)
    words, got = next(pair for pair in outputs_of(wrong, program.inputs).items() if pair not in expected.items())
    row = {
        "prompt": f"{name}.py {program.purpose}. For `{words}` it prints {got}, and not {expected[words]}. Fix it.",
        "repo": f"{name}-{number}/repo",
        "tests": f"{name}-{number}/tests",
    }
    repo = folder / row["repo"]
    repo.mkdir(parents=True)
    (repo / f"{name}.py").write_text(wrong)
    for git in (["init", "--initial-branch=main", "--template="], ["add", "."], ["commit", "-m", f"Add {name}.py"]):
        subprocess.run(["git", *git], cwd=repo, env=os.environ | _COMMIT, check=True, stdout=subprocess.DEVNULL)
    (folder / row["tests"]).mkdir()
    (folder / row["tests"] / "hidden_test.py").write_text(_TEST.format(cases=expected, name=name))
    return row


def write_tasks(folder: Path) -> None:
    """Writes all tasks, and their rows as train.jsonl and test.jsonl."""
    rows: dict[str, list[dict[str, str]]] = {"train": [], "test": []}
    for name, program in PROGRAMS.items():
        tasks = [write_task(folder, name, number) for number in range(len(program.bugs))]
        rows["test" if name == HELD_OUT else "train"] += tasks
    for split, tasks in rows.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tasks))
        print(f"{folder / split}.jsonl has {len(tasks)} tasks.")


if __name__ == "__main__":
    if len(sys.argv) != 2 or (os.path.exists(sys.argv[1]) and os.listdir(sys.argv[1])):
        sys.exit("Give the name of a new folder: python configs/coding_tasks.py runs/coding-tasks")
    write_tasks(Path(sys.argv[1]))
