import inspect

import pytest

from rollout_service.config.engines.base import KINDS
from rollout_service.engines.kinds import engine_class


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_config_has_an_engine_that_gives_the_whole_protocol(kind):
    assert not inspect.isabstract(engine_class(KINDS[kind]()))
