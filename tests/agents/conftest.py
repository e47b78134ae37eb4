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
