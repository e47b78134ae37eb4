"""Compares `math` and plain math-verify with the labels of a file: python -m tests.bench.math_reward FILE

A line is like {"completion": "It is 7.", "answer": "7", "is_correct": true}, or is one of the lines of
example_model_solutions.jsonl in openai/grade-school-math.
"""

import json
import re
import sys
import time
from pathlib import Path

from math_verify import StringExtractionConfig, parse, verify

from rollout_service import rewards

LETTERS = StringExtractionConfig(strings=tuple("ABCDEFGHIJ"))


def labelled_in(path):
    """Each completion, with its answer and its label."""
    for line in path.read_bytes().splitlines():
        row = json.loads(line)
        if "completion" in row:
            yield row["completion"], row["answer"], row["is_correct"]
        else:
            answer = row["ground_truth"].rpartition("A: ")[2]
            yield from ((each["solution"], answer, each["is_correct"]) for each in row.values() if type(each) is dict)


def math_verify(completion, answer):
    """Scores with math-verify's defaults, or its reader of letters. A bare answer gets the delimiters that it needs."""
    if answer in LETTERS.strings:
        return verify(parse(answer, [LETTERS]), parse(completion, [LETTERS]))
    accepted = map(str, answer if isinstance(answer, list) else [answer])
    delimited = (each if re.search(r"(?<!\\)\$|\\[(\[]|\\boxed", each) else f"${each}$" for each in accepted)
    given = parse(completion)
    return any(verify(parse(each), given) for each in delimited)


def measure(grader, labelled):
    grader("$x + 1$", "1 + x")  # both import for seconds
    start = time.process_time()
    wrong = [label for completion, answer, label in labelled if bool(grader(completion, answer)) != label]
    return {
        "grader": grader.__name__,
        "labels": len(labelled),
        "right_scored_0": wrong.count(True),
        "wrong_scored_1": wrong.count(False),
        "cpu_seconds": round(time.process_time() - start, 3),
    }


if __name__ == "__main__":
    labelled = list(labelled_in(Path(sys.argv[1])))
    for grader in (rewards.math, math_verify):
        print(json.dumps(measure(grader, labelled)))
