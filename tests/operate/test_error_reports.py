"""Samples with an error, and held-out rows that were not scored, as each of a real service's reports shows them."""

import json

from playwright.sync_api import expect

from tests.support.browser import legend
from tests.support.services import eventually

# The first batch's first row kills the reward for one of its samples, and the second held-out row makes it raise.
REWARD = """
import os, pathlib
def parity(response_ids, metadata):
    first = pathlib.Path(__file__).with_name("first")
    if metadata["row"] == 0:
        if not first.exists():
            first.write_text(str(response_ids))
        if first.read_text() == str(response_ids):
            os._exit(1)
    return 1 / (metadata["row"] != -2)
"""


def test_every_report_has_the_errors_and_the_unscored_rows(service_of, page, tiny_model, tmp_path):
    prompts = ["w1", "w2", "w3 " * 2000, "w4 " * 2000]
    rows = [json.dumps({"prompt": prompt, "row": -number}) for number, prompt in enumerate(prompts, 1)]
    (tmp_path / "test.jsonl").write_text("\n".join(rows))
    settings = {
        "rewards": [{"function": f"{tmp_path}/mine.py:parity", "processes": 1}],
        "evaluations": [{"path": str(tmp_path / "test.jsonl")}],
        "batch": {"groups": 2, "max_staleness": 0},
    }
    with service_of(code=REWARD, filters=[], shuffle=False, **settings) as service, service.connect() as client:
        client.evaluate()
        assert client.batch(0).metrics["episode_errors/crash"] == 1 / 8
        eventually(lambda: "samples with an error: 12.5% crash" in service.output)
        client.update_weights(tiny_model, version=1)
        client.batch(1)

        assert service.health()["episode_errors"] == {"crash": 1 / 16}
        metrics = service.metrics()
        assert metrics["rollout_episode_errors_total", "crash"] == 1
        assert metrics["rollout_episode_error_rate", "crash"] == 1 / 16
        assert [metrics["rollout_evaluation_prompts", each, "test"] for each in ("failed", "skipped")] == [1, 2]
        assert "Errors: 6.25% of samples. In the last 4 groups: 6.25% crash." in service.command("status")[1]

        page.goto(f"{service.link}&step=0")
        expect(page.locator("#errors .figure")).to_have_text("6.25% of samples")
        expect(legend(page, "Reward", "step")).to_have_text("1")
        expect(legend(page, "Samples with an error", "crash")).to_have_text("0%")
        expect(legend(page, "Reward", "evaluation test")).to_have_text("0.25 at 0 (1 failed, 2 skipped)")
        page.locator(".group > summary").first.click()
        page.locator(".sample > summary .bad").click()
        expect(page.locator(".turn.bad pre")).to_contain_text("crash: ")
        page.locator('[aria-label="Reward"] .u-over').hover(position={"x": 2, "y": 20})
        expect(legend(page, "Reward", "evaluation test")).to_have_text("0.25 (1 failed, 2 skipped)")
        expect(legend(page, "Samples with an error", "crash")).to_have_text("12.5%")
        page.get_by_role("link", name="Evaluation test").click()
        expect(page.locator("#result")).to_have_text("Mean reward: 0.25. 1 prompt scored, 1 failed, 2 skipped.")
