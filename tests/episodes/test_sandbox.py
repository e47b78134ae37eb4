"""What the model's shell can reach through a command or `workspace.run`, and what is left afterwards."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from rollout_service import ConfigError
from rollout_service.config.players import AgentConfig
from rollout_service.episodes.player import AgentFailed
from rollout_service.protocol import token_folder
from tests.episodes.shells import COMMAND, FUNCTION, NOT_INSTALLED, SHELL, both_kinds
from tests.support.services import ROOT, eventually


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """The folder that gets this test's workspaces."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    return Path(tempfile.tempdir)


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/count").write_text("1\n")
    return tmp_path / "repo"


def sleepers(mark):
    return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", mark]]


@both_kinds
async def test_each_episode_has_its_own_copy_at_the_same_paths(shell_of, repo, kind):
    shell = await shell_of(kind | {"workspace": "{repo}"})
    lines = [
        "pwd; echo $HOME; cat count; ls -A ~",
        "echo 2 >count; echo 3 >~/x; echo 4 >/tmp/x",
        "cat count ~/x /tmp/x",
    ]
    for _ in range(2):
        assert await shell.says(*lines, repo=str(repo)) == ["/episode/workspace\n/episode/home\n1", "", "2\n3\n4"]
    assert (repo / "count").read_text() == "1\n"


@both_kinds
async def test_a_command_writes_nowhere_else_and_sees_no_other_process(shell_of, tmp_path, kind):
    shell = await shell_of(kind)
    places = ["/", "/usr/bin", "/etc", "/episode", sys.prefix + "/lib", os.path.dirname(SHELL)]
    written, processes, _, powers = await shell.says(
        f"for p in {' '.join(places)}; do touch $p/planted 2>/dev/null && echo $p; done",
        "cat /proc/[0-9]*/comm",
        f"mkdir -p {tmp_path}; touch {tmp_path}/planted",
        "grep CapEff /proc/self/status; cat /etc/shadow 2>/dev/null",
    )
    assert (written, (tmp_path / "planted").exists(), powers) == ("", False, "CapEff:\t" + "0" * 16)
    assert 2 <= len(processes.split()) <= 4


@both_kinds
async def test_prompts_hidden_tests_the_run_and_the_token_cannot_be_read(shell_of, tmp_path, repo, kind, monkeypatch):
    """Not even in a folder that the config makes readable, or in the folder that the workspace is a copy of."""
    token_folder().mkdir(mode=0o700, exist_ok=True)
    (shown := tmp_path / "shown").mkdir()
    (repo / "deep/hidden").mkdir(parents=True)
    (shown / "run").mkdir()
    secret = [shown / "train.jsonl", repo / "held.jsonl", repo / "deep/hidden/test.py", shown / "run/journal"]
    (shown / "runs/earlier").mkdir(parents=True)
    monkeypatch.setenv("ROLLOUT_SERVICE_RUNS", str(shown / "runs"))
    for file in [*secret, tmp_path / "beside.txt", shown / "runs/earlier/journal"]:
        file.write_text("Skomvaer")
    (shown / "manual").write_text("Read me.")
    (repo / "deep/kept").write_text("Kept.")
    verify = {"files": str(repo / "deep/hidden"), "command": ["true"]}
    shell = await shell_of(
        kind | {"workspace": str(repo), "readable": [str(shown)], "verify": verify},
        prompts=[{"name": "p", "path": str(secret[0])}],
        evaluations=[{"path": str(secret[1])}],
        run_dir=str(shown / "run"),
    )
    found, allowed, tokens = await shell.says(
        f"grep -rl {NOT_INSTALLED} Skomvaer /tmp /episode /home /proc/*/environ /dev/stdin 2>/dev/null",
        f"cat {shown}/manual deep/kept",
        f"ls -d {token_folder()} {ROOT}/README.md 2>/dev/null",
        answer="Skomvaer",
    )
    assert (found, allowed, tokens) == ("", "Read me.Kept.", "")


async def test_hidden_files_that_commands_could_read_are_refused(shell_of, repo, tmp_path):
    shell = await shell_of(COMMAND | {"readable": [str(tmp_path)], "verify": {"files": "{tests}", "command": ["true"]}})
    with pytest.raises(AgentFailed, match="which commands can read"):
        await shell.says(tests=str(repo))


@pytest.mark.parametrize(
    "kind",
    [COMMAND, FUNCTION, COMMAND | {"sandbox": "none"}, {"function": f"{SHELL}:solve_unconfined"}],
    ids=["command", "function", "no sandbox", "unconfined function"],
)
async def test_secrets_are_withheld_unless_env_names_them(shell_of, monkeypatch, kind):
    for name in ("ROLLOUT_SERVICE_TOKEN", "HF_TOKEN", "OPENAI_API_KEY", "E2B_API_KEY"):
        monkeypatch.setenv(name, f"made-up-{name}")
    monkeypatch.setenv("PLAIN", "made-up-plain")
    shell = await shell_of(kind | {"env": ["E2B_API_KEY"]})
    [found] = await shell.says(
        "cat /proc/self/environ /proc/$PPID/environ | grep -ao 'made-up-[A-Za-z0-9_]*' | sort -u"
    )
    assert found.split() == ["made-up-E2B_API_KEY", "made-up-plain"]


