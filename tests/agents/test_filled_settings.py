"""An episode whose opening is rendered in the worker has its own row's fields too."""

from tests.support.services import ROOT

PROMPTS = [{"path": "p.txt", "system_prompt": "You are {role}."}]


async def test_an_environments_opening(stage_of):
    prompts = [PROMPTS[0] | {"assistant_prefix": "{head}"}]
    stage = await stage_of(prompts=prompts, environment={"tools": f"{ROOT}/tests/agents/toy_tools.py:TOOLS"})
    sample = await stage.play(filled={"system_prompt": "You are a pilot.", "assistant_prefix": "Aye,"})
    text = stage.dialogue.decode(sample.prompt_ids)
    assert "You are a pilot." in text
    assert text.endswith("Aye,")


async def test_an_agents_opening(stage_of):
    stage = await stage_of(prompts=PROMPTS, agent=f"{ROOT}/tests/agents/toy_agents.py:solve")
    sample = await stage.play(filled={"system_prompt": "You are a pilot."})
    assert "You are a pilot." in stage.dialogue.decode(sample.prompt_ids)
