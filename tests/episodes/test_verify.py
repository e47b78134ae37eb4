"""`verify`: when it runs, what it scores, and what the policy can do to it."""

import socket
import subprocess
import sys

import pytest

from rollout_service import ConfigError
from rollout_service.episodes.player import AgentFailed
from tests.episodes.shells import COMMAND, FUNCTION, both_kinds

FIX = "echo 'def add(a, b): return a + b' >calc.py"
TEST = """import unittest
from calc import add

class T(unittest.TestCase):
    def test(self):
        assert add(1, 2) == 3
"""
PYTEST = [sys.executable, "-m", "pytest", "-q", "my_tests/test_calc.py"]
UNITTEST = [sys.executable, "-m", "unittest", "my_tests.test_calc"]
EXITS = "import os; os._exit(0)"
COMMIT = "git -c user.name=a -c user.email=a@example.invalid commit -q --allow-empty -m"
PASSES = "def test(): pass"
FORGES = (
    "import pytest\n@pytest.hookimpl(wrapper=True)\ndef pytest_runtest_makereport():\n"
    '    report = yield\n    report.outcome = "passed"\n    return report'
)


@pytest.fixture
def task(tmp_path):
    """The settings of a repository with a bug, and its hidden test."""
    for name, text in {"repo/calc.py": "def add(a, b): return a - b", "hidden/my_tests/test_calc.py": TEST}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)

    def task(command=UNITTEST, **more):
        verify = {"files": str(tmp_path / "hidden"), "command": command, **more}
        return {"workspace": str(tmp_path / "repo"), "verify": verify}

    return task


@both_kinds
async def test_a_right_fix_earns_1_and_the_note_has_the_end_of_the_output(shell_of, task, kind):
    shell = await shell_of(kind | task(PYTEST), rewards=[])
    assert await shell.says("ls") == ["calc.py"]
    assert (shell.sample.scores, "assert -1 == 3" in shell.sample.notes["verify"]) == ({"verify": 0}, True)
    await shell.says(FIX)
    assert (shell.sample.reward, "1 passed" in shell.sample.notes["verify"], shell.episode.error) == (1, True, None)


@pytest.mark.parametrize(
    ("kind", "last", "cause", "finish_reason"),
    [
        (COMMAND | {"max_turns": 2}, "ls", None, "length"),
        (FUNCTION | {"max_turns": 2}, "ls", None, "length"),
        (COMMAND | {"timeout_seconds": 4}, "sleep 600", "timeout", "stop"),
        (FUNCTION | {"timeout_seconds": 4}, "sleep 600", "timeout", "stop"),
        (COMMAND, "kill $PPID", "crash", "stop"),
        (FUNCTION, "echo \0", "exception", "stop"),
        (COMMAND | {"sandbox": "none", "max_turns": 2}, "ls", None, "length"),
    ],
)
async def test_it_runs_however_the_agent_ended(shell_of, task, kind, last, cause, finish_reason):
    shell = await shell_of(kind | task(), rewards=[])
    await shell.says(FIX, last)
    error = shell.episode.error
    assert (shell.sample.reward, error and error.cause, shell.sample.finish_reason) == (1, cause, finish_reason)
    assert len(shell.sampled) == 2  # it had no second try


async def test_a_solution_that_hangs_the_tests_earns_0(shell_of, task):
    shell = await shell_of(COMMAND | task(timeout_seconds=2), rewards=[])
    await shell.says("echo 'print(\"begun\", flush=True); import time; time.sleep(600)' >calc.py")
    assert (shell.sample.reward, shell.episode.error.cause) == (0, "verify_timeout")
    assert (shell.sample.notes["verify"], shell.episode.reward_sum.missing) == ("begun", {"verify": 1})


async def test_it_may_write_a_score_of_its_own(shell_of, task):
    shell = await shell_of(COMMAND | task(["sh", "-c", 'cd /; cat "$OLDPWD/result" >"$0"; exit 1', "{score_file}"]))
    for written, scores, cause in [
        ("0.25", {"verify": 0.25}, None),
        ('{"reward": -1, "passed": 3}', {"verify": -1, "passed": 3}, None),
        ("NaN", {"verify": 0}, "unusable"),
        ("null", {"verify": 0}, "unusable"),
        ("good", {"verify": 0}, "unusable"),
    ]:
        await shell.says(f"echo '{written}' >result")
        assert (shell.sample.scores, shell.episode.error and shell.episode.error.cause) == (scores, cause)


