"""Each hub has a virtual environment of its own, in the folder that ROLLOUT_HUBS names. `make test-hubs` makes them."""

import os
from pathlib import Path

import pytest

from tests.episodes.conftest import chat_model, stage_of  # noqa: F401


@pytest.fixture(scope="session")
def hubs():
    return Path(os.environ["ROLLOUT_HUBS"])
