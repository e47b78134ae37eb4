"""A long run's memory and how fast its page opens, then the same for 32,000-token samples: make bench-history"""

import json
import random
import tempfile
import time
from pathlib import Path

from playwright.sync_api import expect

from rollout_service import open_run
from tests.bench.instant_engine import instant_engine
from tests.bench.memory import megabytes
from tests.support import tiny
from tests.support.browser import browser_page, legend, viewed
from tests.support.histories import Recording
from tests.support.services import ROOT, Service, free_port

STEPS, GROUPS, GROUP_SIZE = 2000, 64, 8


def seconds(action):
    began = time.monotonic()
    action()
    return round(time.monotonic() - began, 2)


def page_times(url, step, text):
    """Each from a fresh load, until the charts and the view are drawn."""

    def load(address, selector):
        page.goto("about:blank")
        page.goto(f"{url}/#{address}")
        page.wait_for_selector(selector)
        expect(legend(page, "Reward", "step")).to_contain_text(str(step)[0])

    with browser_page() as page:
        steps = [0, step // 2, step]
        times = {"open": seconds(lambda: load("", ".group"))}
        times["slowest_step"] = max(seconds(lambda each=each: load(f"step={each}", ".group")) for each in steps)
        page.locator(".group summary").last.click()
        times["a_sample"] = seconds(lambda: (page.click(".sample summary"), page.wait_for_selector(".scores")))
        times["search"] = seconds(lambda: load(f"step={step}&text={text}", "#count"))
        times["prompts"] = seconds(lambda: load("prompts=all", "#count"))
        times["a_prompt"] = seconds(lambda: load("prompt=train:1", ".answer"))
    return times


def long_run(folder):
    model = tiny.save_model(folder / "model", 0)
    settings = {"batch": {"groups": GROUPS, "group_size": GROUP_SIZE, "max_staleness": None}}
    with instant_engine(free_port(), mean_tokens=32) as url:
        settings |= {"engine": {"kind": "sglang", "urls": [url]}, "sampling": {"max_new_tokens": 64}}
        with Service(folder, model, rows=20_000, **settings) as service, service.connect() as client:
            for step in range(STEPS):
                client.batch(step)
                client.ack(step)
                if step + 1 in (STEPS // 10, STEPS // 2, STEPS):
                    print(json.dumps({"steps": step + 1, **megabytes(service)}), flush=True)
            for _ in range(4):
                print(json.dumps(page_times(service.url, STEPS, "w17") | megabytes(service)), flush=True)
    history = open_run(folder / "run")
    samples = len(history.samples(columns=["step"]))
    print(json.dumps({"samples": samples, "prompts()": seconds(history.prompts)}), flush=True)


def long_samples(folder):
    words = (ROOT / "README.md").read_text().split()
    draw = random.Random(0)
    group = {"tokens": 32_000, "rewards": [0.0, 1.0] * 8, "text": lambda _: " ".join(draw.choices(words, k=20_000))}
    with Recording(folder, tokens=False) as run:
        run.batch(*[group] * GROUPS)
        writing = seconds(run.written)
    size = round(next(folder.glob("history/samples/*")).stat().st_size / 1e6)
    with viewed(folder) as url:
        print(json.dumps({"samples": 16 * GROUPS, "mb": size, "writing": writing} | page_times(url, 0, "nowhere")))


if __name__ == "__main__":
    for measure in (long_samples, long_run):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