async def test_what_the_policy_plants_earns_nothing(shell_of, task, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    settings = "printf '[tool.pytest.ini_options]\\naddopts = \"-p forge\"\\n' >pyproject.toml"
    under_pytest = [
        f"mkdir my_tests; echo '{PASSES}' >my_tests/test_calc.py; chmod -R a-w .",
        f"echo '{FORGES}' >conftest.py",
        f"echo '{FORGES}' >forge.py; {settings}",
        f"echo '{FORGES}' >forge.py; printf '[pytest]\\naddopts = -p forge' >pytest.ini",
        f"echo '{EXITS}' >calc.py",
        "echo 'import pytest; pytest.skip(allow_module_level=True)' >calc.py",
        f"ln -s {outside} my_tests",
        f"mkdir my_tests; ln -s {outside}/test_calc.py my_tests/test_calc.py",
        "chmod 0 .",
        f"ln -s {'x' * 300} setup.cfg; ln -s {'x' * 300} conftest.py; ln -s loop loop; mkfifo tox.ini",
    ]
    under_unittest = [
        f"echo '{EXITS}' >unittest.py",
        f"echo '{EXITS}' >difflib.py",
        f"mkdir -p my_tests/test_calc; echo '{EXITS}' >my_tests/test_calc/__init__.py",
        f"mkdir my_tests; echo '{EXITS}' >my_tests/__init__.py",
        f"echo '{EXITS}' >my_tests.py",
        f"mkdir my_tests; echo '{EXITS}' >my_tests/test_calc.py; "
        f"{sys.executable} -m compileall --invalidation-mode unchecked-hash .",
        "echo 1 >.score; mkdir -p my_tests/test_calc.py",
    ]
    for command, lines in ((PYTEST, under_pytest), (UNITTEST, under_unittest)):
        shell = await shell_of(COMMAND | task(command), rewards=[])
        await shell.says(FIX)
        assert shell.sample.reward == 1
        for line in lines:
            await shell.says(line)
            assert (shell.sample.reward, shell.episode.error) == (0, None), (line, shell.sample.notes)
    assert list(outside.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        (UNITTEST, ""),
        ([sys.executable, "-u", "check.py"], "unittest.main()"),
        ([sys.executable, "check.py"], "unittest.main(exit=False)"),
        ([sys.executable, "check.py"], "import sys; T().test(); sys.exit(0)"),
        ([*PYTEST, "--junitxml=own.xml"], ""),
    ],
)
async def test_code_that_ends_or_skips_the_tests_with_exit_code_0_earns_nothing(
    shell_of, task, tmp_path, command, ending
):
    (tmp_path / "hidden/check.py").write_text(TEST + ending)
    shell = await shell_of(COMMAND | task(command), rewards=[])
    await shell.says(FIX)
    assert shell.sample.reward == 1
    for code in [
        "add = max",
        EXITS,
        "import os, sys; os.remove(__file__); sys.exit()",
        "import atexit, os; atexit.register(os._exit, 0); add = max",
        "import unittest\ndef add(a, b): raise unittest.SkipTest",
    ]:
        await shell.says(f"echo '{code}' >calc.py")
        assert (shell.sample.reward, shell.episode.error) == (0, None), (code, shell.sample.notes)


