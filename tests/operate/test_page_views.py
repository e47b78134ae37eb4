"""The page's views, as `rollout-service view` serves them."""

import math
import subprocess
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

from rollout_service.core import changes, ledger
from tests.support.browser import browser_page, legend, viewed
from tests.support.histories import Recording
from tests.support.services import BIN

MARKUP = "<script>window.injected = 1</script><img src=x onerror='window.injected = 1'>"
LONG = "word " * 32_000 + "the very end"
CALL = {"function": {"name": "add", "arguments": {"a": 40, "b": 2}}}
TURNS = [
    {"role": "user", "content": "Use the tool."},
    {"role": "assistant", "content": "", "reasoning_content": "I should add.", "tool_calls": [CALL]},
    {"role": "tool", "content": 'it says "42"'},
    {"role": "assistant", "content": MARKUP},
]
# The lowest ratio of contrast of any text that is shown, as WCAG defines it.
CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((v) => v / 255)
    .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4))
    .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  return Math.min(...[...document.body.querySelectorAll("*")].filter((node) => node.checkVisibility() && hasText(node))
    .map((node) => light(getComputedStyle(node).color) / light(behind(node)))
    .map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


def groups_of_a_step(step):
    def prompt(question):
        return f"{'Follow these long rules. ' * 10}{question}\nPut your answer in a box."

    def scores(index):
        return {"math": float(index), MARKUP: 0.25 + index}

    return [
        {
            "prompt_id": "train:1",
            "prompt": prompt("What is 1 + 1?"),
            "rewards": (0.0, 0.0),
            "rejected_for": "all_wrong",
        },
        {"prompt_id": "train:2", "prompt": prompt("Why?"), "rewards": [math.nan], "failed": f"it raised {MARKUP}"},
        {"prompt_id": "train:3", "prompt": prompt("Name a prime."), "rewards": (100.0, 101.0), "text": LONG},
        {"prompt_id": "train:4", "prompt": prompt(MARKUP), "rewards": (0.996, float(step)), "scores": scores},
        {
            "prompt_id": "tools:1",
            "prompt": TURNS[:1],
            "messages": TURNS,
            "notes": {"judge": f"well done {MARKUP}"},
            "turn_rewards": [0.25, -0.25],
        },
    ]


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    """Steps 0 to 5, with a restart before 3, and a rewind from 5 to 4. Step 5 has more than a page of groups."""
    folder = tmp_path_factory.mktemp("viewed")
    for steps in (range(3), range(3, 5)):
        with Recording(folder) as run:
            for step in steps:
                run.batch(*groups_of_a_step(step))
                run.update()
                if step == 1:
                    run.evaluate("test", {"rewards": (1.0, 0.5), "text": "held out"})
                if step == 3:
                    mix = changes.Mix(weights={MARKUP: 0.5, "tools": 0}, configured={})
                    limit = changes.ResponseLimit(set_name="tools", tokens=64, configured=8)
                    block = changes.Block(offset=0, size=0, checksum=0, rows=1200)
                    rows = changes.Addition(set_name="train", first_row=9, first_number=6, epoch=0, block=block)
                    run.commit([ledger.Steered([mix, limit, rows, changes.FleetChange(before=[0], after=[1])])])
            if step == 4:
                run.rewind(4)
                run.batch({"text": "second try"})
                run.batch(*[{"prompt_id": "train:5"}] * 130)
    return folder


@pytest.fixture(scope="module")
def url(run_dir):
    with viewed(run_dir) as url:
        yield url


def test_the_charts_have_the_whole_run_and_lead_to_a_step(page, url):
    page.goto(url)
    expect(page.locator("#view h2")).to_have_text("Step 5")
    expect(legend(page, "Reward", "evaluation test")).to_have_text("0.75 at 2")
    expect(legend(page, "Named scores, before filtering", MARKUP)).to_have_text("0.75 at 3")
    # In step 5, 260 sequences of 5 tokens have one prompt of 2.
    expect(legend(page, "Tokens in repeated prefixes", "delivered")).to_have_text("39.8%")
    area = page.locator('[aria-label="Acceptance rate"] .u-over')
    area.click(position={"x": area.bounding_box()["width"] / 5, "y": 20})
    expect(page.locator("#view h2")).to_have_text("Step 1")
    page.click("#marks summary")
    marks = [
        "Evaluated test at version 2: 0.75. 1 prompt scored, 0 failed, 0 skipped.",
        "Restarted before step 3.",
        "Rewound to step 4, which abandoned",
    ]
    expect(page.locator("#marks li")).to_contain_text(marks)
    page.click("#marks li:last-child a")
    expect(page.locator("#view h2")).to_have_text("Step 4, abandoned in a rewind")
    expect(page.locator("#count")).to_have_text("5 groups.")
    page.goto(f"{url}&step=4")
    expect(page.locator("#count")).to_have_text("1 group.")
    page.click("text=Next step")
    page.click("text=Next 100")
    expect(page.locator(".group")).to_have_count(30)
    page.click("#marks li:first-child a")
    page.click(".group summary")
    expect(page.locator(".sample").first).to_contain_text("held out")


def test_changes_to_the_live_run_are_listed_as_text(page, url):
    page.goto(url)
    expect(page.locator("#marks summary")).to_contain_text("4 changes")
    expect(page.locator("#marks li", has_text="Change 1 at step 4")).to_contain_text(
        f"weight of {MARKUP} 0.5, weight of tools 0."
    )
    others = ["max_new_tokens of tools 64.", "added 1,200 rows from train:6 on.", "drained engine 0, added engine 1."]
    expect(page.locator("#marks li")).to_contain_text(others)


def test_groups_are_filtered_and_the_address_keeps_the_filter(page, url):
    for choices, texts, expected in [
        ({"fate": "rejected"}, {}, ["train:1"]),
        ({"set": "tools"}, {}, ["tools:1"]),
        ({}, {"min": "0.99", "max": "0.999"}, ["train:4"]),
        ({"score": MARKUP}, {"min": "1"}, ["train:4"]),
        ({}, {"text": "THE VERY END"}, ["train:3"]),
        ({}, {"text": 'says "42"'}, ["tools:1"]),
        ({"fate": "failed"}, {"text": "<img src"}, ["train:2"]),
        ({}, {"text": ".*"}, []),
    ]:
        page.goto(f"{url}&step=2")
        expect(page.locator(".group")).to_have_count(5)
        for name, value in choices.items():
            page.select_option(f"[name={name}]", value)
        for name, value in texts.items():
            page.fill(f"[name={name}]", value)
        page.click("#view form button")
        for _ in range(2):
            expect(page.locator("#count")).to_have_text(f"{len(expected)} of 5 groups.")
            expect(page.locator(".group")).to_contain_text(expected)
            page.reload()
    page.goto(f"{url}&step=nine")
    expect(page.locator("#view")).to_contain_text("Malformed request")


def test_rewards_keep_their_digits_and_previews_differ(page, url):
    page.goto(f"{url}&step=2")
    expect(page.locator(".rewards")).to_have_text(["0 0", "", "100 101", "0.996 2", "0 1"])
    assert len({text[:50] for text in page.locator(".preview").all_inner_texts()}) == 5


def test_a_sample_opens_whole_and_has_a_link(page, url):
    page.goto(f"{url}&step=2")
    for group in (2, 4):
        page.locator(".group > summary").nth(group).click()
        page.locator(".group").nth(group).locator(".sample > summary").first.click()
    expect(page.locator(".sample[open] .model pre").first).to_have_text(LONG)
    page.locator("text=Link to this sample").last.click()
    page.reload()
    turns = page.locator(".sample[open] .turn")
    expect(turns.locator("h3")).to_have_text(["note: judge", "user", "assistant", "tool", "assistant"])
    expect(turns.nth(2).locator("pre")).to_contain_text(["I should add.", 'calls add with {\n  "a": 40'])
    expect(turns.last.locator("pre")).to_have_text(MARKUP)
    expect(page.locator(".answer pre")).to_have_text("42")
    expect(page.locator(".scores")).to_contain_text("math 0 · rewards by turn 0.25, -0.25 · advantage 0 · version 2")


def test_a_prompt_is_followed_through_the_run(page, url):
    page.goto(url)
    page.click("text=Prompts")
    expect(page.locator("#count")).to_contain_text("5 prompts scored, 0 never solved")
    expect(page.locator("#view tbody tr").first.locator("td")).to_have_text(["train:1", "5", "10%", "0.1"])
    page.click("text=Pass by math")
    expect(page.locator("#count")).to_contain_text("passes with the score math at 1 or more")
    page.click("text=train:4")
    expect(page.locator("#view > div > table td:last-child")).to_have_text([f"0.996 {step}" for step in range(5)])
    expect(page.locator("#view tbody tr").last).to_contain_text("rewound")
    expect(page.locator("#view .u-value").last).to_have_text("1.998")
    page.click("text=Step 1")
    expect(page.locator("#view h2").first).to_have_text("Group 8 of step 1")
    expect(page.locator("text=Follow this prompt")).to_have_attribute("href", "#prompt=train%3A4")


def test_text_stays_text_behind_the_token(page, run_dir):
    with viewed(run_dir, ROLLOUT_SERVICE_TOKEN="secret") as url:
        for route in ("groups?step=2", "group?step=2&group=10", "prompts", "prompt?prompt=train:1"):
            with pytest.raises(urllib.error.HTTPError, match="401"):
                urllib.request.urlopen(f"{url}/page/{route}")
        page.goto(f"{url}/#step=2")
        expect(legend(page, "Acceptance rate", "all groups")).to_have_text("100%")
        assert "long rules" not in page.content()
        for token, shown, text in (("wrong", "#refused", "That token is wrong"), ("secret", "#view", "train:4")):
            page.fill("#token", token)
            page.click("#unlock button")
            expect(page.locator(shown)).to_contain_text(text)
        open_everything(page)
        assert (page.evaluate("window.injected"), page.locator("body script, body img").count()) == (None, 0)


def test_the_printed_link_opens_the_samples_and_leaves_no_token_in_the_address(page, url):
    address, token = url.split("#token=")
    page.goto(f"{address}#step=2")
    expect(page.locator("#unlock")).to_be_visible()
    expect(legend(page, "Acceptance rate", "all groups")).to_have_text("100%")
    assert ("long rules" in page.content(), page.locator(".group").count()) == (False, 0)
    page.goto("about:blank")
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{url}&step=2")
    for _ in range(2):
        expect(page.locator(".group")).to_have_count(5)
        assert page.url == f"{address}#step=2"
        page.reload()
    assert token not in page.content() + "".join(requested)


def open_everything(page):
    expect(page.locator(".group")).to_have_count(5)
    for selector, result, count in ((".group", ".sample", 9), (".sample", ".scores", 9)):
        page.locator(selector).evaluate_all("rows => rows.forEach((row) => (row.open = true))")
        expect(page.locator(result)).to_have_count(count)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_phone_can_read_it(url, scheme):
    with browser_page(viewport={"width": 390, "height": 800}, color_scheme=scheme) as page:
        page.goto(f"{url}&step=2")
        open_everything(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert min(page.locator(".turn pre").evaluate_all("all => all.map((pre) => pre.clientWidth)")) > 300
        for tone in ("good", "quiet", "warning", "bad"):
            assert page.evaluate(f"document.querySelector('#status').className = 'badge {tone}'; ({CONTRAST})()") >= 4.5


@pytest.mark.parametrize(
    ("word", "code", "message"), [("http.port=x", 2, "http.port"), ("http.port=0", 1, "is not the run_dir")]
)
def test_view_names_a_mistake(tmp_path, word, code, message):
    result = subprocess.run([BIN / "rollout-service", "view", tmp_path, word], capture_output=True, text=True)
    assert (result.returncode, message in result.stderr) == (code, True)
