"""Agents and environments through the command line and a whole service."""

import contextlib
import json
import subprocess

import pyarrow.parquet as pq
import pytest

import rollout_service
from rollout_service.config.loading import load_config
from rollout_service.model.template import EXAMPLE_TOOL
from rollout_service.preflight import preflight
from tests.support.chat_models import save_chat_model
from tests.support.docs import code_in
from tests.support.scripted_engine import ScriptedEngine, trained_turns
from tests.support.services import BIN, ROOT, Service, attached, eventually, settings_in

TOOLS = ROOT / "tests/episodes/toy_tools.py"
BRANCHING = f"""
import concurrent.futures, sys
sys.path.insert(0, {str(ROOT)!r})
from tests.episodes.toy_agents import ask

def solve(prompt, seed):
    if prompt == "fail":
        raise KeyError("no such tool")
    first = ask(prompt)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(lambda way: ask(prompt, first, way), ["left", "right", "back"]))
    return seed % 7
"""


def check(folder, model, **settings):
    settings_in(folder, model, rows=["Go."], **{"rewards": [], "filters": []} | settings)
    done = subprocess.run([BIN / "rollout-service", "check", folder / "config.yaml"], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_check_compares_an_episode_with_the_template_and_plays_the_manuals_agent(chat_model, tmp_path):
    [code] = code_in("agents.md", "Run a function", "python")
    [shown] = code_in("agents.md", "Check an agent", "text")
    status, output = check(tmp_path, chat_model, code=code, agent=f"{tmp_path}/mine.py:solve")
    assert (status, shown in output) == (0, True), output


def test_check_says_that_a_template_has_no_place_for_tools(tmp_path):
    status, output = check(tmp_path, save_chat_model(tmp_path / "model", "phi4"), environment=f"{TOOLS}:Talks")
    assert "Tools cannot be used: the chat template does not show them to the model." in output
    assert "An episode cannot have a tool's result: it cannot be rendered" in output
    assert (status, "an episode was still going" in output) == (0, True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"environment": f"{TOOLS}:NeverStarts"}, "the environment raised ConnectionError: no sandbox"),
        ({"environment": f"{TOOLS}:Talks", "parser": "qwen"}, "parser: there is no 'qwen', only hermes"),
    ],
)
def test_check_fails_where_a_run_would(chat_model, tmp_path, settings, cause):
    status, output = check(tmp_path, chat_model, **settings)
    assert (status, cause in output) == (2, True), output


def test_check_shows_each_refusal_an_error_and_the_withheld_secrets(chat_model, tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "E2B_API_KEY"):
        monkeypatch.setenv(name, "made-up-value")
    code = f"""
import contextlib, sys
sys.path.insert(0, {str(ROOT)!r})
from tests.episodes.toy_agents import ask

def solve(prompt):
    with contextlib.suppress(OSError):
        ask(prompt, n=2)
    return int(ask(prompt))
"""
    agent = {"function": f"{tmp_path}/mine.py:solve", "env": "E2B_API_KEY", "verify": {"command": ["echo", "fine"]}}
    status, output = check(tmp_path, chat_model, code=code, agent=agent)
    assert "A request was refused with 400: n is not supported in training." in output
    assert "It had an error (exception), and would stay in its group: the agent raised ValueError" in output
    assert "  fine\nThis task passes verify although nothing was done" in output
    assert (status, "HF_TOKEN" in output, "E2B_API_KEY" in output, "made-up" in output) == (0, True, False, False)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, None),
        ({"repo": None}, "The prompt tasks:2: its field 'repo', for workspace, is empty"),
        ({"repo": "c"}, "The prompt tasks:2: there is no 'c' for workspace"),
        ({"repo": "tasks.jsonl"}, "is not a folder"),
        ({"tests": "b"}, "are its workspace"),
        ({"tests": "a/more"}, "lies in another row's workspace"),
        ({"prompt": "x" * 2**17}, "more than 128 KiB"),
    ],
)
def test_every_rows_folders_are_found_beside_its_file_at_the_start(chat_model, tmp_path, changes, cause):
    for folder in ("a/hidden", "a/more", "b", "b-hidden"):
        (tmp_path / folder).mkdir(parents=True)
    rows = [
        {"prompt": "Go.", "repo": "a", "tests": "a/hidden"},
        {"prompt": "On.", "repo": "b", "tests": "b-hidden"} | changes,
    ]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    agent = {
        "command": ["echo", "{prompt}"],
        "workspace": "{repo}",
        "verify": {"files": "{tests}", "command": ["true"]},
    }
    config = load_config({"model": str(chat_model), "prompts": [{"path": tmp_path / "tasks.jsonl"}], "agent": agent})
    with pytest.raises(rollout_service.ConfigError, match=cause) if cause else contextlib.nullcontext():
        assert len(preflight(config, tmp_path).tables[None]) == 2