@both_kinds
@pytest.mark.parametrize("network", [True, False])
async def test_without_a_network_only_the_routes_are_reached(shell_of, kind, network):
    shell = await shell_of(kind | {"network": network})
    with socket.create_server(("127.0.0.1", 0)) as ours:
        reached = await shell.says(
            f"exec 2>/dev/null; echo >/dev/tcp/127.0.0.1/{ours.getsockname()[1]} && echo yes",
            "url=${ANTHROPIC_BASE_URL#http://}; exec 3<>/dev/tcp/${url/://};"
            "printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; head -n1 <&3",
        )
    assert reached == ["yes" if network else "", "HTTP/1.0 401 Unauthorized"]


@both_kinds
async def test_by_default_only_a_program_of_the_users_has_the_network(shell_of, kind):
    shell = await shell_of(kind)
    with socket.create_server(("127.0.0.1", 0)) as ours:
        reached = await shell.says(f"exec 2>/dev/null; echo >/dev/tcp/127.0.0.1/{ours.getsockname()[1]} && echo yes")
    assert reached == ["yes" if "command" in kind else ""]
    assert not AgentConfig(harness="codex", command=["/opt/bin/codex"]).has_network


async def test_a_script_keeps_its_modules_and_sees_nothing_else_of_its_folder(shell_of, tmp_path):
    (tmp_path / "kit").mkdir()
    files = {
        "agent.py": "import helper\nhelper.go()",
        "helper.py": "def go():\n    from kit import shell\n    shell.solve_unconfined('Go.')",
        "kit/__init__.py": "",
        "kit/shell.py": Path(SHELL).read_text(),
        "reward.py": "ANSWER = 7",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    shell = await shell_of({"command": [sys.executable, str(tmp_path / "agent.py")]})
    listed = await shell.says(f"ls {tmp_path}", f"{sys.executable} -c 'import numpy; print(1)'")
    assert listed == ["agent.py\nhelper.py\nkit", "1"]


async def test_a_module_of_the_working_directory_runs(shell_of, tmp_path, monkeypatch):
    (tmp_path / "my_agent.py").write_text(Path(SHELL).read_text())
    monkeypatch.chdir(tmp_path)
    assert await (await shell_of({"command": [sys.executable, "-m", "my_agent"]})).says("ls") == [""]


@pytest.mark.parametrize(
    ("words", "fields", "arguments", "told"),
    [
        ([], [], [], {"prompt": "Gö; $(x) {level}", "metadata": {}, "seed": 1}),
        (
            [],
            ["level", "answer"],
            [],
            {"prompt": "Gö; $(x) {level}", "answer": "7", "metadata": {"level": 2}, "seed": 1},
        ),
        (
            ["Do: {prompt}", "{level}", "{answer}", "${prompt}"],
            ["level"],
            ["Do: Gö; $(x) {level}", "2", "{answer}", "${prompt}"],
            None,
        ),
    ],
)
async def test_a_command_is_told_its_task_and_the_named_fields(shell_of, words, fields, arguments, told):
    shell = await shell_of({"command": [*COMMAND["command"], *words], "fields": fields})
    await shell.says(prompt="Gö; $(x) {level}", answer="7", level=2, tests="assert False")
    given, standard_input = json.loads(shell.sample.messages[0]["content"])
    assert (given, json.loads(standard_input or "null")) == (arguments, told)


async def test_a_prefix_runs_the_command_and_is_told_the_folders(shell_of, repo):
    prefix = ["env", "MOUNT={workspace}", "VARIABLES={env_file}"]
    shell = await shell_of(COMMAND | {"workspace": str(repo), "sandbox": prefix})
    assert await shell.says('cat "$MOUNT/count"; grep -c "^OPENAI_API_KEY=sk-" "$VARIABLES"') == ["1\n1"]


@both_kinds
@pytest.mark.parametrize("sandbox", ["bubblewrap", "none"])
async def test_nothing_is_left_of_an_episode_that_hangs_and_locks_its_files(shell_of, temporary, kind, sandbox):
    mark = f"600.{os.getpid()}"
    shell = await shell_of(kind | {"sandbox": sandbox, "timeout_seconds": 4})
    await shell.says(f"mkdir -p $(printf 'd/%.0s' {{1..1500}}); chmod 0 d ~; setsid sleep {mark} & sleep {mark}")
    assert (shell.episode.error.cause, len(shell.sample.messages)) == ("timeout", 2)
    await asyncio.to_thread(eventually, lambda: not sleepers(mark) and not list(temporary.glob("*/*")), 30)
    await shell.episodes.close(0)
    assert list(temporary.iterdir()) == []


async def test_a_command_that_kills_all_it_can_reach_harms_only_its_episode(shell_of):
    shell = await shell_of(COMMAND)
    await shell.says("kill -9 0")
    assert (shell.episode.error.cause, len(shell.sample.messages)) == ("crash", 2)


@pytest.mark.parametrize("kills_the_cleaner", [False, True])
async def test_nothing_is_left_after_a_crash_and_a_new_start(
    shell_of, chat_model, tmp_path, temporary, kills_the_cleaner
):
    mark = f"601.{os.getpid()}"
    program = f"""
import asyncio, pathlib
from tests.support.stage import Stage
async def main():
    stage = Stage(pathlib.Path("{chat_model}"), pathlib.Path("{tmp_path}"), ["touch x; sleep {mark}"], agent={COMMAND})
    await stage.episodes.start()
    await stage.play()
asyncio.run(main())
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=ROOT, env=os.environ | {"TMPDIR": str(temporary)}
    ) as worker:
        try:
            await asyncio.to_thread(eventually, lambda: sleepers(mark))
            [left] = temporary.glob("*/*/workspace/x")
            await shell_of(COMMAND)
            assert left.exists()  # another's start removes only what is abandoned
            for child in psutil.Process(worker.pid).children():
                if kills_the_cleaner and str(left.parents[2]) in child.cmdline():
                    child.kill()
        finally:
            worker.kill()
    await asyncio.to_thread(eventually, lambda: not sleepers(mark), 30)
    if kills_the_cleaner:
        assert left.exists()
        await shell_of(COMMAND)
    await asyncio.to_thread(eventually, lambda: not left.parents[2].exists(), 30)


async def test_run_gives_the_outputs_ends_the_exit_code_and_a_timeout(stage_of, tmp_path):
    (tmp_path / "mine.py").write_text(
        Path(SHELL).read_text()
        + """
def solve(workspace):
    ask([{"role": "user", "content": "Go."}])
    (workspace.path / "note").write_text("a b")
    done = workspace.run(["sh", "-c", 'cat note - "$1"', "sh", "; $(x)"], input="ö")
    flood = workspace.run("head -c 5000000 /dev/zero; printf '\\\\377end'").stdout
    try:
        workspace.run("echo begun; sleep 600", timeout=2)
    except subprocess.TimeoutExpired as error:
        said = {"out": done.stdout, "error": done.stderr, "flood": flood[-4:], "late": error.output}
        return {"reward": done.returncode, "length": len(flood), "missing": workspace.run(["nope"]).returncode} | said
"""
    )
    sample = await (await stage_of(agent=f"{tmp_path}/mine.py:solve")).play()
    assert sample.scores == {"agent": 1, "length": 2**20, "missing": 127}
    assert (sample.notes["out"], sample.notes["flood"], sample.notes["late"]) == ("a bö", "\ufffdend", "begun\n")
    assert "; $(x)" in sample.notes["error"]


@pytest.mark.parametrize(
    ("bwrap", "cause"),
    [(None, "there is no bwrap"), ("echo no namespaces >&2; exit 1", "did not start: no namespaces")],
)
async def test_without_bubblewrap_the_start_is_refused_with_the_ways_out(stage_of, tmp_path, monkeypatch, bwrap, cause):
    if bwrap:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{bwrap}")
        (tmp_path / "bwrap").chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        for kind in (COMMAND, FUNCTION):
            with pytest.raises(ConfigError, match=f"{cause}.*Install bubblewrap.*docker, run.*sandbox: none"):
                await stage_of(agent=kind)
        await stage_of(agent=COMMAND | {"sandbox": "none"})
        await stage_of(agent=f"{SHELL}:solve_unconfined")


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        ({"command": ["sh", "-ec", "my-agent {prompt}"]}, "would be run as code"),
        (COMMAND | {"readable": ["/"]}, "holds the run's temporary files"),
        (COMMAND | {"readable": ["/no/such"]}, "there is no /no/such"),
        (COMMAND | {"sandbox": ["no-such-box"]}, "there is no program 'no-such-box'"),
        (COMMAND | {"verify": {"command": ["no-such-runner"]}}, "there is no program 'no-such-runner'"),
    ],
)
async def test_settings_that_cannot_be_honoured_are_refused(stage_of, agent, cause):
    with pytest.raises(ConfigError, match=cause):
        await stage_of(agent=agent)


async def test_episodes_that_share_a_process_do_not_wait_for_each_others_commands(stage_of, tmp_path):
    (tmp_path / "mine.py").write_text(f"""
import asyncio, sys, threading
sys.path.insert(0, {str(ROOT)!r})
from tests.episodes.toy_agents import ask

ALL = threading.Barrier(40)

async def solve(base_url, api_key, workspace):
    await asyncio.to_thread(ask, "Go.", access=(base_url, api_key))
    await asyncio.to_thread(ALL.wait, 60)
    return (await asyncio.to_thread(workspace.run, "exit 3")).returncode
""")
    stage = await stage_of(agent={"function": f"{tmp_path}/mine.py:solve", "processes": 1})
    assert [sample.reward for sample in await asyncio.gather(*(stage.play() for _ in range(40)))] == [3] * 40
