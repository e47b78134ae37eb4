import pytest

from tests.support.chat_models import save_chat_model
from tests.support.stage import Stage


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("qwen3"), context=4096)


@pytest.fixture
async def stage_of(chat_model, tmp_path):
    stages = []

    async def stage_of(say=lambda *_: "Hello.", model=chat_model, **settings):
        stages.append(stage := Stage(model, tmp_path, say, **settings))
        await stage.episodes.start()
        return stage

    yield stage_of
    for stage in stages:
        await stage.episodes.close(0)


@pytest.fixture
def shell_of(stage_of):
    """Gives a stage whose `says` plays an episode of these lines, and gives what each printed."""

    async def shell_of(agent, **settings):
        lines = []
        stage = await stage_of(
            lambda context, _: [*lines, "done"][context.count("<|im_start|>assistant") - 1],
            agent=agent,
            sampling={"max_new_tokens": 2000},
            **settings,
        )
        stage.episodes.context = 2**16

        async def says(*said, **row):
            lines[:] = said
            stage.sample = await stage.play(**row)
            return [message["content"].strip() for message in stage.sample.messages[2::2]]

        stage.says = says
        return stage

    return shell_of