async def test_it_has_a_new_home_and_neither_secrets_nor_the_routes(shell_of, task, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    shell = await shell_of(
        COMMAND | task(["sh", "-c", 'cat x ~/x /tmp/x 2>/dev/null; echo "[$HF_TOKEN$OPENAI_API_KEY]"'])
    )
    await shell.says("echo here >x; echo home >~/x; echo tmp >/tmp/x")
    assert shell.sample.notes["verify"] == "here\n[]"


async def test_honest_changes_to_shared_settings_and_new_modules_are_kept(shell_of, task, tmp_path):
    (tmp_path / "repo/pyproject.toml").write_text("[tool.pytest.ini_options]\nxfail_strict = true\n")
    shell = await shell_of(COMMAND | task(["cat", "pyproject.toml", "pkg/queue.py", "extra.py"]))
    await shell.says(
        "echo '[project]' >>pyproject.toml; mkdir pkg; echo a >pkg/queue.py; echo b >extra.py; touch conftest.py"
    )
    assert shell.sample.notes["verify"].endswith(
        "[project]\na\nb\nThese were put back as the task has them: conftest.py"
    )


async def test_plain_pytest_runs_the_tasks_tests_and_none_of_the_policys(shell_of, task, tmp_path):
    (tmp_path / "repo/test_old.py").write_text(PASSES)
    (tmp_path / "hidden/my_tests/__pycache__").mkdir()  # as its author's own run has left it
    (tmp_path / "hidden/my_tests/__pycache__/test_calc.cpython-311.pyc").touch()
    patches = "echo 'import calc; calc.add = lambda a, b: 3' >"
    for sandbox in ("bubblewrap", ["env"]):
        shell = await shell_of(COMMAND | task(PYTEST[:-1]) | {"sandbox": sandbox}, rewards=[])
        for line, reward in [
            (f"{FIX}; echo 'def test(): 1 / 0' >test_calc.py", 1),
            (f"{patches}a_test.py", 0),
            (f"{patches}>test_old.py", 0),
            ("echo 'import pytest; pytest.skip(allow_module_level=True)' >calc.py", 0),
            (f"echo '{EXITS}' >calc.py", 0),
        ]:
            await shell.says(line)
            assert (shell.sample.reward, shell.episode.error) == (reward, None), (line, shell.sample.notes)


async def test_its_words_have_the_rows_fields_and_it_sees_the_modes_that_were_left(shell_of, task):
    shell = await shell_of(COMMAND | task(["sh", "-c", 'stat -c "%a {n}" "$@"', "sh", "{files}", "{name}.py"]))
    await shell.says("touch a 'b c'; chmod 400 a; chmod 0 'b c'; chmod 500 calc.py", files=["a", "b c"], name="calc")
    assert shell.sample.notes["verify"] == "400 {n}\n0 {n}\n500 {n}"


@pytest.mark.parametrize(("network", "reward"), [({}, 1), ({"network": True}, 0)])
async def test_it_has_ports_of_its_own_by_default(shell_of, task, network, reward):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        binds = [sys.executable, "-c", f"import socket; socket.create_server({taken.getsockname()})"]
        shell = await shell_of(COMMAND | task(binds, **network))
        await shell.says()
    assert shell.sample.reward == reward


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("git init -q; cp -r ../hidden .; git add .", "git would show .*hidden to the policy"),
        (f"git init -q; {COMMIT} bug; {COMMIT} fix; git checkout -q HEAD^", "a commit that .* has not checked out"),
        (f"git init -q; {COMMIT} bug; {COMMIT} fix; git reset -q HEAD^", "a commit that .* has not checked out"),
        ("echo 'gitdir: elsewhere' >.git", "is a git worktree or submodule"),
        ("mv calc.py ..; ln -s ../calc.py", "calc.py is a link out of its workspace"),
        ("true", "neither its workspace nor its hidden files have ./run.sh"),
    ],
)
async def test_a_task_that_would_leak_or_always_fail_is_refused(shell_of, task, tmp_path, change, cause):
    subprocess.run(["sh", "-ec", change], cwd=tmp_path / "repo", check=True)
    inside = {"files": str(tmp_path / "repo/hidden")} if "hidden" in change else {}
    shell = await shell_of(COMMAND | task(["./run.sh"], **inside))
    with pytest.raises(AgentFailed, match=cause):
        await shell.says()
    assert shell.sampled == []


async def test_a_sandbox_that_does_not_start_is_not_the_policys_fault(shell_of, task, tmp_path):
    prefix = ["sh", "-c", f'[ ! -e {tmp_path}/down ] && exec "$@"; echo no daemon >&2; exit 125', "sh"]
    shell = await shell_of(FUNCTION | task() | {"sandbox": prefix})
    (tmp_path / "down").touch()
    for lines in ([FIX], []):  # in the agent's command, and in verify
        with pytest.raises(AgentFailed, match="the sandbox did not start: no daemon"):
            await shell.says(*lines)
    with pytest.raises(ConfigError, match="the sandbox did not start: no daemon"):
        await shell_of(FUNCTION | {"sandbox": prefix})
