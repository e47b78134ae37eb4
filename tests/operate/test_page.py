"""The status page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.services import eventually

MARKUP = "<script>window.injected = 1</script><img src=x onerror='window.injected = 1'>"
expect.set_options(timeout=120_000)


@pytest.fixture
def page():
    assert shutil.which("chromium"), "These tests need Debian's chromium."
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        yield browser.new_page()


def test_a_live_run_is_shown_and_its_text_stays_text_behind_the_token(service_of, fake, page, tiny_model):
    fake.model.decode = lambda ids: MARKUP
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    rows, env = [f"w{row} {MARKUP}" for row in range(200)], {"ROLLOUT_SERVICE_TOKEN": "secret"}
    with service_of(env, rows=rows, batch={"group_size": 2, "groups": 16}) as service:
        client = service.connect(token="secret")
        client.batch(1)
        page.goto(service.url)
        expect(page.locator("#sentence")).to_contain_text("The bottleneck is the trainer")
        expect(page.locator("#engines")).to_contain_text("serving")
        expect(page.locator("#budget")).to_contain_text("of 520 left")
        expect(page.locator("#acceptance figcaption")).to_contain_text("% of the last 512")
        expect(page.locator("#unlock")).to_be_visible()
        assert "injected" not in page.content() + service.request("/page/overview")[1].decode()

        for token, shown, text in (("wrong", "#refused", "That token is wrong"), ("secret", "#rejected", "all ")):
            page.fill("#token", token)
            page.click("#unlock button")
            expect(page.locator(shown)).to_contain_text(text)
        page.locator("#accepted summary").first.click()
        expect(page.locator("#accepted details[open] td pre").first).to_have_text(MARKUP)
        expect(page.locator("#accepted details[open] > pre")).to_contain_text(MARKUP)
        assert (page.evaluate("window.injected"), page.locator("body script, body img").count()) == (None, 0)

        client.update_weights(tiny_model, version=1)
        expect(page.locator("#delivered")).to_contain_text("16 delivered")
    expect(page.locator("#status")).to_have_text("unreachable")
    assert not errors
    assert all(url.startswith(service.url) for url in requests)


def test_slow_rewards_are_named_and_then_the_failure_they_end_in(service_of, page, tmp_path):
    code = (
        f"import os, time\ndef parity():\n    while not os.path.exists('{tmp_path}/go'): time.sleep(0.1)\n    return 0"
    )
    rewards = [{"function": f"{tmp_path}/mine.py:parity", "timeout_seconds": 280, "processes": 1}]
    with service_of(code=code, rewards=rewards, http={"linger_seconds": 600}) as service:
        eventually(lambda: service.health()["status"])
        page.goto(service.url)
        expect(page.locator("#sentence")).to_contain_text("The bottleneck is the rewards")
        (tmp_path / "go").touch()
        expect(page.locator("#status")).to_have_text("failed")
        expect(page.locator("#cause")).to_contain_text("ResubmissionBudgetExceeded")
        expect(page.locator("#budget")).to_contain_text("0 of 280 left")
