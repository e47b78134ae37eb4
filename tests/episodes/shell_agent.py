"""An agent that runs each of the model's turns in a shell, until the model says `done`. It needs no package."""

import json
import os
import subprocess
import sys
import urllib.request


def ask(messages):
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({"messages": messages}).encode(),
        {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
    )
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def play(prompt, run):
    messages = [{"role": "user", "content": prompt}]
    while (line := ask(messages)) != "done":
        done = run(line)
        messages += [{"role": "assistant", "content": line}, {"role": "user", "content": done.stdout + done.stderr}]


def solve(prompt, workspace):
    play(prompt, workspace.run)


def solve_unconfined(prompt):
    play(prompt, lambda line: subprocess.run(["bash", "-c", line], capture_output=True, text=True, errors="replace"))


if __name__ == "__main__":
    solve_unconfined(json.dumps([sys.argv[1:], sys.stdin.read()]))
