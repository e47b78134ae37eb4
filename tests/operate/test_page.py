"""What the status page says while things go wrong, and that `rollout-service status` says the same."""

import asyncio
import contextlib
import re
import socket
import subprocess
import threading

from aiohttp import web
from playwright.sync_api import expect

from rollout_service import PromptsExhausted
from rollout_service.client.address import link_to
from rollout_service.core.messages import Gauges
from rollout_service.server.credentials import Credentials
from rollout_service.server.gateway import Gateway
from rollout_service.server.overview import overview_of
from rollout_service.server.routes import url_of
from rollout_service.server.status_page import StatusPage
from tests.support.browser import browser_page, legend, viewed
from tests.support.services import BIN, eventually
from tests.support.world import World, config_of

MARKUP = "<img src=x onerror='window.injected = 1'>"
REWARD = """
import pathlib, time
def parity(response_ids):
    exec(pathlib.Path(__file__).with_name("now.py").read_text(), names := {"odd": response_ids[0] % 2, "time": time})
    return float(names["reward"])
"""
WATCH_FOR_ALARMS = """() => {
  window.alarms = [];
  setInterval(() => alarms.push(...[...document.querySelectorAll("#cause:not([hidden]), .badge.bad, .badge.warning")]
    .map((node) => node.textContent)), 50);
}"""


def set_reward(folder, code):
    (folder / "draft").write_text(code)
    (folder / "draft").replace(folder / "now.py")


def steerable(service_of, folder, **changes):
    set_reward(folder, "reward = odd")
    return service_of(code=REWARD, rewards=[{"function": f"{folder}/mine.py:parity", "processes": 1}], **changes)


def open_at_once(page, service):
    eventually(lambda: "Serving on" in service.output)
    page.goto(service.link)


def status_of(target):
    result = subprocess.run([BIN / "rollout-service", "status", target], capture_output=True, text=True)
    return result.returncode, result.stdout


def assert_status_agrees(page, output):
    for selector in ("#status", "#sentence", "#cause", "#trainer .figure", "#groups .quiet", "#fleet"):
        assert page.locator(selector).text_content() in output


def test_a_run_from_its_start_over_a_restart_to_its_end(service_of, page, tiny_model, tmp_path):
    def train(steps):
        for step in steps:
            batch = client.batch(step)
            client.update_weights(tiny_model, version=step + 1)
        return batch

    with steerable(service_of, tmp_path, batch={"max_staleness": 3}, rows=400) as service:
        open_at_once(page, service)
        page.evaluate(WATCH_FOR_ALARMS)
        client = service.connect()
        train(range(3))
        expect(page.locator("#filling")).to_contain_text("Batch 7.")
        expect(page.locator("#trainer .figure")).to_have_text(f"Step {service.health()['next_step']}")
        expect(page.locator("#sentence")).to_contain_text("The bottleneck is the trainer: in the last 20 s")
        expect(page.locator("#samples .figure")).to_have_text("0 generating")
        assert page.evaluate("alarms") == []

        # A reader opens a row, selects its text, and tabs on, while the run goes on and its reward jumps.
        row = page.locator(".group").nth(1)
        row.locator("summary").first.click()
        row.locator("a").first.focus()
        page.keyboard.press("Tab")
        row.locator(".turn pre").first.evaluate("node => getSelection().selectAllChildren(node)")
        reading = "[getSelection().toString(), document.activeElement.textContent]"
        before = page.evaluate(reading), row.bounding_box(), row.text_content()
        set_reward(tmp_path, "reward = 1 + odd")
        train(range(3, 12))
        newest = client.batch(15).stats["reward_before_filter"]
        expect(legend(page, "Reward", "step")).to_have_text("15")
        expect(legend(page, "Reward", "before filtering")).to_have_text(f"{newest:.6g}")
        expect(page.locator("#reward .figure")).to_have_text(f"{newest:.6g}")
        expect(page.locator("#newer")).to_contain_text("Newest: step 1")
        assert (newest > 1, all(before[0])) == (True, True)
        assert (page.evaluate(reading), row.bounding_box(), row.text_content()) == before

        service.process.kill()
        expect(page.locator("#status")).to_have_text("unreachable")
        service.start("epochs=1", "http.linger_seconds=0")
        for reload in (False, True):
            if reload:
                page.reload()
            expect(page.locator("#status")).to_have_text("starting")
            expect(page.locator("#as-of")).to_contain_text("These figures are from")
            expect(page.locator("#figures")).to_have_class("old")
            expect(legend(page, "Reward", "step")).to_have_text("15")
        expect(page.locator("#as-of")).to_be_hidden()
        expect(page.locator("#refused")).to_contain_text("from before a restart")
        page.goto(service.link)
        expect(page.locator("#unlock")).to_be_hidden()
        assert page.url == f"{service.url}/"
        with contextlib.suppress(PromptsExhausted):
            train(range(12, 1000))
        assert service.process.wait(60) == 0
    page.wait_for_event("requestfailed")
    expect(page.locator("#sentence")).to_contain_text("Finished: the last batch was step")
    expect(page.locator("#marks li").first).to_have_text("Restarted before step 16.")
    expect(page.locator(".group")).not_to_have_count(0)
    page.locator(".group summary").first.click()
    expect(page.locator(".sample")).to_have_count(4)
    with page_of(World(config_of())) as url:  # another run, on what was this one's address
        (tmp_path / "run/address").write_text(url)
        code, output = status_of(tmp_path / "run")
    assert (code, "As of" in output) == (0, True)
    assert_status_agrees(page, output)


