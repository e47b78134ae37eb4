import pytest

from tests.support import tiny
from tests.support.fake_engine import FakeEngine


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Four models of one shape. Each has its position as its seed."""
    return [tiny.save_model(tmp_path_factory.mktemp("model"), seed) for seed in range(4)]


@pytest.fixture(scope="session")
def tiny_model(checkpoints):
    return checkpoints[0]


@pytest.fixture
def fake(tiny_model):
    with FakeEngine(tiny_model) as fake:
        yield fake
