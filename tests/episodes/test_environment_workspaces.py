"""Workspaces, the sandbox and `verify`, for environments and their tools."""

import os

import pytest

from rollout_service import ConfigError
from rollout_service.episodes.environments.player import try_confined_servers
from rollout_service.episodes.player import EnvironmentFailed
from tests.episodes.test_environment_errors import results_of
from tests.episodes.test_environments import TOYS, call
from tests.episodes.test_mcp import COMMAND, SERVER

TOOLS = [f"{TOYS}:shell", f"{TOYS}:evaluate"]
FIX = call("shell", command="echo fixed > state")


@pytest.fixture
def task(tmp_path):
    for folder, name, text in [("repo", "state", "broken\n"), ("hidden", "wanted", "fixed\n")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text(text)
    verify = {"command": ["cmp", "state", "wanted"], "files": str(tmp_path / "hidden")}
    return {"workspace": str(tmp_path / "repo"), "verify": verify}


async def test_a_tool_works_in_a_copy_that_the_model_cannot_choose(stage_of, task, tmp_path):
    turns = [
        call("shell", command=f"pwd; ls; cat state; test -e {tmp_path}/hidden || echo unseen"),
        call("shell", command="pwd", workspace="/"),
        FIX,
        "Done.",
    ]
    stage = await stage_of(turns, environment={"tools": TOOLS, **task})
    for _ in range(2):
        sample = await stage.play()
        seen, refused, _ = results_of(sample)
        assert seen == "/episode/workspace\nstate\nbroken\nunseen\n"
        assert (refused, sample.scores) == ("Error: workspace: Unexpected keyword argument", {"verify": 1})
    assert "workspace" not in stage.text(sample.prompt_ids)
    assert (tmp_path / "repo/state").read_text() == "broken\n"


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (call("shell", command="true"), None),
        (call("shell", command="sleep 600"), "timeout"),
        (call("evaluate", code="os._exit(1)"), "crash"),
    ],
    ids=["max_turns", "timeout", "crash"],
)
async def test_verify_runs_however_the_episode_ended(stage_of, task, last, cause):
    environment = {"tools": TOOLS, "max_turns": 2, "timeout_seconds": 3, **task}
    stage = await stage_of(turns := [FIX, last], environment=environment)
    for turns[0], reward in [(FIX, 1), (call("shell", command="true"), 0)]:
        sample = await stage.play()
        assert (sample.scores, stage.episode.error and stage.episode.error.cause) == ({"verify": reward}, cause)


async def test_a_command_that_hangs_is_ended_without_its_process(stage_of):
    turns = [call("evaluate", code="os.getpid()"), call("shell", command="sleep 600")]
    stage = await stage_of(turns, environment={"tools": TOOLS, "timeout_seconds": 1})
    assert results_of(await stage.play()) == results_of(await stage.play())


async def test_each_try_has_a_fresh_workspace_and_none_is_left(stage_of, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    turns = iter(["Crash.", "Done."])
    stage = await stage_of(lambda *_: next(turns), environment=f"{TOYS}:UsesItsWorkspace")
    assert (await stage.play()).scores == {"environment": 0, "starts": 1}
    await stage.episodes.close(30)
    assert os.listdir(scratch) == []


async def test_kwargs_ask_for_no_workspace(stage_of):
    stage = await stage_of(environment=f"{TOYS}:TakesAnything")
    assert (await stage.play()).messages[0]["content"] == "answer metadata prompt seed"


async def test_a_row_without_its_folder_fails_the_group(stage_of):
    stage = await stage_of(environment={"tools": TOOLS, "workspace": "{repo}"})
    with pytest.raises(EnvironmentFailed, match="there is no 'gone' for workspace"):
        await stage.play(repo="gone")


async def test_secrets_are_withheld_unless_env_names_them(stage_of, monkeypatch):
    for name in ("ROLLOUT_SERVICE_TOKEN", "OTHER_API_KEY", "SEARCH_API_KEY"):
        monkeypatch.setenv(name, f"made-up-{name}")
    turns = [call("evaluate", code="[v for v in os.environ.values() if 'made-up' in v]"), "Done."]
    stage = await stage_of(turns, environment={"tools": f"{TOYS}:evaluate", "env": "SEARCH_API_KEY"})
    assert results_of(await stage.play()) == ['["made-up-SEARCH_API_KEY"]']


async def test_a_server_runs_in_the_sandbox_of_an_environment_with_a_workspace(stage_of, task, tmp_path):
    turns = [call("run", command=f"pwd; test -e {tmp_path}/hidden || echo unseen; echo fixed > state"), "Done."]
    stage = await stage_of(turns, environment={"tools": [SERVER], **task})
    sample = await stage.play()
    assert (results_of(sample), sample.scores) == (["/episode/workspace\nunseen"], {"verify": 1})


async def test_such_a_server_is_tried_in_a_rows_workspace(stage_of, task):
    async def try_with(needed):
        server = {"mcp": ["sh", "-c", f'cat {needed} >&2 && exec "$@"', "sh", *COMMAND]}
        stage = await stage_of(environment={"tools": [server], **task})
        await try_confined_servers(
            stage.config, *stage.config.environment, stage.wanted().prompt.row, *stage.config.prompts
        )

    await try_with("state")
    with pytest.raises(ConfigError, match="did not start: cat: wanted"):
        await try_with("wanted")
