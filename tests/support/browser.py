"""Headless Chromium, and `rollout-service view`."""

import contextlib
import os
import shutil
import subprocess

from playwright.sync_api import expect, sync_playwright

from tests.support.services import BIN

expect.set_options(timeout=120_000)


@contextlib.contextmanager
def browser_page(**options):
    """No script may fail, and nothing may be fetched from another host."""
    assert shutil.which("chromium"), "These tests need Debian's chromium."
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page, requests, errors = browser.new_page(**options), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error.stack))
        yield page
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in requests)


@contextlib.contextmanager
def viewed(run_dir, **variables):
    """Yields the link that it prints."""
    command = [BIN / "rollout-service", "view", run_dir]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def legend(page, chart, series):
    """The value that a chart's legend gives."""
    row = page.locator(f'#charts [aria-label="{chart}"] .u-series', has=page.get_by_text(series, exact=True))
    return row.locator(".u-value")
