"""Each real harness on the guide's tasks, with a scripted model. `make test-harnesses` installs them."""

import asyncio
import shutil
import sys
from pathlib import Path

import pytest

from rollout_service.episodes.agents.harnesses import HARNESSES
from tests.harnesses.coding import CONTEXT, FIX, agent_of, model_that_runs, tokens_and_tree
from tests.support.chat_models import save_chat_model
from tests.support.scripted_engine import trained_turns
from tests.support.stage import Stage

every_harness = pytest.mark.parametrize("harness", ["claude_code", "codex", "mini_swe_agent", "opencode"])
both_templates = pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think"])


@pytest.fixture
async def stage_of(tmp_path):
    stages = []

    async def stage_of(harness, family, lines_for, **changes):
        model = save_chat_model(tmp_path / family, family, context=CONTEXT)
        settings = {"agent": agent_of(harness, **changes), "rewards": [], "sampling": {"max_new_tokens": 2000}}
        stages.append(stage := Stage(model, tmp_path, model_that_runs(lines_for, harness, family), **settings))
        stage.episodes.context = CONTEXT
        await stage.episodes.start()
        return stage

    yield stage_of
    for stage in stages:
        await stage.episodes.close(0)
        assert not stage.episodes.refusals, stage.log.read_text()


@every_harness
@both_templates
async def test_a_right_fix_earns_1_as_one_sequence_of_the_engines_tokens(stage_of, row, harness, family, monkeypatch):
    for name in ("CLAUDE_CODE_USE_BEDROCK", "CODEX_HOME", "OPENAI_API_BASE", "OPENCODE_CONFIG"):
        monkeypatch.setenv(name, "1")  # as a user's shell may have them
    stage = await stage_of(
        harness, family, lambda _: ["cat median.py", FIX, "python3 median.py 3 1 2; command -v mini"]
    )
    sample = await stage.play(**row)
    assert (sample.scores, sample.finish_reason, stage.episode.error) == ({"verify": 1}, "stop", None), sample.notes
    assert (len(sample.sequences), len(stage.sampled)) == (1, 4)
    assert trained_turns(sample.sequences) == stage.sampled
    results = [message["content"] for message in sample.messages if message["role"] == "tool"]
    assert ("values = list(map" in results[0], "2.0" in results[2]) == (True, True)
    assert shutil.which("mini") in results[2]  # its shell has kept the service's PATH
    assert row["prompt"] in stage.text(sample.prompt_ids)


@every_harness
@both_templates
async def test_a_right_fix_earns_1_at_max_turns(stage_of, row, harness, family):
    stage = await stage_of(harness, family, lambda _: [FIX, "ls", "ls"], max_turns=2)
    sample = await stage.play(**row)
    assert (sample.reward, sample.finish_reason, len(stage.sampled), stage.episode.error) == (1, "length", 2, None)


@every_harness
@both_templates
async def test_a_hang_earns_0(stage_of, row, harness, family):
    """Its shell stops the harness itself, since some would move a command that hangs to the background."""
    seconds = 10 if harness in ("claude_code", "codex") else 40  # the others take long to start
    stage = await stage_of(harness, family, lambda _: ["kill -STOP -1; sleep 600", FIX], timeout_seconds=seconds)
    sample = await stage.play(**row)
    assert (sample.reward, stage.episode.error.cause) == (0, "timeout")
    assert trained_turns(sample.sequences) == stage.sampled


async def test_a_group_of_claude_codes_episodes_has_five_times_the_tokens_of_its_prefix_tree(stage_of, row):
    """The episodes differ from their first sampled tokens on."""
    lines = ["git log; ls -la", "cat median.py", "python3 median.py 3 1 2", FIX, "git diff"]
    stage = await stage_of("claude_code", "qwen3", lambda _: lines)
    wanted = stage.wanted(**row)
    episodes = await asyncio.gather(*(stage.episodes.play(wanted, seed, stage.take_turn) for seed in range(8)))
    samples = [stage.sample_of(episode, wanted) for episode in episodes]
    tokens, tree = tokens_and_tree([sequence for sample in samples for sequence in sample.sequences])
    print(f"{tokens} tokens, {tree} in the tree: {tokens / tree:.2f} times")
    assert [sample.reward for sample in samples] == [1] * 8
    assert len({tuple(sample.prompt_ids.tolist()) for sample in samples}) == 1
    assert tokens >= 5 * tree


@every_harness
async def test_it_contacts_nothing_but_its_routes(stage_of, row, harness):
    command = [sys.executable, str(Path(__file__).with_name("watched.py")), HARNESSES[harness].program]
    stage = await stage_of(harness, "qwen3", lambda _: [FIX, "sleep 2"], command=command)
    assert ((await stage.play(**row)).reward, stage.episode.error) == (1, None)
