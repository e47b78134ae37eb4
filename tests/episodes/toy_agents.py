"""Agents that need no SDK, and misbehave as their prompt says."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from rollout_service import InfrastructureError


def ask(*texts, access=None, **fields):
    url, key = access or (os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"])
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]
    request = urllib.request.Request(
        url + "/chat/completions",
        json.dumps({"messages": messages, **fields}).encode(),
        {"Authorization": "Bearer " + key},
    )
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def start_children(folder):
    """One of them is a daemon: in a session of its own, with no parent, and deaf to SIGTERM."""
    child = subprocess.Popen(["sleep", "600"])
    daemon = "trap '' TERM; sleep 600 >/dev/null & echo $!"
    orphan = subprocess.check_output(["sh", "-c", daemon], start_new_session=True, text=True)
    Path(folder, "new").write_text(f"{os.getpid()} {child.pid} {orphan}")
    Path(folder, "new").rename(Path(folder, "pids"))


def solve(prompt, answer, metadata, seed, folder=""):
    if prompt == "silent":
        return 1.0
    if prompt == "raise at once":
        raise KeyError("early")
    if prompt == "refused":
        ask(prompt, logprobs=True)
    history = [prompt, ask(prompt)]
    if folder:
        start_children(folder)
    match prompt:
        case "raise":
            raise KeyError("no such tool")
        case "outage":
            raise InfrastructureError("no container")
        case "outage in a task":
            raise ExceptionGroup("tasks", [InfrastructureError("no container")])
        case "until refused":
            with contextlib.suppress(OSError):
                while True:
                    history += ["More.", ask(*history, "More.")]
            return len(history) / 2
        case "crash":
            print("last words", file=sys.stderr)
            os._exit(3)
        case "hang":
            try:
                time.sleep(600)
            finally:
                Path(folder, "cleaned").touch()
        case "flood":
            for line in range(200_000):
                print(f"line {line} of a flood")
        case "forever" | "grow":
            while True:
                history.append("x" * 1500 if prompt == "grow" else "More.")
                history.append(ask(*history))
        case "fork":
            if not os.fork():
                sys.exit(0)
            os.wait()
        case "insist":
            while True:
                with contextlib.suppress(OSError):
                    ask("x" * 5000)
        case "parallel":
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(ask, "abcd"))
        case "random":
            return np.random.random()
        case "wait":
            Path(metadata["meeting"], str(os.getpid())).touch()
            while len(os.listdir(metadata["meeting"])) < answer:
                time.sleep(0.2)
    return metadata.get("result", {"reward": 1, "seed": seed})


async def solve_async(base_url, api_key, prompt, metadata):
    """For shared processes. It logs each try."""
    await asyncio.to_thread(ask, prompt, access=(base_url, api_key))
    log = Path(metadata["log"])
    with log.open("a") as file:
        print(prompt, os.getpid(), file=file)
    match prompt:
        case "raise":
            raise KeyError("no such tool")
        case "hang":
            try:
                await asyncio.sleep(600)
            finally:
                log.with_name("cleaned").touch()
        case "crash":
            while "bystander" not in log.read_text():
                await asyncio.sleep(0.02)
            os._exit(3)
        case "bystander":
            while log.read_text().count("crash") < 2:
                await asyncio.sleep(0.02)
    return os.getpid()
