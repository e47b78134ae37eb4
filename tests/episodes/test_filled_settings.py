from tests.support.services import ROOT


async def test_an_opening_that_is_rendered_in_the_worker_has_its_own_rows_prefix(stage_of):
    prompts = [{"path": "p.txt", "assistant_prefix": "{head}"}]
    stage = await stage_of(prompts=prompts, environment={"tools": f"{ROOT}/tests/episodes/toy_tools.py:TOOLS"})
    sample = await stage.play(prefix="Aye,")
    assert stage.dialogue.decode(sample.prompt_ids).endswith("Aye,")