def test_a_reward_that_is_slow_then_0_then_raises_is_named_and_the_failure_stays(service_of, page, tmp_path):
    budget = {"max_resubmissions": 10**6, "max_failures_in_a_row": 10**6}
    service = steerable(service_of, tmp_path, rows=5000, budget=budget, env={"ROLLOUT_SERVICE_TOKEN": "secret"})
    set_reward(tmp_path, "time.sleep(1); reward = 0")
    with service:
        open_at_once(page, service)
        expect(page.locator("#sentence")).to_contain_text("The bottleneck is the rewards: in the last 20 s")
        set_reward(tmp_path, "reward = 0")
        expect(page.locator("#sentence")).to_have_text(re.compile(r"Every reward in the last \d+ groups was 0\."))
        expect(page.locator("#status")).to_have_class("badge warning")
        expect(page.locator("#cause")).to_contain_text("cut off at their token limit")
        set_reward(tmp_path, f"raise KeyError({MARKUP!r})")
        expect(page.locator("#sentence")).to_have_text(re.compile(r"All of the last \d+ groups failed, in the reward"))
        expect(page.locator("#cause")).to_have_text("The cause needs the token.")
        assert service.health()["status"] == "degraded"
        page.fill("#token", "secret")
        page.click("#unlock button")
        expect(page.locator("#cause")).to_contain_text(MARKUP)
        assert MARKUP in service.command("status")[1]
        service.stop()
        page.wait_for_event("requestfailed")
        expect(page.locator("#status")).to_have_text("stopped")
        assert service.start("budget.max_failures_in_a_row=8", "http.linger_seconds=0").process.wait(120) == 1
    page.wait_for_event("requestfailed")

    def shows_the_failure():
        expect(page.locator("#status")).to_have_text("failed")
        expect(page.locator("#cause")).to_contain_text("ResubmissionBudgetExceeded: The last")
        expect(page.locator(".group").first).to_contain_text("rejected")

    shows_the_failure()
    code, output = status_of(tmp_path / "run")
    assert code == 1
    assert_status_agrees(page, output)
    with viewed(tmp_path / "run") as url:
        page.goto(url)
        shows_the_failure()
        page.goto(f"{url}&fate=failed")
        expect(page.locator("[name=fate]")).to_have_value("failed")  # or the click could land in the list before
        page.locator(".group summary", has_text="failed: reward").first.click()
        expect(page.locator(".turn.bad")).to_contain_text(MARKUP)
        expect(page.locator(".sample", has_text="not scored")).not_to_have_count(0)  # others may have been in time
    assert page.evaluate("window.injected") is None


@contextlib.contextmanager
def page_of(world):
    """The real core and the real page, with engines that are only played."""

    def overview():
        gateway.observe(world.run.snapshot())
        return overview_of(gateway)

    gateway, application = Gateway(world.config), web.Application()
    credentials, listener = Credentials(None), socket.create_server(("127.0.0.1", 0))
    application.add_routes(StatusPage(overview, None).routes(credentials))
    loop, runner = asyncio.new_event_loop(), web.AppRunner(application, shutdown_timeout=2)
    threading.Thread(target=loop.run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(runner.setup(), loop).result()
    asyncio.run_coroutine_threadsafe(web.SockSite(runner, listener).start(), loop).result()
    with credentials.published(listener):
        yield link_to(url_of(listener), credentials.made)
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)


def test_3_of_32_engines_down_come_first():
    cause = "the server ended with code 1. The end of its log: CUDA out of memory. Tried to allocate 2.00 GiB"
    world = World(config_of(groups=64, engine={"replicas": 32}))
    world.batch(0)
    for engine in range(32):
        world.report(engine, Gauges(room=16, speed=40 + engine))
    for engine in (7, 19, 30):
        world.crash_engine(engine, cause)
    with page_of(world) as url, browser_page(viewport={"width": 390, "height": 800}) as page:
        page.goto(url)
        expect(page.locator("#sentence")).to_have_text("Engines: 3 of 32 down, 29 serving.")
        rows = page.locator("#engines li")
        expect(rows.locator("b")).to_contain_text(["Engine 7", "Engine 19", "Engine 30", "Engine 0"])
        expect(rows.last).to_contain_text("71 tokens/s a sample")
        assert rows.filter(has_text="tokens/s").count() == 29
        assert rows.first.locator("pre").bounding_box()["width"] > 300
        expect(page.locator("#no-history")).to_be_visible()
        assert_status_agrees(page, status_of(url)[1])
