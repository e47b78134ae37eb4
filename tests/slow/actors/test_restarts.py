"""What a run keeps when its actors or its whole service start again."""

import itertools
import shutil

from tests.support.services import Service, attached, eventually

TWO_TURNS = """
class Twice:
    async def start(self):
        self.replies = ["w5", 1.0]

    async def step(self, completion):
        return self.replies.pop(0)
"""


def test_actors_keep_the_first_template_and_a_resume_keeps_the_evaluations(fake, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / tiny_model.name)
    settings = {
        "code": TWO_TURNS,
        "environment": [{"function": f"{tmp_path}/mine.py:Twice"}],
        "evaluations": [{"path": str(tmp_path / "train.jsonl"), "name": "held", "limit": 2}],
        "batch": {"max_staleness": None, "max_queued": 1},
    }
    service = Service(tmp_path, model, engine=attached(fake), rewards=[], filters=[], history=False, **settings)
    steps = itertools.count()

    def shapes():
        """How many tokens the template has given each sample of the next batch, in its prompt and between turns."""
        samples = client.batch(step := next(steps)).samples
        client.ack(step)
        return {(len(each.prompt_ids), int((each.versions < 0).sum())) for each in samples}

    fake.model.stops = False
    with service, service.connect() as client:
        first = shapes()
        client.evaluate("held")
        (model / "chat_template.jinja").write_text("{% for it in messages %}{{ it.content }} w9 w9 w9 {% endfor %}")
        for title in ("ray::Worker", "ray::Assembler"):
            service.processes(title)[0].kill()
        assert [shapes() for _ in range(5)] == [first] * 5

    shutil.copyfile(tiny_model / "chat_template.jinja", model / "chat_template.jinja")
    with service.start():
        eventually(lambda: service.health().get("activity") not in (None, "starting"))
        assert service.metrics()["rollout_evaluation_prompts", "scored", "held"] == 2