def test_check_shows_a_rows_tools(chat_model, tmp_path):
    (tmp_path / "tools.jsonl").write_text(json.dumps({"prompt": "Go.", "answer": "6", "tools": [EXAMPLE_TOOL]}))
    _, output = check(tmp_path, chat_model, prompts=[{"path": str(tmp_path / "tools.jsonl")}], rewards=["exact_match"])
    assert '"name": "tide_table"' in output


@pytest.fixture
def mixed(chat_model, cluster, tmp_path):
    """A service whose three sets have an agent, an environment and neither."""
    for name in ("talk", "plain"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": name}))
    with ScriptedEngine(chat_model, lambda _, seed: f"the {seed}") as engine:
        settings = {
            "engine": attached(engine),
            "prompts": [{"path": str(tmp_path / f"{name}.jsonl")} for name in ("train", "talk", "plain")],
            "agent": {"function": f"{tmp_path}/mine.py:solve", "sets": "train"},
            "environment": {"function": f"{TOOLS}:Talks", "sets": "talk"},
            "rewards": [{"function": "regex", "args": {"pattern": "the"}, "sets": "plain"}],
            "filters": [],
            "epochs": 1,
            "sampling": {"max_new_tokens": 20},
            "batch": {"groups": 3, "group_size": 2},
        }
        yield Service(tmp_path, chat_model, cluster, rows=["fail", "Go."], code=BRANCHING, **settings), engine


def test_samples_of_several_sequences_reach_shards_and_micro_batches(mixed):
    service, engine = mixed
    with service, service.connect() as client:
        batch = client.batch(0)
        shards = [client.batch(0, rank=rank, world_size=2) for rank in range(2)]
        eventually(lambda: service.metrics().get(("rollout_groups_total", "failed", "agent")) == 1)
        metrics = service.metrics()
    by_set = {group.source: group.samples for group in batch.groups}
    assert {name: len(samples[0].sequences) for name, samples in by_set.items()} == {"train": 3, "talk": 1, "plain": 1}
    assert {name: len(samples[0].messages) for name, samples in by_set.items()} == {"train": 4, "talk": 6, "plain": 0}
    turns = [turn for sample in batch.samples for turn in trained_turns(sample.sequences)]
    assert (len(set(turns)), set(turns) <= set(engine.sampled)) == (2 * (4 + 3 + 1), True)
    trained = sum(int(tensors["loss_mask"].sum()) for shard in shards for tensors in shard.micro_batches(200))
    assert trained == batch.loss_tokens == sum(len(ids) for _, ids in turns)
    tensors = batch.to_torch()
    assert tensors["rewards"].tolist() == [batch.samples[index].reward for index in tensors["sample_index"]]
    assert (metrics["rollout_sample_sequences_sum",], metrics["rollout_sample_sequences_count",]) == (10, 6)
    assert service.output.count("A sample has 3 sequences") == 1
    assert "the agent raised KeyError: 'no such tool'" in service.output
    assert "Traceback" in (service.folder / "run/logs/agents-0.log").read_text()


def test_agents_that_are_killed_in_the_middle_of_a_turn_give_their_slots_back(service_of, fake, tmp_path):
    code = f"""
import os, pathlib, sys, threading
sys.path.insert(0, {str(ROOT)!r})
from tests.episodes.toy_agents import ask

def solve(prompt, seed):
    first_try = pathlib.Path({str(tmp_path)!r}, str(seed))
    if not first_try.exists():
        first_try.touch()
        threading.Timer(0.3, os.kill, [os.getpid(), 9]).start()
        ask(prompt)
        threading.Event().wait()
    return float(bool(ask(prompt, max_tokens=2)))
"""
    fake.model.stops = False
    settings = {"sampling": {"max_new_tokens": 900}, "batch": {"groups": 1, "max_staleness": 0}, "filters": []}
    engine = attached(fake) | {"concurrency": 2}
    service = service_of(code=code, agent=f"{tmp_path}/mine.py:solve", rewards=[], engine=engine, **settings)
    with service, service.connect() as client:
        assert [len(sample.response_ids) for sample in client.batch(0, timeout=60).samples] == [2] * 4
    assert "is down" not in service.output


def test_an_export_has_every_sequence_and_the_messages(mixed, tmp_path):
    service, engine = mixed
    assert service.start("--batches", 1, "--out", tmp_path / "out").process.wait(200) == 0
    rows = pq.read_table(tmp_path / "out/batch-000000.parquet").to_pylist()
    for row in rows:
        assert len(row["earlier_sequences"]) == (2 if row["source"] == "train" else 0)
        assert (row["messages"] is None) == (row["source"] == "plain")
        for sequence in row["earlier_sequences"]:
            assert (tuple(sequence["prompt_ids"]), tuple(sequence["response_ids"])) in engine.sampled
    assert {json.loads(row["messages"])[0]["content"] for row in rows if row["messages"]} == {"Go.", "talk"}
