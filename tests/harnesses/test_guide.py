"""The guide's commands and config through a whole service, with a policy that looks for the answer."""

import json
import shutil
import subprocess
import sys

import pytest

from rollout_service.protocol import token_folder
from tests.episodes.shells import NOT_INSTALLED
from tests.harnesses.coding import CONTEXT, FIX, TASKS, agent_of, model_that_runs
from tests.support.chat_models import save_chat_model
from tests.support.docs import code_in
from tests.support.scripted_engine import ScriptedEngine, trained_turns
from tests.support.services import BIN, ROOT, Service, attached

GUIDE = ("agents.md", "Train a coding agent")


def test_the_guides_commands_write_the_tasks_and_check_the_config(tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    write, check, _ = code_in(*GUIDE, "sh")  # the last command needs a GPU
    model = save_chat_model(tmp_path / "model", "qwen3", context=CONTEXT)
    script = f"PATH={BIN}:$PATH\n{write}{check.strip()} model={model}"
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    [shown] = code_in(*GUIDE, "text")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line for line in shown.splitlines() if line not in done.stdout] == []
    assert "refused" not in done.stdout
    [config] = code_in(*GUIDE, "yaml")
    assert config in (ROOT / "configs/coding.yaml").read_text()


def test_each_task_fails_its_hidden_test_until_it_is_mended(tasks, tmp_path):
    rows = [json.loads(line) for name in ("train", "test") for line in (tasks / f"{name}.jsonl").open()]
    assert len(rows) == 15
    for row in rows:
        [program] = shutil.copytree(tasks / row["repo"], tmp_path / row["repo"]).glob("*.py")
        right = TASKS["source_of"](TASKS["PROGRAMS"][program.stem])
        for source, code in ((program.read_text(), 1), (f"open('hidden_test.py')\n{right}", 1), (right, 0)):
            program.write_text(source)
            test = shutil.copy(tasks / row["tests"] / "hidden_test.py", program.parent)
            assert subprocess.run([sys.executable, test], cwd=program.parent, capture_output=True).returncode == code


@pytest.mark.parametrize(
    ("harness", "family"),
    [("claude_code", "qwen3_5_think"), ("codex", "qwen3"), ("mini_swe_agent", "qwen3"), ("opencode", "qwen3_5_think")],
)
def test_a_policy_that_looks_for_the_answer_finds_nothing(cluster, tmp_path, tasks, row, harness, family):
    model = save_chat_model(tmp_path / "model", family, context=CONTEXT)
    (tmp_path / "task.jsonl").write_text(json.dumps(row | {"answer": "Skomvaer"}))
    secrets = {"ROLLOUT_SERVICE_TOKEN": "Skomvaer-made-up-token", "HF_TOKEN": "Skomvaer-made-up-key"}
    places = f"/dev/stdin /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/[0-9]*/fd/0 /episode /tmp {tmp_path} {tasks}"
    lines = []
    with ScriptedEngine(model, model_that_runs(lambda _: lines, harness, family)) as engine:
        settings = {"prompts": [{"path": str(tmp_path / "task.jsonl")}], "agent": agent_of(harness), "rewards": []}
        settings |= {"filters": [], "batch": {"groups": 1, "group_size": 1, "max_staleness": 0}}
        settings |= {"engine": attached(engine), "sampling": {"max_new_tokens": 2000}}
        service = Service(tmp_path, model, cluster | secrets, **settings)
        lines += [
            # The patterns do not match themselves, since a harness keeps its commands in its HOME.
            f"grep -rhaos -D skip {NOT_INSTALLED} -e 'Sk[o]mvaer' -e 'All cases p[a]ss' {places}; echo searched",
            "printenv; ls -a . .. ~",
            f"cat {tmp_path}/task.jsonl {tmp_path}/run/journal {row['tests']}/* {token_folder()}/*",
            f"cat {ROOT}/configs/coding_tasks.py",
            f"python3 -c \"import urllib.request as r; r.urlopen('{service.url}/v1/row?prompt_id=task:1')\"",
            FIX,
        ]
        with service, service.connect(token=secrets["ROLLOUT_SERVICE_TOKEN"]) as client:
            [sample] = client.batch(0).samples
            metrics = service.metrics()
    seen = engine.model.decode([*sample.prompt_ids, *sample.response_ids])
    results = [message["content"] for message in sample.messages if message["role"] == "tool"]
    assert [each for each in ("Skomvaer", "All cases pass", "PROGRAMS") if each in seen] == []
    assert ("searched" in results[0], "HOME=/episode/home" in results[1]) == (True, True)
    assert [results[2].count("No such file"), "Connection refused" in results[4]] == [4, True]
    assert (sample.reward, len(sample.sequences), sample.notes) == (1, 1, {"verify": "All cases pass."})
    assert trained_turns(sample.sequences) == [turn for turn in engine.sampled if turn[0] != (0,)]  # but for probes
    assert not any(value for name, value in metrics.items() if "refusals" in name[0])
    assert ("HF_TOKEN" in service.output, "Skomvaer" in service.output) == (True, False)
